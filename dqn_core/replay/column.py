"""One zarr array, shaped (streams, rows, ...), that only grows at the end of each stream."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zstandard
from numpy.typing import ArrayLike

from dqn_core.errors import CorruptError, InputError
from dqn_core.files import sync_folder, write_atomic
from dqn_core.replay.layout import Layout
from dqn_core.replay.shards import ChunkCodec, OpenShards, ShardFile, checksum, write_shard

_DECODE_BYTES = 4 << 20  # decoded at a time, however many rows a read asks for


class Extent(NamedTuple):
    """What a commit holds of a column, stream by stream."""

    first: Sequence[int]
    end: Sequence[int]
    checksums: Sequence[str]
    """Those of the shards from `first` to `end`, in hexadecimal, with spaces between."""


class Column:
    """A row is read from the cache of newest rows, from its stream's unfinished shard, or from disk.

    Only full shards are read from disk, and those never change. The unfinished one is written at each
    `flush`, always as a longer version of the file that it replaces, so earlier checkpoints stay intact.
    """

    def __init__(
        self, path: Path, layout: Layout, streams: int, cache_rows: int, files: OpenShards, codec: ChunkCodec
    ) -> None:
        self.path = path
        self.layout = layout
        self.lengths = [0] * streams
        self._files = files
        self._codec = codec
        self._prefix = f"{path}{os.sep}"
        self._cache_rows = max(1, cache_rows // layout.chunk_rows) * layout.chunk_rows
        self._cache = np.zeros((streams, self._cache_rows, *layout.field.shape), layout.field.dtype)
        self._unfinished: list[list[bytes]] = [[] for _ in range(streams)]
        self._flushed = [0] * streams
        self._sizes: dict[tuple[int, int], int] = {}
        self._checksums: dict[tuple[int, int], str] = {}

    @property
    def disk_bytes(self) -> int:
        return sum(self._sizes.values())

    @property
    def cached_bytes(self) -> int:
        """The part of the cache that has been filled so far, and the unfinished shards."""
        cached = sum(min(length, self._cache_rows) for length in self.lengths) * self.layout.field.nbytes
        return cached + sum(len(chunk) for chunks in self._unfinished for chunk in chunks)

    def fit(self, value: ArrayLike) -> np.ndarray:
        """`value` as a row. Floats may lose precision; anything else must be held exactly."""
        field, dtype = self.layout.field, self._cache.dtype
        with suppress(ValueError, FloatingPointError):  # a ragged list, or a float too large
            given = np.asarray(value)
            if given.shape == field.shape and given.dtype == dtype:
                return given
            if given.shape == field.shape and given.dtype.kind in "biuf":
                with np.errstate(invalid="ignore", over="raise"):
                    row = given.astype(dtype)
                if dtype.kind == "f" or (row == given).all():
                    return row
        raise InputError(f"The {self.path.name} must be {field.dtype} of shape {field.shape}, but is {value!r:.80}.")

    def append(self, stream: int, value: ArrayLike) -> None:
        layout, row = self.layout, self.lengths[stream]
        slot = row % self._cache_rows
        self._cache[stream, slot] = value
        self.lengths[stream] = row + 1
        if (row + 1) % layout.chunk_rows == 0:
            chunk = self._cache[stream, slot + 1 - layout.chunk_rows : slot + 1]
            self._unfinished[stream].append(self._codec.encode(chunk))
            if (row + 1) % layout.shard_rows == 0:
                self._write(stream, chunk[:0])
                self._unfinished[stream] = []

    def read(self, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The values at `[streams, rows]`. `streams` broadcasts against `rows`."""
        flat = self._cache.reshape(-1, *self.layout.field.shape)
        slots = streams * self._cache_rows + rows % self._cache_rows
        oldest = max(self.lengths) - self._cache_rows
        if oldest <= 0 or rows.min(initial=oldest) >= oldest or (cached := self._is_cached(streams, rows)).all():
            return np.asarray(flat.take(slots, axis=0))
        keys, cached = self._chunk_keys(streams, rows).ravel(), cached.ravel()
        # Cached rows borrow an uncached row's place, so that one gather fills the whole result.
        keys[cached] = keys[cached.argmin()]
        values = self._read_chunks(keys, rows.ravel() % self.layout.chunk_rows)
        values[cached] = flat.take(slots.ravel()[cached], axis=0)
        return values.reshape(*rows.shape, *self.layout.field.shape)

    def at(self, stream: int, row: int) -> np.ndarray:
        """One value, at a fraction of the cost of `read`."""
        is_cached = row >= self.lengths[stream] - self._cache_rows
        value = self._cache[stream, row % self._cache_rows] if is_cached else self.read(*np.array([[stream], [row]]))[0]
        return np.asarray(value)

    def advise(self, streams: np.ndarray, rows: np.ndarray) -> None:
        """Start reading these rows from disk in the background."""
        keys = self._chunk_keys(streams, rows)[~self._is_cached(streams, rows)]
        for stream, shard, chunk in self._places(np.unique(keys).tolist()):
            if shard < self.lengths[stream] // self.layout.shard_rows:
                self._open(stream, shard).advise(chunk)

    def flush(self) -> None:
        """Put every row on disk, durably. Only the unfinished shards are written."""
        layout = self.layout
        for stream, length in enumerate(self.lengths):
            if length != self._flushed[stream]:
                extra = length % layout.chunk_rows
                self._write(stream, self._cache[stream, (length - extra) % self._cache_rows :][:extra])
        # For other zarr readers only: the log itself relies on its checkpointed state.
        metadata = layout.zarr_metadata(len(self.lengths), max(self.lengths))
        write_atomic(self.path / "zarr.json", json.dumps(metadata).encode(), durable=False)
        sync_folder(self.path)

    def checksums(self, first: Sequence[int]) -> list[str]:
        """`Extent.checksums` for the rows from `first` on, after a flush."""
        return [
            " ".join(self._checksums[stream, shard] for shard in self._shards(first[stream], length))
            for stream, length in enumerate(self.lengths)
        ]

    def load(self, extent: Extent) -> None:
        """Take up the rows that an earlier flush left on disk."""
        layout, (first, lengths, _) = self.layout, extent
        self.lengths, self._flushed = list(lengths), list(lengths)
        self._checksums = self._by_shard(extent)
        self._sizes = dict(self._files_on_disk())
        chunk = np.empty_like(self._cache[0, : layout.chunk_rows])
        for stream, length in enumerate(lengths):
            unfinished_from = length - length % layout.shard_rows
            cached_from = max(min(first[stream], length - length % layout.chunk_rows), length - self._cache_rows)
            for row, stored in self._scan(stream, min(unfinished_from, cached_from), length):
                end = min(row + layout.chunk_rows, length)
                if row >= unfinished_from and end - row == layout.chunk_rows:
                    self._unfinished[stream].append(stored)
                if end > cached_from:
                    self._decode([stored], chunk)
                    self._cache[stream, row % self._cache_rows :][: end - row] = chunk[: end - row]

    def problems(self, extent: Extent) -> Iterator[str]:
        """Check every chunk that `load` would depend on; yield one message per bad shard."""
        for (stream, shard), expected in self._by_shard(extent).items():
            try:
                if checksum(self._contents(stream, shard, extent.end[stream])) != expected:
                    path = self._shard_path(stream, shard)
                    yield f"Replay shard {path} holds other steps than its checkpoint: it is an old copy, or another's."
            except CorruptError as error:
                yield str(error)

    def delete_outside(self, first: Sequence[int]) -> None:
        """Delete the shards that end before `first`, and those that a crash left beyond the end."""
        shard_rows = self.layout.shard_rows
        for stream, shard in list(self._sizes):
            if (shard + 1) * shard_rows <= first[stream] or shard * shard_rows >= self.lengths[stream]:
                self._files.forget((self._prefix, stream, shard))
                self._checksums.pop((stream, shard), None)
                with suppress(OSError):  # a virus scanner holds it; the next call tries again
                    Path(self._shard_path(stream, shard)).unlink(missing_ok=True)
                    del self._sizes[stream, shard]

    def _shards(self, first: int, end: int) -> range:
        return range(first // self.layout.shard_rows, -(-end // self.layout.shard_rows))

    def _by_shard(self, extent: Extent) -> dict[tuple[int, int], str]:
        return {
            (stream, shard): value
            for stream, (first, end, values) in enumerate(zip(*extent, strict=True))
            for shard, value in zip(self._shards(first, end), values.split(), strict=True)
        }

    def _contents(self, stream: int, shard: int, length: int) -> Iterable[bytes]:
        """What a shard's checksum covers. A last chunk that was not full counts by its rows, for it grows later."""
        layout, start = self.layout, shard * self.layout.shard_rows
        for row, stored in self._scan(stream, start, min(start + layout.shard_rows, length)):
            if row + layout.chunk_rows <= length:
                yield stored
            else:
                chunk = np.empty_like(self._cache[0, : layout.chunk_rows])
                self._decode([stored], chunk)
                yield chunk[: length - row].tobytes()

    def _is_cached(self, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
        cached: np.ndarray = rows >= np.array(self.lengths)[streams] - self._cache_rows
        return cached

    def _chunk_keys(self, streams: np.ndarray, rows: np.ndarray) -> np.ndarray:
        keys: np.ndarray = rows // self.layout.chunk_rows * len(self.lengths) + streams
        return keys

    def _places(self, keys: Iterable[int]) -> list[tuple[int, int, int]]:
        """The stream, shard, and chunk within the shard of each key."""
        streams, per_shard = len(self.lengths), self.layout.chunks_per_shard
        return [(key % streams, *divmod(key // streams, per_shard)) for key in keys]

    def _read_chunks(self, keys: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        layout = self.layout
        unique: dict[int, int] = {}  # quicker than `np.unique` on a batch's few hundred keys
        which = np.array([unique.setdefault(key, len(unique)) for key in keys.tolist()])
        at_once = max(1, _DECODE_BYTES // layout.chunk_bytes)
        if len(unique) > at_once:
            values = np.empty((len(keys), *layout.field.shape), layout.field.dtype)
            for start in range(0, len(unique), at_once):
                part = (which >= start) & (which < start + at_once)
                values[part] = self._read_chunks(keys[part], offsets[part])
            return values
        full_shards = [length // layout.shard_rows for length in self.lengths]
        stored = [
            self._open(stream, shard).read(chunk) if shard < full_shards[stream] else self._unfinished[stream][chunk]
            for stream, shard, chunk in self._places(unique)
        ]
        decoded = np.empty((len(unique) * layout.chunk_rows, *layout.field.shape), layout.field.dtype)
        self._decode(stored, decoded)
        return np.asarray(decoded.take(which * layout.chunk_rows + offsets, axis=0))

    def _decode(self, stored: list[bytes], out: np.ndarray) -> None:
        try:
            self._codec.decode(stored, out)
        except (zstandard.ZstdError, ValueError) as error:
            raise CorruptError(f"Replay in {self.path} is damaged: {error}.") from error

    def _scan(self, stream: int, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        """The first row and the bytes of each chunk on disk that holds a row from `start` to `end`."""
        layout = self.layout
        start -= start % layout.chunk_rows
        for shard in self._shards(start, end):
            base = shard * layout.shard_rows
            file = ShardFile(self._shard_path(stream, shard), layout.chunks_per_shard)
            try:
                for row in range(max(start, base), min(end, base + layout.shard_rows), layout.chunk_rows):
                    yield row, file.read((row - base) // layout.chunk_rows)
            finally:
                file.close()

    def _files_on_disk(self) -> Iterator[tuple[tuple[int, int], int]]:
        for path in self.path.glob("c.*"):
            _, *numbers = path.name.split(".")
            if len(numbers) >= 2 and all(map(str.isdecimal, numbers)) and int(numbers[0]) < len(self.lengths):
                yield (int(numbers[0]), int(numbers[1])), path.stat().st_size

    def _shard_path(self, stream: int, shard: int) -> str:
        return self._prefix + self.layout.shard_name(stream, shard)

    def _open(self, stream: int, shard: int) -> ShardFile:
        key = (self._prefix, stream, shard)
        if file := self._files.get(key):
            return file
        return self._files.add(key, ShardFile(self._shard_path(stream, shard), self.layout.chunks_per_shard))

    def _write(self, stream: int, loose_rows: np.ndarray) -> None:
        """Write the stream's unfinished shard, and after its chunks the rows that do not fill one yet."""
        shard, chunks = (self.lengths[stream] - 1) // self.layout.shard_rows, self._unfinished[stream]
        self._checksums[stream, shard] = checksum([*chunks, loose_rows.tobytes()])
        if len(loose_rows):
            padded = np.zeros_like(self._cache[stream, : self.layout.chunk_rows])
            padded[: len(loose_rows)] = loose_rows
            chunks = [*chunks, self._codec.encode(padded)]
        path = Path(self._shard_path(stream, shard))
        self._sizes[stream, shard] = write_shard(path, chunks, self.layout.chunks_per_shard)
        self._flushed[stream] = self.lengths[stream]
