"""The `fit` stage in a run, and the `fit` command."""

import json

import pytest
from typer.testing import CliRunner

from dqn_core.errors import InputError
from dqn_core.planning.amend import amend
from dqn_core.policy.policy import Policy
from dqn_core.runs.workspace import Workspace
from dqnflow.cli import app
from dqnflow.launch import create_run, find_or_create_run, plan_run
from tests.support.fit_logs import HEATER, lag_log, write_log
from tests.support.runs import NO_REPORTS, finish, interrupted, train

SMALL = NO_REPORTS | {"device": "cpu", "network.hidden": [4], "train.kernels": "torch", "eval.episodes": 1}
SMALL |= {"replay.prefill": 20, "stop.steps": 30, "train.batch_size": 4, "train.steps_per_update": 8}


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "log.csv", lag_log())


@pytest.fixture
def spec(log):
    plant = HEATER | {"parameters": {"gain": {"nominal": 1, "spread": 0.2}, "lag": {"min": 0.9, "max": 1.1}, "dead": 0}}
    stages = {
        "model": {"task": "fit", "with": {"file": str(log), "parameters": ["gain", "lag"]}},
        "export": {"task": "export", "at": "end", "when": "model.fit_percent > 90", "with": {"format": "c"}},
    }
    return {"env": {"plant": plant}, "agent": {"kind": "td3"}, "pipeline": stages}


def stages_of(run):
    return run.status()["stages"]


def test_a_run_has_the_fitted_values_with_their_spreads_however_often_it_is_killed(spec, tmp_path):
    workspace = Workspace(tmp_path)
    run = train(workspace, spec, SMALL, "whole")
    outputs = stages_of(run)["model"]["outputs"]
    assert outputs["parameters"] == pytest.approx({"gain": 2, "lag": 0.5}, rel=0.01)
    assert (run.artifacts_path / outputs["file"]).read_bytes().startswith(b"\x89PNG")
    assert stages_of(run)["export"]["state"] == "done"
    declared, (gain, lag) = Policy.load(run.policy_path()).spec.env.plant.parameters, outputs["parameters"].values()
    assert (declared["gain"].nominal, declared["gain"].spread) == (gain, 0.2)
    assert (declared["lag"].min, declared["lag"].max) == pytest.approx((0.9 * lag, 1.1 * lag))

    killed = create_run(workspace, spec, "killed", SMALL)
    assert interrupted(killed) > 1
    assert killed.status()["weights_sha256"] == run.status()["weights_sha256"]
    amend(*find_or_create_run(workspace, spec, "whole", SMALL, resume_if_exists=True))
    assert run.status()["changes"] == []
    assert plan_run(workspace, run.record()["spec"]).spec.to_json() == run.record()["spec"]


def test_a_resume_fits_a_changed_log_again_and_does_without_one_that_is_gone(spec, log, tmp_path):
    run = train(Workspace(tmp_path), spec, SMALL)
    write_log(log, lag_log(gain=3, noise=0.3))
    finish(run, {"stop.steps": 40})
    outputs = stages_of(run)["model"]["outputs"]
    assert outputs["parameters"]["gain"] == pytest.approx(3, rel=0.1)
    assert (
        Policy.load(run.policy_path("last")).spec.env.plant.parameters["gain"].nominal == outputs["parameters"]["gain"]
    )
    assert "'model.fit_percent > 90' is false" in stages_of(run)["export"]["reason"]
    assert not list(run.artifacts_path.glob("exports/*"))
    log.unlink()
    finish(run, {"stop.steps": 50})
    assert (run.status()["step"], stages_of(run)["model"]["outputs"]) == (50, outputs)


def test_a_poor_fit_can_keep_training_from_starting(spec, log, tmp_path):
    write_log(log, lag_log(noise=0.5))
    run = train(Workspace(tmp_path), spec, SMALL | {"pipeline.train.when": "model.fit_percent > 90"})
    assert stages_of(run)["train"]["state"] == "skipped"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pipeline.model.with.file": "absent.csv"}, "pipeline.model: .*absent.csv"),
        ({"pipeline.model.with.parameters": []}, "pipeline.model.with.parameters"),
        ({"pipeline.model.needs": ["prefill"]}, "cannot wait for 'prefill'"),
        ({"pipeline.model.at": "end"}, "fit can only run at the start"),
        ({"pipeline.again": {"task": "fit", "with": {"file": "b.csv", "parameters": "dead"}}}, "a run has one fit"),
        ({"pipeline.export.when": "model.parameters.dead > 1"}, "has no output 'parameters.dead'"),
        ({"env.id": "Pendulum-v1"}, "fit needs a model with parameters"),
    ],
)
def test_a_stage_that_cannot_fit_is_refused_before_the_run_exists(spec, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        create_run(Workspace(tmp_path), spec, "refused", changes)
    assert not Workspace(tmp_path).has("refused")


def test_the_command_prints_the_fit_and_draws_it(spec, log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.yaml").write_text(json.dumps(spec | {"pipeline": {}}))
    log.write_text(log.read_text().replace("y", "Sensor 1"))
    command = ["fit", "spec.yaml", "log.csv", "--parameters", "gain,lag", "--column", "y=Sensor 1", "--json"]
    found = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
    assert found["parameters"] == pytest.approx({"gain": 2, "lag": 0.5}, rel=0.01)
    assert 0 < found["standard_errors"]["lag"] < 0.01
    assert found["fit_percent"] > 95
    assert (tmp_path / found["file"]).read_bytes().startswith(b"\x89PNG")
