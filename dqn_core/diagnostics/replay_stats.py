"""Counting the rewards, actions and episode ends in a replay log's window, a block at a time."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from gymnasium.spaces import Box

from dqn_core.envs.spaces import Space
from dqn_core.replay import Outcome, ReplayLog
from dqn_core.runs.documents import Json

BINS = 10

BLOCK_BYTES = 1 << 20
_MAX_DISTINCT_REWARDS = 20


def replay_stats(log: ReplayLog, actions: Space) -> Json:
    """Count the rewards, actions and episode ends of a log, which must hold at least one step."""
    return {
        "steps": len(log),
        "rewards": _rewards(log),
        "actions": _box_actions(log, actions) if isinstance(actions, Box) else _discrete_actions(log),
        "episode_ends": _ends(log),
    }


def _blocks(log: ReplayLog, name: str) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the streams, rows and values of a column, a block at a time."""
    column, window = log.columns[name], log.window
    size = max(1, BLOCK_BYTES // max(column.layout.field.nbytes, 8))
    for start in window[::size]:
        rows, streams = np.divmod(np.arange(start, min(start + size, window.stop)), log.streams)
        yield streams, rows, column.read(streams, rows)


def _rewards(log: ReplayLog) -> Json:
    """Count each reward if there are few different ones, and otherwise make a histogram."""
    counts: Counter[float] = Counter()
    low, high, total = np.inf, -np.inf, 0.0
    for *_, values in _blocks(log, "reward"):
        low, high = min(low, float(values.min())), max(high, float(values.max()))
        total += float(values.sum(dtype=np.float64))
        if len(counts) <= _MAX_DISTINCT_REWARDS:
            counts.update(values.tolist())
    found = {"min": low, "mean": total / len(log), "max": high}
    if len(counts) <= _MAX_DISTINCT_REWARDS:
        names = {value: str(np.float32(value + 0.0)).removesuffix(".0") for value in counts}  # + 0.0 unsigns −0
        return {**found, "counts": {names[value]: count for value, count in sorted(counts.items())}}
    edges = np.linspace(low, high, BINS + 1)
    histogram = np.sum([np.histogram(values, edges)[0] for *_, values in _blocks(log, "reward")], 0)
    return {**found, "edges": edges.tolist(), "histogram": histogram.tolist()}


def _discrete_actions(log: ReplayLog) -> Json:
    """Count each action. One of several elements is named as in `0,2,1`."""
    counts: Counter[tuple[int, ...]] = Counter()
    for *_, values in _blocks(log, "action"):
        counts.update(map(tuple, values.reshape(len(values), -1).tolist()))
    return {"counts": {",".join(map(str, action)): count for action, count in sorted(counts.items())}}


def _box_actions(log: ReplayLog, space: Box) -> Json:
    """Describe each element of the action by its extremes, its mean, and a histogram over its declared range."""
    low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
    smallest, largest, total = high, low, np.zeros_like(low)
    histograms = np.zeros(len(low) * BINS, np.int64)
    for *_, block in _blocks(log, "action"):
        values = block.reshape(len(block), -1).astype(np.float64)
        smallest, largest, total = (
            np.minimum(smallest, values.min(0)),
            np.maximum(largest, values.max(0)),
            total + values.sum(0),
        )
        bins = ((values - low) / np.where(high > low, high - low, 1) * BINS).astype(np.int64).clip(0, BINS - 1)
        histograms += np.bincount((bins + np.arange(len(low)) * BINS).ravel(), minlength=len(histograms))
    found = {"min": smallest, "mean": total / len(log), "max": largest, "histograms": histograms.reshape(-1, BINS)}
    return {name: values.tolist() for name, values in found.items()}


def _ends(log: ReplayLog) -> Json:
    ends = dict.fromkeys(("terminated", "truncated", "lives_lost"), 0)
    episodes = log.columns["episode"]
    for streams, rows, outcomes in _blocks(log, "outcome"):
        newest = np.array(episodes.lengths)[streams] - 1
        following = episodes.read(streams, np.minimum(rows + 1, newest))
        ended = np.where(rows < newest, following, np.array(log.episodes)[streams]) != episodes.read(streams, rows)
        terminated = outcomes == Outcome.TERMINATED.value
        ends["terminated"] += int(terminated.sum())
        ends["truncated"] += int((ended & ~terminated).sum())
        ends["lives_lost"] += int((outcomes == Outcome.LIFE_LOST.value).sum())
    return ends
