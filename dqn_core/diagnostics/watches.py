"""Warnings, in words, for the faults that would otherwise stay silent: leaks and runaway values."""

import ctypes
import functools
import logging
import os
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise

import psutil

from dqn_core.diagnostics.curve import EvenSample
from dqn_core.spec.agent import AgentSpec

logger = logging.getLogger(__name__)

_MAX_SAMPLES = 512
_LEAK_MB = 100
_SERVICES = ("dqn_tasks.", "dqnflow.")  # the modules that those processes run
_FORKED_SERVICES = ("tracker_process", "prefect_process", "fork_server", "stage_pool")  # a fork shows only its name


def is_service(process: psutil.Process) -> bool:
    """Whether a process is MLflow's tracker, Prefect's server, or that of a stage."""
    return process.name() in _FORKED_SERVICES or any(word.startswith(_SERVICES) for word in process.cmdline())


def total_memory_mb() -> float:
    """The RAM of this process and all that it started. On Linux, a page that several of them share counts once."""
    return _sum_mb(lambda each: each.memory_full_info().pss if sys.platform == "linux" else each.memory_info().rss)


def training_memory_mb() -> float:
    """The resident size of this process and its simulators. Unlike their share, it does not move with the services."""
    return _sum_mb(lambda each: 0 if each.pid != os.getpid() and is_service(each) else each.memory_info().rss)


def _sum_mb(size_of: Callable[[psutil.Process], int]) -> float:
    total = 0
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += size_of(process)
    return total / 2**20


def release_freed_memory() -> None:
    """Give freed memory back. A checkpoint's buffers leave holes in glibc's heap, which add up over a run."""
    if trim := _malloc_trim():
        trim(0)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    return ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


def memory_growth(samples: Sequence[float], min_share: float) -> tuple[float, bool]:
    """How far memory rose after the first fifth, which is warm-up, and whether each fifth added `min_share` of that.

    Each fifth counts by its lowest sample, so a passing peak, a single step up, or a cache that fills once is no leak.
    """
    if not (size := len(samples) // 5):
        return 0.0, False
    floors = [min(samples[start : start + size]) for start in range(len(samples) - 4 * size, len(samples), size)]
    growth = floors[-1] - floors[0]
    return max(growth, 0.0), all(after - before > growth * min_share for before, after in pairwise(floors))


class MemoryWatch:
    """Warns when memory has risen steadily through the run so far, and again whenever that growth doubles."""

    def __init__(self) -> None:
        self._sample = EvenSample(_MAX_SAMPLES)
        self._threshold: float = _LEAK_MB

    def add(self, step: int, megabytes: float) -> None:
        self._sample.add(step, megabytes)
        points = self._sample.points
        growth, is_steady = memory_growth([mb for _, mb in points], 1 / 6)
        if len(points) >= 10 and is_steady and growth > self._threshold:
            self._threshold = 2 * growth
            logger.warning(
                "Memory keeps growing: up %.0f MB since step %s. Replay does not cause this; a simulator or "
                "a stage that leaks does. `dqnflow check-env` tests the simulator, and stopping and resuming "
                "frees the memory.",
                growth,
                f"{points[len(points) // 5][0]:,}",
            )


class ValueWatch:
    """Warns once when the mean Q value passes what any sequence of the rewards seen so far could earn."""

    def __init__(self, spec: AgentSpec, bonus: tuple[float, float] | None) -> None:
        """Watch an agent whose algorithm adds at most `bonus` to each reward. With None, no value is too large."""
        self._spec = spec
        self._bonus = bonus
        self._warned = False

    def add(self, q_mean: float, reward_range: tuple[float, float], reward_unit: float = 1.0) -> None:
        """`reward_unit` is the reward that the learner sees as 1."""
        spec = self._spec
        if not self._warned and spec.loss == "c51":
            edge = 0.01 * (spec.v_max - spec.v_min)
            if not spec.v_min + edge < q_mean / reward_unit < spec.v_max - edge:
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
        low, high = (
            (reward + bonus * reward_unit) / (1 - spec.gamma)
            for reward, bonus in zip(reward_range, self._bonus, strict=True)
        )
        margin = reward_unit + 0.05 * (high - low)  # a new network's outputs are not quite zero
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
