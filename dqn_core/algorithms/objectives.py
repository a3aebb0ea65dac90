"""What a network's outputs mean, and which target and loss go with them."""

import torch
from torch import Tensor, nn

from dqn_core.algorithms import losses
from dqn_core.config.agent import AgentSpec


class Objective(nn.Module):
    """`size` outputs per action whose mean is its value: one Q value, or the return's quantiles."""

    def __init__(self, size: int, loss: losses.Loss) -> None:
        super().__init__()
        self.size = size
        self.loss = loss

    def values(self, outputs: Tensor) -> Tensor:
        """The expected return, without the last axis of `outputs`."""
        return outputs.squeeze(-1) if self.size == 1 else outputs.mean(-1)

    def target(self, reward: Tensor, discount: Tensor, next_outputs: Tensor) -> Tensor:
        return losses.td_target(reward[:, None], discount[:, None], next_outputs)

    def errors(self, outputs: Tensor, target: Tensor) -> Tensor:
        """What prioritised replay ranks transitions by."""
        return (self.values(target) - self.values(outputs)).abs()


class Categorical(Objective):
    """Logits over a fixed row of returns."""

    atoms: Tensor

    def __init__(self, size: int, v_min: float, v_max: float) -> None:
        super().__init__(size, losses.cross_entropy)
        self.register_buffer("atoms", torch.linspace(v_min, v_max, size), persistent=False)

    def values(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.atoms).sum(-1)

    def target(self, reward: Tensor, discount: Tensor, next_outputs: Tensor) -> Tensor:
        return losses.categorical_target(reward, discount, next_outputs.softmax(-1), self.atoms)

    def errors(self, outputs: Tensor, target: Tensor) -> Tensor:
        """The KL divergence, as in Rainbow (Hessel et al. 2018)."""
        return (self.loss(outputs, target) + torch.xlogy(target, target).sum(-1)).clamp(min=0)


def build_objective(spec: AgentSpec) -> Objective:
    if spec.loss == "c51":
        return Categorical(spec.atoms, spec.v_min, spec.v_max)
    if spec.loss == "quantile":
        return Objective(spec.atoms, losses.quantile_huber)
    return Objective(1, losses.huber if spec.loss == "huber" else losses.half_squared)
