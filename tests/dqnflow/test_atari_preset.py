"""Specs that extend `atari` still train, whatever its recipe turns on."""

import pytest

from dqnflow.launch import read_spec
from tests.support.own_algorithms import ALGORITHMS
from tests.support.runs import TINY, train

SHORT = TINY | {"env.count": 1, "env.workers": 0, "train.kernels": "torch", "stop.steps": 132, "eval.episodes": 1}


@pytest.mark.parametrize(
    "agent",
    [
        {"double": True},
        {"loss": "huber", "target": {"kind": "none"}},
        {"loss": "huber", "kind": f"{ALGORITHMS}:OnTheBase"},
    ],
    ids=["double", "no target", "no priorities"],
)
def test_it_trains_with_another_agent(workspace, agent):
    status = train(workspace, {"extends": "atari", "agent": agent}, SHORT).status()
    assert status["state"] == "finished"
    assert status["updates"] > 0


def test_only_a_true_double_removes_munchausen():
    assert read_spec("atari", {"agent.double": True}).agent.munchausen is None
    assert read_spec("atari", {"agent.double": False}).agent.munchausen is not None
