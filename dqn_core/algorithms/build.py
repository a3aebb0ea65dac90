"""Choosing the agent that trains a network."""

from typing import Any

import torch

from dqn_core.algorithms.agent import Agent
from dqn_core.algorithms.ddpg import DDPG
from dqn_core.algorithms.dqn import DQN
from dqn_core.config.spec import Spec
from dqn_core.networks.networks import ActorCritic, Network, QNetwork


def build_agent(spec: Spec, network: Network, device: torch.device, dtype: torch.dtype) -> Agent[Any]:
    if isinstance(network, QNetwork):
        return DQN(spec, network, device, dtype)
    assert isinstance(network, ActorCritic)
    return DDPG(spec, network, device, dtype)
