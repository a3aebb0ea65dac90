"""The runs in `tests/fixtures` were stored by earlier code, and must always open and resume."""

import shutil

import numpy as np
import pytest

import dqnflow
from benchmarks.fingerprint import replay_digests
from dqn_core.runs.documents import FORMAT_VERSION
from dqn_core.session.verify import verify
from tests.support.cli import ROOT
from tests.support.runs import finish, history


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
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
