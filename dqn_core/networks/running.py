"""The statistics behind `network.normalize: running` and `agent.return_scale`."""

import numpy as np
import torch
from torch import Tensor, nn

_LARGEST = float(np.finfo(np.float32).max)


class RunningStatistics(nn.Module):
    """The mean and standard deviation of each element. They are buffers, so they go wherever the weights go."""

    LIMIT = 10.0  # standard deviations; an element that stood still for long has a tiny one

    mean: Tensor
    std: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.zeros(shape))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def scaling(self) -> tuple[Tensor, Tensor]:
        # An epsilon under the root would drown inputs that are measured in small units.
        return self.mean, torch.where(self.std > 0, self.std, 1.0)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation, in float64."""
        return self.mean.cpu().double().numpy(), self.std.cpu().double().numpy()

    def add(self, rows: np.ndarray) -> None:
        """Merge a batch in (Chan et al. 1979). It is done in float64, where no float32's square overflows."""
        values = rows.astype(np.float32).astype(np.float64)
        mean, std = self.moments()
        share = len(values) / (int(self.count) + len(values))
        shift = values.mean(0) - mean
        variance = (1 - share) * std**2 + share * values.var(0) + share * (1 - share) * shift**2
        self.mean.copy_(torch.tensor(mean + share * shift))
        self.std.copy_(torch.tensor(np.sqrt(variance)))
        self.count += len(values)


class RewardScale(RunningStatistics):
    """The size of the discounted returns so far, by which `agent.return_scale` divides rewards (Lee et al. 2025).

    Where rewards are rare or constant, returns hardly spread, so the largest return puts a floor under that size.
    """

    _PEAK_IN_SPREADS = 5.0

    peak: Tensor

    def __init__(self, spread: float) -> None:
        super().__init__(())
        self.register_buffer("peak", torch.zeros(()))
        self._spread = spread

    def add(self, rows: np.ndarray) -> None:
        rows = rows.clip(-_LARGEST, _LARGEST)
        super().add(rows)
        self.peak.clamp_(min=float(np.abs(rows).max()))

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        """The rewards that the learner sees. A glitch, which the statistics left out, becomes the largest return."""
        peak, unit = float(self.peak), self.unit
        if (is_glitch := np.abs(rewards) > min(1e3 * max(peak, 1e3), _LARGEST)).any():  # no counted reward comes near
            rewards = np.where(is_glitch, np.sign(rewards) * np.float32(peak or unit), rewards)
        return np.asarray(rewards / np.float32(unit))

    @property
    def unit(self) -> float:
        """The simulator's reward that the learner sees as 1."""
        return max(float(self.std), float(self.peak) / self._PEAK_IN_SPREADS) / self._spread or 1.0
