import pytest

from dqn_core.errors import InputError
from dqn_core.spec.reading.load import load_spec
from dqn_core.spec.reading.secrets import refuse_secrets
from dqn_core.spec.resuming import change_spec

ENV = {"env": {"id": "Any-v0"}}


@pytest.mark.parametrize(
    "kwargs",
    [
        {"password": "hunter2"},
        {"login": {"DB_PASSWORD": "hunter2"}},
        {"apiKey": "hunter2"},
        {"api_key": ["hunter2"]},
        {"servers": ["opc.tcp://me:hunter2@plc:4840"]},
        {"url": "https://hunter2hunter2hunter2@host/path"},
    ],
)
def test_a_secret_is_refused_without_being_repeated(kwargs):
    with pytest.raises(InputError, match=r"^env\.kwargs\..* holds a secret") as error:
        refuse_secrets({"env": {"kwargs": kwargs}})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("api_key", "PLANT_API_KEY"),
        ("password", "${PASSWORD}"),
        ("url", "postgresql://me:$PASSWORD@historian/plant"),
        ("source", "From https://anna@example.org/lab/plant.git, see https://example.org?by=anna@example.org"),
    ],
)
def test_the_name_of_a_variable_or_a_user_is_no_secret(key, text):
    stored = load_spec(ENV, {"pipeline.post": {"task": "hooks:post"}})
    assert change_spec(stored, {f"pipeline.post.with.{key}": text})[0].pipeline["post"].arguments == {key: text}


def test_a_stored_spec_resumes_with_its_secret_but_takes_no_new_one():
    harmless = {"token": "X", "api_key": None, "api_key_variable": "KEY", "url": "abfs://box@account/runs"}
    hook = {"task": "hooks:post", "with": {"password": "old"}}
    stored = load_spec(ENV, {"pipeline.post": hook})
    assert change_spec(stored, {"pipeline.post.with": harmless})[0].pipeline["post"].arguments["password"] == "old"
    with pytest.raises(InputError, match=r"pipeline\.post\.with\.password holds a secret"):
        change_spec(stored, {"pipeline.post.with.password": "new"})
