"""How a column is cut into chunks and shards, and the zarr v3 metadata that says so."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dqn_core.runs.documents import Json
from dqn_core.runs.migrations import migrate_layout

ZSTD_LEVEL = 3
_SMALL_CHUNK_BYTES = 4096  # one disk page: a smaller read would cost no less
_LARGE_CHUNK_BYTES = 256 << 10
_FRAMES_PER_CHUNK = 8  # longer chunks compress better, but every sample decodes a whole one
_SHARD_BYTES = 16 << 20
_OPEN_SHARDS_BYTES = 128 << 20  # each stream's unfinished shard waits in RAM, compressed
_CHUNKS_PER_SHARD = 256  # bounds the index, and what a checkpoint rewrites
_INDEX_ENTRIES = 1024  # of a shard that several streams share


@dataclass(frozen=True)
class Field:
    """The shape and NumPy dtype name of one stored value, such as `Field((84, 84), "uint8")`."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def _power_of_two_below(number: float) -> int:
    return 1 << max(0, int(number).bit_length() - 1)


@dataclass(frozen=True)
class Layout:
    field: Field
    chunk_rows: int
    shard_rows: int
    shard_streams: int = 1
    """How many streams share a shard, so that many environments do not mean many files."""

    @classmethod
    def choose(cls, field: Field, streams: int, window_rows: int) -> "Layout":
        size = field.nbytes
        # Shards are deleted whole, so they must be small beside the window for disk use to level off.
        longest = max(window_rows // 4, 64)
        chunk = max(_SMALL_CHUNK_BYTES // size, min(_FRAMES_PER_CHUNK, _LARGE_CHUNK_BYTES // size))
        chunk = _power_of_two_below(min(chunk, longest))
        shard_bytes = min(_SHARD_BYTES, _OPEN_SHARDS_BYTES // streams)
        shard = max(chunk, _power_of_two_below(min(shard_bytes // size, chunk * _CHUNKS_PER_SHARD, longest)))
        sharing = min(streams, _SHARD_BYTES // (shard * size), _INDEX_ENTRIES * chunk // shard)
        return cls(field, chunk, shard, max(1, sharing))

    @property
    def chunks_per_shard(self) -> int:
        """The chunks that each stream has in a shard."""
        return self.shard_rows // self.chunk_rows

    @property
    def index_entries(self) -> int:
        return self.shard_streams * self.chunks_per_shard

    def entry(self, stream: int, chunk: int) -> int:
        """Where a shard's index lists one of a stream's chunks."""
        return stream % self.shard_streams * self.chunks_per_shard + chunk

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.field.nbytes

    def to_json(self) -> Json:
        return {
            "shape": list(self.field.shape),
            "dtype": self.field.dtype,
            "chunk_rows": self.chunk_rows,
            "shard_rows": self.shard_rows,
            "shard_streams": self.shard_streams,
        }

    @classmethod
    def from_json(cls, stored: Json) -> "Layout":
        field = Field(tuple(stored["shape"]), stored["dtype"])
        return cls(field, stored["chunk_rows"], stored["shard_rows"], migrate_layout(stored)["shard_streams"])

    def shard_name(self, group: int, shard: int) -> str:
        return f"c.{group}.{shard}" + ".0" * len(self.field.shape)

    def zarr_metadata(self, streams: int, rows: int) -> Json:
        """The `zarr.json` of an array shaped (streams, rows, *field.shape)."""
        little_endian = {"name": "bytes", "configuration": {"endian": "little"}}
        zstd = {"name": "zstd", "configuration": {"level": ZSTD_LEVEL, "checksum": False}}
        sharding: dict[str, Any] = {
            "chunk_shape": [1, self.chunk_rows, *self.field.shape],
            "codecs": [little_endian, zstd, {"name": "crc32c"}],
            "index_codecs": [little_endian, {"name": "crc32c"}],
            "index_location": "start",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [streams, rows, *self.field.shape],
            "data_type": self.field.dtype,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [self.shard_streams, self.shard_rows, *self.field.shape]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": np.zeros((), self.field.dtype).item(),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
