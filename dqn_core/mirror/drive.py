"""Telling a mirror whose drive is unmounted from one that was emptied.

Both look like a missing folder. Writing to the first would make its path again on the local disk, where no other
machine finds it, and where it can keep the drive from being mounted again. So a run notes the inode of each folder
that it was mirrored to, and a resume knows it too.
"""

from contextlib import suppress

from dqn_core.errors import CorruptError, StorageError
from dqn_core.mirror.store import Store
from dqn_core.runs.documents import Json, read_document, write_document
from dqn_core.runs.run import Run

_NOTES = "mirror/folders.json"


def recall_drive(run: Run, store: Store) -> None:
    """Have the store insist on the drive on which the run last found it."""
    store.expect_drive(_inodes(run).get(store.url), run.name)


def remember_drive(run: Run, store: Store) -> None:
    """Note the drive that the run has just written to, and have the store insist on it."""
    if (inode := store.inode()) is not None:
        store.expect_drive(inode, run.name)
        with suppress(StorageError):  # a full disk is for the next checkpoint to report
            write_document(run.path / _NOTES, _inodes(run) | {store.url: inode})


def _inodes(run: Run) -> Json:
    with suppress(CorruptError):
        return read_document(run.path / _NOTES)
    return {}
