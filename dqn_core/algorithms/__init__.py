"""One file for each algorithm. `protocol.py` says what the training loop asks of them.

The names here are public, for users' own algorithms: see docs/algorithms.md.
"""

from dqn_core.algorithms.base import BaseAlgorithm
from dqn_core.algorithms.bptt import BPTT
from dqn_core.algorithms.ddpg import DDPG
from dqn_core.algorithms.dqn import DQN
from dqn_core.algorithms.exploration import epsilon_greedy
from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.algorithms.ppo import PPO
from dqn_core.algorithms.protocol import Algorithm, Capabilities, Experience, Options, Setup, Transitions, Update
from dqn_core.algorithms.rollout import Minibatches, Rollout
from dqn_core.algorithms.sac import SAC
from dqn_core.algorithms.sequences import Sequences
from dqn_core.algorithms.td3 import TD3
from dqn_core.networks.actor_critic import ActorCritic
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.q_network import QNetwork
from dqn_core.networks.stochastic_actor_critic import StochasticActorCritic
from dqn_core.networks.tower import Tower

__all__ = [
    "BPTT",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "ActorCritic",
    "Algorithm",
    "BaseAlgorithm",
    "Capabilities",
    "Experience",
    "Minibatches",
    "Optimizer",
    "Options",
    "PolicyNetwork",
    "QNetwork",
    "Rollout",
    "Sequences",
    "Setup",
    "StochasticActorCritic",
    "Tower",
    "Transitions",
    "Update",
    "epsilon_greedy",
]
