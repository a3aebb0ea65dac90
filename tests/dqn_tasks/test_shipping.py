"""The tasks export and register."""

import mlflow
import numpy as np
import pytest
import torch

import dqnflow
from dqn_core.errors import InputError
from dqn_core.policy.file import read_policy_file
from dqn_core.spec.tasks import TASKS
from dqn_tasks.tracking.mlflow_store import MlflowStore
from dqn_tasks.tracking.mlflow_sync import MlflowSync
from dqnflow.launch import create_run
from tests.support.exports import CompiledPolicy
from tests.support.own_code import noise_spec
from tests.support.runs import TINY, TINY_SIZES, finish, train

BATCH = np.random.default_rng(0).uniform(-1, 1, (50, 3)).astype(np.float32)


@pytest.fixture
def store(workspace):
    yield MlflowStore(workspace)
    mlflow.set_tracking_uri(None)


def test_the_policy_that_was_tested_is_exported_and_registered_once(workspace, store, processes):
    pipeline = {
        "train": {"task": "train_epoch"},
        "trial": {"task": "evaluate", "at": "end", "with": {"checkpoint": "best"}},
        "export": {"task": "export", "at": "end", "when": "trial.return_mean < 0"},
        "register": {"task": "register", "at": "end", "needs": ["export"], "with": {"name": "swing", "alias": "live"}},
        "evaluate": {"task": "evaluate", "every": 250},
    }
    run = create_run(workspace, "pendulum-td3", "run", TINY_SIZES | {"pipeline": pipeline})
    MlflowSync(store, run)
    status = finish(run, processes=processes).status()
    best, stages = read_policy_file(run.policy_path("best")), status["stages"]
    assert best.step < status["step"]
    assert {stages[name]["outputs"]["step"] for name in ("trial", "export", "register")} == {best.step}
    assert {stages[name]["outputs"]["weights_sha256"] for name in ("export", "register")} == {best.sha256}
    for name, stage in pipeline.items():
        assert stages[name]["outputs"].keys() == set(TASKS[stage["task"]].outputs) - {"success_rate"}

    expected = dqnflow.load_policy("run", home=workspace.home).predict(BATCH)
    program = torch.export.load(run.artifacts_path / stages["export"]["outputs"]["file"]).module()
    np.testing.assert_allclose(program(torch.from_numpy(BATCH)), expected, atol=1e-5)
    mlflow.set_tracking_uri(store.uri)
    assert stages["register"]["outputs"]["uri"] == "models:/swing@live"
    np.testing.assert_array_equal(mlflow.pyfunc.load_model("models:/swing@live").predict(BATCH), expected)

    # The same policy again keeps its version. Another gets the next, and the alias.
    again, last = (
        {"task": "register", "at": "end", "with": {"name": "swing", "alias": "live", "checkpoint": which}}
        for which in ("best", "last")
    )
    stages = finish(run, {"pipeline.again": again, "pipeline.last": last}).status()["stages"]
    assert [stages[name]["outputs"]["version"] for name in ("register", "again", "last")] == [1, 1, 2]
    assert int(store.client.get_model_version_by_alias("swing", "live").version) == 2


def test_a_stage_writes_c_that_acts_like_the_trained_policy(workspace):
    export = {"task": "export", "at": "end", "with": {"format": "c"}}
    run = train(workspace, "pendulum-sac", TINY | {"network.normalize": "running", "pipeline.export": export}, "run")
    source = run.artifacts_path / run.status()["stages"]["export"]["outputs"]["file"]
    expected = dqnflow.load_policy("run", home=workspace.home).predict(BATCH)
    np.testing.assert_allclose(list(map(CompiledPolicy(source).act, BATCH)), expected, atol=1e-5)
    assert read_policy_file(run.policy_path("best")).sha256 in source.with_suffix(".h").read_text()


def test_a_stage_that_could_not_export_is_refused_before_a_run_exists(workspace):
    export = {"task": "export", "at": "end", "with": {"format": "c"}}
    with pytest.raises(InputError, match=r"pipeline\.ship: network\.conv: .* Use onnx"):
        create_run(workspace, noise_spec("grey"), "run", {"pipeline.ship": export})
    assert not list(workspace.runs_path.glob("*"))
