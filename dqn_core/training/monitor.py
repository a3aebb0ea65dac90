"""Turning what the training loop does into metrics and warnings."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dqn_core.diagnostics.watches import MemoryWatch, ValueWatch, total_memory_mb, training_memory_mb
from dqn_core.training.collector import EndedEpisode
from dqn_core.training.scores import Scores
from dqn_core.training.trainer import Trainer

Record = Callable[[int, Mapping[str, float]], object]
"""Takes a step and the metrics that belong to it."""

_SUMMARY_SHARE = 1000
_MEMORY_SECONDS = 0.25
_MEMORY_SHARE = 1 / 200  # of the run's time. Counting shared pages once takes some 20 ms


@dataclass(frozen=True)
class Progress:
    """What a progress bar shows."""

    stage: str
    step: int
    total: int | None
    steps_per_s: float | None
    average_return: float | None
    rss_mb: float


class _MemoryGauge:
    """Repeats the last result of `measure` for long enough that measuring does not slow training."""

    def __init__(self, measure: Callable[[], float]) -> None:
        self._measure, self._megabytes, self._due = measure, 0.0, -math.inf

    def read(self) -> float:
        if time.monotonic() >= self._due:
            began = time.thread_time()
            self._megabytes = self._measure()
            self._due = time.monotonic() + max(_MEMORY_SECONDS, (time.thread_time() - began) / _MEMORY_SHARE)
        return self._megabytes


class Monitor:
    def __init__(self, trainer: Trainer, scores: Scores, record: Record, artifacts: Path) -> None:
        self._trainer = trainer
        self._scores = scores
        self._record = record
        self._artifacts = artifacts
        self._memory = MemoryWatch()
        # Hindsight hands out rewards that replay may never have seen.
        bonus = None if trainer.spec.replay.hindsight else getattr(trainer.algorithm, "reward_bonus", None)
        self._values = ValueWatch(trainer.spec.agent, bonus)
        self._period = trainer.spec.log_every
        self._logged = trainer.step // self._period
        self._timed_from: tuple[int, float] | None = None
        self._speed: float | None = None
        self._total_memory, self._training_memory = _MemoryGauge(total_memory_mb), _MemoryGauge(training_memory_mb)

    def start_timing(self) -> None:
        """Time the speed from the first call on. Until training begins, the clock has not booked what led up to it."""
        self._timed_from = self._timed_from or (self._trainer.step, self._training_seconds())

    def log_episodes(self, episodes: Sequence[EndedEpisode], of_the_phase: Scores) -> None:
        """Score and record the episodes that one step ended.

        A point is the mean of all that ended at its step. On a plant, which can play millions, it is the mean of at
        least a thousandth of those so far.
        """
        for number, episode in enumerate(episodes):
            for scores in (self._scores, of_the_phase):
                scores.add_episode(episode.total_reward, episode.length, with_previous=number > 0)
            own = {"return": episode.total_reward, "length": episode.length}
            own |= {} if math.isnan(episode.first_value) else {"q0": episode.first_value}  # NaN without a critic
            count = self._scores.add_to_summary(own | dict(episode.logged))
            is_due = not self._trainer.spec.env.plant or count >= self._scores.episodes // _SUMMARY_SHARE
            if is_due and (number + 1 == len(episodes) or episodes[number + 1].step != episode.step):
                metrics = {"return_avg": self._scores.average_return or 0.0} | self._scores.take_summary()
                self._record(episode.step, {f"episode/{key}": value for key, value in metrics.items()})

    def log_if_due(self) -> None:
        """Record a point for each multiple of `train.log_every` that has passed, wherever the round was paused."""
        trainer = self._trainer
        if diagnostics := trainer.learner.take_layer_stats():
            at, stats = diagnostics
            self._record(at, stats.metrics())
            stats.draw(self._artifacts / "diagnostics" / f"histograms-{at:09d}.png", at)
        if trainer.step // self._period == self._logged:
            return
        assert self._timed_from
        step, seconds = trainer.step, self._training_seconds()
        self._speed = (step - self._timed_from[0]) / max(seconds - self._timed_from[1], 1e-9)
        self._timed_from = (step, seconds)
        agent, averages = trainer.spec.agent, trainer.learner.take_averages()
        metrics = {
            "perf/steps_per_s": self._speed,
            "system/rss_mb": self._total_memory.read(),
            "replay/bytes": trainer.log.disk_bytes,
        }
        for number in range(self._logged + 1, step // self._period + 1):
            at = number * self._period
            training = {"n_step": agent.n_step_at(at), **averages} if agent.n_step_varies else {**averages}
            training |= trainer.algorithm.metrics(at) if trainer.collector else {}
            self._record(at, {f"train/{name}": value for name, value in training.items()} | metrics)
        self._logged = step // self._period
        if trainer.learner.updates:
            # Caches and priorities fill up to a known bound, which is no leak.
            bounded = trainer.log.cached_bytes + trainer.experience.bounded_bytes()
            self._memory.add(step, self._training_memory.read() - bounded / 2**20)
        if "q_mean" in averages:
            self._values.add(averages["q_mean"], trainer.log.reward_range, trainer.network.preprocess.reward_unit)

    def progress(self, stage: str, total: int | None) -> Progress:
        trainer = self._trainer
        average = self._scores.average_return
        return Progress(stage, trainer.step, total, self._speed, average, self._total_memory.read())

    def _training_seconds(self) -> float:
        clock = self._trainer.clock
        return clock.seconds - sum(clock.parts[part] for part in ("stages", "end_stages", "orchestration", "shutdown"))
