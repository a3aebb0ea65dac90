"""Keeping a sensor's glitches out of the running statistics, which one wild value would flatten for good."""

import logging

import numpy as np

from dqn_core.networks.preprocess import UNBOUNDED
from dqn_core.networks.running import RunningStatistics
from dqn_core.replay import ReplayLog

logger = logging.getLogger(__name__)

_RECENT_STEPS, _RECENT_BYTES = 1024, 4 << 20
_RARE_SHARE, _RARE_COUNT = 0.02, 3
"""Values that come more often than both of these among the recent steps are a signal, however large."""
_WILD_SPREADS, _SMALLEST_WILD_STEP = 1e3, 100.0
_HUGE = 1e9
_WILD_RETURNS, _DROWNING_RETURNS = 1e6, 1e4


class GlitchFilter:
    """Reads steps from the log, with harmless values in the place of wild ones. It warns once of each column.

    A verdict rests on the statistics and the log alone, so a resumed run comes to the same.
    """

    def __init__(self, log: ReplayLog) -> None:
        self._log = log
        self._warned: set[str] = set()

    def observations(
        self, name: str, streams: np.ndarray, rows: np.ndarray, statistics: RunningStatistics
    ) -> np.ndarray:
        """One part's values. An element is wild if it is rare, and a thousand spreads from the recent ones."""
        stored = self._log.columns[name].read(streams, rows)
        values, (mean, std) = stored.astype(np.float64), statistics.moments()
        if (np.abs(values - mean) <= np.maximum(_WILD_SPREADS * std, _SMALLEST_WILD_STEP)).all():
            return stored
        recent = self._recent(name, streams, rows)
        recent = np.where(np.abs(recent) < UNBOUNDED, recent, mean)
        centre, rare = np.median(recent, 0), max(int(_RARE_SHARE * len(recent)), _RARE_COUNT)
        distances = np.sort(np.abs(recent - centre), 0)
        spread = np.maximum(std, distances[-1 - rare if len(recent) > 2 * rare else -1])
        # An element that has stood still so far has no scale to judge its first move by.
        limit = np.where(spread > 0, np.maximum(_WILD_SPREADS * spread, _SMALLEST_WILD_STEP), _HUGE)
        is_wild = (np.abs(values - centre) > limit) | (np.abs(values) >= UNBOUNDED)
        if is_wild.any():
            effect = "The running statistics leave such values out, and the network sees them clipped."
            self._warn(name, values, is_wild, streams, rows, effect)
        return np.where(is_wild, centre, values)

    def rewards(self, streams: np.ndarray, rows: np.ndarray, peak: float) -> np.ndarray:
        """The rewards, where `peak` is the largest return so far. A rare prize is no glitch, so few count as wild."""
        rewards = self._log.columns["reward"].read(streams, rows)
        sizes = np.abs(rewards.astype(np.float64))
        if sizes.max() <= _DROWNING_RETURNS * max(peak, 1):
            return rewards
        usual = max(peak, float(np.median(np.abs(self._recent("reward", streams, rows)))))
        if (is_wild := sizes > max(_WILD_RETURNS * usual, _HUGE)).any():
            effect = "The learner sees such rewards as no larger than the largest return. Scores keep them."
            self._warn("reward", rewards, is_wild, streams, rows, effect)
        elif usual and (is_drowning := sizes > _DROWNING_RETURNS * max(usual, 1)).any():
            effect = "Beside it, the learner sees the others as nearly 0. If it is a glitch, limit it in the simulator."
            self._warn("reward", rewards, is_drowning, streams, rows, effect)
        return np.where(is_wild, 0, rewards)

    def _recent(self, name: str, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A column's values at these steps and at some before them."""
        log, column = self._log, self._log.columns[name]
        stop = int(rows[-1] * log.streams + streams[-1]) + 1
        count = max(len(rows), min(_RECENT_STEPS, _RECENT_BYTES // column.layout.field.nbytes))
        rows, streams = np.divmod(np.arange(max(stop - count, log.window.start), stop), log.streams)
        return column.read(streams, rows).astype(np.float64)

    def _warn(
        self, name: str, values: np.ndarray, marked: np.ndarray, streams: np.ndarray, rows: np.ndarray, effect: str
    ) -> None:
        if name not in self._warned:
            self._warned.add(name)
            place = tuple(np.argwhere(marked)[0].tolist())
            element = f"{name}{list(place[1:]) or ''}"
            step = f"{rows[place[0]] * self._log.streams + streams[place[0]]:,}"
            logger.warning(
                "%s is %.4g at replay's step %s, far from all others. %s", element, values[place], step, effect
            )
