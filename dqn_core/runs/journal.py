"""The metrics journal. Only the part that a checkpoint covers counts, and only that part goes to MLflow."""

import json
import logging
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dqn_core.runs.documents import Json
from dqn_core.runs.files import writing

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    step: int
    timestamp_ms: int
    metrics: dict[str, float]
    end: int
    """The offset of the next line."""
    is_revision: bool = False
    """Whether its points replace earlier ones of the same step."""


class Journal:
    """Appends one JSON line per entry. Opening the journal drops whatever was written after `state`."""

    def __init__(self, path: Path, state: Json | None) -> None:
        self._path = path
        self._last_steps: dict[str, int] = dict(state["last_steps"]) if state else {}
        with writing(path):
            self._file = path.open("ab")
            self._bytes: int = min(state["bytes"] if state else 0, self._file.tell())
            self._file.truncate(self._bytes)
            self._crc = _crc32(path, 0, self._bytes, 0) or 0
            if state and (self._bytes, self._crc) != (state["bytes"], state["crc32"]):
                logger.warning("%s is damaged: earlier points may be missing or wrong. Training is unaffected.", path)
                self._append(b"\n")  # a line that was cut short must not swallow the next

    def add(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        """Append the metrics that have no point at `step` yet, and return them."""
        new = {key: float(value) for key, value in metrics.items() if self._last_steps.get(key, -1) < step}
        self._last_steps |= dict.fromkeys(new, step)
        return self._write_entry(step, new)

    def revise(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        """Append the metrics whose newest point is at `step`, to replace that one, and return them."""
        known = {key: float(value) for key, value in metrics.items() if self._last_steps.get(key) == step}
        return self._write_entry(step, known, revision=True)

    def commit(self) -> Json:
        with writing(self._path):
            self._file.flush()
            os.fsync(self._file.fileno())
        return {"bytes": self._bytes, "crc32": self._crc, "last_steps": dict(self._last_steps)}

    def close(self) -> None:
        with suppress(OSError):  # what is still buffered belongs to no checkpoint
            self._file.close()

    def _write_entry(self, step: int, metrics: dict[str, float], **flags: bool) -> dict[str, float]:
        if metrics:
            entry = {"step": step, "time_ms": time.time_ns() // 10**6, "metrics": metrics, **flags}
            self._append(json.dumps(entry).encode() + b"\n")
        return metrics

    def _append(self, line: bytes) -> None:
        with writing(self._path):
            self._file.write(line)
        self._bytes += len(line)
        self._crc = zlib.crc32(line, self._crc)


def read_journal(path: Path, end: int, start: int = 0) -> Iterator[Entry]:
    """The entries between two offsets. A damaged line is passed over; `verify` reports it."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start)
        while start < end and (line := file.readline()):
            start += len(line)
            try:
                stored = json.loads(line)
                point = int(stored["step"]), int(stored["time_ms"]), dict(stored["metrics"])
                entry = Entry(*point, start, "revision" in stored)
            except (ValueError, KeyError, TypeError):
                continue
            yield entry


def journal_is_intact(path: Path, state: Json, since: Json | None = None) -> bool:
    """Whether the journal matches `state`. With `since`, an earlier state, only the bytes after it are read."""
    start, crc = (since["bytes"], since["crc32"]) if since else (0, 0)
    return bool(start <= state["bytes"] and _crc32(path, start, state["bytes"], crc) == state["crc32"])


def _crc32(path: Path, start: int, end: int, crc: int) -> int | None:
    """Continue `crc` over the file's bytes from `start` to `end`, or return None if the file ends sooner."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start)
        while block := file.read(min(end - start, 1 << 20)):
            crc, start = zlib.crc32(block, crc), start + len(block)
    return crc if start == end else None
