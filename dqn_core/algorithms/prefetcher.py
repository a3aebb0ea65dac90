"""The default experience: single transitions from replay, each round's loaded during the round before it."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from dqn_core.algorithms.protocol import Algorithm, Experience, Setup, Transitions
from dqn_core.envs.actor import Actor
from dqn_core.errors import require_finite
from dqn_core.networks.preprocess import Preprocess
from dqn_core.networks.tensors import to_array
from dqn_core.replay import Priorities, ReplayLog, Sampler
from dqn_core.seeds import derive_seed
from dqn_core.spec.model import Spec

_GROUP_BYTES = 2 << 20  # batches are loaded together up to this size, which still fits a CPU's cache
_GPU_GROUP_BYTES = 8 << 20  # each load costs a dozen copies and launches, whatever its size
_ALWAYS_WARM_BYTES = 256 << 20  # a store that is sampled all the time, and smaller than the process itself
_SAMPLER_KEYS = {"n_step", "gamma", "clip_rewards", "life_loss"}


def history_share(spec: Spec) -> float:
    """The observations of history that a batch holds for each of its transitions."""
    return spec.history_length / spec.sequence_length if spec.network.recurrent else 0


def batches_per_load(spec: Spec, frame_bytes: int, *, on_gpu: bool) -> int:
    stack_bytes = frame_bytes * spec.env.stack
    gru_bytes = 4 * spec.network.recurrent.size if spec.network.recurrent else 0
    row_bytes = stack_bytes + int(history_share(spec) * (stack_bytes + gru_bytes))
    return max(1, (_GPU_GROUP_BYTES if on_gpu else _GROUP_BYTES) // (row_bytes * spec.train.batch_size))


def make_sampler(spec: Spec, log: ReplayLog) -> Sampler:
    """A reader of `log` with the spec's frame stack, n-step returns and reward rules."""
    return Sampler(log, stack=spec.env.stack, **spec.agent.model_dump(include=_SAMPLER_KEYS))


class Prefetcher(Experience):
    """Samples single transitions. A checkpoint holds their step numbers, from which a resume loads them again."""

    def __init__(
        self, algorithm: Algorithm, preprocess: Preprocess, setup: Setup, log: ReplayLog, actor: Actor
    ) -> None:
        spec = setup.spec
        self._algorithm, self._preprocess, self._setup = algorithm, preprocess, setup
        self._sampler = make_sampler(spec, log)
        self._prioritized = spec.replay.prioritized
        self._priorities = Priorities(log.capacity, self._prioritized.alpha) if self._prioritized else None
        self._rng = np.random.default_rng(derive_seed(spec.seed, "sampler"))
        self._batch_size = spec.train.batch_size
        self._group = batches_per_load(spec, log.frame_bytes, on_gpu=setup.device.type != "cpu")
        self._steps = np.zeros((0, self._batch_size), np.int64)
        self._weights: np.ndarray | None = None
        self._loaded: list[Transitions] = []
        self._next_batch = 0
        """How many of the drawn batches have been loaded."""

    def draw(self, count: int, step: int) -> None:
        if not self._setup.spec.train.overlap:  # the last round's updates are over, but the loop still holds its list
            self._loaded.clear()
        self._steps, self._weights, self._loaded, self._next_batch = self._steps[:0], None, [], 0
        if not count or not (ready := self._sampler.ready):
            return
        self._sampler.horizon = self._setup.spec.agent.n_step_at(step)
        size = count * self._batch_size
        if self._priorities and self._prioritized:
            self._priorities.admit(ready)
            self._steps = self._priorities.draw(size, self._rng).reshape(count, -1)
            self._weights = self._priorities.weights(self._steps, self._prioritized.beta.at(step))
        else:
            self._steps = self._rng.integers(ready.start, ready.stop, size).reshape(count, -1)

    def prefetch(self, share: float) -> None:
        if not share and self._steps.size and self._sampler.log.disk_bytes > _ALWAYS_WARM_BYTES:
            self._advise()
        for start in range(self._next_batch, math.ceil(share * len(self._steps)), self._group):
            group = slice(start, start + self._group)
            steps, weights = self._steps[group].ravel(), None if self._weights is None else self._weights[group].ravel()
            prepared = self._algorithm.prepare(self._load(steps, weights))
            self._loaded += prepared.split(self._batch_size, grouped=self._setup.groups_updates)
            self._next_batch += len(steps) // self._batch_size

    def _advise(self) -> None:
        """Start all of the round's disk reads at once. That only pays if the store may have left the page cache."""
        self._sampler.advise(self._steps.ravel())

    def _load(self, steps: np.ndarray, weights: np.ndarray | None) -> Transitions:
        return Transitions.of(self._sampler.load(steps), steps, weights, self._preprocess, self._setup)

    def batches(self) -> list[Transitions]:
        self.prefetch(1.0)
        return self._loaded

    def reprioritize(self, steps: np.ndarray, errors: Tensor) -> None:
        if self._priorities:
            array = to_array(errors)
            require_finite(bool(np.isfinite(array).all()))
            self._priorities.update(steps, array)

    def bounded_bytes(self) -> float:
        return Priorities.BYTES_PER_STEP * len(self._sampler.log) if self._priorities else 0

    def state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "steps": self._steps,
            "weights": self._weights,
            "horizon": self._sampler.horizon,
            "priorities": self._priorities.state() if self._priorities else None,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state, self._sampler.horizon = state["rng"], state["horizon"]
        if state["steps"].shape[1] == self._batch_size:  # or a new phase has changed it, and skips a round
            self._steps, self._weights = state["steps"].copy(), state["weights"]
        if self._priorities:
            self._priorities.load_state(state["priorities"])
