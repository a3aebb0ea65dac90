"""A `.npz` file of transitions, checked and read a block at a time."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from dqn_core.envs.spaces import Part, Space, Spaces
from dqn_core.errors import InputError, suggest
from dqn_core.replay.log import OBSERVATION

_BLOCK_BYTES = 8 << 20
_MOST_INFERRED_ACTIONS = 1 << 16
_NEXT = "next_"
_SPELLINGS = {
    OBSERVATION: ("observations", "observation", "obs", "states", "state"),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    _NEXT + OBSERVATION: ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
    "terminated": ("terminated", "terminations", "terminals", "dones", "done"),
    "truncated": ("truncated", "truncations", "timeouts"),
}
_BY_SPELLING = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_FLAG = Part((), Discrete(2))

Block = dict[str, np.ndarray]


class NpzFile:
    """Arrays are known by replay's names for them: `observation`, `next_observation.speed`, `action`, ..."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._members: dict[str, str] = {}
        self._headers: dict[str, tuple[tuple[int, ...], bool, np.dtype]] = {}
        with self._open() as archive:
            keys = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
            for key in keys:
                stem, dot, part = key.partition(".")
                if name := _BY_SPELLING.get(stem.lower()):
                    if (name := name + dot + part) in self._members:
                        raise InputError(f"{path} has both '{self._members[name]}' and '{key}'. Keep one.")
                    self._members[name] = key
                    with archive.open(f"{key}.npy") as member:
                        self._headers[name] = _read_header(member)
        present = {name.partition(".")[0] if OBSERVATION in name else name for name in self._members}
        for name, (usual, *_) in _SPELLINGS.items():
            if name not in present and name != "truncated":
                raise InputError(f"{path} has no '{usual}' array. It has: {', '.join(keys) or 'nothing'}.")
        self.rows = (self._headers["reward"][0] or (0,))[0]
        for name, (shape, _, dtype) in self._headers.items():
            if dtype.kind not in "biuf":
                raise InputError(f"{path}: '{self._members[name]}' holds {dtype} values, not numbers.")
            if not self.rows or shape[:1] != (self.rows,) or not math.prod(shape):
                raise InputError(
                    f"{path}: '{self._members[name]}' has shape {shape} and '{self._members['reward']}' has "
                    f"{self._headers['reward'][0]}. Every array needs one row per transition."
                )

    def infer_spaces(self, *, discrete: bool | None, action: Space | None = None) -> Spaces:
        """The spaces that the data itself implies, for when there is no simulator to declare them.

        If `discrete` is None, actions that are stored as integers are Discrete.
        """
        if discrete is None:
            discrete = self._headers["action"][2].kind != "f"
        boxes: dict[str, Box] = {}
        for name, (shape, _, dtype) in sorted(self._headers.items()):
            if name.startswith(OBSERVATION):
                is_pixels = dtype == np.uint8
                boxes[name] = Box(0, 255, shape[1:], np.uint8) if is_pixels else Box(-np.inf, np.inf, shape[1:])
        spaces = Spaces(_nest(boxes, OBSERVATION), action or self._action_range(discrete))
        for name in boxes.keys() - spaces.parts.keys():
            raise InputError(
                f"{self.path}: '{self._members[name]}' cannot be a part of the observation. Name every part "
                "'observations.NAME', with names of letters, digits and _ that differ by more than their case."
            )
        return spaces

    def check(self, spaces: Spaces) -> None:
        for _ in self.blocks(spaces):
            pass

    def blocks(self, spaces: Spaces) -> Iterator[Block]:
        """Every row, checked against `spaces` and cast to their dtypes."""
        parts = {**spaces.parts, **{_NEXT + name: part for name, part in spaces.parts.items()}}
        parts |= {"action": Part((), spaces.action), "reward": Part((), Box(-np.inf, np.inf, ()))}
        parts |= {name: _FLAG for name in ("terminated", "truncated") if name in self._members}
        for name, part in parts.items():
            if name not in self._members:
                raise InputError(f"{self.path} has no '{name}' array.{suggest(name, self._members.values())}")
            shape = self._headers[name][0][1:]
            if [side for side in shape if side != 1] != [side for side in part.field.shape if side != 1]:
                raise InputError(
                    f"{self.path}: each row of '{self._members[name]}' has shape {shape}, but must have "
                    f"{part.field.shape}."
                )
        start = 0
        for block in self._read(list(parts)):
            for name, part in parts.items():
                values = block[name].reshape(-1, *part.field.shape)
                if _problem(name, part, values):
                    row, problem = next((i, p) for i, v in enumerate(values) if (p := _problem(name, part, v)))
                    raise InputError(f"{self.path}: row {start + row} of '{self._members[name]}' {problem}.")
                block[name] = values.astype(part.field.dtype)
            if "truncated" in block and self._members["terminated"].lower().startswith("done"):
                block["terminated"] &= 1 - block["truncated"]  # "done" covers time limits too
            start += len(values)
            yield block

    def _action_range(self, discrete: bool) -> Space:
        low, high, whole = np.inf, -np.inf, True
        for block in self._read(["action"]):
            whole = whole and bool((block["action"] == np.trunc(block["action"])).all())
            low, high = np.minimum(low, block["action"].min(0)), np.maximum(high, block["action"].max(0))
        if not np.isfinite([low, high]).all():
            raise InputError(f"{self.path}: '{self._members['action']}' holds NaN or infinity.")
        if not discrete:
            return Box(np.atleast_1d(np.float32(low)), np.atleast_1d(np.float32(high)))
        if np.size(low) > 1:
            raise InputError(
                f"{self.path} has {np.size(low)} actions per row. For those, set agent.kind to sac, td3 or ddpg."
            )
        if not whole:
            raise InputError(
                f"{self.path} has actions that are no integers. For those, set agent.kind to sac, td3 or ddpg."
            )
        first, last = int(np.min(low)), int(np.max(high))
        if last - first >= _MOST_INFERRED_ACTIONS:
            raise InputError(
                f"{self.path} has actions from {first:,} to {last:,}, and each number between would get an output. "
                "Number the actions without gaps, or declare init.action_space."
            )
        return Discrete(last - first + 1, start=first)

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except InputError:
            raise
        except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{self.path} is not a readable .npz file: {error}.") from None

    def _read(self, names: list[str]) -> Iterator[Block]:
        row_bytes = sum(math.prod(self._headers[n][0][1:]) * self._headers[n][2].itemsize for n in names)
        count = max(1, _BLOCK_BYTES // row_bytes)
        with self._open() as archive:
            columns = [_read_blocks(archive, f"{self._members[name]}.npy", count) for name in names]
            for arrays in zip(*columns, strict=True):
                yield dict(zip(names, arrays, strict=True))


def _nest(boxes: dict[str, Box], name: str) -> Space:
    """The space of the arrays under `name`: `observation.arm.angle` is a Dict inside a Dict."""
    if name in boxes:
        return boxes[name]
    keys = {inner.removeprefix(f"{name}.").partition(".")[0] for inner in boxes if inner.startswith(f"{name}.")}
    return Dict([(key, _nest(boxes, f"{name}.{key}")) for key in sorted(keys)])


def _problem(name: str, part: Part, values: np.ndarray) -> str | None:
    space, problem = part.space, part.problem(values)
    if not problem and name == "action" and isinstance(space, Box):
        slack = 1e-6 * (1 + np.abs(space.low) + np.abs(space.high))  # float64 data beside float32 bounds
        if ((values < space.low - slack) | (values > space.high + slack)).any():
            return f"holds a value outside {' '.join(str(space).split()):.200}"
    return problem


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(member) == (1, 0):
        return np.lib.format.read_array_header_1_0(member)
    return np.lib.format.read_array_header_2_0(member)


def _read_blocks(archive: zipfile.ZipFile, name: str, count: int) -> Iterator[np.ndarray]:
    with archive.open(name) as member:
        shape, fortran_order, dtype = _read_header(member)
        if not fortran_order:
            for start in range(0, shape[0], count):
                rows = min(count, shape[0] - start)
                data = member.read(rows * math.prod(shape[1:]) * dtype.itemsize)
                yield np.frombuffer(data, dtype).reshape(rows, *shape[1:])
            return
        # Arrays that come from MATLAB lie column by column, so rows cannot be read in order.
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(member, file)
            file.flush()
            for start in range(0, shape[0], count):
                yield np.array(np.memmap(file, dtype, "r", shape=shape, order="F")[start : start + count], order="C")
