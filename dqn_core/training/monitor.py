"""The metrics that are logged by the clock of steps, not by episodes or stages."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

from dqn_core.diagnostics.watches import MemoryWatch, Resident, ValueWatch, resident
from dqn_core.training.collector import Record
from dqn_core.training.trainer import Trainer

_MEMORY_SECONDS = 0.25  # listing child processes takes a millisecond or two


@dataclass(frozen=True)
class Progress:
    """What a progress bar shows."""

    stage: str
    step: int
    total: int | None
    steps_per_s: float | None
    average_return: float | None
    rss_mb: float


class Monitor:
    def __init__(self, trainer: Trainer, record: Record, artifacts: Path) -> None:
        self._trainer = trainer
        self._record = record
        self._artifacts = artifacts
        self._memory = MemoryWatch()
        self._values = ValueWatch(trainer.spec.agent)
        self._period = trainer.spec.log_every
        self._logged = trainer.step // self._period
        self._timed_from = (trainer.step, self._training_seconds())
        self._speed: float | None = None
        self._rss = (-math.inf, Resident(0, 0))

    def log_if_due(self) -> None:
        """Points are labelled with multiples of `train.log_every`, wherever the round was paused."""
        trainer = self._trainer
        if trainer.learner.diagnosis:
            (at, diagnosis), trainer.learner.diagnosis = trainer.learner.diagnosis, None
            self._record(at, diagnosis.metrics())
            diagnosis.draw(self._artifacts / "diagnostics" / f"histograms-{at:09d}.png", at)
        if trainer.step // self._period == self._logged:
            return
        step, seconds = trainer.step, self._training_seconds()
        self._speed = (step - self._timed_from[0]) / max(seconds - self._timed_from[1], 1e-9)
        self._timed_from = (step, seconds)
        rss = self._resident()
        metrics = {
            **trainer.learner.take_averages(),
            "perf/steps_per_s": self._speed,
            "system/rss_mb": rss.total,
            "replay/bytes": trainer.log.disk_bytes,
        }
        for number in range(self._logged + 1, step // self._period + 1):
            at = number * self._period
            self._record(at, metrics | (trainer.collector.explorer.metrics(at) if trainer.collector else {}))
        self._logged = step // self._period
        if trainer.agent.updates:
            # Caches and priorities fill up to a known bound, which is no leak.
            priorities = trainer.prefetcher.priorities
            bounded = trainer.log.cached_bytes + (priorities.BYTES_PER_STEP * len(trainer.log) if priorities else 0)
            self._memory.add(step, rss.training - bounded / 2**20)
            self._values.add(metrics["train/q_mean"], trainer.log.reward_range)

    def log_time_split(self) -> None:
        clock = self._trainer.clock
        parts = {**clock.parts, "total": clock.seconds}
        self._record(self._trainer.step, {f"time/{part}_s": seconds for part, seconds in parts.items()})

    def progress(self, stage: str) -> Progress:
        trainer = self._trainer
        total, average = trainer.spec.stop.steps, trainer.scores.average_return
        return Progress(stage, trainer.step, total, self._speed, average, self._resident().total)

    def _training_seconds(self) -> float:
        clock = self._trainer.clock
        return clock.seconds - clock.parts["stages"] - clock.parts["orchestration"]

    def _resident(self) -> Resident:
        if (now := time.monotonic()) - self._rss[0] > _MEMORY_SECONDS:
            self._rss = (now, resident())
        return self._rss[1]
