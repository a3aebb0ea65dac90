"""Algorithms outside any run, and batches for them."""

from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from dqn_core.algorithms import Transitions
from dqn_core.algorithms.build import build_algorithm, build_network, make_setup
from dqn_core.envs.actions import random_actions
from dqn_core.envs.spaces import Spaces
from dqn_core.replay import Batch
from dqn_core.spec.reading.load import load_spec

VECTOR, FRAME, THREE = Box(-1, 1, (2,)), Box(0, 255, (84, 84), np.uint8), Discrete(3)
TORQUE = Box(np.float32([0]), np.float32([4]))


def agent_for(
    overrides, action=THREE, observation=VECTOR, device="cpu", dtype=torch.float32, prefill=0, kernels="torch"
):
    base = {"env": {"id": "unused"}, "network": {"hidden": []}, "train": {"batch_size": 2}}
    spec = load_spec(base | {"agent": {"target": {"kind": "soft" if isinstance(action, Box) else "hard"}}}, overrides)
    spaces = Spaces(observation, action)
    setup = replace(
        make_setup(spec, spaces), device=torch.device(device), dtype=dtype, prefill=prefill, kernels=kernels
    )
    agent = build_algorithm(build_network(spec, spaces), setup)
    agent.setup = setup
    return agent


@torch.no_grad()
def always(tower, outputs, weight=0.0):
    tower.head.weight.copy_(torch.tensor(weight))
    tower.head.bias.copy_(torch.tensor(outputs))


def random_batch(observation, action, size, rng):
    """Of stacks of two."""
    observation.seed(int(rng.integers(1000)))
    before, after = ({"observation": np.array([[observation.sample()] * 2 for _ in range(size)])} for _ in range(2))
    reward, discount = np.float32(rng.normal(0, 2, size)), np.float32(rng.choice([0, 0.9], size))
    return Batch(before, random_actions(action, size, rng), reward, discount, after)


def transitions(agent, batch, weight=None):
    steps = np.arange(len(batch.reward))
    return agent.prepare(Transitions.of(batch, steps, weight, agent.online.preprocess, agent.setup))


def prepared(agent, action=(0, 2), weight=None, frames=None):
    """Two transitions with a reward of 1. The first has a discount of a half, and the second is terminal."""
    frames = {"observation": np.zeros((2, 1, 2), np.float32) if frames is None else frames}
    following = {"observation": frames["observation"].copy()}
    batch = Batch(frames, np.array(action), np.float32([1, 1]), np.float32([0.5, 0]), following)
    return transitions(agent, batch, weight)


def update(agent, *arguments, **keywords):
    return agent.update(prepared(agent, *arguments, **keywords), 0)
