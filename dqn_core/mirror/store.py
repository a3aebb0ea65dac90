"""The four calls that a mirror needs of a file system: list, read, write and delete."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from dqn_core.errors import InputError, StorageError
from dqn_core.runs.files import sync_folder, write_atomic
from dqn_core.spec.storage import StorageSpec

ANSWER_SECONDS = 15.0
COLAB_DRIVE = Path("/content/drive")


class MirrorError(StorageError):
    """The mirror cannot be reached, read or written just now."""


def locate(url: str, folder: Path | None = None) -> str:
    """Check a mirror's URL without contacting it. A relative folder starts at `folder`, or the current one."""
    import fsspec

    try:
        url = str(StorageSpec.check_mirror(url))
    except ValueError as error:
        raise InputError(f"The mirror {error}.") from None
    protocol, is_url, _ = url.partition("://")
    if not is_url or protocol in ("file", "local"):
        path = fsspec.core.strip_protocol(url) if is_url else url
        resolved = Path(os.path.abspath((folder or Path()) / Path(path).expanduser()))
        if resolved.is_file():
            raise InputError(f"The mirror {resolved} is a file, not a folder.")
        return str(resolved)
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise InputError(f"The mirror {url} has a protocol, '{protocol}', that fsspec does not know.") from None
    except ImportError as error:
        raise InputError(f"The mirror {url} needs another package: {error}.") from None
    return url.rstrip("/")


class Store:
    """A folder or an object store. Its keys are paths below its URL, with forward slashes."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = locate(url)
        self.is_folder = "://" not in self.url
        self._drive_inode: int | None = None
        self._run_folder = Path(self.url)
        self._root = fsspec.core.strip_protocol(self.url).rstrip("/")

    @cached_property
    def _files(self) -> Any:
        """The fsspec file system. It is made at its first use, since some connect when they are made."""
        import fsspec

        # Not the shared instance, since a lease must never be judged by a cached listing.
        files, _ = fsspec.url_to_fs(self.url, skip_instance_cache=True)
        files.dircache.use_listings_cache = False
        return files

    def inode(self) -> int | None:
        """The inode of the store's folder, or None if there is no such folder."""
        with suppress(OSError):
            return os.stat(self.url).st_ino
        return None

    def expect_drive(self, inode: int | None, run_name: str) -> None:
        """Refuse every contact while the store's folder has another inode than this, and lacks the run's folder.

        That tells an unmounted drive from an emptied one. Writing would make the drive's path again on the local disk,
        where no other machine finds it, and where it can keep the drive from being mounted again.
        """
        self._drive_inode, self._run_folder = inode, Path(self.url, run_name)

    def require_answer(self, folder: str) -> None:
        """Fail soon if the mirror is down: S3 clients retry for minutes, and a lost mount blocks for ever."""
        failures: list[MirrorError] = []

        def ask() -> None:
            try:
                self.names(folder)
            except MirrorError as error:
                failures.append(error)

        asking = threading.Thread(target=ask, name="dqnflow-mirror-probe", daemon=True)
        asking.start()
        asking.join(ANSWER_SECONDS)
        if asking.is_alive():
            raise MirrorError(f"The mirror {self.url} did not answer within {ANSWER_SECONDS:g} s.")
        if failures:
            raise failures[0]

    def names(self, folder: str) -> list[str]:
        with self._contact(), suppress(FileNotFoundError):
            return sorted(path.rpartition("/")[2] for path in self._files.ls(self._path(folder), detail=False))
        return []

    def read(self, key: str) -> bytes | None:
        with self._contact(), suppress(FileNotFoundError):
            return bytes(self._files.cat_file(self._path(key)))
        return None

    def write(self, key: str, data: bytes) -> None:
        path = self._path(key)
        with self._contact():
            if self.is_folder:
                write_atomic(Path(path), data)
                sync_folder(Path(path).parent)
                return
            # Object stores have no folders, and there `makedirs` would create a misspelt bucket.
            if not self._files.async_impl:
                self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._files.pipe_file(path, data)

    def delete(self, keys: Iterable[str], *, emptying: bool = False) -> None:
        """Delete files. `emptying` truncates each first, for a drive whose trash counts towards its quota."""
        for key in keys:
            with self._contact(), suppress(FileNotFoundError):
                if emptying and self.is_folder:
                    os.truncate(self._path(key), 0)
                self._files.rm_file(self._path(key))

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    def _require_mounted(self) -> None:
        """Refuse a drive that is not mounted. Its path would be made on the very disk that the mirror is to outlast."""
        top = next((path for path in (Path(self.url), *Path(self.url).parents) if path.parent == COLAB_DRIVE), None)
        if top and not top.is_dir():
            raise MirrorError(f"The mirror {self.url} is not on Drive: {top} is missing. Call drive.mount first.")
        # A drive that is mounted again may have other inodes, but then it has the run's own folder.
        if self._drive_inode is not None and not self._run_folder.is_dir() and self.inode() != self._drive_inode:
            raise MirrorError(
                f"The mirror {self.url} has gone, as when its drive is unmounted. If you deleted it, "
                f"make the folder {self._run_folder} to have it filled again."
            )

    @contextmanager
    def _contact(self) -> Iterator[None]:
        try:
            self._require_mounted()
            yield
        except MirrorError:
            raise
        except Exception as error:  # each file system has errors of its own, and few are OSErrors
            cause = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
            raise MirrorError(f"The mirror {self.url} cannot be used ({cause}).") from error
