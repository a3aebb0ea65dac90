"""The replay log: every step of every environment, in time order, stored once."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from dqn_core.errors import CorruptError, InputError
from dqn_core.replay.column import Column, Extent
from dqn_core.replay.layout import Field, Layout
from dqn_core.replay.shards import ChunkCodec, OpenShards
from dqn_core.runs.documents import Json, seal, unseal
from dqn_core.runs.files import sync_folder, write_atomic

OBSERVATION = "observation"
LAST = "last_"  # prefix of the columns that have one row per episode
_STEP_FIELDS = {"reward": Field((), "float32"), "outcome": Field((), "uint8"), "episode": Field((), "uint32")}
LARGEST_REWARD = float(np.finfo(np.float32).max)
_OBSERVATION_NAME = re.compile(rf"{OBSERVATION}(\.\w+)*", re.ASCII)


class Outcome(IntEnum):
    """What a step led to. A time limit is no outcome: the episode ends, but its value goes on."""

    NONE = 0
    TERMINATED = 1
    LIFE_LOST = 2


_OUTCOMES = tuple(Outcome)


class ReplayLog:
    """A zarr group with one array per column, each shaped (streams, rows, ...).

    A stream is one environment. Step number `row * streams + stream` identifies a transition, and the
    newest `capacity` of them are the window that is sampled. Use `create` or `open` to get one.
    """

    def __init__(self, path: Path, description: Json, cache_bytes: int, threads: int) -> None:
        self.path = path
        self.streams: int = description["streams"]
        self.capacity: int = description["capacity"]
        self.history: int = description["history"]
        self.reward_range = (0.0, 0.0)
        self._description = description
        self._files = OpenShards()
        layouts = {name: Layout.from_json(stored) for name, stored in description["columns"].items()}
        self.observation_names = [name for name in layouts if _OBSERVATION_NAME.fullmatch(name)]
        expected = {"action", *_STEP_FIELDS, *self.observation_names, *(LAST + n for n in self.observation_names)}
        if set(layouts) != expected or any(np.dtype(x.field.dtype).kind not in "biuf" for x in layouts.values()):
            raise CorruptError(f"Replay in {path} is damaged: its columns are not those of a replay log.")
        self._codec = ChunkCodec(threads)
        cache_rows = self._share_cache(layouts, cache_bytes)
        self.columns = {
            name: Column(path / name, layout, self.streams, cache_rows[name], self._files, self._codec)
            for name, layout in layouts.items()
        }
        self._episodes = self.columns[LAST + self.observation_names[0]]

    @classmethod
    def create(
        cls,
        path: str | PathLike[str],
        *,
        observation: Field | Mapping[str, Field],
        action: Field,
        capacity: int,
        streams: int = 1,
        history: int = 16,
        cache_bytes: int = 64 << 20,
        threads: int = 1,
    ) -> Self:
        """Start an empty log in a new or empty folder.

        An observation of several parts is a mapping whose keys are `observation.NAME`. `history` rows
        before the window stay on disk, for the frame stacks of its oldest steps.
        """
        path = Path(path)
        parts = dict(observation) if isinstance(observation, Mapping) else {OBSERVATION: observation}
        for name, field in {**parts, "action": action}.items():
            if not (isinstance(field, Field) and isinstance(field.shape, tuple | list)):
                raise InputError(
                    f"The {name} must be a Field of a shape and a dtype, but is {field!r:.80}. "
                    "For a Gymnasium space, pass Field(space.shape, space.dtype.name)."
                )
        if not parts or not all(map(_OBSERVATION_NAME.fullmatch, parts)):
            raise InputError("The parts of an observation must be named 'observation.NAME'.")
        if not 1 <= streams <= capacity:
            raise InputError("A replay log needs at least one stream, and capacity for a step of each.")
        if path.exists() and any(path.iterdir()):
            raise InputError(f"{path} is not empty. Use ReplayLog.open to go on with an existing log.")
        fields = {**parts, "action": action, **_STEP_FIELDS, **{LAST + n: f for n, f in parts.items()}}
        columns = {n: Layout.choose(f, streams, capacity // streams).to_json() for n, f in fields.items()}
        description = {"streams": streams, "capacity": capacity, "history": history, "columns": columns}
        return cls(path, description, cache_bytes, threads)

    @classmethod
    def open(
        cls, path: str | PathLike[str], state: Json | None = None, *, cache_bytes: int = 64 << 20, threads: int = 1
    ) -> Self:
        """Open a log as it was when `commit` returned `state`; by default, at its last commit.

        Opening changes nothing on disk.
        """
        path = Path(path)
        state = state or _last_commit(path)
        log = cls(path, state["description"], cache_bytes, threads)
        log.reward_range = tuple(state["reward_range"])
        for name, column in log.columns.items():
            column.load(_extent(name, state))
        return log

    @classmethod
    def problems(cls, path: Path, state: Json) -> Iterator[str]:
        """Check every shard that `state` depends on; yield one message per damaged file."""
        for name, column in cls(path, state["description"], 0, 1).columns.items():
            yield from column.problems(_extent(name, state))

    def add(
        self,
        observation: ArrayLike | Mapping[str, ArrayLike],
        action: ArrayLike,
        reward: float,
        outcome: int = Outcome.NONE,
        *,
        stream: int = 0,
    ) -> None:
        """Append a step: what was seen, what was done, and what came of it.

        `outcome` may be Gymnasium's `terminated`. Call `end_episode` after an episode's last step.
        A value that does not fit raises `InputError`, and nothing of the step is stored.
        """
        columns = self.columns
        values = self._fitted("", observation, stream)
        values.append((columns["action"], columns["action"].fit(action)))
        try:
            reward, outcome = float(reward), _OUTCOMES.index(outcome)
            fits = abs(reward) <= LARGEST_REWARD
        except (OverflowError, TypeError, ValueError):
            fits = False
        if not fits:
            raise InputError(f"A step needs a finite reward and an Outcome, but has {reward!r} and {outcome!r}.")
        for column, value in values:
            column.append(stream, value)
        columns["reward"].append(stream, reward)
        columns["outcome"].append(stream, outcome)
        columns["episode"].append(stream, self._episodes.lengths[stream])
        low, high = self.reward_range
        if not low <= reward <= high:
            self.reward_range = (min(low, reward), max(high, reward))

    def end_episode(self, last_observation: ArrayLike | Mapping[str, ArrayLike], *, stream: int = 0) -> None:
        """Close the stream's episode. A truncated one bootstraps from `last_observation`."""
        for column, value in self._fitted(LAST, last_observation, stream):
            column.append(stream, value)

    def extend(self, steps: Mapping[str, np.ndarray], endings: Sequence[tuple[int, int, np.ndarray]]) -> None:
        """Append steps to all streams, unchecked. `steps` has every column of `add`, shaped (rows, streams, ...).

        `endings` has, in time order, the row, the stream and the last observation of each step that ended an episode.
        """
        rewards, lengths = steps["reward"], self.columns["reward"].lengths
        episodes = np.empty(rewards.shape, np.uint32)
        episodes[:] = self.episodes
        for row, stream, last_observation in endings:
            episodes[row + 1 :, stream] += 1
            self.end_episode(last_observation, stream=stream)
        are_level = min(lengths) == max(lengths)
        for streams in [slice(None)] if are_level else (slice(each, each + 1) for each in range(self.streams)):
            for name, values in {**steps, "episode": episodes}.items():
                self.columns[name].extend(streams, values[:, streams])
        low, high = self.reward_range
        self.reward_range = (min(low, float(rewards.min())), max(high, float(rewards.max())))

    @property
    def rows(self) -> int:
        """The number of steps that every stream has reached."""
        return min(self.columns["reward"].lengths)

    @property
    def episodes(self) -> list[int]:
        """How many episodes each stream has ended, which is also the number of its current one."""
        return self._episodes.lengths

    @property
    def window(self) -> range:
        """The step numbers that count as stored."""
        end = self.rows * self.streams
        return range(max(0, end - self.capacity), end)

    def __len__(self) -> int:
        return len(self.window)

    @property
    def frame_bytes(self) -> int:
        """The size of one observation, uncompressed."""
        return sum(self.columns[name].layout.field.nbytes for name in self.observation_names)

    @property
    def disk_bytes(self) -> int:
        return sum(column.disk_bytes for column in self.columns.values())

    @property
    def cached_bytes(self) -> int:
        return sum(column.cached_bytes for column in self.columns.values())

    def commit(self) -> Json:
        """Make everything durable, and return the state from which `open` gives this very log again."""
        for column in self.columns.values():
            column.flush()
        first_row = max(0, self.window.start // self.streams - self.history)
        streams = np.arange(self.streams)
        first_episodes = np.zeros_like(streams)
        if self.rows:
            first_episodes = self.columns["episode"].read(streams, np.full_like(streams, first_row))
        state: Json = {
            "description": self._description,
            "window": [self.window.start, self.window.stop],
            "steps": {"first": [first_row] * self.streams, "end": list(self.columns["reward"].lengths)},
            "episodes": {"first": first_episodes.tolist(), "end": list(self.episodes)},
            "reward_range": list(self.reward_range),
        }
        state["checksums"] = {name: c.checksums(_rows(name, state)["first"]) for name, c in self.columns.items()}
        group = {"zarr_format": 3, "node_type": "group", "attributes": json.loads(seal(state))}
        write_atomic(self.path / "zarr.json", json.dumps(group).encode())
        sync_folder(self.path)
        return state

    def prune(self, oldest: Json) -> None:
        """Delete the shards that neither the commit `oldest` nor any later one needs."""
        for name, column in self.columns.items():
            column.delete_outside(_rows(name, oldest)["first"])

    def close(self) -> None:
        """Release the open files. Steps added since the last `commit` are dropped."""
        self._files.close()
        self._codec.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fitted(
        self, prefix: str, observation: ArrayLike | Mapping[str, ArrayLike], stream: int
    ) -> list[tuple[Column, np.ndarray]]:
        """Pair each value with its column. All are checked before any is stored, so the columns stay in step."""
        if not 0 <= stream < self.streams:
            raise InputError(f"There is no stream {stream}: this log has {self.streams}.")
        parts = observation if isinstance(observation, Mapping) else {OBSERVATION: observation}
        fitted = []
        for name in self.observation_names:
            if name not in parts:
                raise InputError(f"The observation lacks its part '{name}'.")
            column = self.columns[prefix + name]
            fitted.append((column, column.fit(parts[name])))
        return fitted

    def _share_cache(self, layouts: dict[str, Layout], budget: int) -> dict[str, int]:
        """Rows of cache per stream for each column. Narrow columns go first: they save most reads per byte."""
        wanted = -(-self.capacity // self.streams) + self.history
        rows = {}
        order = sorted(layouts, key=lambda name: (name.startswith(LAST), layouts[name].field.nbytes))
        for name in order:
            row_bytes = layouts[name].field.nbytes * self.streams
            share = budget * 3 // 4 if name != order[-1] else budget
            rows[name] = min(wanted + layouts[name].chunk_rows, share // row_bytes)
            budget -= rows[name] * row_bytes
        return rows


def _rows(column: str, state: Json) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = state["episodes" if column.startswith(LAST) else "steps"]
    return rows


def _extent(column: str, state: Json) -> Extent:
    return Extent(**_rows(column, state), checksums=state["checksums"][column])


def _last_commit(path: Path) -> Json:
    try:
        attributes = json.loads((path / "zarr.json").read_bytes())["attributes"]
    except FileNotFoundError:
        raise InputError(f"There is no committed replay log in {path}.") from None
    except (ValueError, KeyError, TypeError):
        raise CorruptError(f"{path / 'zarr.json'} is damaged.") from None
    return unseal(json.dumps(attributes), path / "zarr.json")
