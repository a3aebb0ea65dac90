"""On narrow data, the cautious defaults keep to what the log shows."""

import numpy as np
import pytest

from benchmarks.offline import PROBLEMS, SETTINGS, compare
from dqn_core.policy.policy import Policy
from tests.support.runs import train


def test_conservative_q_learning_keeps_to_the_logged_controller(tmp_path):
    scores = compare(PROBLEMS["cartpole"], 0, tmp_path, rows=2000, updates=600, episodes=2)
    assert scores["cautious"] >= 0.9 * scores["the log"]


@pytest.mark.parametrize("kind", ["td3", "sac"])
def test_behavior_cloning_does_not_follow_a_slope_beyond_the_data(workspace, tmp_path, kind):
    def reward(action):
        return -5 - (action - 0.4) ** 2

    actions, ones = np.linspace(-0.1, 0.2, 200), np.ones(200)
    np.savez(tmp_path / "log.npz", obs=ones, actions=actions, rewards=reward(actions), dones=ones)
    settings = SETTINGS | {
        "init.replay": str(tmp_path / "log.npz"),
        "init.action_space": {"type": "box", "low": -1, "high": 1, "shape": [1]},
        "agent.kind": kind,
        "network.hidden": [16],
        "optimizer.lr": 0.02,
        "stop.steps": 400,
    }
    plain, cloning = (
        Policy.load(train(workspace, {}, settings | {"agent.behavior_cloning": alpha}).policy_path()).act(1.0).item()
        for alpha in (None, 2.5)
    )
    assert reward(cloning) > reward(actions).mean() > reward(plain)
