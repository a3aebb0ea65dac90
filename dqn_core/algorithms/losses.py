"""TD targets and losses, as pure functions of batched tensors. Each loss returns one value per sample.

`reward` is an n-step sum. `discount` is γⁿ, or 0 where the episode terminated.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Loss = Callable[[Tensor, Tensor], Tensor]


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    return reward + discount * next_value


def huber(prediction: Tensor, target: Tensor) -> Tensor:
    """Squared within 1 of the target and linear beyond: the error clipping of Mnih et al. 2015."""
    return F.huber_loss(prediction, target, reduction="none")


def half_squared(prediction: Tensor, target: Tensor) -> Tensor:
    """The loss of Mnih et al. 2013."""
    return 0.5 * F.mse_loss(prediction, target, reduction="none")


def categorical_target(reward: Tensor, discount: Tensor, next_probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Move each atom by the Bellman update, and share its mass between the two atoms on either side
    (C51; Bellemare et al. 2017)."""
    moved = td_target(reward[:, None], discount[:, None], atoms).clamp(atoms[0], atoms[-1])
    shares = (1 - (moved[:, :, None] - atoms).abs() / (atoms[1] - atoms[0])).clamp(min=0)
    return (next_probabilities[:, :, None] * shares).sum(1)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return -(target * logits.log_softmax(-1)).sum(-1)


def quantile_huber(quantiles: Tensor, target: Tensor) -> Tensor:
    """Summed over the predicted quantiles and averaged over the target's (QR-DQN; Dabney et al. 2018)."""
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    predicted, sampled = torch.broadcast_tensors(quantiles[:, :, None], target[:, None, :])
    weights = torch.where(sampled < predicted, 1 - levels, levels)
    return (weights * huber(predicted, sampled)).mean(2).sum(1)
