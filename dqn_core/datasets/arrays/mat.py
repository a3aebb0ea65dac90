"""The arrays of a MATLAB `.mat` file, and those in its structs. SciPy reads files before v7.3, and h5py later ones."""

import math
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from dqn_core.datasets.arrays.hdf5 import open_datasets
from dqn_core.datasets.arrays.table import Array, ArrayTable, read_mapped
from dqn_core.datasets.table import refusing_damage
from dqn_core.errors import InputError

_MAX_ELEMENTS = 1 << 28  # 2 GiB of doubles, which is the most that MATLAB itself saves before v7.3
_STRUCT_CLASS, _NUMERIC_CLASSES = 2, range(6, 16)
_NUMERIC_NAMES = (b"double", b"single", b"logical", b"int", b"uint")
_NO_NUMBERS = Array((0,), np.dtype(object), lambda _: np.empty(0))


class MatTable(ArrayTable):
    hint = " MATLAB's tables, timeseries, cells and struct arrays cannot be read: save their columns as arrays."

    def __init__(self, path: Path) -> None:
        from scipy.io.matlab import MatReadError, matfile_version

        with refusing_damage(path), path.open("rb") as file:
            try:
                if (version := matfile_version(file)[0]) == 0:
                    raise ValueError("it lacks the header that `save -v7` and `save -v7.3` write")
                if version == 1:
                    unpacked = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, unpacked.close)
                    arrays = _without_outer_struct(dict(_unpack_variables(file, unpacked)))
            except (MatReadError, IndexError, TypeError, MemoryError) as error:
                raise ValueError(str(error) or "a variable does not fit in memory") from None
        super().__init__(path, (lambda _: nullcontext(arrays)) if version == 1 else _open_hdf5_variables)

    def with_time_first(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Move time to the first axis. Simulink and the RL toolbox log a vector as n × 1 × steps."""
        firsts = {array.shape[0] for array in arrays.values()}
        shared = set.intersection(*({array.shape[0], array.shape[-1]} for array in arrays.values()))
        if not shared or (len(firsts) == 1 and firsts != {1}):
            return arrays
        steps, turned = max(shared), {}
        for name, array in arrays.items():
            if array.shape[0] == array.shape[-1] == steps:
                raise InputError(
                    f"{self.label}: '{name}' has shape {array.shape}, so time could run along its rows or its columns. "
                    "Save every array with one row per step."
                )
            if array.shape[0] != steps:
                turned[name] = array.transpose(np.roll(range(len(array.shape)), 1).tolist())
        return arrays | turned


def _without_outer_struct(arrays: dict[str, Array]) -> dict[str, Array]:
    """Drop the name of a struct that holds all the data, as `save log.mat log` leaves one."""
    names = [name for name, array in arrays.items() if math.prod(array.shape) > 1]
    if len(outer := {name.partition(".")[0] for name in names}) == 1:
        prefix = f"{outer.pop()}."
        arrays = {name.removeprefix(prefix): array for name, array in arrays.items()}
    return {name: Array((), a.dtype, a.read) if math.prod(a.shape) == 1 else a for name, a in arrays.items()}


@contextmanager
def _open_hdf5_variables(path: Path) -> Iterator[dict[str, Array]]:
    with open_datasets(path) as datasets:
        # The names that begin with # hold the contents of cells and objects.
        yield _without_outer_struct({name: _array(data) for name, data in datasets.items() if not name.startswith("#")})


def _array(dataset: Any) -> Array:
    kind = np.bytes_(dataset.attrs.get("MATLAB_class", "double"))
    if not kind.startswith(_NUMERIC_NAMES) or dataset.attrs.get("MATLAB_empty"):
        return _NO_NUMBERS
    return Array(dataset.shape, dataset.dtype, dataset.__getitem__).transpose(range(dataset.ndim)[::-1])


def _unpack_variables(file: IO[bytes], target: IO[bytes]) -> Iterator[tuple[str, Array]]:
    """Copy the variables' arrays to `target`, so that only one variable is ever in memory, and only once."""
    # This is the reader behind `loadmat`, which needs the names beforehand. `whosmat` fails on any file with an object.
    from scipy.io.matlab._mio5 import MatFile5Reader

    size = file.seek(0, 2)
    reader = MatFile5Reader(file, mat_dtype=True)  # MATLAB stores whole doubles in a smaller type
    file.seek(0)
    reader.initialize_read()
    reader.read_file_header()
    while not reader.end_of_stream():
        start = file.tell()
        header, end = reader.read_var_header()
        if end > size:
            raise ValueError("it is cut short")
        name, count = (header.name or b"").decode("latin-1"), math.prod(header.dims or ())
        if name and (header.mclass in _NUMERIC_CLASSES or (header.mclass == _STRUCT_CLASS and count == 1)):
            if count > _MAX_ELEMENTS:
                raise ValueError(f"'{name}' has more than {_MAX_ELEMENTS:,} elements. Save it with -v7.3")
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                arrays = dict(_unpack(name, reader.read_var_array(header), target))
            if any(warning.category is np.exceptions.ComplexWarning for warning in caught):
                arrays |= dict.fromkeys(_complex_arrays(name, MatFile5Reader(file), start), _NO_NUMBERS)
            yield from arrays.items()
        elif name:
            yield name, _NO_NUMBERS
        file.seek(end)


def _complex_arrays(name: str, reader: Any, start: int) -> list[str]:
    """The names of a variable's complex arrays. `mat_dtype` drops imaginary parts, so this reads it again."""
    reader.initialize_read()
    reader.mat_stream.seek(start)
    value = reader.read_var_array(reader.read_var_header()[0])
    return [name for name, leaf in _leaves(name, value) if np.iscomplexobj(leaf)]


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is np.ndarray and value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _leaves(f"{name}.{field}", value[field].item())
    else:
        yield name, value


def _unpack(variable: str, value: Any, target: IO[bytes]) -> Iterator[tuple[str, Array]]:
    for name, leaf in _leaves(variable, value):
        if type(leaf) is np.ndarray and leaf.dtype.kind in "biuf":
            read = partial(read_mapped, target, target.seek(0, 2), leaf.shape, leaf.dtype, "F")
            target.write(leaf.ravel("F").view(np.uint8).data)
            target.flush()
            yield name, Array(leaf.shape, leaf.dtype, read)
        else:
            yield name, _NO_NUMBERS
