"""Getting each round's batches ready during the round before it."""

import math
from typing import Any, NamedTuple

import numpy as np

from dqn_core.algorithms.agent import Agent, Minibatch
from dqn_core.config.spec import Spec
from dqn_core.replay import Priorities, ReplayLog, Sampler
from dqn_core.seeds import derive_seed

_GROUP_BYTES = 2 << 20  # batches are loaded together up to this size, which still fits a CPU's cache


class Block(NamedTuple):
    """One round's minibatches, and the step numbers of their transitions."""

    steps: np.ndarray
    batches: list[Minibatch]


class Prefetcher:
    """`draw` picks step numbers and starts their disk reads; `load` turns them into tensors.

    Only the numbers are state. Loading is a pure function of them, so a resumed run just loads again.
    """

    def __init__(self, spec: Spec, log: ReplayLog, agent: Agent[Any]) -> None:
        self.sampler = Sampler(
            log,
            stack=spec.env.stack,
            n_step=spec.agent.n_step,
            gamma=spec.agent.gamma,
            clip_rewards=spec.agent.clip_rewards,
            life_loss=spec.agent.life_loss,
        )
        self._agent = agent
        self._prioritized = spec.replay.prioritized
        self.priorities = self._prioritized and Priorities(log.capacity, self._prioritized.alpha)
        self._rng = np.random.default_rng(derive_seed(spec.seed, "sampler"))
        self._batch_size = spec.train.batch_size
        frame_bytes = sum(log.columns[name].layout.field.nbytes for name in log.observation_names)
        self._group = max(1, _GROUP_BYTES // (frame_bytes * spec.env.stack * self._batch_size))
        self._steps = np.zeros((0, self._batch_size), np.int64)
        self._weights: np.ndarray | None = None
        self._loaded: list[Minibatch] = []

    def draw(self, batches: int, step: int) -> None:
        self._steps, self._weights, self._loaded = self._steps[:0], None, []
        if not batches or not (ready := self.sampler.ready):
            return
        count = batches * self._batch_size
        if self.priorities and self._prioritized:
            self.priorities.admit(ready)
            self._steps = self.priorities.draw(count, self._rng).reshape(batches, -1)
            self._weights = self.priorities.weights(self._steps, self._prioritized.beta.at(step))
        else:
            self._steps = self._rng.integers(ready.start, ready.stop, count).reshape(batches, -1)

    def read_ahead(self) -> None:
        if self._steps.size:
            self.sampler.advise(self._steps.ravel())

    def load(self, share: float = 1.0) -> Block:
        """Go on loading until at least this share of the batches is ready."""
        for start in range(len(self._loaded), math.ceil(share * len(self._steps)), self._group):
            part = slice(start, start + self._group)
            weights = None if self._weights is None else self._weights[part].ravel()
            self._loaded += self._agent.prepare(self.sampler.load(self._steps[part].ravel()), weights)
        return Block(self._steps, self._loaded)

    def state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "steps": self._steps,
            "weights": self._weights,
            "priorities": self.priorities.state() if self.priorities else None,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        self._steps, self._weights = state["steps"].copy(), state["weights"]
        if self.priorities:
            self.priorities.load_state(state["priorities"])
