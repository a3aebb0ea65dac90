"""The user's data files that a stage reads, found by listening to the files that Python opens."""

import functools
import hashlib
import os
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

import dqn_core
from dqn_core.runs.files import cache_folder

_LARGEST_HASHED = 64 << 20  # a larger file is known by its size and time
_SYSTEM_FOLDERS = ("/proc", "/sys", "/etc", "/usr/share", "/usr/lib")
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

_listeners: list["_Listener"] = []
_HASHING = ContextVar("hashing", default=False)  # hashing a file opens it, which is no read of the stage's


def file_digest(path: Path) -> str | None:
    """A digest of the file, or None if there is none. `*.csv` stands for the names of all such files in its folder."""
    try:
        if path.stem == "*":
            names = sorted(name for name in os.listdir(path.parent) if Path(name).suffix == path.suffix)
            return hashlib.sha256(repr(names).encode()).hexdigest()[:16]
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
def noting_data_files(home: Path, inputs: Iterable[str] = (), named: Iterable[str] = ()) -> Iterator[dict[str, str]]:
    """Yield a mapping that, after the block, holds the digest of each file that the block read and did not write,
    and of each listing of a folder from which it read.

    A C library opens files without telling Python, so `inputs` and `named` are texts that may be paths. One of
    `named` that changes within the block was an output. A file within the workspace `home` is listed relative to
    it, so that the workspace can be moved.
    """
    _listen()
    listener, files = _Listener(home), dict[str, str]()
    for text in inputs:
        listener.note_open(text, os.O_RDONLY)
    for text in named:
        listener.note_name(text)
    _listeners.append(listener)
    try:
        yield files
    finally:
        _listeners.remove(listener)
    for path, digest in sorted(listener.what_was_read().items()):
        files[(path.relative_to(home) if path.is_relative_to(home) else path).as_posix()] = digest


class _Listener:
    def __init__(self, home: Path) -> None:
        self._opened: dict[Path, str | None] = {}
        """The digest of each file when it was first read, or None if it was written."""
        self._named: dict[Path, str | None] = {}
        self._listed: set[Path] = set()
        self._began = time.time_ns()
        ours = (home / "runs", home / "mlruns", home / ".prefect", cache_folder(), Path(dqn_core.__file__).parent)
        others = (*_SYSTEM_FOLDERS, _STANDARD_LIBRARY, os.path.expanduser("~/.cache"))
        self._ignored = tuple(os.path.join(folder, "") for folder in (*ours, *others))

    def note_open(self, name: str, flags: int) -> None:
        if not (path := self._users_path(name)) or path.suffix in (".py", ".pyc"):
            return
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._opened[path] = None
        elif path not in self._opened:
            self._opened[path] = None if self._is_new(path) else _digest_unnoted(path)

    def note_name(self, name: str) -> None:
        if (path := self._users_path(name)) and path not in self._named and path.stem != "*":
            self._named[path] = _digest_unnoted(path)

    def note_listing(self, name: str) -> None:
        self._listed.add(Path(os.path.abspath(name)))

    def what_was_read(self) -> dict[Path, str]:
        """The digests of the files and listings that were read. A file that is gone was a temporary one."""
        named = {path: digest for path, digest in self._named.items() if digest and digest == _digest_unnoted(path)}
        read = {path: digest for path, digest in (named | self._opened).items() if digest and path.exists()}
        listings = {path.with_name(f"*{path.suffix}") for path in read if path.parent in self._listed and path.suffix}
        return read | {path: digest for path in listings if (digest := _digest_unnoted(path))}

    def _users_path(self, name: str) -> Path | None:
        path = Path(os.path.abspath(name))
        return None if str(path).startswith(self._ignored) or _INSTALLED & set(path.parts) else path

    def _is_new(self, path: Path) -> bool:
        """Whether the file was written within the block, as by a solver that the simulator starts."""
        with suppress(OSError, ValueError):
            return self._began < path.stat().st_mtime_ns <= time.time_ns()
        return False


def _digest_unnoted(path: Path) -> str | None:
    token = _HASHING.set(True)
    try:
        return file_digest(path)
    finally:
        _HASHING.reset(token)


def _is_import(frame: FrameType | None) -> bool:
    """Whether a call into the system comes from Python's search for a module or a distribution."""
    while frame and (name := frame.f_code.co_filename).startswith(("<frozen", _STANDARD_LIBRARY)):
        if "importlib" in name:
            return True
        frame = frame.f_back
    return False


def _paths_in(*values: Any) -> list[str]:
    return [os.fsdecode(value) for value in values if isinstance(value, str | bytes | os.PathLike)]


@functools.cache
def _listen() -> None:
    """Install the audit hook, once in a process, since it cannot be removed."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        for listener in _listeners if _listeners and not _HASHING.get() else ():
            if event == "open":
                for path in _paths_in(arguments[0]):
                    listener.note_open(path, arguments[2])
            elif event == "os.rename":
                for path in _paths_in(arguments[1]):
                    listener.note_open(path, os.O_WRONLY)
            elif event in ("os.listdir", "os.scandir") and not _is_import(sys._getframe().f_back):
                for path in _paths_in(arguments[0] or "."):
                    listener.note_listing(path)
            elif event == "subprocess.Popen":
                _, command, folder, _ = arguments
                paths = _paths_in(*command) if isinstance(command, list | tuple) else []
                is_installed_program = bool(paths) and os.path.isabs(paths[0])
                for path in paths[is_installed_program:]:
                    listener.note_name(os.path.join(*_paths_in(folder), path))

    sys.addaudithook(hook)
