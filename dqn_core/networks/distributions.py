"""What the outputs of a stochastic actor mean: a distribution over discrete actions, or over a Box."""

import math
from itertools import groupby

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn import functional as F

from dqn_core.envs.spaces import MASK, Space, action_elements
from dqn_core.networks.preprocess import Tensors

_FORBIDDEN = -1e9  # −∞ would turn into NaN where a probability of 0 multiplies it
_SATURATED = 1 - 1e-5  # beyond it, float32 no longer tells what tanh was given
_PROBIT_SLOPE = 1.702  # the logistic function with this slope is within 0.01 of the normal distribution's


class Categoricals(nn.Module):
    """An independent choice for each element of a discrete action. The outputs are their logits, side by side."""

    first: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        first, counts = action_elements(space)
        self.outputs, self._shape = sum(counts), space.shape or ()
        # Neighbours with equally many values share a tensor, so a hundred switches cost no more kernels than one.
        self._groups = [(len(list(group)), count) for count, group in groupby(counts)]
        self.register_buffer("first", torch.tensor(first), persistent=False)

    def greedy(self, outputs: Tensor, inputs: Tensors) -> Tensor:
        best = torch.cat([logits.argmax(2) for logits in self._logits(outputs, inputs)], 1)
        return (best + self.first).view(-1, *self._shape)

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.gumbel(size=(count, self.outputs))

    def sample(self, outputs: Tensor, inputs: Tensors, noise: Tensor) -> Tensor:
        """Draw actions by the Gumbel-max trick: the largest noisy logit is a draw from their softmax."""
        return self.greedy(outputs + noise, inputs)

    def encode(self, actions: Tensor) -> Tensor:
        """Turn the simulator's actions into indices from 0, shaped (batch, elements)."""
        return actions.long().reshape(len(actions), -1) - self.first

    def evaluate(self, outputs: Tensor, inputs: Tensors, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each encoded action, and the entropy of each row's distribution."""
        logs = [logits.log_softmax(2) for logits in self._logits(outputs, inputs)]
        chosen = indices.unsqueeze(2).split_with_sizes([elements for elements, _ in self._groups], 1)
        log_probs = torch.cat([log.gather(2, index) for log, index in zip(logs, chosen, strict=True)], 1)
        terms = torch.cat([(log.exp() * log).flatten(1) for log in logs], 1)
        return log_probs.sum((1, 2)), -terms.sum(1)

    def _logits(self, outputs: Tensor, inputs: Tensors) -> list[Tensor]:
        """The logits of each group, shaped (batch, elements, values). An illegal value gets no probability."""
        legal = outputs.masked_fill(~inputs[MASK], _FORBIDDEN) if MASK in inputs else outputs
        parts = legal.split_with_sizes([elements * count for elements, count in self._groups], 1)
        return [part.unflatten(1, group) for part, group in zip(parts, self._groups, strict=True)]


class SquashedGaussian(nn.Module):
    """A Gaussian that tanh squashes into a Box. The outputs are its mean, and its spread is the same in every state.

    Densities and the entropy are those before the squashing, whose slope cancels in the ratio of two densities.
    """

    centre: Tensor
    radius: Tensor

    def __init__(self, space: Box, std: float) -> None:
        super().__init__()
        low, high = (torch.tensor(bound, dtype=torch.float64) for bound in (space.low, space.high))
        self.outputs = low.numel()
        self.register_buffer("centre", ((high + low) / 2).float(), persistent=False)
        self.register_buffer("radius", ((high - low) / 2).float(), persistent=False)
        self.log_std = nn.Parameter(torch.full((self.outputs,), math.log(std)))

    def greedy(self, outputs: Tensor, inputs: Tensors) -> Tensor:
        return self.centre + self.radius * outputs.tanh().view(-1, *self.centre.shape)

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((count, self.outputs), np.float32)

    def sample(self, outputs: Tensor, inputs: Tensors, noise: Tensor) -> Tensor:
        return self.greedy(outputs + self.log_std.exp() * noise, inputs)

    def encode(self, actions: Tensor) -> Tensor:
        """Recover the Gaussian's draws from the simulator's actions. An element on a bound hides its draw, and is ∞."""
        unit = ((actions.float() - self.centre) / self.radius).reshape(len(actions), -1)
        return torch.where(unit.abs() < _SATURATED, unit.atanh(), math.inf)

    def evaluate(self, outputs: Tensor, inputs: Tensors, draws: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density of each encoded action, without its hidden draws, and the entropy of each row."""
        is_known = draws < math.inf
        scores = (torch.where(is_known, draws, 0.0) - outputs) * torch.exp(-self.log_std)
        log_densities = -0.5 * scores.square() - self.log_std - 0.5 * math.log(2 * math.pi)
        entropy = (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
        return torch.where(is_known, log_densities, 0.0).sum(1), entropy.expand(len(outputs))


class ClippedGaussian(SquashedGaussian):
    """A Gaussian in unit actions that the bounds cut off, for a mean that is a PID's output and so is not squashed."""

    def greedy(self, outputs: Tensor, inputs: Tensors) -> Tensor:
        return self.centre + self.radius * outputs.clamp(-1, 1)

    def encode(self, actions: Tensor) -> Tensor:
        return (actions.float() - self.centre) / self.radius

    def evaluate(self, outputs: Tensor, inputs: Tensors, draws: Tensor) -> tuple[Tensor, Tensor]:
        """An element on a bound has the probability of all that lies beyond it (Fujita and Maeda 2018)."""
        is_inside = draws.abs() < _SATURATED
        log_densities, entropy = super().evaluate(outputs, inputs, torch.where(is_inside, draws, math.inf))
        log_tails = -F.softplus(_PROBIT_SLOPE * draws * (draws - outputs) * torch.exp(-self.log_std))
        return log_densities + torch.where(is_inside, 0.0, log_tails).sum(1), entropy
