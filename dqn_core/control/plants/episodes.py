"""Episodes of a plant that are played side by side, with their drawn parameters and their noise."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.columns import RUNNING

_NOISE_STEPS = 128  # drawn at a time


def noise_seed(rng: np.random.Generator) -> int:
    """An episode's noise has a stream of its own, so that its length changes nothing about the next episode."""
    return int(rng.integers(2**63))


class Episodes:
    """An episode for each of `seeds`, as `PlantEnv.reset` draws it, or `count` of them from one `rng`, which is faster.

    `parameters` are taken in place of draws: by name, a number, or one for each episode. `strict` raises the error of
    an episode that breaks.
    """

    def __init__(
        self,
        batch: PlantBatch,
        seeds: Sequence[int] | None = None,
        *,
        rng: np.random.Generator | None = None,
        count: int = 1,
        parameters: Mapping[str, Any] | None = None,
        noise: bool = True,
        strict: bool = False,
    ) -> None:
        self._batch, self._columns, self._strict = batch, batch.columns, strict
        self._count = count = count if seeds is None else len(seeds)
        given = {name: np.broadcast_to(np.asarray(value, float), count) for name, value in (parameters or {}).items()}
        if unknown := given.keys() - batch.plant.parameters.keys():
            raise ValueError(f"The plant has no parameters {sorted(unknown)}.")
        if seeds is None:
            rng = rng or np.random.default_rng(0)
            self._generators = [np.random.default_rng(noise_seed(rng))]
            drawn = batch.draw(rng, count, given)
        else:
            own = [np.random.default_rng(seed) for seed in seeds]
            self._generators = [np.random.default_rng(noise_seed(each)) for each in own]
            givens = ({name: float(values[n]) for name, values in given.items()} for n in range(count))
            drawn = np.concatenate([batch.draw(each, None, fixed) for each, fixed in zip(own, givens, strict=True)])
        self._has_noise, self._noise, self._samples = noise, np.zeros(0), 0
        self.rows = batch.start(drawn, self._next_noise(), strict=strict)
        self.rewards, self.returns = np.zeros(count), np.zeros(count)
        """The last step's rewards, which are 0 in episodes that were over by then, and the sums of all so far."""

    def step(self, actions: np.ndarray) -> None:
        before = self.rows[:, self._columns.steps].copy()
        self._batch.step(self.rows, actions, self._next_noise(), strict=self._strict)
        self.rewards = np.where(self.rows[:, self._columns.steps] > before, self.rows[:, self._columns.reward], 0.0)
        self.returns += self.rewards

    def play(self, actions: np.ndarray) -> np.ndarray:
        """Take given actions, by step, episode and input. Return the true signals at every sample."""
        signals = np.empty((len(actions) + 1, *self.signals.shape))
        signals[0] = self.signals
        for number, each in enumerate(actions, 1):
            self.step(each)
            signals[number] = self.signals
        return signals

    @property
    def observations(self) -> np.ndarray:
        return self.rows[:, self._columns.observation].astype(np.float32)

    @property
    def measured(self) -> np.ndarray:
        """The readings that `plant.measured` names. Like `signals`, it is a view that the next step changes."""
        return self.rows[:, self._columns.measured]

    @property
    def signals(self) -> np.ndarray:
        """The true values that the batch's `signal_names` names."""
        return self.rows[:, self._columns.signals]

    @property
    def commands(self) -> np.ndarray:
        """The last actions, within their limits."""
        return self.rows[:, self._columns.commands]

    @property
    def parameters(self) -> np.ndarray:
        return self.rows[:, self._columns.parameters]

    @property
    def lengths(self) -> np.ndarray:
        return self.rows[:, self._columns.steps].astype(int)

    @property
    def status(self) -> np.ndarray:
        return self.rows[:, self._columns.status].astype(int)

    @property
    def running(self) -> np.ndarray:
        return np.asarray(self.rows[:, self._columns.status] == RUNNING)

    def _next_noise(self) -> np.ndarray:
        if self._samples == len(self._noise):
            steps = min(_NOISE_STEPS, self._batch.plant.steps + 1)
            shape = steps, self._count // len(self._generators), len(self._columns.output_lines)
            draws = [each.standard_normal(shape) if self._has_noise else np.zeros(shape) for each in self._generators]
            self._noise, self._samples = np.concatenate(draws, axis=1), 0
        self._samples += 1
        return np.asarray(self._noise[self._samples - 1])
