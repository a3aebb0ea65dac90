import re

import numpy as np
import pytest
import torch

import dqnflow
from dqn_core.policy.export import export_policy
from tests.support.cli import ROOT
from tests.support.runs import NO_REPORTS, history, train

FOLDER = ROOT / "examples" / "algorithms"


@pytest.mark.parametrize(
    ("name", "steps", "bar", "metric"),
    [("mellowmax", 10_000, 150, "gap_to_max"), ("a2c", 12_000, 150, "entropy"), ("naf", 18_000, -400, "loss")],
)
def test_each_example_learns_logs_and_exports(workspace, monkeypatch, tmp_path, name, steps, bar, metric):
    """Random play scores about 22 and −1,200."""
    monkeypatch.syspath_prepend(FOLDER)
    run = train(workspace, FOLDER / f"{name}.yaml", {**NO_REPORTS, "device": "cpu", "stop.steps": steps}, name)
    assert run.status()["best"]["return_mean"] > bar
    assert history(run, f"train/{metric}")[-1][1] > 0
    policy = dqnflow.load_policy(name, home=workspace.home)
    export_policy(policy, tmp_path / "policy.pt2")
    batch = np.random.default_rng(0).uniform(-1, 1, (50, *policy.spaces.observation.shape)).astype(np.float32)
    exported = torch.export.load(tmp_path / "policy.pt2").module()(torch.from_numpy(batch))
    np.testing.assert_allclose(exported, policy.predict(batch), atol=1e-5)


def test_the_manual_shows_the_example_as_it_is():
    shown = re.search(r"```python\n(.*?)```", (ROOT / "docs/algorithms.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    assert shown in (FOLDER / "mellowmax.py").read_text(encoding="utf-8")
