import jsonschema
import pytest

from dqn_core.spec.reading.yaml_text import read_yaml
from dqnflow.launch import read_spec
from dqnflow.presets import PRESETS
from dqnflow.reference import json_schema, manual_files, starter_spec
from tests.support.cli import ROOT, Cli


def test_the_manual_has_the_current_reference():
    for name, text in manual_files().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run: python -m dqnflow.reference docs"


def test_the_schema_takes_the_presets_and_refuses_mistakes():
    validator = jsonschema.Draft202012Validator(json_schema())
    for path in PRESETS.values():
        validator.validate(read_yaml(path).data)
    validator.validate({"pipeline": {"gif": None, "evaluate": {"every": 10, "needs": "train"}}})
    validator.validate({"stop": {"steps": "2_000_000"}, "optimizer": {"lr": "1e-4"}})
    assert not validator.is_valid({"stop": {"steps": "2,000"}})
    for mistake in ({"agent": {"gama": 1}}, {"agent": {"gamma": 2}}, {"pipeline": {"gif": {"evry": 1}}}):
        assert not validator.is_valid(mistake)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_starter_spec_is_its_preset(tmp_path, preset):
    (path := tmp_path / "spec.yaml").write_text(starter_spec(preset), encoding="utf-8")
    assert read_spec(path) == read_spec(preset, {"description": ""})


def test_init_writes_the_starter_spec_and_overwrites_nothing(tmp_path):
    cli = Cli(tmp_path)
    cli("init", "--preset", "atari")
    assert (tmp_path / "spec.yaml").read_text(encoding="utf-8") == starter_spec("atari")
    assert "already exists" in cli("init", code=2).stderr


def test_a_starter_spec_cannot_hide_behind_a_preset(tmp_path):
    assert "--preset pong" in Cli(tmp_path)("init", "pong", code=2).stderr
    assert not (tmp_path / "pong").exists()
