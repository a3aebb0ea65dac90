"""What a format's reader provides: named columns, a block of rows at a time."""

import struct
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dqn_core.datasets.units import is_remark, unit_in_name
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError

BLOCK_BYTES = 8 << 20
NEXT = "next_"  # the prefix of the roles that hold the next observation
_DAMAGE = (OSError, EOFError, RuntimeError, KeyError, TypeError, ValueError, SyntaxError)

Block = dict[str, np.ndarray]
"""Arrays with the same number of rows."""


class Selection(NamedTuple):
    """The columns that hold one role, such as `action`, side by side."""

    names: tuple[str, ...]
    shape: tuple[int, ...] | None = None
    """The shape of one row, if indices in the names state it."""


class Rows(NamedTuple):
    columns: Block
    """The values, by the file's own names."""
    numbers: np.ndarray
    """The number by which a user finds each row in the file."""
    stream: int = 0
    """The environment or episode that the rows belong to, if the file keeps those apart."""


class DataTable(ABC):
    is_flat = False
    """Whether a column holds one number a row, so that `obs_0` and `obs_1` make up `obs`."""
    noun = "array"
    hint = ""
    """What to do about a column that is missing or holds no numbers."""
    spaces: Spaces | None = None
    """The spaces that the file declares, if any."""
    states_its_length = False
    """Whether the file says how many of its rows are filled, so that rows of zeros at its end are data."""

    def __init__(self, label: str, dtypes: dict[str, np.dtype]) -> None:
        self.label = label
        self.dtypes = dtypes
        self.units: dict[str, list[str]] = {}
        """The units that the file states for each column, other than in its name."""
        self.percentages: set[str] = set()
        """The columns that a workbook shows as percentages, so that its 50% is 0.5."""

    @abstractmethod
    def read(self, roles: Mapping[str, Selection]) -> Iterator[Rows]:
        """The selected columns, oldest row first. A missing value is NaN, and a column of dates is in seconds."""

    def place(self, row: int, stream: int, name: str) -> str:
        return f"row {row} of '{name}'"

    def units_of(self, name: str) -> list[str]:
        """Every unit that the file states for a column, in its name or beside it."""
        return [unit for unit in (unit_in_name(name), *self.units.get(name, ())) if unit and not is_remark(unit)]


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Refuse the file for any of the errors with which the formats' libraries meet a damaged one."""
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, struct.error, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a readable {path.suffix.lower()} file: {str(error).strip()}.") from None


def names_in(roles: Mapping[str, Selection]) -> list[str]:
    return list(dict.fromkeys(name for selection in roles.values() for name in selection.names))


def gather(rows: Rows, selection: Selection) -> np.ndarray:
    arrays = [rows.columns[name] for name in selection.names]
    values = arrays[0] if len(arrays) == 1 else np.hstack([array.reshape(len(array), -1) for array in arrays])
    return values.reshape(-1, *selection.shape) if selection.shape else values


def rows_of(block: Block, rows: slice | np.ndarray) -> Block:
    return {role: values[rows] for role, values in block.items()}


def is_filled(rows: Rows) -> np.ndarray:
    """Whether each row holds anything but zeros."""
    columns = [values.reshape(len(values), -1) for values in rows.columns.values() if values.dtype != object]
    filled: np.ndarray = np.any([values.any(1) for values in columns], 0)
    return filled
