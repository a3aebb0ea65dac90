"""A file of named arrays as a table: which axis is time, which rows are filled, and which is the oldest."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np

from dqn_core.datasets import table
from dqn_core.datasets.table import NEXT, DataTable, Rows, Selection, is_filled, names_in, refusing_damage
from dqn_core.errors import InputError
from dqn_core.replay.log import OBSERVATION

_MARKERS = {  # the names of the single numbers by which a saved replay buffer says how full it is
    "position": ("pos", "ptr", "position", "idx", "index", "insert_index", "top", "cursor"),
    "size": ("size", "count", "length"),
    "full": ("full", "is_full"),
}
_ONE_NUMBER_A_STEP = ("reward", "terminated", "truncated")

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Array:
    """An array that stays in its file. `read` takes slices of its leading axes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]
    unit: str | None = None

    def transpose(self, axes: Sequence[int]) -> "Array":
        def read(index: Index) -> np.ndarray:
            wanted = dict(zip(axes, index, strict=False))
            return self.read(tuple(wanted.get(axis, slice(None)) for axis in range(len(axes)))).transpose(axes)

        return Array(tuple(self.shape[axis] for axis in axes), self.dtype, read)


def read_mapped(
    file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: np.dtype, order: Literal["C", "F"], index: Index
) -> np.ndarray:
    """Read a part of an array in a file. The file is mapped anew each time, so that its pages do not add up."""
    return np.array(np.memmap(file, dtype, "r", offset, shape, order)[index], order="C")


class ArrayTable(DataTable):
    """The table of any file of named arrays. `open_arrays` is all that depends on the format."""

    def __init__(self, path: Path, open_arrays: Callable[[Path], AbstractContextManager[dict[str, Array]]]) -> None:
        self._path, self._open_arrays = path, open_arrays
        self._environments = 1
        with refusing_damage(path), open_arrays(path) as arrays:
            super().__init__(str(path), {name: array.dtype for name, array in arrays.items() if array.shape})
            self.units = {name: [array.unit] for name, array in arrays.items() if array.unit}
            self._markers = {
                marker: (name, array.read(()).item())
                for name, array in arrays.items()
                for marker, spellings in _MARKERS.items()
                if name.lower().lstrip("_") in spellings and math.prod(array.shape) == 1 and array.dtype.kind in "biuf"
            }

    def read(self, roles: Mapping[str, Selection]) -> Iterator[Rows]:
        with refusing_damage(self._path), self._open_arrays(self._path) as found:
            arrays = self.with_time_first({name: _dates_as_seconds(found[name]) for name in names_in(roles)})
            self._check_lengths(arrays, roles)
            has_environments = self._has_environment_axis(arrays, roles)
            if has_environments and not self._markers and self._time_is_second(arrays, roles):
                arrays = {name: a.transpose([1, 0, *range(2, len(a.shape))]) for name, a in arrays.items()}
            self._environments = next(iter(arrays.values())).shape[1] if has_environments else 1
            spans = self._filled_spans(arrays, roles)
            for stream in range(self._environments):
                for span in spans:
                    yield from _blocks(arrays, span, stream if has_environments else None)

    def place(self, row: int, stream: int, name: str) -> str:
        return super().place(row, stream, name) + (f" in environment {stream}" if self._environments > 1 else "")

    def with_time_first(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Turn the arrays so that their rows are steps. Only MATLAB's may need it."""
        return arrays

    def _check_lengths(self, arrays: dict[str, Array], roles: Mapping[str, Selection]) -> None:
        measure = roles.get("reward", next(iter(roles.values()))).names[0]
        for name, array in arrays.items():
            if array.shape[0] != arrays[measure].shape[0] or not math.prod(array.shape):
                raise InputError(
                    f"{self.label}: '{name}' has shape {array.shape} and '{measure}' has {arrays[measure].shape}. "
                    "Every array needs one row per transition."
                )

    def _has_environment_axis(self, arrays: dict[str, Array], roles: Mapping[str, Selection]) -> bool:
        sides = {array.shape[1:2] for array in arrays.values()}
        if len(sides) > 1 or sides == {()} or not roles.keys() & _ONE_NUMBER_A_STEP:
            return False
        return sides != {(1,)} or bool(self._markers)

    def _time_is_second(self, arrays: dict[str, Array], roles: Mapping[str, Selection]) -> bool:
        """Time is the axis along which a next observation is the following row's observation."""
        corner = (slice(0, 8), slice(0, 8))
        for role in roles:
            if role.startswith(OBSERVATION) and NEXT + role in roles:
                before, after = (arrays[roles[prefix + role].names[0]].read(corner) for prefix in ("", NEXT))
                if before.size != after.size:
                    return False
                after = after.reshape(before.shape)
                return bool((after[:, :-1] != before[:, 1:]).sum() < (after[:-1] != before[1:]).sum() / 2)
        name, array = next(iter(arrays.items()))
        raise InputError(
            f"{self.label}: '{name}' has shape {array.shape}, and either of its first two axes could be time. "
            "Add next observations, or put the environments one after another with an 'episode' array."
        )

    def _filled_spans(self, arrays: dict[str, Array], roles: Mapping[str, Selection]) -> list[range]:
        """The rows that hold data, oldest first. A ring buffer that has wrapped has two spans."""
        length = next(iter(arrays.values())).shape[0]
        values = {marker: value for marker, (_, value) in self._markers.items()}
        marker = "size" if values.get("size", length) != length and "full" not in values else "position"
        self.states_its_length = marker in values or "size" in values
        if marker not in values:
            return [range(length)]
        name, value = self._markers[marker]
        has_next = any(role.startswith(NEXT) for role in roles)
        if 0 <= value <= length and value == int(value):
            mark = int(value)
            if values.get("full", marker == "position" and "size" in values):
                # Without next observations, Stable-Baselines3 keeps the newest of them in the oldest row.
                return [range(mark + (not has_next and "full" in values), length), range(mark)]
            if "full" in values or values.get("position") == values.get("size"):
                return [range(mark)]
            if not any(is_filled(rows).any() for rows in _blocks(arrays, range(mark, length), None)):
                return [range(mark)]
            if mark == 0:
                self.states_its_length = False
                return [range(length)]
        raise InputError(
            f"{self.label}: '{name}' is {value}, but that is not where the filled rows end. If it is a ring buffer's "
            "position, store 'full' beside it; if the rows after it are unused, cut them off; otherwise rename it."
        )


def _dates_as_seconds(array: Array) -> Array:
    """The array itself, or for NumPy's dates and durations, the seconds since the first."""
    if array.dtype.kind not in "mM" or not math.prod(array.shape):
        return array
    first = array.read((slice(0, 1),)).flat[0]
    return Array(array.shape, np.dtype(float), lambda index: (array.read(index) - first) / np.timedelta64(1, "s"))


def _blocks(arrays: dict[str, Array], span: range, environment: int | None) -> Iterator[Rows]:
    # Narrow rows are counted as wider, since checking them takes several arrays of row numbers and flags.
    row_bytes = 64 + sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in arrays.values())
    count = max(1, table.BLOCK_BYTES // row_bytes)
    for start in span[::count]:
        rows = slice(start, min(start + count, span.stop))
        if environment is None:
            columns = {name: array.read((rows,)) for name, array in arrays.items()}
        else:
            columns = {name: a.read((rows, slice(environment, environment + 1)))[:, 0] for name, a in arrays.items()}
        yield Rows(columns, np.arange(rows.start, rows.stop), environment or 0)
