"""One command for a run's first start and for every repeat."""

import shutil

import pytest

from dqn_core.errors import InputError, RunError
from dqn_core.runs.documents import write_document
from dqn_core.runs.workspace import Workspace
from dqnflow.launch import create_run, find_or_create_run
from tests.support.mirrors import Machine, stop_at
from tests.support.runs import TINY, history, train

SHORT = TINY | {"stop.steps": 240}


def job(workspace, overrides=SHORT, hook=None, name="run"):
    with Machine(workspace).launcher(hook) as launcher:
        return launcher.run(*find_or_create_run(workspace, "cartpole", name, overrides, resume_if_exists=True))


def test_the_same_line_starts_goes_on_and_leaves_a_finished_run(workspace):
    unbroken = train(workspace, "cartpole", SHORT)
    statuses = [job(workspace, hook=hook).status() for hook in (stop_at(200), None, None)]
    assert [(s["state"], s["step"]) for s in statuses] == [("stopped", 200), ("finished", 240), ("finished", 240)]
    assert (statuses[-1]["weights_sha256"], statuses[-1]["changes"]) == (unbroken.status()["weights_sha256"], [])
    create_run(workspace, "cartpole", "killed", SHORT).set_state("running")
    assert history(job(workspace, name="killed")) == history(unbroken)


def test_another_spec_is_refused_with_the_keys_that_differ(workspace):
    record = create_run(workspace, "cartpole", "run", SHORT | {"optimizer.lr": 0.25}).record()
    with pytest.raises(InputError, match="exists with another spec") as error:
        job(workspace, SHORT | {"seed": 3, "optimizer.lr": 0.5, "stop.steps": 700})
    assert str(error.value).splitlines()[1:] == [
        "  seed is 0 in the run, and 3 here",
        "  optimizer.lr is 0.25 in the run, and 0.5 here",
    ]
    assert workspace.run("run").record() == record
    with pytest.raises(InputError, match="needs the name"):
        job(workspace, name=None)


def test_the_line_may_extend_a_run_or_move_it_but_undoes_no_change(workspace):
    first = SHORT | {"stop.steps": 120, "train.threads": 1}
    job(workspace, first)
    Machine(workspace).resume({"optimizer.lr": 0.125, "stop.steps": 140, "pipeline.evaluate": None})
    assert len(job(workspace, first).record()["changes"]) == 1
    assert job(workspace, first | {"stop.steps": 160, "train.threads": 2}).status()["step"] == 160
    spec = job(workspace, first).record()["spec"]
    assert (spec["optimizer"]["lr"], spec["stop"]["steps"], spec["train"]["threads"]) == (0.125, 160, 1)


def test_a_run_that_is_only_in_its_mirror_is_pulled(workspace, tmp_path):
    spec, other = SHORT | {"storage.mirror": str(tmp_path / "drive" / "runs")}, Workspace(tmp_path / "other")
    uid = job(workspace, spec, stop_at(200)).record()["uid"]
    with pytest.raises(InputError, match="seed is 0 in the run"):
        job(other, spec | {"seed": 1})
    (tmp_path / "drive").rename(tmp_path / "away")
    (tmp_path / "drive").write_text("down")
    with pytest.raises(RunError, match="no new run was started"):
        job(other, spec)
    assert other.names() == []
    (tmp_path / "drive").unlink()
    (tmp_path / "away").rename(tmp_path / "drive")
    run = job(other, spec)
    assert (run.record()["uid"], history(run)) == (uid, history(train(other, "cartpole", SHORT)))


def test_what_planning_filled_in_is_no_difference(workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(train(workspace, "cartpole", SHORT | {"stop.steps": 120}).policy_path(), "start.safetensors")
    spec = SHORT | {"init.weights": "start.safetensors"}
    run = job(workspace, spec, stop_at(200))
    record = run.record()
    write_document(run.record_path, {key: value for key, value in record.items() if key != "resolved"})
    assert find_or_create_run(workspace, "cartpole", "run", spec, resume_if_exists=True)[1] == {}
    write_document(run.record_path, record)
    (tmp_path / "start.safetensors").unlink()
    assert job(workspace, spec).status()["step"] == 240
