"""Durable writes: after a crash a file is the old one or the new one, never a mixture."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from dqn_core.errors import CorruptError, InputError, RunError, StorageError
from dqn_core.retrying import keep_trying

TEMPORARY_SUFFIX = ".tmp"
_NO_DAMAGE = (errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_RENAME_SECONDS = 2.0
_NETWORK_FILE_SYSTEM = re.compile("nfs|cifs|smb|afs|lustre|gpfs|beegfs|ceph|gluster|panfs|weka|sshfs")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the operating system's complaints about `path` into a `StorageError`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(f"The disk is full: cannot write {path}. Free some space.") from error
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


def take_lock(path: Path, refusal: str) -> AbstractContextManager[object]:
    """Lock a file, for a `with` block to release. If another process has it, raise `refusal` at once."""
    with writing(path):
        try:
            return FileLock(path).acquire(timeout=0)
        except Timeout:
            raise InputError(refusal) from None


def cache_folder() -> Path:
    """The folder for files that any workspace can reuse, and can make again."""
    folder = os.environ.get("DQNFLOW_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dqnflow")
    return Path(folder).expanduser()


def is_on_a_network(path: Path) -> bool:
    """Whether other hosts may have the folder mounted too."""
    kind, options = _mount_of(path)
    return bool(_NETWORK_FILE_SYSTEM.search(kind) or "remote" in options.split(","))


def is_in_ram(path: Path) -> bool:
    return _mount_of(path)[0] in ("tmpfs", "ramfs")


def _mount_of(path: Path) -> tuple[str, str]:
    """The kind and the options of the file system that holds the path."""
    import psutil

    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return (nearest.fstype, nearest.opts) if nearest else ("", "")


def read_failure(source: object, error: OSError) -> RunError:
    """The error to raise when a file that a run depends on cannot be read."""
    if isinstance(error, FileNotFoundError):
        return CorruptError(f"{source} is missing.")
    if error.errno in _NO_DAMAGE:  # so no reason to give up a checkpoint
        return StorageError(f"{source} cannot be read: {error.strerror}.")
    return CorruptError(f"{source} is damaged: it cannot be read ({error.strerror}).")


@contextmanager
def atomic_file(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` when the block ends well. `durable` also survives a power cut."""
    temporary = path.with_name(f"{path.name}.{os.getpid()}{TEMPORARY_SUFFIX}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            rename(temporary, path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def write_atomic(path: Path, data: bytes, *, durable: bool = True) -> None:
    with atomic_file(path, durable=durable) as file:
        file.write(data)


def rename(source: Path, target: Path) -> None:
    """Rename, and retry for a while: virus scanners and sync clients hold files open for a moment."""
    keep_trying(lambda: os.replace(source, target), OSError, _RENAME_SECONDS)


def sync_folder(path: Path) -> None:
    """Make the renames in a folder durable. Windows and some mounted drives have no such call."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            with suppress(OSError):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
