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
        {"double": True, "munchausen": None},
        {"loss": "huber", "target": {"kind": "none"}},
    ],
    ids=["double", "no target"],
)
def test_it_trains_with_another_agent(workspace, agent):
    status = train(workspace, {"extends": "atari", "agent": agent}, SHORT).status()
    assert status["state"] == "finished"
    assert status["updates"] > 0


def test_a_class_without_priorities_is_given_none_or_told_to_turn_them_off(workspace):
    spec = {"extends": "atari", "agent": {"loss": "huber", "kind": f"{ALGORITHMS}:OnTheBase"}}
    with pytest.raises(InputError, match=r"set replay\.prioritized to null"):
        train(workspace, spec, SHORT | {"replay.prioritized": {}})
    assert train(workspace, spec, SHORT).status()["updates"] > 0


@pytest.mark.parametrize("kind", ["ddpg", "TD3", "sac"])
def test_it_trains_with_continuous_actions(workspace, kind):
    spec = {
        "extends": "atari",
        "env": {"id": "Pendulum-v1", "pixels": None, "atari": {"fire": False}},
        "agent": {"kind": kind, "loss": "huber", "life_loss": False, "munchausen": None},
        "network": {"conv": "auto", "dueling": False},
    }
    assert train(workspace, spec, SHORT).status()["updates"] > 0


@pytest.mark.parametrize(
    ("agent", "step"),
    [({"double": True}, "Set agent.munchausen to null"), ({"kind": "sac"}, "munchausen is for dqn.*Set it to null")],
)
def test_a_clash_with_the_inherited_munchausen_gives_the_step(agent, step):
    with pytest.raises(InputError, match=step):
        read_spec({"extends": "atari-btr", "agent": agent})
