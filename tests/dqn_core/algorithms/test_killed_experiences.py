"""Rollouts and hindsight replay go on exactly after a real kill in the middle of a round."""

import pytest

from dqnflow.launch import create_run
from tests.support.children import KILLED, Child, copy_of, outcome_of
from tests.support.faults import fault
from tests.support.goals import walk
from tests.support.runs import TINY, finish

PPO = {"env": {"id": "CartPole-v1"}, "agent": {"kind": "ppo", "ppo": {"epochs": 2}}}
HINDSIGHT = {"env": walk(), "replay": {"hindsight": {}}}


@pytest.mark.parametrize("spec", [PPO, HINDSIGHT], ids=["ppo", "hindsight"])
def test_a_killed_process_goes_on_to_the_same_weights(workspace, tmp_path, spec):
    short = {"env.count": 2, "train.epoch_steps": 134, "stop.steps": 300, "train.kernels": "torch", "train.threads": 1}
    faults = {"env.wrappers": ["tests.support.faults:Armed"]}
    killed = create_run(workspace, spec, None, TINY | short | faults)
    unbroken = finish(copy_of(killed, tmp_path / "unbroken"))
    Child(killed, env=fault("kill", within="train_epoch", after=160)).wait(KILLED)
    assert 0 < killed.checkpoints.latest().step < 300
    assert outcome_of(finish(killed)) == outcome_of(unbroken)
