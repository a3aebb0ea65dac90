"""Warnings, in words, for the faults that would otherwise stay silent: leaks and runaway values."""

import ctypes
import functools
import logging
import platform
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import psutil

from dqn_core.spec.agent import AgentSpec

logger = logging.getLogger(__name__)

_MAX_SAMPLES = 512
_LEAK_MB = 100
_SERVICES = ("dqn_tasks.", "dqnflow.")  # the modules that those processes run


class Resident(NamedTuple):
    """A run's resident memory, in MiB."""

    total: float
    """The memory of this process and of all that it started."""
    training: float
    """The total without the MLflow tracker and Prefect's server, which grow for a while after they start."""


def is_service(process: psutil.Process) -> bool:
    """Whether a process is MLflow's tracker, Prefect's server, or that of a stage."""
    return any(word.startswith(_SERVICES) for word in process.cmdline())


def resident() -> Resident:
    process = psutil.Process()
    total = training = process.memory_info().rss
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            size = child.memory_info().rss
            total += size
            training += 0 if is_service(child) else size
    return Resident(total / 2**20, training / 2**20)


def release_freed_memory() -> None:
    """Give freed memory back. A checkpoint's buffers leave holes in glibc's heap, which add up over a run."""
    if trim := _malloc_trim():
        trim(0)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


class MemoryWatch:
    """Warns when memory has risen through every quarter of the run so far, and again whenever that doubles.

    Each quarter counts by its lowest sample, so a passing peak, or a single step up, is no leak.
    """

    def __init__(self) -> None:
        self._samples: list[tuple[int, float]] = []
        self._spacing = 1
        self._seen = 0
        self._threshold: float = _LEAK_MB

    def add(self, step: int, megabytes: float) -> None:
        self._seen += 1
        if self._seen % self._spacing:
            return
        self._samples.append((step, megabytes))
        if len(self._samples) > _MAX_SAMPLES:
            self._samples, self._spacing = self._samples[::2], self._spacing * 2
        size = len(self._samples) // 5  # the first fifth is warm-up
        if size < 2:
            return
        recent = self._samples[-4 * size :]
        floors = [min(mb for _, mb in recent[start : start + size]) for start in range(0, 4 * size, size)]
        growth = floors[-1] - floors[0]
        if growth > self._threshold and all(after - before > growth / 6 for before, after in pairwise(floors)):
            self._threshold = 2 * growth
            logger.warning(
                "Memory keeps growing: up %.0f MB since step %s. Replay does not cause this; a simulator or "
                "a stage that leaks does. `dqnflow check-env` tests the simulator, and stopping and resuming "
                "frees the memory.",
                growth,
                f"{recent[0][0]:,}",
            )


class ValueWatch:
    """Warns once when the mean Q value passes what any sequence of the rewards seen so far could earn."""

    def __init__(self, spec: AgentSpec, bonus: tuple[float, float] | None) -> None:
        """Watch an agent whose algorithm adds at most `bonus` to each reward. With None, no value is too large."""
        self._spec = spec
        self._bonus = bonus
        self._warned = False

    def add(self, q_mean: float, reward_range: tuple[float, float]) -> None:
        spec = self._spec
        if not self._warned and spec.loss == "c51":
            edge = 0.01 * (spec.v_max - spec.v_min)
            if not spec.v_min + edge < q_mean < spec.v_max - edge:
                self._warned = True
                logger.warning(
                    "The Q values average %.4g, at the edge of C51's atoms, where actions cannot be told apart. "
                    "Set agent.v_min and agent.v_max to cover the discounted returns.",
                    q_mean,
                )
        if self._warned or spec.gamma == 1 or self._bonus is None:
            return
        if spec.clip_rewards:
            reward_range = (max(reward_range[0], -1), min(reward_range[1], 1))
        low, high = (sum(pair) / (1 - spec.gamma) for pair in zip(reward_range, self._bonus, strict=True))
        margin = 1 + 0.05 * (high - low)  # a new network's outputs are not quite zero
        if not low - margin <= q_mean <= high + margin:
            self._warned = True
            logger.warning(
                "The Q values have passed what the rewards allow: they average %.4g, but rewards from %.4g to "
                "%.4g with agent.gamma %g can only add up to between %.4g and %.4g. The agent is diverging. "
                "Try a lower optimizer.lr, a slower agent.target, or agent.double.",
                q_mean,
                *reward_range,
                spec.gamma,
                low,
                high,
            )
