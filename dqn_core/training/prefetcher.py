"""Getting each round's batches ready during the round before it."""

import math
import time
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dqn_core.algorithms.protocol import Algorithm, Setup, Transitions
from dqn_core.errors import require_finite
from dqn_core.networks.preprocess import Preprocess
from dqn_core.networks.tensors import to_array
from dqn_core.replay import Priorities, ReplayLog, Sampler
from dqn_core.seeds import derive_seed
from dqn_core.spec.model import Spec
from dqn_core.training.clock import Clock

_GROUP_BYTES = 2 << 20  # batches are loaded together up to this size, which still fits a CPU's cache


def batches_per_load(spec: Spec, frame_bytes: int) -> int:
    return max(1, _GROUP_BYTES // (frame_bytes * spec.env.stack * spec.train.batch_size))


class Batches(NamedTuple):
    """Those of one round."""

    steps: np.ndarray
    """The step numbers of their transitions, shaped (batches, batch size)."""
    transitions: list[Transitions]


class Prefetcher:
    """`draw` picks step numbers, `read_ahead` starts their disk reads, and `load` turns them into tensors.

    Only the numbers are state. Loading is a pure function of them, so a resumed run just loads again.
    """

    def __init__(
        self, algorithm: Algorithm, preprocess: Preprocess, setup: Setup, log: ReplayLog, clock: Clock
    ) -> None:
        spec = setup.spec
        self.sampler = Sampler(
            log,
            stack=spec.env.stack,
            n_step=spec.agent.n_step,
            gamma=spec.agent.gamma,
            clip_rewards=spec.agent.clip_rewards,
            life_loss=spec.agent.life_loss,
        )
        self._algorithm, self._preprocess, self._setup, self._clock = algorithm, preprocess, setup, clock
        self._prioritized = spec.replay.prioritized
        self.priorities = Priorities(log.capacity, self._prioritized.alpha) if self._prioritized else None
        self._rng = np.random.default_rng(derive_seed(spec.seed, "sampler"))
        self._batch_size = spec.train.batch_size
        self._group = batches_per_load(spec, log.frame_bytes)
        self._steps = np.zeros((0, self._batch_size), np.int64)
        self._weights: np.ndarray | None = None
        self._loaded: list[Transitions] = []

    def draw(self, batches: int, step: int) -> None:
        if not self._setup.spec.train.overlap:  # the last round's updates are over, but the loop still holds its list
            self._loaded.clear()
        self._steps, self._weights, self._loaded = self._steps[:0], None, []
        if not batches or not (ready := self.sampler.ready):
            return
        count, mark = batches * self._batch_size, time.perf_counter()
        if self.priorities and self._prioritized:
            self.priorities.admit(ready)
            self._steps = self.priorities.draw(count, self._rng).reshape(batches, -1)
            self._weights = self.priorities.weights(self._steps, self._prioritized.beta.at(step))
        else:
            self._steps = self._rng.integers(ready.start, ready.stop, count).reshape(batches, -1)
        self._clock.charge("sampling", mark)

    def read_ahead(self) -> None:
        mark = time.perf_counter()
        if self._steps.size:
            self.sampler.advise(self._steps.ravel())
        self._clock.charge("sampling", mark)

    def load(self, share: float = 1.0) -> Batches:
        """Go on loading until at least this share of the batches is ready."""
        mark = time.perf_counter()
        for start in range(len(self._loaded), math.ceil(share * len(self._steps)), self._group):
            group = slice(start, start + self._group)
            steps, weights = self._steps[group].ravel(), None if self._weights is None else self._weights[group].ravel()
            loaded = Transitions.of(self.sampler.load(steps), steps, weights, self._preprocess, self._setup)
            self._loaded += self._algorithm.prepare(loaded).split(self._batch_size)
        self._clock.charge("sampling", mark)
        return Batches(self._steps, self._loaded)

    def reprioritize(self, steps: np.ndarray, errors: Tensor) -> None:
        if self.priorities:
            array, mark = to_array(errors), time.perf_counter()
            require_finite(bool(np.isfinite(array).all()))
            self.priorities.update(steps.ravel(), array)
            self._clock.charge("sampling", mark)

    def state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "steps": self._steps,
            "weights": self._weights,
            "priorities": self.priorities.state() if self.priorities else None,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        if state["steps"].shape[1] == self._batch_size:  # or a new phase has changed it, and skips a round
            self._steps, self._weights = state["steps"].copy(), state["weights"]
        if self.priorities:
            self.priorities.load_state(state["priorities"])
