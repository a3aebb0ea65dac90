"""Looking ahead within an episode of the log."""

import numpy as np

from dqn_core.replay.log import LAST, ReplayLog


def next_values(log: ReplayLog, name: str, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """One part of the observations that these rows led to. None may be the newest row of an unfinished episode."""
    episodes = log.columns["episode"]
    following = np.minimum(rows + 1, np.array(episodes.lengths)[streams] - 1)
    own = episodes.read(streams, rows)
    values = log.columns[name].read(streams, following)
    if (ended := (following == rows) | (episodes.read(streams, following) != own)).any():
        values[ended] = log.columns[LAST + name].read(streams[ended], own[ended])
    return values


def last_rows(log: ReplayLog, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each row, the last one of its episode whose next observation is stored by now."""
    episodes = log.columns["episode"]
    own, lengths = episodes.read(streams, rows), np.array(episodes.lengths)[streams]
    limit = lengths - 1 - (own == np.array(log.episodes)[streams])

    def is_within(tried: np.ndarray) -> np.ndarray:
        within: np.ndarray = (tried <= limit) & (episodes.read(streams, np.minimum(tried, limit)) == own)
        return within

    stride = 1  # doubled past every episode's end and then halved, so that the reads stay near the rows
    while is_within(rows + stride).any():
        stride *= 2
    while stride := stride // 2:
        rows = rows + stride * is_within(rows + stride)
    return rows
