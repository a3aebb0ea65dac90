"""The arrays of a `.npz` file, read without unpickling anything."""

import functools
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from dqn_core.datasets.arrays.table import Array, Index, read_mapped


@contextmanager
def open_npz(path: Path) -> Iterator[dict[str, Array]]:
    with zipfile.ZipFile(path) as archive, ExitStack() as cleanup:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        yield {n.removesuffix(".npy"): _array(cleanup.enter_context(archive.open(n)), cleanup) for n in members}


def _array(member: IO[bytes], cleanup: ExitStack) -> Array:
    is_first_version = np.lib.format.read_magic(member) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read_header(member)
    offset, row_bytes = member.tell(), math.prod(shape[1:]) * dtype.itemsize

    @functools.cache
    def unpacked() -> IO[bytes]:
        file = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        member.seek(offset)
        shutil.copyfileobj(member, file)
        file.flush()
        return file

    def read(index: Index) -> np.ndarray:
        if fortran_order or len(index) > 1:  # what is asked for does not lie in one piece
            return read_mapped(unpacked(), 0, shape, dtype, "F" if fortran_order else "C", index)
        rows = range(shape[0])[index[0]] if index else range(math.prod(shape[:1]))
        member.seek(offset + rows.start * row_bytes)
        return np.frombuffer(member.read(len(rows) * row_bytes), dtype).reshape(len(rows), *shape[1:])

    return Array(shape, dtype, read)
