"""Captured updates, against the modules and autograd that they were recorded from."""

import numpy as np
import pytest
import torch
from dqn_core.networks.networks import build_network
from gymnasium.spaces import Box, Discrete

from dqn_core.agents import dqn, kernels
from dqn_core.algorithms.build import build_agent
from dqn_core.config.load import load_spec
from dqn_core.envs.spaces import Spaces
from dqn_core.replay import Batch

VECTOR, FRAME = Box(-1, 1, (5,)), Box(0, 255, (44, 36), np.uint8)
PADDED = [{"channels": 3, "kernel": 3, "stride": 2, "padding": 1}, {"channels": 1, "kernel": 1}]
SIZE = 16


def agent_for(overrides, observation, dtype=torch.float32):
    base = {"env": {"id": "unused", "stack": 2}, "network": {"hidden": [12, 7]}, "train": {"batch_size": SIZE}}
    spec = load_spec(base, overrides)
    network = build_network(spec, Spaces(observation, Discrete(4, start=2)))
    return build_agent(spec, network, torch.device("cpu"), dtype)


def transitions(observation, rng):
    observation.seed(0)
    before, after = ({"observation": np.array([[observation.sample()] * 2 for _ in range(SIZE)])} for _ in range(2))
    reward, discount = np.float32(rng.normal(0, 2, SIZE)), np.float32(rng.choice([0, 0.9], SIZE))
    return Batch(before, rng.integers(2, 6, SIZE), reward, discount, after)


@pytest.mark.parametrize(
    ("overrides", "observation", "dtype"),
    [
        ({}, VECTOR, torch.float32),
        ({"network.hidden": []}, Discrete(9), torch.float32),
        ({"network.hidden": [500, 500], "agent.loss": "squared", "agent.double": True}, VECTOR, torch.float32),
        ({"network": {"layer_norm": True, "dueling": True}, "agent.target.kind": "none"}, VECTOR, torch.float32),
        ({"network.dueling": True, "agent.loss": "c51"}, FRAME, torch.float32),
        ({"network.conv": PADDED, "network.hidden": []}, FRAME, torch.float32),
        ({"network.conv": "none"}, FRAME, torch.float32),
        ({"network": {"conv": "mnih2013", "layer_norm": True, "dueling": True}}, FRAME, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("onednn", [False, kernels._HAS_ONEDNN])
def test_an_update_and_the_actions_are_those_of_the_modules(overrides, observation, dtype, onednn, monkeypatch):
    monkeypatch.setattr(kernels, "_MKL_IS_SLOW", onednn)
    rng = np.random.default_rng(0)
    fast = agent_for(overrides, observation, dtype)
    monkeypatch.setattr(dqn, "Captured", lambda function: function)
    plain = agent_for(overrides, observation, dtype)
    for _ in range(3):
        batch, weight = transitions(observation, rng), np.float32(rng.random(SIZE))
        found, expected = (
            (agent.update(agent.prepare(batch, weight)[0], 0), agent.optimizers["q"].gradients)
            for agent in (fast, plain)
        )
        assert all(gradient.any() for gradient in expected[1])
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
        assert fast.act(batch.observation, 0).tolist() == plain.act(batch.observation, 0).tolist()
