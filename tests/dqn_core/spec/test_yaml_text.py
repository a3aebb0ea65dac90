import pytest

from dqn_core.errors import InputError
from dqn_core.spec.reading.yaml_text import parse_yaml, read_yaml


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["Δp", "Ω", "µ", "°C", "Ã©", "тест", "温度", "한국 학습", "ğ", "🚀"])
def test_unicode_is_read_as_itself_however_short(tmp_path, text, encoding):
    (tmp_path / "spec.yaml").write_text(f'description: "{text}"\n', encoding)
    assert read_yaml(tmp_path / "spec.yaml").data == {"description": text}


def test_a_spec_from_windows_keeps_its_accents(tmp_path):
    (tmp_path / "spec.yaml").write_text("description: réglage à 20 °C\r\n", "cp1252")
    assert read_yaml(tmp_path / "spec.yaml").data == {"description": "réglage à 20 °C"}


@pytest.mark.parametrize("raw", ["seed: 1".encode("utf-16-le"), "seed: 1".encode("utf-16")[:-1]])
def test_bytes_that_are_no_text_are_refused_with_the_remedy(tmp_path, raw):
    (tmp_path / "spec.yaml").write_bytes(raw)
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_yaml(tmp_path / "spec.yaml")


@pytest.mark.parametrize("anchored", ["TEXT", "[TEXT]", "{? TEXT: 1}"])
@pytest.mark.parametrize("use", ["*a", "{b: *a}"])
def test_the_limit_on_size_holds_with_aliases_expanded(anchored, use):
    def spec(repeats):
        return f"a: &a {anchored.replace('TEXT', 'x' * 20_000)}\nb: [{', '.join([use] * repeats)}]"

    assert len(parse_yaml(spec(40), "spec").data["b"]) == 40
    with pytest.raises(InputError, match="larger than 1 MiB, aliases expanded"):
        parse_yaml(spec(60), "spec")
