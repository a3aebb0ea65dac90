"""Telling a mirror whose drive is unmounted from one that was emptied.

Both look like a missing folder. Writing to the first would make its path again on the local disk, where no other
machine finds it, and where it can keep the drive from being mounted again.
"""

from contextlib import suppress
from pathlib import Path

from dqn_core.errors import CorruptError, StorageError
from dqn_core.mirror.commits import Mirror
from dqn_core.mirror.store import MirrorError
from dqn_core.runs.documents import Json, read_document, write_document
from dqn_core.runs.run import Run


class Drive:
    """The run notes the inode of each folder that it was mirrored to, so a resume knows it too."""

    def __init__(self, run: Run, mirror: Mirror) -> None:
        self._mirror = mirror
        self._root = Path(mirror.store.url)
        self._notes_path = run.path / "mirror" / "folders.json"
        self._inodes: Json = {}
        with suppress(CorruptError):
            self._inodes = read_document(self._notes_path)

    def remember(self) -> None:
        """Call it once the run has written to the mirror."""
        if self._mirror.store.is_folder and (inode := self._inode()) is not None:
            self._inodes[str(self._root)] = inode
            with suppress(StorageError):  # a full disk is for the next checkpoint to report
                write_document(self._notes_path, self._inodes)

    def require_mounted(self) -> None:
        """A drive that is mounted again may have other inodes, but then it has the run's own folder."""
        known = self._inodes.get(str(self._root))
        if known is not None and not Path(self._mirror.url).is_dir() and self._inode() != known:
            raise MirrorError(
                f"The mirror {self._root} has gone, as when its drive is unmounted. If you deleted it, "
                f"make the folder {self._mirror.url} to have it filled again."
            )

    def _inode(self) -> int | None:
        with suppress(OSError):
            return self._root.stat().st_ino
        return None
