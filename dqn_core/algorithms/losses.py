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
    """The loss that is squared within 1 of the target and linear beyond: the error clipping of Mnih et al. 2015."""
    return F.huber_loss(prediction, target, reduction="none")


def half_squared(prediction: Tensor, target: Tensor) -> Tensor:
    """Half the squared error, the loss of Mnih et al. 2013."""
    return 0.5 * F.mse_loss(prediction, target, reduction="none")


SCALAR_LOSSES: dict[str, Loss] = {"huber": huber, "squared": half_squared}
"""The losses on one Q value, by their names in `agent.loss`."""


def categorical_target(reward: Tensor, discount: Tensor, next_probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Move each atom by the Bellman update, and share its mass between the two atoms on either side
    (C51; Bellemare et al. 2017)."""
    moved = td_target(reward[:, None], discount[:, None], atoms).clamp(atoms[0], atoms[-1])
    shares = (1 - (moved[:, :, None] - atoms).abs() / (atoms[1] - atoms[0])).clamp(min=0)
    return (next_probabilities[:, :, None] * shares).sum(1)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return -(target * logits.log_softmax(-1)).sum(-1)


def quantile_huber(quantiles: Tensor, target: Tensor, levels: Tensor | None = None) -> Tensor:
    """The loss of QR-DQN and IQN (Dabney et al. 2018), summed over predicted quantiles and averaged over the target's.

    All three are shaped (batch, quantiles). Without `levels`, the quantiles are evenly spaced.
    """
    if levels is None:
        levels = (torch.arange(quantiles.shape[-1], device=quantiles.device) + 0.5) / quantiles.shape[-1]
    predicted, sampled = torch.broadcast_tensors(quantiles[:, :, None], target[:, None, :])
    weights = torch.where(sampled < predicted, 1 - levels[..., None], levels[..., None])
    return (weights * huber(predicted, sampled)).mean(2).sum(1)


def munchausen_reward(
    reward: Tensor, discount: Tensor, log_probability: Tensor, next_log_policy: Tensor, alpha: float, tau: float
) -> Tensor:
    """The reward, the scaled log-probability of the action taken, and the next policy's discounted entropy
    (Vieillard et al. 2020). `next_log_policy` is shaped (batch, actions)."""
    next_entropy = -(next_log_policy.exp() * next_log_policy).sum(1)
    return reward + alpha * (tau * log_probability).clamp(-1, 0) + discount * tau * next_entropy


def conservative(q: Tensor, taken: Tensor) -> Tensor:
    """Lowers all actions' values and raises that of the recorded one (CQL; Kumar et al. 2020). `q` is shaped
    (batch, actions)."""
    return q.logsumexp(1) - taken


def behavior_cloning(q: Tensor, actions: Tensor, recorded: Tensor, alpha: float) -> Tensor:
    """The actor's loss of TD3+BC, for the entire batch. Dividing by |Q| makes `alpha` suit rewards of any scale."""
    return F.mse_loss(actions, recorded) - alpha * q.mean() / q.detach().abs().mean().clamp(min=1e-8)


def require_same_shape(prediction: Tensor, target: Tensor) -> None:
    """Refuse a target of another shape, which a loss would broadcast, and silently learn nonsense."""
    if not isinstance(target, Tensor):
        raise TypeError(f"td_target must return a tensor, but returned {target!r:.40}")
    if prediction.shape != target.shape:
        raise ValueError(f"the TD target has the shape {tuple(target.shape)}, but must have {tuple(prediction.shape)}")
