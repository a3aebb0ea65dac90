"""The one training loop."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dqn_core.algorithms.agent import Agent
from dqn_core.algorithms.exploration import Explorer
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.spaces import Spaces
from dqn_core.networks.tensors import to_array
from dqn_core.replay import ReplayLog
from dqn_core.seeds import derive_seed
from dqn_core.training.clock import Clock
from dqn_core.training.collector import Collector, Record
from dqn_core.training.learner import Learner, require_finite
from dqn_core.training.overlap import Overlap
from dqn_core.training.prefetcher import Block, Prefetcher
from dqn_core.training.scores import Scores

Pause = Callable[[bool], bool]
"""Asked after each step, with whether an episode has just ended: should `advance` return now?"""


class Trainer:
    """Training goes in rounds of `train.round_steps` steps. A round makes the updates that the previous
    one drew, then collects its steps and loads the next round's batches.

    All of a round's decisions are made at its start, so where it is paused, and whether its two halves
    run side by side, changes no bit of the result.
    """

    def __init__(
        self, agent: Agent[Any], spaces: Spaces, log: ReplayLog, record: Record, *, prefill: int, cores: int
    ) -> None:
        self.spec = spec = agent.spec
        self.agent = agent
        self.log = log
        self.prefill = prefill
        self.step = 0
        self.clock = Clock()
        self.scores = Scores(spec.stop.window)
        self.prefetcher = Prefetcher(spec, log, agent)
        self.learner = Learner(agent)
        self._round_steps = spec.round_steps
        self._overlap = Overlap(agent.device, parallel=spec.train.overlap and cores > 1)
        self._errors: torch.Tensor | None = None
        self.collector: Collector | None = None
        if not spec.init.offline:
            count = spec.env.count
            seeds = [derive_seed(spec.seed, "env", index) for index in range(count)]
            pool = EnvPool(EnvFactory(spec.env), seeds, spec.env.workers)
            explorer = Explorer(spec.agent, spaces.action, count, prefill, derive_seed(spec.seed, "explore"))
            self.collector = Collector(pool, spaces, agent, explorer, log, self.scores, record, self.clock)

    def advance(self, until: int, pause: Pause = lambda _: False) -> None:
        """Go on to the end of the round, to step `until`, or until `pause`, whichever comes first."""
        start = self.step
        if start % self._round_steps:
            self._collect(until, pause)
            return
        block = self._load()
        if self.spec.train.overlap:
            self._begin_round()
            self._overlap.run(lambda: self._learn(block, start), lambda: self._collect(until, pause))
            self._reprioritize(block)
        else:
            self._learn(block, start)
            self._reprioritize(block)
            self._begin_round()
            self._collect(until, pause)

    def _begin_round(self) -> None:
        mark, step, target = time.perf_counter(), self.step, self.spec.agent.target
        if self.agent.updates:
            self.agent.refresh_actor()
            if target.kind == "hard" and step % target.period < self._round_steps:
                self.agent.copy_to_target()
        mark = self.clock.charge("update", mark)
        self.prefetcher.draw(self._updates_due(step + self._round_steps) - self._updates_due(step), step)
        self.clock.charge("sampling", mark)

    def _updates_due(self, step: int) -> int:
        return int(max(0, step - self.prefill) / self.spec.train.steps_per_update)

    def _learn(self, block: Block, step: int) -> None:
        mark = time.perf_counter()
        self._errors = self.learner.learn(block, step) if block.batches else None
        self.clock.charge("update", mark)

    def _reprioritize(self, block: Block) -> None:
        if self.prefetcher.priorities and self._errors is not None:
            errors = to_array(self._errors)
            require_finite(bool(np.isfinite(errors).all()))
            self.prefetcher.priorities.update(block.steps.ravel(), errors)

    def _collect(self, until: int, pause: Pause) -> None:
        round_end = self.step - self.step % self._round_steps + self._round_steps
        if self.step % self._round_steps == 0:
            mark = time.perf_counter()
            self.prefetcher.read_ahead()
            self.clock.charge("sampling", mark)
        while True:
            ended = self.collector.step(self.step, self._load_while_waiting) if self.collector else False
            self.step += self.spec.env.count
            if self.step == round_end:
                self._load()
                return
            if self.step >= until or pause(ended):
                return

    def _load_while_waiting(self) -> None:
        """Spread the loading over the round's waits for its workers. Without workers, the disk gets the time."""
        if self.spec.env.workers:
            self._load((self.step % self._round_steps + self.spec.env.count) / self._round_steps)

    def _load(self, share: float = 1.0) -> Block:
        mark = time.perf_counter()
        block = self.prefetcher.load(share)
        self.clock.charge("sampling", mark)
        return block

    def state(self) -> dict[str, Any]:
        # Only within an overlapped round does the actor hold weights that exist nowhere else.
        lagging = self.spec.train.overlap and self.step % self._round_steps > 0
        return {
            "step": self.step,
            "prefill": self.prefill,
            "clock": self.clock.state(),
            "scores": self.scores.state(),
            "agent": self.agent.state(with_actor=lagging),
            "learner": self.learner.state(),
            "feeder": self.prefetcher.state(),
            "collector": self.collector and self.collector.state(),
        }

    def start(self, state: dict[str, Any] | None = None) -> None:
        """Start the first episodes, or go back to `state`."""
        if state is None:
            if self.collector:
                self.collector.start()
            return
        self.step = state["step"]
        self.scores.load_state(state["scores"])
        self.agent.load_state(state["agent"])
        self.learner.load_state(state["learner"])
        self.prefetcher.load_state(state["feeder"])
        if self.collector:
            self.collector.load_state(state["collector"])
        self.clock.load_state(state["clock"])

    def close(self) -> None:
        self._overlap.close()
        if self.collector:
            self.collector.pool.close()
        self.log.close()
