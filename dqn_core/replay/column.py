"""One zarr array, shaped (streams, rows, ...), that only grows at the end of each stream."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zstandard
from numpy.typing import ArrayLike

from dqn_core.errors import CorruptError, InputError
from dqn_core.replay.layout import Layout
from dqn_core.replay.shards import ChunkCodec, OpenShards, ShardFile, checksum, write_shard
from dqn_core.runs.files import sync_folder, write_atomic

_DECODE_BYTES = 2 << 20  # decoded at a time, so that the rows are picked out while they are in a core's cache
_WAITING_BYTES = 16 << 20  # of complete parts, whose shards other streams have yet to fill


class Extent(NamedTuple):
    """What a commit holds of a column, stream by stream."""

    first: Sequence[int]
    end: Sequence[int]
    checksums: Sequence[str]
    """The checksums of a stream's parts of the shards from `first` to `end`, in hexadecimal, with spaces between."""


class Column:
    """A row is read from the cache of newest rows, from its stream's part of a shard in RAM, or from disk.

    A shard holds one part for each stream of a group. Only complete parts are read from disk, and those never
    change. An unfinished shard is written at each `flush`, always as a longer version of the file that it
    replaces, so earlier checkpoints stay intact.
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
        self._flushed = [0] * streams
        # By stream and shard. The parts are the full chunks of those that are unfinished, or wait to be written.
        self._parts: dict[tuple[int, int], list[bytes]] = {}
        self._checksums: dict[tuple[int, int], str] = {}
        # By group and shard.
        self._waiting: Counter[tuple[int, int]] = Counter()
        self._sizes: dict[tuple[int, int], int] = {}

    @property
    def disk_bytes(self) -> int:
        return sum(self._sizes.values())

    @property
    def cached_bytes(self) -> int:
        """The part of the cache that has been filled so far, and the unfinished shards."""
        cached = sum(min(length, self._cache_rows) for length in self.lengths) * self.layout.field.nbytes
        return cached + sum(len(chunk) for chunks in self._parts.values() for chunk in chunks)

    def fit(self, value: ArrayLike) -> np.ndarray:
        """Convert `value` to a row. Floats may lose precision; anything else must be held exactly."""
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
        row = self.lengths[stream]
        self._cache[stream, row % self._cache_rows] = value
        self.lengths[stream] = row + 1
        if (row + 1) % self.layout.chunk_rows == 0:
            self._close_chunk(stream)

    def extend(self, streams: slice, values: np.ndarray) -> None:
        """Append to some streams of equal length. `values` is shaped (rows, streams, ...)."""
        numbers, size = range(len(self.lengths))[streams], self.layout.chunk_rows
        while len(values):
            row = self.lengths[numbers[0]]
            count, slot = min(len(values), size - row % size), row % self._cache_rows
            self._cache[streams, slot : slot + count], values = values[:count].swapaxes(0, 1), values[count:]
            for stream in numbers:
                self.lengths[stream] = row + count
                if (row + count) % size == 0:
                    self._close_chunk(stream)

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
        """Read one value, at a fraction of the cost of `read`."""
        is_cached = row >= self.lengths[stream] - self._cache_rows
        value = self._cache[stream, row % self._cache_rows] if is_cached else self.read(*np.array([[stream], [row]]))[0]
        return np.asarray(value)

    def advise(self, streams: np.ndarray, rows: np.ndarray) -> None:
        """Start reading these rows from disk in the background."""
        keys = self._chunk_keys(streams, rows)[~self._is_cached(streams, rows)]
        for stream, shard, chunk in self._places(np.unique(keys).tolist()):
            if (stream, shard) not in self._parts:
                self._open(stream, shard).advise(self.layout.entry(stream, chunk))

    def flush(self) -> None:
        """Put every row on disk, durably. Only the unfinished shards are written."""
        layout = self.layout
        grown = {
            (stream // layout.shard_streams, length // layout.shard_rows)
            for stream, length in enumerate(self.lengths)
            if length != self._flushed[stream] and length % layout.shard_rows
        }
        for group, shard in sorted(grown | self._waiting.keys()):
            self._write(group, shard)
        self._flushed = list(self.lengths)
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
        """Continue from the rows that an earlier flush left on disk."""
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
                    self._parts.setdefault((stream, row // layout.shard_rows), []).append(stored)
                if end > cached_from:
                    self._decode([stored], chunk)
                    self._cache[stream, row % self._cache_rows :][: end - row] = chunk[: end - row]

    def problems(self, extent: Extent) -> Iterator[str]:
        """Check every chunk that `load` would depend on; yield a message for each bad part."""
        for (stream, shard), expected in self._by_shard(extent).items():
            try:
                if checksum(self._contents(stream, shard, extent.end[stream])) != expected:
                    path = self._shard_path(stream, shard)
                    yield f"Replay shard {path} holds other steps than its checkpoint: it is an old copy, or another's."
            except CorruptError as error:
                yield str(error)

    def delete_outside(self, first: Sequence[int]) -> None:
        """Delete the shards that end before `first`, and those that a crash left beyond the end."""
        for group, shard in list(self._sizes):
            streams = self._streams_of(group)
            outside = [s for s in streams if shard not in self._shards(first[s], self.lengths[s])]
            for stream in outside:
                self._checksums.pop((stream, shard), None)
            if len(outside) == len(streams):
                self._files.forget((self._prefix, group, shard))
                with suppress(OSError):  # a virus scanner holds it; the next call tries again
                    Path(self._shard_path(streams[0], shard)).unlink(missing_ok=True)
                    del self._sizes[group, shard]

    def _streams_of(self, group: int) -> range:
        size = self.layout.shard_streams
        return range(group * size, min((group + 1) * size, len(self.lengths)))

    def _shards(self, first: int, end: int) -> range:
        return range(first // self.layout.shard_rows, -(-end // self.layout.shard_rows))

    def _by_shard(self, extent: Extent) -> dict[tuple[int, int], str]:
        return {
            (stream, shard): value
            for stream, (first, end, values) in enumerate(zip(*extent, strict=True))
            for shard, value in zip(self._shards(first, end), values.split(), strict=True)
        }

    def _contents(self, stream: int, shard: int, length: int) -> Iterable[bytes]:
        """What a part's checksum covers. A last chunk that was not full counts by its rows, for it grows later."""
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
        places, at_once = self._places(unique), max(1, _DECODE_BYTES // layout.chunk_bytes)
        if len(places) <= at_once:
            return self._rows_in(self._stored(places), which * layout.chunk_rows + offsets)
        pieces, rows = which // at_once, which % at_once * layout.chunk_rows + offsets
        values = np.empty((len(keys), *layout.field.shape), layout.field.dtype)

        def fill(piece: int, stored: list[bytes]) -> None:
            part = pieces == piece
            values[part] = self._rows_in(stored, rows[part])

        self._codec.run_all(
            partial(fill, piece, self._stored(places[start : start + at_once]))
            for piece, start in enumerate(range(0, len(places), at_once))
        )
        return values

    def _stored(self, places: list[tuple[int, int, int]]) -> list[bytes]:
        return [
            in_ram[chunk]
            if (in_ram := self._parts.get((stream, shard)))
            else self._open(stream, shard).read(self.layout.entry(stream, chunk))
            for stream, shard, chunk in places
        ]

    def _rows_in(self, stored: list[bytes], rows: np.ndarray) -> np.ndarray:
        """Decode chunks, and pick rows from all of them, counted end to end."""
        layout = self.layout
        decoded = np.empty((len(stored) * layout.chunk_rows, *layout.field.shape), layout.field.dtype)
        self._decode(stored, decoded)
        return np.asarray(decoded.take(rows, axis=0))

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
            file = ShardFile(self._shard_path(stream, shard), layout.index_entries)
            try:
                for row in range(max(start, base), min(end, base + layout.shard_rows), layout.chunk_rows):
                    yield row, file.read(layout.entry(stream, (row - base) // layout.chunk_rows))
            finally:
                file.close()

    def _files_on_disk(self) -> Iterator[tuple[tuple[int, int], int]]:
        for path in self.path.glob("c.*"):
            _, *numbers = path.name.split(".")
            if len(numbers) >= 2 and all(map(str.isdecimal, numbers)) and self._streams_of(int(numbers[0])):
                yield (int(numbers[0]), int(numbers[1])), path.stat().st_size

    def _shard_path(self, stream: int, shard: int) -> str:
        return self._prefix + self.layout.shard_name(stream // self.layout.shard_streams, shard)

    def _open(self, stream: int, shard: int) -> ShardFile:
        key = (self._prefix, stream // self.layout.shard_streams, shard)
        if file := self._files.get(key):
            return file
        return self._files.add(key, ShardFile(self._shard_path(stream, shard), self.layout.index_entries))

    def _close_chunk(self, stream: int) -> None:
        layout, row = self.layout, self.lengths[stream] - 1
        end = row % self._cache_rows + 1
        chunk = self._cache[stream, end - layout.chunk_rows : end]
        self._parts.setdefault((stream, row // layout.shard_rows), []).append(self._codec.encode(chunk))
        if (row + 1) % layout.shard_rows == 0:
            self._complete(stream, row // layout.shard_rows)

    def _complete(self, stream: int, shard: int) -> None:
        """Close a stream's full part. It waits in RAM for the rest of its group, unless too much waits already."""
        group, end = stream // self.layout.shard_streams, (shard + 1) * self.layout.shard_rows
        self._waiting[group, shard] += sum(map(len, self._parts[stream, shard]))
        if all(self.lengths[other] >= end for other in reversed(self._streams_of(group))):
            self._write(group, shard)
        elif self._waiting.total() > _WAITING_BYTES:
            for place in list(self._waiting):
                self._write(*place)

    def _write(self, group: int, shard: int) -> None:
        layout, streams = self.layout, self._streams_of(group)
        chunks = {
            layout.entry(stream, number): chunk
            for stream in streams
            for number, chunk in enumerate(self._seal_part(stream, shard))
        }
        self._files.forget((self._prefix, group, shard))
        self._sizes[group, shard] = write_shard(Path(self._shard_path(streams[0], shard)), chunks, layout.index_entries)
        self._waiting.pop((group, shard), None)
        for stream in streams:
            if shard < self.lengths[stream] // layout.shard_rows:
                self._parts.pop((stream, shard), None)

    def _seal_part(self, stream: int, shard: int) -> list[bytes]:
        """Note the part's checksum, and return its chunks. Rows that do not fill one yet are padded to a last."""
        layout, length = self.layout, self.lengths[stream]
        rows, chunks = length - shard * layout.shard_rows, self._parts.get((stream, shard), [])
        if rows <= 0:
            return []
        if rows >= layout.shard_rows and not chunks:
            return self._stored_part(stream, shard)
        extra = min(rows, layout.shard_rows) % layout.chunk_rows
        loose_rows = self._cache[stream, (length - extra) % self._cache_rows :][:extra]
        self._checksums[stream, shard] = checksum([*chunks, loose_rows.tobytes()])
        if not extra:
            return chunks
        padded = np.zeros_like(self._cache[stream, : layout.chunk_rows])
        padded[:extra] = loose_rows
        return [*chunks, self._codec.encode(padded)]

    def _stored_part(self, stream: int, shard: int) -> list[bytes]:
        """Read a stream's part from disk. One before the window may be gone, or needed by an earlier checkpoint."""
        try:
            file = self._open(stream, shard)
            return [file.read(self.layout.entry(stream, chunk)) for chunk in range(self.layout.chunks_per_shard)]
        except CorruptError:
            if (stream, shard) in self._checksums:
                raise
            return []
