"""Specs that extend `atari` still train, whatever its recipe turns on."""

import pytest

from dqn_core.errors import InputError
from dqnflow.launch import read_spec
from tests.support.own_algorithms import ALGORITHMS
from tests.support.runs import TINY, train

SHORT = TINY | {"env.count": 1, "env.workers": 0, "train.kernels": "torch", "stop.steps": 132, "eval.episodes": 1}


@pytest.mark.parametrize(
    "agent",
    [
        {"double": True},
        {"loss": "huber", "target": {"kind": "none"}},
    ],
    ids=["double", "no target"],
)
def test_it_trains_with_another_agent(workspace, agent):
    status = train(workspace, {"extends": "atari", "agent": agent}, SHORT).status()
    assert status["state"] == "finished"
    assert status["updates"] > 0


def test_a_class_without_priorities_is_told_to_turn_them_off(workspace):
    spec = {"extends": "atari", "agent": {"loss": "huber", "kind": f"{ALGORITHMS}:OnTheBase"}}
    with pytest.raises(InputError, match=r"set replay\.prioritized to null"):
        train(workspace, spec, SHORT)
    assert train(workspace, spec, SHORT | {"replay.prioritized": None}).status()["updates"] > 0


@pytest.mark.parametrize("kind", ["ddpg", "TD3", "sac"])
def test_it_trains_with_continuous_actions(workspace, kind):
    spec = {
        "extends": "atari",
        "env": {"id": "Pendulum-v1", "pixels": None, "atari": {"fire": False}},
        "agent": {"kind": kind, "loss": "huber", "life_loss": False},
        "network": {"conv": "auto", "dueling": False},
    }
    assert train(workspace, spec, SHORT).status()["updates"] > 0


def test_it_starts_from_weights_with_the_atoms_of_release_1(workspace):
    train(workspace, "atari", SHORT | {"agent.atoms": 31, "agent.v_max": 10}, "old")
    assert train(workspace, "atari", SHORT | {"init.weights": "old"}).status()["updates"] > 0


@pytest.mark.parametrize(("double", "is_kept"), [(True, False), (1, False), (False, True), (0, True), ("false", True)])
def test_only_a_true_double_removes_munchausen(double, is_kept):
    assert (read_spec("atari", {"agent.double": double}).agent.munchausen is not None) == is_kept
