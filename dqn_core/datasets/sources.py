"""The transitions that a new run can start from: another run's replay, or recorded data. Sources are only read."""

import logging
from collections.abc import Iterable
from pathlib import Path

from dqn_core.control.plants.logs import loggable_names
from dqn_core.datasets.arrays.hdf5 import open_hdf5
from dqn_core.datasets.arrays.mat import MatTable
from dqn_core.datasets.arrays.npz import open_npz
from dqn_core.datasets.arrays.table import ArrayTable
from dqn_core.datasets.blocks import ENDS
from dqn_core.datasets.columns import name_test
from dqn_core.datasets.minari_table import MINARI, MinariTable
from dqn_core.datasets.recording import RecordedData
from dqn_core.datasets.run_replay import RunReplay
from dqn_core.datasets.sheets.cells import text_sheets, workbook_sheets
from dqn_core.datasets.sheets.table import SheetTable
from dqn_core.datasets.table import NEXT, DataTable
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.replay import ReplayLog
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.init import ImportData
from dqn_core.spec.plant import Plant

logger = logging.getLogger(__name__)

_TEXTS = (".csv", ".tsv", ".txt")
_SUFFIXES = (*_TEXTS, ".xlsx", ".npz", ".mat", ".h5", ".hdf5")
_PICKLES = (".pkl", ".pickle", ".p", ".pt", ".pth", ".joblib")

Source = RecordedData | RunReplay


def is_file_reference(reference: str) -> bool:
    return reference.lower().endswith((*_SUFFIXES, ".safetensors"))


def open_source(given: ImportData, env: EnvSpec, runs: Path, key: str = "init.replay") -> Source:
    """Open the file, Minari data set or run that `given.file` names. `key` is where the spec gives that name."""
    path, section = Path(given.file), key.rpartition(".")[0]
    suffix = path.suffix.lower()
    if given.file.startswith(MINARI):
        table: DataTable = MinariTable(given.file)
    elif suffix in _SUFFIXES and (path.exists() or not (runs / path.name).is_dir()):
        table = open_table(path, given, loggable_names(plant) if (plant := _plant_of(env)) else ())
    elif not (runs / path.name).is_dir() and (path.is_file() or suffix[1:2].isalpha()):
        why = "Loading a pickle can run any code, so none is read." if suffix in _PICKLES else "Its format is not read."
        raise InputError(
            f"{key}: '{given.file}' is no run, so it is taken for a file. {why} "
            f"Save the data as one of these: {', '.join(_SUFFIXES)}."
        )
    elif given.columns:
        raise InputError(f"{section}.columns is for a file, but '{given.file}' names a run.")
    else:
        try:
            run = Workspace(runs.parent).run(path.name if suffix in _SUFFIXES else given.file)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
        return RunReplay(run, key)
    return RecordedData(table, given.columns, f"{section}.columns", _plant_of(env))


def open_table(path: Path, given: ImportData, signals: Iterable[str]) -> DataTable:
    """Open a file by its suffix. A sheet's header is the row that names the most of `signals` and of the roles."""
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise InputError(f"{path} is in no format that is read. Save it as one of these: {', '.join(_SUFFIXES)}.")
    if suffix in (*_TEXTS, ".xlsx"):
        sheets = text_sheets(path) if suffix in _TEXTS else workbook_sheets(path)
        return SheetTable(path, sheets, name_test(given.columns, signals), given.decimal)
    return MatTable(path) if suffix == ".mat" else ArrayTable(path, open_npz if suffix == ".npz" else open_hdf5)


def _plant_of(env: EnvSpec) -> Plant | None:
    """The plant that completes a log. A wrapper may change observations and rewards, so a wrapped one cannot."""
    return env.plant.with_parameters(env.kwargs) if env.plant and not env.wrappers else None


def import_replay(source: Source, spaces: Spaces, log: ReplayLog) -> None:
    """Copy the newest transitions that fit, in equal shares to the log's streams."""
    available = source.count(spaces)
    share = min(available, log.capacity) // log.streams
    count = share * log.streams
    if available > log.capacity:
        logger.warning("replay.capacity holds the newest %s of %s transitions.", f"{count:,}", f"{available:,}")
    rows = ((block, at) for block in source.newest(count, spaces) for at in range(len(block[ENDS])))
    for number, (block, at) in enumerate(rows):
        stream, position = divmod(number, share)
        observation = {name: block[name][at] for name in spaces.parts}
        log.add(observation, block["action"][at], block["reward"][at], block["terminated"][at], stream=stream)
        if block[ENDS][at] or position == share - 1:
            log.end_episode({name: block[NEXT + name][at] for name in spaces.parts}, stream=stream)
