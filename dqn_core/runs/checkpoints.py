"""Checkpoints: numbered folders whose manifest, written last, is the commit."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dqn_core.errors import CorruptError
from dqn_core.runs.documents import Json, read_bytes, read_document, write_document
from dqn_core.runs.files import sync_folder, write_atomic
from dqn_core.runs.migrations import migrate_arrays, migrate_manifest

MANIFEST = "manifest.json"
POLICY = "policy.safetensors"
ARRAYS = "state.safetensors"
KEEP = 2

_ARRAY = "$array"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Json

    @property
    def step(self) -> int:
        return int(self.manifest["summary"]["step"])

    @property
    def policy_path(self) -> Path:
        return self.path / POLICY

    def problems(self) -> Iterator[str]:
        """Yield one message for each of the checkpoint's own files that is damaged."""
        for name in (POLICY, ARRAYS):
            try:
                self._read(name)
            except CorruptError as error:
                yield str(error)

    def state(self) -> dict[str, Any]:
        """The tree that was saved, with its arrays back in place, in the present format."""
        try:
            state: dict[str, Any] = _join(self.manifest["state"], safetensors.numpy.load(self._read(ARRAYS)))
        except (safetensors.SafetensorError, KeyError):
            raise CorruptError(f"{self.path / ARRAYS} is damaged, or was not written by dqnflow.") from None
        migrate_arrays(state["trainer"], self.manifest["run"])
        return state

    def _read(self, name: str) -> bytes:
        data = read_bytes(self.path / name)
        if hashlib.sha256(data).hexdigest() != self.manifest["files"][name]:
            raise CorruptError(f"{self.path / name} is damaged: its checksum does not match.")
        return data


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path

    def folders(self) -> list[Path]:
        """The checkpoints' folders, newest first, including any that a crash left without a manifest."""
        numbered = (folder for folder in self.path.glob("*") if folder.name.isdecimal())
        return sorted(numbered, key=lambda folder: int(folder.name), reverse=True)

    def committed(self) -> list[Path]:
        return [folder for folder in self.folders() if (folder / MANIFEST).exists()]

    def readable(self) -> Iterator[Checkpoint]:
        """The checkpoints whose manifest is intact, newest first."""
        for folder in self.committed():
            with suppress(CorruptError):
                yield open_checkpoint(folder)

    def latest(self) -> Checkpoint | None:
        # A live run may prune every folder of a listing before we get to read one.
        return next(self.readable(), None) or next(self.readable(), None)

    def write(self, policy: bytes, state: dict[str, Any], manifest: Json) -> Checkpoint:
        """Commit `state`, a tree of JSON values and arrays. What `manifest` names must be durable already."""
        committed = self.committed()
        folder = self.path / f"{int(committed[0].name) + 1 if committed else 1:06d}"
        arrays: dict[str, np.ndarray] = {}
        tree = _split(state, arrays, "")
        files = {}
        try:
            for name, data in ((POLICY, policy), (ARRAYS, safetensors.numpy.save(arrays))):
                write_atomic(folder / name, data)
                files[name] = hashlib.sha256(data).hexdigest()
            sync_folder(folder)
            manifest = {**manifest, "files": files, "state": tree}
            write_document(folder / MANIFEST, manifest)
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        sync_folder(folder)
        sync_folder(self.path)
        return Checkpoint(folder, read_document(folder / MANIFEST))

    def delete_all_but(self, kept: list[Checkpoint]) -> None:
        for folder in set(self.folders()) - {checkpoint.path for checkpoint in kept}:
            with suppress(OSError):  # a reader on Windows holds it; the next checkpoint tries again
                (folder / MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(folder)


def open_checkpoint(folder: Path) -> Checkpoint:
    """Read a checkpoint's manifest, in the present format."""
    try:
        return Checkpoint(folder, migrate_manifest(read_document(folder / MANIFEST)))
    except (LookupError, TypeError, AttributeError) as error:
        raise CorruptError(f"{folder / MANIFEST} was not written by dqnflow ({error!r}).") from None


def _split(tree: Any, arrays: dict[str, np.ndarray], path: str) -> Any:
    if isinstance(tree, np.ndarray):
        arrays[path] = np.asarray(tree, order="C")
        return {_ARRAY: path}
    if isinstance(tree, dict):
        return {key: _split(value, arrays, f"{path}/{key}") for key, value in tree.items()}
    if isinstance(tree, list):
        return [_split(value, arrays, f"{path}/{index}") for index, value in enumerate(tree)]
    return tree


def _join(tree: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(tree, dict):
        return arrays[tree[_ARRAY]] if _ARRAY in tree else {key: _join(value, arrays) for key, value in tree.items()}
    return [_join(value, arrays) for value in tree] if isinstance(tree, list) else tree
