"""The bytes of a zarr v3 shard: an index of (offset, length) pairs, then zstd chunks, each with a CRC-32C.

zarr's Python API takes about 100 ms for the scattered reads of one batch, so shards are read and written
here. The tests hold both directions against zarr itself.
"""

import functools
import operator
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zstandard
from google_crc32c import extend
from google_crc32c import value as crc32c

from dqn_core.errors import CorruptError
from dqn_core.replay.layout import ZSTD_LEVEL
from dqn_core.runs.files import atomic_file, read_failure

_CRC_BYTES = 4
_CRC_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes that end in their own
_ABSENT = 2**64 - 1


def _with_crc(data: bytes) -> bytes:
    return data + int(crc32c(data)).to_bytes(_CRC_BYTES, "little")


def checksum(parts: Iterable[bytes]) -> str:
    return f"{functools.reduce(extend, parts, 0):08x}"


def _index_bytes(entries: int) -> int:
    return 16 * entries + _CRC_BYTES


class _Decompressor(threading.local):
    """One for each thread."""

    def __init__(self) -> None:
        self.stream_reader = zstandard.ZstdDecompressor().stream_reader


class ChunkCodec:
    """Compresses and decompresses chunks. Only `decode` may be called by several threads at once."""

    def __init__(self, threads: int = 1) -> None:
        self._compressor = zstandard.ZstdCompressor(level=ZSTD_LEVEL)
        self._decompressor = _Decompressor()
        self._pool = ThreadPoolExecutor(threads, "dqnflow-replay") if threads > 1 else None

    def encode(self, rows: np.ndarray) -> bytes:
        # zstandard's result holds on to a buffer as large as the raw rows, and a copy does not.
        return memoryview(self._compressor.compress(rows.data.cast("B"))).tobytes()

    def decode(self, chunks: list[bytes], out: np.ndarray) -> None:
        """Decompress `chunks` into `out`, one after the other, in one call that releases the GIL."""
        flat = out.reshape(-1).view(np.uint8)
        reader = self._decompressor.stream_reader(b"".join(chunks), read_across_frames=True)
        if reader.readinto(flat.data) != flat.size:
            raise zstandard.ZstdError("the chunks hold fewer bytes than their shape needs")

    def run_all(self, decodings: Iterable[Callable[[], None]]) -> None:
        """Call each function, on the codec's threads if it has several. The caller's own thread iterates."""
        if self._pool is None:
            for decoding in decodings:
                decoding()
        else:
            list(self._pool.map(operator.call, decodings))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()


def write_shard(path: Path, chunks: Mapping[int, bytes], entries: int) -> int:
    """Write a whole or partial shard, from its chunks by their entry in the index, and return its size."""
    index = np.full((entries, 2), _ABSENT, "<u8")
    lengths = np.array([len(chunk) + _CRC_BYTES for chunk in chunks.values()])
    index[list(chunks), 0] = _index_bytes(entries) + lengths.cumsum() - lengths
    index[list(chunks), 1] = lengths
    with atomic_file(path) as file:
        file.write(_with_crc(index.tobytes()))
        file.writelines(map(_with_crc, chunks.values()))
        return file.tell()


class ShardFile:
    """An open shard whose index has passed its checksum."""

    def __init__(self, path: str, entries: int) -> None:
        self._path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        except OSError as error:
            raise read_failure(f"Replay shard {path}", error) from error
        try:
            self._index = memoryview(self._read_checked(0, _index_bytes(entries))).cast("Q")
        except BaseException:
            self.close()
            raise

    def _read_checked(self, offset: int, length: int) -> bytes:
        try:
            if sys.platform == "win32":
                os.lseek(self._descriptor, offset, os.SEEK_SET)
                stored = os.read(self._descriptor, length)
            else:
                stored = os.pread(self._descriptor, length, offset)
        except OSError as error:
            raise read_failure(f"Replay shard {self._path}", error) from error
        if len(stored) != length:
            raise CorruptError(f"Replay shard {self._path} is damaged: it is cut short.")
        if crc32c(stored) != _CRC_RESIDUE:
            raise CorruptError(f"Replay shard {self._path} is damaged: a checksum does not match.")
        return stored[:-_CRC_BYTES]

    def read(self, chunk: int) -> bytes:
        """Read one compressed chunk."""
        offset = self._index[2 * chunk]
        if offset == _ABSENT:
            raise CorruptError(f"Replay shard {self._path} is damaged: it lacks chunk {chunk}.")
        return self._read_checked(offset, self._index[2 * chunk + 1])

    def advise(self, chunk: int) -> None:
        """Have the kernel start reading a chunk now, beside all others that were advised."""
        offset = self._index[2 * chunk]
        if sys.platform == "linux" and offset != _ABSENT:
            os.posix_fadvise(self._descriptor, offset, self._index[2 * chunk + 1], os.POSIX_FADV_WILLNEED)

    def close(self) -> None:
        os.close(self._descriptor)


def _max_open_files() -> int:
    if sys.platform == "win32":
        return 512
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


class OpenShards:
    """The most recently read shards, kept open. They take at most a quarter of the process's limit on open files."""

    LIMIT = 512

    def __init__(self) -> None:
        self._files: OrderedDict[Hashable, ShardFile] = OrderedDict()
        self._limit = min(self.LIMIT, _max_open_files() // 4)

    def get(self, key: Hashable) -> ShardFile | None:
        if file := self._files.get(key):
            self._files.move_to_end(key)
        return file

    def add(self, key: Hashable, file: ShardFile) -> ShardFile:
        if len(self._files) >= self._limit:
            self._files.popitem(last=False)[1].close()
        self._files[key] = file
        return file

    def forget(self, key: Hashable) -> None:
        if file := self._files.pop(key, None):
            file.close()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
