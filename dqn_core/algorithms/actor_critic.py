"""What DDPG, TD3 and SAC share: critics that regress on a TD target, and an actor that climbs them."""

from abc import abstractmethod
from typing import TypeVar

import torch
from torch import Tensor

from dqn_core.algorithms import losses
from dqn_core.algorithms.base import BaseAlgorithm, evaluation_mode
from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.algorithms.protocol import Setup, Transitions, Update
from dqn_core.networks.actor_critic import ActorCritic

Network = TypeVar("Network", bound=ActorCritic)


class ActorCriticAlgorithm(BaseAlgorithm[Network]):
    """The base of the actor-critics. `q` is shaped (critics, batch), and `batch.action` holds unit actions."""

    def __init__(self, network: Network, setup: Setup) -> None:
        super().__init__(network, setup)
        spec = self.spec
        self.optimizers["critics"] = Optimizer(network.critics.parameters(), spec.optimizer)
        self.optimizers["actor"] = Optimizer(network.actor_parameters(), spec.actor_optimizer or spec.optimizer)

    @abstractmethod
    def td_target(self, batch: Transitions) -> Tensor: ...

    @abstractmethod
    def actor_loss(self, batch: Transitions) -> Tensor: ...

    def loss(self, batch: Transitions, q: Tensor, target: Tensor) -> Tensor:
        """The critics' loss, summed over them."""
        return batch.mean(losses.SCALAR_LOSSES[self.spec.agent.loss](q, target.expand_as(q)).sum(0))

    def prepare(self, batch: Transitions) -> Transitions:
        batch.action = self.acting_network.to_unit(batch.action.float())
        return batch

    def _update_actor(self, batch: Transitions) -> Update:
        with evaluation_mode(self.online.critics):
            loss = self.actor_loss(batch)
        return self._minimize("actor", loss)

    def _update_critics(self, batch: Transitions) -> Update:
        with torch.no_grad(), evaluation_mode(self.online):
            target = self.td_target(batch)
        q = self.online.q_values(batch.inputs, batch.action)
        first = q[0].detach()
        losses.require_same_shape(first, target)
        loss, errors = self.loss(batch, q, target), (target - first).abs()
        return self._minimize("critics", loss, errors, loss=loss, q_mean=first, td_error=errors)
