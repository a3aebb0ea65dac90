"""What a log's times or step numbers show: where it starts again, where samples are missing, and its rate."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dqn_core.datasets.blocks import FIRST, GAP, SKIPPED, Locator, with_following, with_previous
from dqn_core.datasets.table import Block, rows_of

_INTERVAL, _EARLIER = "interval", "earlier_interval"  # the last two intervals before a row; NaN at a start
_RATE_TOLERANCE = 0.02
_WINDOW_TOLERANCE = 0.05
_WINDOW = range(8, 256)  # intervals of one episode, whose rate is judged on its own
_ROWS_THAT_SHOW_A_PERIOD = 64


@dataclass(frozen=True)
class LogClock:
    """A column that advances from row to row. Its `role` is `time` or `step`."""

    role: str
    key: str
    """Where the spec maps the columns."""
    period: float | None
    """The advance from row to row. If it is unknown, and the first rows are evenly spaced, they show it."""
    is_dates: bool = False

    def follow(self, blocks: Iterable[Block], locator: Locator) -> Iterator[Block]:
        """Set `FIRST` where the clock starts again, and `GAP` where a row is not the sample after the one before."""
        period, blocks = self.period, iter(blocks)
        if period is None:
            period, blocks = self._estimate_period(blocks)
        rate = _RateCheck(self, locator) if self.period else None
        for block, following in with_following(self._with_intervals(blocks, period, locator)):
            interval, earlier = block.pop(_INTERVAL), block.pop(_EARLIER)
            if period:
                steps, later = interval / period, np.where(following[FIRST], np.nan, following[_INTERVAL])
                # A late sample makes one interval long and the next short, so together they are two periods.
                is_regular = np.abs(steps - 1) < 0.499
                for beside in (earlier / period, later / period):
                    is_regular |= (steps > 0) & (beside > 0) & (np.abs(steps + beside - 2) < 0.499)
                gap = ~is_regular & ~block[FIRST]
                if rate:
                    rate.add(block, steps, is_regular)
                missing = np.where(steps < 0, -1, np.nan_to_num(steps).round().clip(1, 1e15) - 1).astype(np.int64)
                block |= {GAP: block[GAP] | gap, SKIPPED: np.where(gap, missing, block[SKIPPED])}
            yield block
        if rate:
            rate.finish()

    def _with_intervals(self, blocks: Iterable[Block], period: float | None, locator: Locator) -> Iterator[Block]:
        origin, last = None, math.nan
        for block, previous in with_previous(blocks):
            now, before = block[self.role], previous[self.role]
            origin = now[0] if origin is None else origin
            first = block[FIRST]
            if "episode" not in block:
                first = first | ((now < before) & (now <= origin + (period or 0) / 2))
            # Dates, and seconds since 1970, may be too coarse to tell one step from the next.
            falls = (now < before if self.is_dates or origin >= 1e9 else now <= before) & ~first
            if not period and falls.any():
                index = int(falls.argmax())
                problem = (
                    f"goes from {before[index]:.10g} to {now[index]:.10g}, so it may not follow the row before. Sort "
                    f"the rows, or begin another episode there. To take them as they are, set {self.key}.time to null"
                )
                locator.refuse(block, index, self.role, problem)
            interval = np.where(first, np.nan, now - before)
            yield block | {FIRST: first, _INTERVAL: interval, _EARLIER: np.append(last, interval[:-1])}
            last = interval[-1]

    def _estimate_period(self, blocks: Iterator[Block]) -> tuple[float | None, Iterator[Block]]:
        """The period, if most of the first intervals agree on one, and the blocks again."""
        head: list[Block] = []
        times = np.empty(0)
        for block in blocks:
            head.append(block)
            if len(times := np.append(times, block[self.role])) >= _ROWS_THAT_SHOW_A_PERIOD:
                break
        intervals = np.diff(times[:_ROWS_THAT_SHOW_A_PERIOD])
        intervals, period = intervals[intervals >= 0], None
        if len(intervals) >= 4:
            usual = float(np.median(intervals))
            period = usual if np.mean(np.abs(intervals - usual) < usual / 4) >= 0.75 else None
        return period, itertools.chain(head, blocks)


class _Intervals:
    """Running statistics of the intervals from the row `start` on, measured in periods."""

    def __init__(self, start: Block) -> None:
        self.start = start
        self.count = self._regular = 0
        self._sum = self._squares = 0.0
        self._first: list[float] = []

    def add(self, steps: np.ndarray, is_regular: np.ndarray) -> None:
        errors = steps[is_regular] - 1
        self.count, self._regular = self.count + len(steps), self._regular + len(errors)
        self._sum, self._squares = self._sum + float(errors.sum()), self._squares + float(errors @ errors)
        self._first += steps[: _WINDOW.stop - len(self._first)].tolist()

    def wrong_interval(self, tolerance: float, standard_errors: float) -> float | None:
        """The usual interval, if it is further from a period than the tolerance and the jitter explain."""
        if 2 * self._regular < self.count:
            return float(np.median(self._first))
        if not self._regular:
            return None
        mean = self._sum / self._regular
        jitter = math.sqrt(max(self._squares / self._regular - mean**2, 0) / self._regular)
        return 1 + mean if abs(mean) > tolerance + standard_errors * jitter else None


class _RateCheck:
    """Refuses a log whose rows are not a period apart: on the whole, or in any stretch of an episode."""

    def __init__(self, clock: LogClock, locator: Locator) -> None:
        self._clock, self._locator = clock, locator
        self._whole, self._window = _Intervals({}), _Intervals({})

    def add(self, block: Block, steps: np.ndarray, is_regular: np.ndarray) -> None:
        for start, stop in itertools.pairwise([0, *np.flatnonzero(block[FIRST]).tolist(), len(steps)]):
            if start < stop and block[FIRST][start]:
                self._close_window()
                start += 1
            while start < stop:
                rows = slice(start, min(stop, start + _WINDOW.stop - self._window.count))
                for intervals in (self._whole, self._window):
                    intervals.start = intervals.start or rows_of(block, np.array([start]))
                    intervals.add(steps[rows], is_regular[rows])
                if self._window.count == _WINDOW.stop:
                    self._close_window()
                start = rows.stop

    def finish(self) -> None:
        self._close_window()
        self._check(self._whole, _RATE_TOLERANCE, 3)

    def _close_window(self) -> None:
        if self._window.count >= _WINDOW.start:
            self._check(self._window, _WINDOW_TOLERANCE, 4)
        self._window = _Intervals({})

    def _check(self, intervals: _Intervals, tolerance: float, standard_errors: float) -> None:
        if (step := intervals.wrong_interval(tolerance, standard_errors)) is None:
            return
        clock, period = self._clock, self._clock.period or 1
        if clock.role == "step":
            cause = f"begins rows that are {step:.4g} steps apart, not 1. Log every step"
        else:
            cause = f"begins rows that are {step * period:.4g} s apart, but env.plant.sample_time is {period:g} s. "
            cause += "Resample the log, or change sample_time"
            if not 0.1 < step < 10:
                cause += ". If its times are not seconds, name their unit, as 'time [ms]' or 'time [d]'"
        ending = f". To take the rows as they are, set {clock.key}.{clock.role} to null"
        self._locator.refuse(intervals.start, 0, clock.role, cause + ending)
