"""Another run's replay as a source of transitions."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dqn_core.datasets.blocks import ENDS
from dqn_core.datasets.table import NEXT, Block
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import CorruptError, InputError
from dqn_core.replay.log import LAST, ReplayLog
from dqn_core.runs.run import Run

_BLOCK_BYTES = 4 << 20
_ACTION_ROWS = 1 << 15


class RunReplay:
    """The transitions that a run's replay held at its last checkpoint."""

    def __init__(self, run: Run, key: str) -> None:
        checkpoint = run.checkpoints.latest()
        self._run, self._key = run, key
        self.spaces = Spaces.from_json(run.record()["spaces"])
        self._rows: list[range] = []  # of each stream
        if checkpoint:
            self._state = checkpoint.manifest["replay"]
            with self._open() as log:
                self._rows = [_complete_rows(log, stream) for stream in range(log.streams) if log.rows]
        if not any(self._rows):
            raise InputError(f"{self._key}: run '{run.name}' has stored no transitions.")

    def check(self, spaces: Spaces) -> int:
        if spaces.masked and not self.spaces.masked:
            raise InputError(f"{self._key}: run '{self._run.name}' stored no masks, which env.action_mask needs.")
        theirs = replace(self.spaces, masked=spaces.masked)
        if (theirs.fields, theirs.action) != (spaces.fields, spaces.action):
            raise InputError(
                f"{self._key}: run '{self._run.name}' has the spaces {self.spaces.observation} and "
                f"{self.spaces.action}, but this spec has {spaces.observation} and {spaces.action}."
            )
        return self.count(spaces)

    def count(self, spaces: Spaces) -> int:
        return sum(map(len, self._rows))

    def actions(self) -> set[tuple[int, ...]]:
        """The discrete actions that were taken, each as its elements."""
        taken: set[tuple[int, ...]] = set()
        with self._open() as log:
            for stream, at in _row_blocks(self._rows if self.spaces.discrete else [], _ACTION_ROWS):
                actions = log.columns["action"].read(np.full_like(at, stream), at)
                taken.update(map(tuple, actions.reshape(len(at), -1).tolist()))
        return taken

    def newest(self, count: int, spaces: Spaces) -> Iterator[Block]:
        """The newest `count` transitions, one stream after another."""
        block = max(1, _BLOCK_BYTES // sum(field.nbytes for field in self.spaces.fields.values()))
        for problem in ReplayLog.problems(self._run.replay_path, self._state):
            raise CorruptError(f"{self._key}: {problem}")
        kept, excess = list(self._rows), self.count(spaces) - count
        for done, stream in enumerate(sorted(range(len(kept)), key=lambda stream: len(kept[stream]))):
            dropped = min(excess // (len(kept) - done), len(kept[stream]))
            kept[stream], excess = kept[stream][dropped:], excess - dropped
        with self._open() as log:
            for stream, at in _row_blocks(kept, block):
                yield _transitions(log, stream, at, kept[stream].stop)

    def _open(self) -> ReplayLog:
        return ReplayLog.open(self._run.replay_path, self._state, cache_bytes=0)


def _complete_rows(log: ReplayLog, stream: int) -> range:
    """A stream's rows, without the newest step of an unfinished episode, which has no next observation yet."""
    length = log.columns["episode"].lengths[stream]  # a vector simulator leaves some streams longer than others
    newest = log.columns["episode"].read(np.array([stream]), np.array([length - 1]))
    stop = min(log.rows, length - int(newest[0] == log.episodes[stream]))
    return range(-((stream - log.window.start) // log.streams), stop)


def _row_blocks(streams: list[range], size: int) -> Iterator[tuple[int, np.ndarray]]:
    for stream, rows in enumerate(streams):
        for start in rows[::size]:
            yield stream, np.arange(start, min(start + size, rows.stop))


def _transitions(log: ReplayLog, stream: int, rows: np.ndarray, stop: int) -> Block:
    def read(name: str, at: np.ndarray) -> np.ndarray:
        return log.columns[name].read(np.full_like(at, stream), at)

    following = np.minimum(rows + 1, log.columns["episode"].lengths[stream] - 1)
    episodes = read("episode", rows).astype(np.int64)
    ended = (read("episode", following) != episodes) | (following == rows)
    block = {name: read(name, rows) for name in (*log.observation_names, "action", "reward")}
    for name in log.observation_names:
        block[NEXT + name] = read(name, following)
        block[NEXT + name][ended] = read(LAST + name, episodes[ended])
    return block | {"terminated": read("outcome", rows), ENDS: ended | (rows == stop - 1)}
