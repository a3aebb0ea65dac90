"""Writing signals as CSV or `.mat`, one episode at a time."""

import io
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from pydantic_core import to_json

from dqn_core.control.trials.signals import Signals
from dqn_core.runs.files import atomic_file
from dqn_core.text.csv_cells import write_csv_rows

_ROWS_AT_ONCE = 1000


class Origin(NamedTuple):
    controller: str
    scenario: int
    episode: int


WriteSignals = Callable[[Origin, Signals], None]


@contextmanager
def signal_file(path: Path | None) -> Iterator[WriteSignals]:
    """Open a writer of signals in the format of the path's suffix. Without a path, it writes nothing."""
    if path is None:
        yield lambda origin, signals: None
    elif path.suffix.lower() == ".mat":
        with atomic_file(path) as file:
            yield _MatWriter(file)
    else:
        with atomic_file(path) as file, tempfile.TemporaryFile(dir=path.parent) as rows:
            yield (writer := _CsvWriter(rows))
            writer.copy_to(file)


class _CsvWriter:
    """Keeps the rows in a file of their own until the header is known, since any episode may report a new signal."""

    def __init__(self, rows: BinaryIO) -> None:
        self._rows = rows
        self._names: dict[str, None] = {}
        self._ragged_bytes = 0
        """The length of the first rows, which lack the cells of signals that came later."""

    def __call__(self, origin: Origin, signals: Signals) -> None:
        if not signals.keys() <= self._names.keys():
            self._names |= dict.fromkeys(signals)
            self._ragged_bytes = self._rows.tell()
        missing = np.full(len(next(iter(signals.values()))), np.nan)
        write_csv_rows(first := io.BytesIO(), [origin])
        table, start = np.column_stack([signals.get(name, missing) for name in self._names]), first.getvalue().rstrip()
        for at in range(0, len(table), _ROWS_AT_ONCE):  # pydantic writes exact numbers five times as fast as Python
            text = to_json(table[at : at + _ROWS_AT_ONCE].tolist()).replace(b"NaN", b"").replace(b"Infinity", b"inf")
            self._rows.write(b"%s,%s\r\n" % (start, text[2:-2].replace(b"],[", b"\r\n%s," % start)))

    def copy_to(self, file: BinaryIO) -> None:
        """Write the header and the rows, with empty cells for the signals that came after a row."""
        header = distinct([*Origin._fields, *self._names])
        write_csv_rows(file, [header])
        self._rows.seek(0)
        while self._rows.tell() < self._ragged_bytes:
            cells = self._rows.readline().rstrip()  # only numbers and a controller's name, so no cell is quoted
            file.write(cells + b"," * (len(header) - 1 - cells.count(b",")) + b"\r\n")
        shutil.copyfileobj(self._rows, file)


class _MatWriter:
    """Writes each episode as a struct of column vectors, named `CONTROLLER_SCENARIO_EPISODE`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._controllers: dict[str, None] = {}

    def __call__(self, origin: Origin, signals: Signals) -> None:
        from scipy.io import savemat

        self._controllers[origin.controller] = None
        controller = dict(zip(self._controllers, _identifiers(self._controllers), strict=True))[origin.controller]
        struct = dict(zip(_identifiers(signals), signals.values(), strict=True))
        variables = {f"{controller}_{origin.scenario}_{origin.episode}": struct}
        savemat(self._file, variables, long_field_names=True, oned_as="column")  # past a file's start, it appends


def _identifiers(names: Iterable[str]) -> list[str]:
    """The names as distinct identifiers that MATLAB allows."""
    return distinct(re.sub(r"^(?![A-Za-z])", "x", re.sub(r"\W", "_", name, flags=re.ASCII))[:48] for name in names)


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with underscores after those that came before."""
    found: list[str] = []
    for name in names:
        while name in found:
            name += "_"
        found.append(name)
    return found
