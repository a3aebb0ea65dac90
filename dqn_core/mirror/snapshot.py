"""Holding a checkpoint's files still while they are uploaded. Training replaces and deletes them meanwhile."""

import os
import shutil
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dqn_core.mirror.commits import CONTENTS, JOURNAL, Commit, is_mirrored
from dqn_core.runs.checkpoints import Checkpoint
from dqn_core.runs.files import TEMPORARY_SUFFIX
from dqn_core.runs.run import Run

PIECE_BYTES = 32 << 20  # in RAM at a time
JOURNAL_PIECE_BYTES = 64 << 10  # only the last piece changes, so this bounds what is sent twice
SETTLED_NS = 3 * 10**9  # FAT counts time in steps of 2 s, so a younger file can change and look the same


class _HardLink:
    """A second name for a file's present content, which lasts for as long as a segment refers to it."""

    def __init__(self, source: Path, folder: Path) -> None:
        self.path = folder / uuid.uuid4().hex
        weakref.finalize(self, _discard, self.path)
        try:
            os.link(source, self.path)
        except OSError:  # no hard links on this drive
            shutil.copyfile(source, self.path)


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@dataclass
class Segment:
    """A stretch of a file: waiting in `source`, or uploaded as `piece`, or neither if the mirror has lost it."""

    source: _HardLink | Path | None
    start: int
    length: int
    piece: str | None = None

    def read(self) -> bytes:
        assert self.source
        with (self.source if isinstance(self.source, Path) else self.source.path).open("rb") as file:
            file.seek(self.start)
            return file.read(self.length)


@dataclass(frozen=True)
class Snapshot:
    commit: Commit
    """The commit to publish. The writer adds its `files` once their pieces are uploaded."""
    files: dict[str, list[Segment]]


class Snapshots:
    """Takes a run's snapshots. An unchanged file shares its segments with the last one, and is not read again."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._folder = run.path / "mirror" / "pins"
        self._earlier: dict[str, tuple[object, list[Segment]]] = {}
        self._journal: list[Segment] = []
        self.clear()

    def take(self, checkpoint: Checkpoint) -> Snapshot:
        """Hold the run's files as they are at a checkpoint. Call this before training's next step."""
        self._folder.mkdir(parents=True, exist_ok=True)
        found: dict[str, tuple[object, list[Segment]]] = {}
        for name, path in self._files(checkpoint):
            status = path.stat()
            stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
            earlier, segments = self._earlier.get(name, (None, []))
            if earlier != stamp or not all(segment.source or segment.piece for segment in segments):
                segments = _cut(_HardLink(path, self._folder), status.st_size, PIECE_BYTES)
            found[name] = (stamp if time.time_ns() - status.st_mtime_ns > SETTLED_NS else None, segments)
        self._earlier = found
        # The journal only grows, so it needs no link.
        journal = _cut(self._run.journal_path, checkpoint.manifest["journal"]["bytes"], JOURNAL_PIECE_BYTES)
        for index, old in enumerate(self._journal):
            if old.piece and old.length == journal[index].length:
                journal[index] = old
        self._journal = journal
        files = {name: segments for name, (_, segments) in found.items()}
        return Snapshot(Commit.at(self._run, checkpoint), files | {JOURNAL: journal})

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _files(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Path]]:
        root = self._run.path
        for top in (checkpoint.path, *(root / name for name in CONTENTS if name not in (JOURNAL, "checkpoints"))):
            for path in (top, *top.rglob("*")):
                name = path.relative_to(root).as_posix()
                if path.suffix != TEMPORARY_SUFFIX and is_mirrored(name) and path.is_file():
                    yield name, path


def _cut(source: _HardLink | Path, size: int, max_length: int) -> list[Segment]:
    return [Segment(source, start, min(max_length, size - start)) for start in range(0, size, max_length)]
