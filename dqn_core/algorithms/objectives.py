"""For each `agent.loss` of DQN: how the Bellman update applies to a network's outputs, and how they are scored.

Here `outputs` are those of one action for each transition, and `q` those of all actions.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dqn_core.algorithms import losses


class ValueObjective(ABC):
    @abstractmethod
    def target(self, reward: Tensor, discount: Tensor, next_outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def expectation(self, q: Tensor, log_policy: Tensor) -> Tensor:
        """The outputs to expect of an action that is drawn from a policy."""

    @abstractmethod
    def loss(self, outputs: Tensor, target: Tensor, levels: Tensor | None) -> Tensor:
        """One loss for each transition. `levels` are those that IQN drew."""

    @abstractmethod
    def errors(self, outputs: Tensor, target: Tensor) -> Tensor:
        """What prioritised replay ranks transitions by."""


class Scalar(ValueObjective):
    """The objective of one Q value for each action."""

    def __init__(self, loss: losses.Loss) -> None:
        self._loss = loss

    def target(self, reward: Tensor, discount: Tensor, next_outputs: Tensor) -> Tensor:
        return losses.td_target(reward, discount, next_outputs)

    def expectation(self, q: Tensor, log_policy: Tensor) -> Tensor:
        return (log_policy.exp() * q).sum(1)

    def loss(self, outputs: Tensor, target: Tensor, levels: Tensor | None) -> Tensor:
        return self._loss(outputs, target)

    def errors(self, outputs: Tensor, target: Tensor) -> Tensor:
        return (target - outputs).abs()


class Quantiles(ValueObjective):
    """Quantiles of the return, at fixed levels (QR-DQN) or at drawn ones (IQN)."""

    def target(self, reward: Tensor, discount: Tensor, next_outputs: Tensor) -> Tensor:
        return losses.td_target(reward[:, None], discount[:, None], next_outputs)

    def expectation(self, q: Tensor, log_policy: Tensor) -> Tensor:
        """Average the actions quantile by quantile, as in Munchausen IQN."""
        return (log_policy.exp()[:, :, None] * q).sum(1)

    def loss(self, outputs: Tensor, target: Tensor, levels: Tensor | None) -> Tensor:
        return losses.quantile_huber(outputs, target, levels)

    def errors(self, outputs: Tensor, target: Tensor) -> Tensor:
        return (target.mean(-1) - outputs.mean(-1)).abs()


class Categorical(ValueObjective):
    """Logits over a fixed row of returns (C51). Its targets are probabilities."""

    def __init__(self, atoms: Tensor) -> None:
        self._atoms = atoms

    def target(self, reward: Tensor, discount: Tensor, next_outputs: Tensor) -> Tensor:
        return losses.categorical_target(reward, discount, next_outputs.softmax(-1), self._atoms)

    def expectation(self, q: Tensor, log_policy: Tensor) -> Tensor:
        """The logits of the mixture."""
        return (log_policy[:, :, None] + q.log_softmax(-1)).logsumexp(1)

    def loss(self, outputs: Tensor, target: Tensor, levels: Tensor | None) -> Tensor:
        return losses.cross_entropy(outputs, target)

    def errors(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The KL divergence, as in Rainbow (Hessel et al. 2018)."""
        return (losses.cross_entropy(outputs, target) + torch.xlogy(target, target).sum(-1)).clamp(min=0)


def build_objective(loss: str, atoms: Tensor | None) -> ValueObjective:
    if atoms is not None:
        return Categorical(atoms)
    return Scalar(losses.SCALAR_LOSSES[loss]) if loss in losses.SCALAR_LOSSES else Quantiles()
