"""The transitions that a new run can start from: another run's replay, or recorded data. Sources are only read."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dqn_core.control.plants.logs import loggable_names
from dqn_core.datasets.arrays import ArrayTable
from dqn_core.datasets.cells import text_sheets, workbook_sheets
from dqn_core.datasets.columns import name_test
from dqn_core.datasets.episodes import FIRST
from dqn_core.datasets.hdf5 import open_hdf5
from dqn_core.datasets.mat import MatTable
from dqn_core.datasets.minari_table import MINARI, MinariTable
from dqn_core.datasets.npz import open_npz
from dqn_core.datasets.recording import Recording
from dqn_core.datasets.sheet_table import SheetTable
from dqn_core.datasets.table import NEXT, Table
from dqn_core.envs.spaces import Observation, Spaces
from dqn_core.errors import CorruptError, InputError
from dqn_core.replay import ReplayLog
from dqn_core.replay.log import LAST
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.plant import Plant
from dqn_core.spec.recorded import ImportData

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 4 << 20
_TEXTS = (".csv", ".tsv", ".txt")
_SUFFIXES = (*_TEXTS, ".xlsx", ".npz", ".mat", ".h5", ".hdf5")
_ACTION_ROWS = 1 << 15
_PICKLES = (".pkl", ".pickle", ".p", ".pt", ".pth", ".joblib")


class _Row(NamedTuple):
    observation: Observation
    action: np.ndarray
    reward: float
    outcome: int
    next_observation: Observation
    ends_episode: bool


def is_file_reference(reference: str) -> bool:
    return reference.lower().endswith((*_SUFFIXES, ".safetensors"))


def source_run(name: str, runs: Path, key: str) -> Run:
    try:
        return Workspace(runs.parent).run(name)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


class RunReplay:
    """The window of another run's last checkpoint."""

    def __init__(self, run: Run, key: str) -> None:
        checkpoint = run.checkpoints.latest()
        self._run, self._key = run, key
        self.spaces = Spaces.from_json(run.record()["spaces"])
        self.rows = 0
        if checkpoint:
            self._state = checkpoint.manifest["replay"]
            with self._open() as log:
                self.rows = sum(len(self._rows_of(log, stream)) for stream in range(log.streams))
        if not self.rows:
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
        return self.rows

    def actions(self) -> set[tuple[int, ...]]:
        """The discrete actions that were taken, each as its elements."""
        taken: set[tuple[int, ...]] = set()
        with self._open() as log:
            for stream in range(log.streams if self.spaces.discrete else 0):
                rows = self._rows_of(log, stream)
                for start in rows[::_ACTION_ROWS]:
                    at = np.arange(start, min(start + _ACTION_ROWS, rows.stop))
                    actions = log.columns["action"].read(np.full_like(at, stream), at)
                    taken.update(map(tuple, actions.reshape(len(at), -1).tolist()))
        return taken

    def read(self, count: int) -> Iterator[_Row]:
        """The newest `count` transitions, one stream after another."""
        block = max(1, _BLOCK_BYTES // sum(field.nbytes for field in self.spaces.fields.values()))
        for problem in ReplayLog.problems(self._run.replay_path, self._state):
            raise CorruptError(f"{self._key}: {problem}")
        with self._open() as log:
            kept = [self._rows_of(log, stream) for stream in range(log.streams)]
            excess = self.rows - count
            for done, stream in enumerate(sorted(range(log.streams), key=lambda stream: len(kept[stream]))):
                dropped = min(excess // (log.streams - done), len(kept[stream]))
                kept[stream], excess = kept[stream][dropped:], excess - dropped
            for stream, rows in enumerate(kept):
                for start in rows[::block]:
                    yield from _read_rows(log, stream, np.arange(start, min(start + block, rows.stop)), rows.stop)

    def _open(self) -> ReplayLog:
        return ReplayLog.open(self._run.replay_path, self._state, cache_bytes=0)

    @staticmethod
    def _rows_of(log: ReplayLog, stream: int) -> range:
        """The newest step of an unfinished episode has no next observation yet, and is left out."""
        if not log.rows:
            return range(0)
        length = log.columns["episode"].lengths[stream]  # a vector simulator leaves some streams longer than others
        newest = log.columns["episode"].read(np.array([stream]), np.array([length - 1]))
        stop = min(log.rows, length - int(newest[0] == log.episodes[stream]))
        return range(-((stream - log.window.start) // log.streams), stop)


Source = Recording | RunReplay


def _read_rows(log: ReplayLog, stream: int, rows: np.ndarray, stop: int) -> Iterator[_Row]:
    def read(name: str, at: np.ndarray) -> np.ndarray:
        return log.columns[name].read(np.full_like(at, stream), at)

    following = np.minimum(rows + 1, log.columns["episode"].lengths[stream] - 1)
    episodes = read("episode", rows).astype(np.int64)
    ended = (read("episode", following) != episodes) | (following == rows)
    before = {name: read(name, rows) for name in log.observation_names}
    after = {name: read(name, following) for name in log.observation_names}
    for name, values in after.items():
        values[ended] = read(LAST + name, episodes[ended])
    columns = zip(read("action", rows), read("reward", rows), read("outcome", rows), strict=True)
    for index, (action, reward, outcome) in enumerate(columns):
        ends = bool(ended[index] or rows[index] == stop - 1)
        yield _Row(_row(before, index), action, reward, outcome, _row(after, index), ends)


def _row(arrays: Observation, index: int) -> Observation:
    return {name: values[index] for name, values in arrays.items()}


def _recorded_rows(recording: Recording, spaces: Spaces) -> Iterator[_Row]:
    def rows() -> Iterator[tuple[_Row | None, bool]]:
        for block in recording.blocks(spaces):
            before = {name: block[name] for name in spaces.parts}
            after = {name: block[NEXT + name] for name in spaces.parts}
            columns = zip(block["action"], block["reward"], block["terminated"], block[FIRST], strict=True)
            for i, (action, reward, terminated, first) in enumerate(columns):
                yield _Row(_row(before, i), action, reward, terminated, _row(after, i), bool(terminated)), first
        yield None, True

    for (row, _), (_, another_begins) in pairwise(rows()):
        assert row is not None
        yield row._replace(ends_episode=True) if another_begins else row


def open_source(given: ImportData, env: EnvSpec, runs: Path, key: str = "init.replay") -> Source:
    """`key` is the one that holds `given.file`."""
    path, section = Path(given.file), key.rpartition(".")[0]
    suffix = path.suffix.lower()
    if given.file.startswith(MINARI):
        table: Table = MinariTable(given.file)
    elif suffix in _SUFFIXES and (path.exists() or not (runs / path.name).is_dir()):
        table = _open_file(path, given, _plant_of(env))
    elif not (runs / path.name).is_dir() and (path.is_file() or suffix[1:2].isalpha()):
        why = "Loading a pickle can run any code, so none is read." if suffix in _PICKLES else "Its format is not read."
        raise InputError(
            f"{key}: '{given.file}' is no run, so it is taken for a file. {why} "
            f"Save the data as one of these: {', '.join(_SUFFIXES)}."
        )
    elif given.columns:
        raise InputError(f"{section}.columns is for a file, but '{given.file}' names a run.")
    else:
        return RunReplay(source_run(path.name if suffix in _SUFFIXES else given.file, runs, key), key)
    return Recording(table, given.columns, f"{section}.columns", _plant_of(env))


def _open_file(path: Path, given: ImportData, plant: Plant | None) -> Table:
    suffix = path.suffix.lower()
    if suffix in (*_TEXTS, ".xlsx"):
        sheets = text_sheets(path) if suffix in _TEXTS else workbook_sheets(path)
        return SheetTable(path, sheets, name_test(given.columns, loggable_names(plant) if plant else ()), given.decimal)
    return MatTable(path) if suffix == ".mat" else ArrayTable(path, open_npz if suffix == ".npz" else open_hdf5)


def _plant_of(env: EnvSpec) -> Plant | None:
    """A wrapper may change observations and rewards, so a wrapped plant cannot say what a log's would be."""
    return env.plant.with_parameters(env.kwargs) if env.plant and not env.wrappers else None


def import_replay(source: Source, spaces: Spaces, log: ReplayLog) -> None:
    """Copy the newest transitions that fit, in equal shares to the log's streams."""
    available = source.count(spaces) if isinstance(source, Recording) else source.rows
    share = min(available, log.capacity) // log.streams
    count = share * log.streams
    if available > log.capacity:
        logger.warning("replay.capacity holds the newest %s of %s transitions.", f"{count:,}", f"{available:,}")
    if isinstance(source, Recording):
        rows: Iterator[_Row] = islice(_recorded_rows(source, spaces), available - count, None)
    else:
        rows = source.read(count)
    for number, row in enumerate(rows):
        stream, position = divmod(number, share)
        log.add(row.observation, row.action, row.reward, row.outcome, stream=stream)
        if row.ends_episode or position == share - 1:
            log.end_episode(row.next_observation, stream=stream)
