"""The runs in `tests/fixtures` were stored by earlier code, and must always open and resume."""

import shutil

import numpy as np
import pytest

import dqnflow
from benchmarks.fingerprint import replay_digests
from dqn_core.mirror.commits import Commit
from dqn_core.runs.documents import FORMAT_VERSION, read_document, write_document
from dqn_core.session.verify import verify
from dqn_core.spec.model import Spec
from dqn_core.sweeps.sweep import Sweep
from tests.support.cli import ROOT
from tests.support.runs import finish, history


@pytest.mark.parametrize("version", [*range(1, FORMAT_VERSION + 1), "2-without-phases"])
def test_a_stored_run_opens_verifies_acts_and_resumes(workspace, version):
    shutil.copytree(ROOT / "tests" / "fixtures" / f"format-{version}", workspace.runs_path / "stored")
    run = workspace.run("stored")
    stored, points = run.status(), history(run)
    assert (stored["step"], stored["replay"]["size"]) == (300, 128)
    assert verify(run) == {"name": "stored", "ok": True, "problems": [], "resumable_step": 300}
    assert replay_digests(run.replay_path)["window"] == "[172, 300]"
    for which in ("best", "last"):
        assert dqnflow.load_policy("stored", which, home=workspace.home).act(np.zeros(4, np.float32)) in (0, 1)
    resumed = finish(run, {"stop.steps": 500}).status()
    assert (resumed["state"], resumed["step"]) == ("finished", 500)
    assert resumed["updates"] > stored["updates"] > 0
    assert resumed["weights_sha256"] != stored["weights_sha256"]
    assert [point for point in history(run) if point[1] <= 300] == points
    assert verify(run)["ok"]


def test_the_record_of_format_1_opens_in_a_mirror_and_in_a_sweep(workspace):
    record = read_document(ROOT / "tests" / "fixtures" / "format-1" / "run.json")
    assert "compile" in record["spec"]["train"]
    assert Spec.model_validate(Commit(run=record).run["spec"]).stop.steps == 300

    sweep = Sweep(workspace, "stored")
    record["spec"]["tracking"]["experiment"] = "first"
    write_document(sweep.record_path, {"runs": {"stored-1": {"spec": record["spec"]}}})
    assert sweep.record()["experiment"] == "first"
    assert Spec.model_validate(sweep.record()["runs"]["stored-1"]["spec"]).stop.steps == 300
