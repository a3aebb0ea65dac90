"""The user's data files that a stage reads, found by listening to the files that Python opens."""

import functools
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dqn_core
from dqn_core.files import cache_folder

_LARGEST_HASHED = 64 << 20  # a larger file is known by its size and time
_SYSTEM_FOLDERS = ("/proc", "/sys", "/etc", "/usr/share", "/usr/lib")
_INSTALLED = {"site-packages", "dist-packages"}

_listeners: list["_Listener"] = []


def file_digest(path: Path) -> str | None:
    """None if there is no such file."""
    try:
        status = path.stat()
        if not path.is_file():
            return None
        if status.st_size > _LARGEST_HASHED:
            return f"{status.st_size} {status.st_mtime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    except (OSError, ValueError):
        return None


def are_unchanged(files: Mapping[str, str], home: Path) -> bool:
    return all(file_digest(home / name) == digest for name, digest in files.items())


@contextmanager
def noting_data_files(named: Iterable[str], home: Path) -> Iterator[dict[str, str]]:
    """After the block, the mapping holds the digest of each file that it read and did not write.

    `named` are texts that may be paths, since a C library opens files unheard. A file within the workspace `home`
    is listed relative to it, so that the workspace can be moved.
    """
    _listen()
    listener, files = _Listener(home), dict[str, str]()
    for text in named:
        listener.note(text, os.O_RDONLY)
    _listeners.append(listener)
    try:
        yield files
    finally:
        _listeners.remove(listener)
    for path, digest in sorted(listener.digests.items()):
        if digest and path.exists():  # else it was a temporary file
            files[(path.relative_to(home) if path.is_relative_to(home) else path).as_posix()] = digest


class _Listener:
    def __init__(self, home: Path) -> None:
        self.digests: dict[Path, str | None] = {}
        """Each file as it was when first read, or None if it was written."""
        ours = (home / "runs", home / "mlruns", home / ".prefect", cache_folder(), Path(dqn_core.__file__).parent)
        others = (*_SYSTEM_FOLDERS, sysconfig.get_path("stdlib"), os.path.expanduser("~/.cache"))
        self._ignored = tuple(os.path.join(folder, "") for folder in (*ours, *others))

    def note(self, name: str, flags: int) -> None:
        path = Path(os.path.abspath(name))
        if str(path).startswith(self._ignored) or path.suffix in (".py", ".pyc") or _INSTALLED & set(path.parts):
            return
        if flags & (os.O_WRONLY | os.O_RDWR):
            self.digests[path] = None
        elif path not in self.digests:
            self.digests[path] = None  # hashing the file opens it, which comes back here
            self.digests[path] = file_digest(path)


@functools.cache
def _listen() -> None:
    """An audit hook cannot be removed, so a process gets one."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _listeners and not isinstance(arguments[0], int):
            for listener in _listeners:
                listener.note(os.fsdecode(arguments[0]), arguments[2])

    sys.addaudithook(hook)
