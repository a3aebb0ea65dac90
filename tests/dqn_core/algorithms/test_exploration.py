import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from tests.support.algorithms import TORQUE, agent_for, always


def actions_of(agent, step, rng):
    return agent.act({"observation": torch.zeros(agent.spec.env.count, 2)}, step, rng)


def test_exploration_follows_its_schedule():
    epsilon = {"start": 1, "end": 0.1, "steps": 1000}
    agent = agent_for({"env.count": 1000, "agent.epsilon": epsilon}, Discrete(4, start=1), prefill=100)
    always(agent.acting_network.q, [0.0, 1.0, 0.0, 0.0])
    rng = np.random.default_rng(0)
    assert agent.metrics(50) == {"epsilon": 1}
    for step, epsilon in ((500, 0.55), (9000, 0.1)):
        actions = np.concatenate([actions_of(agent, step, rng) for _ in range(20)])
        assert agent.metrics(step) == {"epsilon": pytest.approx(epsilon)}
        assert (set(actions), np.mean(actions != 2)) == ({1, 2, 3, 4}, pytest.approx(0.75 * epsilon, abs=0.01))


@pytest.mark.parametrize(("kind", "deviation", "correlation"), [("gaussian", 0.1, 0), ("ou", 0.1 / 0.6, 0.8)])
def test_noise_has_its_spread_and_memory_and_decays(kind, deviation, correlation):
    sigma = {"start": 0.1, "end": 0.001, "after": 100, "steps": 100, "shape": "exponential"}
    noise = {"kind": kind, "sigma": sigma, "theta": 0.2}
    agent, rng = (
        agent_for({"env.count": 1000, "agent": {"kind": "ddpg", "noise": noise}}, TORQUE),
        np.random.default_rng(0),
    )
    always(agent.acting_network.actor, [0.0])
    steady = np.array([actions_of(agent, step, rng).ravel() for step in range(60)])[40:]
    assert steady.std() == pytest.approx(2 * deviation, rel=0.05)
    assert np.corrcoef(steady[:-1].ravel(), steady[1:].ravel())[0, 1] == pytest.approx(correlation, abs=0.05)
    assert agent.metrics(150) == {"noise_sigma": pytest.approx(0.01)}


def test_sac_explores_with_its_squashed_gaussian():
    agent = agent_for({"env.count": 1000, "agent.kind": "sac"}, TORQUE)
    always(agent.acting_network.actor, [0.5, np.log(0.25)])
    unsquashed = np.arctanh(actions_of(agent, 0, np.random.default_rng(0)) / 2 - 1)
    assert (unsquashed.mean(), unsquashed.std()) == pytest.approx((0.5, 0.25), abs=0.02)
