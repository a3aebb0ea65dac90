"""What a format's reader provides: named columns, a block of rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dqn_core.envs.spaces import Spaces

BLOCK_BYTES = 8 << 20
NEXT = "next_"

Block = dict[str, np.ndarray]
"""Arrays with the same number of rows."""


class Selection(NamedTuple):
    """The columns that hold one role, such as `action`, side by side."""

    names: tuple[str, ...]
    shape: tuple[int, ...] | None = None
    """Of one row, if the names' indices state it."""


class Rows(NamedTuple):
    columns: Block
    """By the file's own names."""
    numbers: np.ndarray
    """The rows as a user finds them in the file."""
    stream: int = 0
    """Which environment or episode they are of, if the file keeps those apart."""


class Table(ABC):
    is_flat = False
    """Whether a column holds one number a row, so that `obs_0` and `obs_1` make up `obs`."""
    noun = "array"
    hint = ""
    """What to do about a column that is missing or holds no numbers."""
    spaces: Spaces | None = None
    """Those that the file declares."""
    states_its_length = False
    """Whether the file says how many of its rows are filled, so that rows of zeros at its end are data."""

    def __init__(self, label: str, dtypes: dict[str, np.dtype]) -> None:
        self.label = label
        self.dtypes = dtypes
        self.units: dict[str, list[str]] = {}
        """By column, the units that the file states elsewhere than in the column's name."""
        self.percentages: set[str] = set()
        """The columns that a workbook shows as percentages, so that its 50% is 0.5."""
        self.warnings: set[str] = set()

    @abstractmethod
    def read(self, roles: Mapping[str, Selection]) -> Iterator[Rows]:
        """The selected columns, oldest row first. A missing value is NaN, and a column of dates is in seconds."""

    def place(self, row: int, stream: int, name: str) -> str:
        return f"row {row} of '{name}'"


def names_in(roles: Mapping[str, Selection]) -> list[str]:
    return list(dict.fromkeys(name for selection in roles.values() for name in selection.names))


def gather(rows: Rows, selection: Selection) -> np.ndarray:
    arrays = [rows.columns[name] for name in selection.names]
    values = arrays[0] if len(arrays) == 1 else np.hstack([array.reshape(len(array), -1) for array in arrays])
    return values.reshape(-1, *selection.shape) if selection.shape else values


def equal_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    equal: np.ndarray = (left == right).all(tuple(range(1, left.ndim)))
    return equal


def rows_of(block: Block, rows: slice | np.ndarray) -> Block:
    return {role: values[rows] for role, values in block.items()}


def is_filled(rows: Rows) -> np.ndarray:
    """Whether each row holds anything but zeros."""
    columns = [values.reshape(len(values), -1) for values in rows.columns.values() if values.dtype != object]
    filled: np.ndarray = np.any([values.any(1) for values in columns], 0)
    return filled
