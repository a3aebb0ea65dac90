"""Replay on disk for Stable-Baselines3: `DQN(..., replay_buffer_class=DiskReplayBuffer)`."""

import inspect
import os
import platform
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from dqn_core.errors import InputError
from dqn_core.replay import Batch, Field, ReplayLog, Sampler
from dqn_core.runs.files import cache_folder, is_in_ram

__all__ = ["DiskReplayBuffer"]

_PADDING = "observation.padding"
"""The column that counts a stack's oldest frames that are zeros or, if negative, that the log does not hold."""
_MAX_STACK = 16
_MAX_DRAWS = 100

Parts = dict[str, np.ndarray]


class DiskReplayBuffer(ReplayBuffer):
    """A replay buffer that lies in a temporary folder within `folder`. Its pickle holds the data, compressed."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        folder: str | os.PathLike[str] | None = None,
        frame_stack: int | None = None,
        cache_mb: int = 32,
        n_steps: int | None = None,
        gamma: float | None = None,
    ) -> None:
        model = _calling_model()
        n_steps = getattr(model, "n_steps", 1) if n_steps is None else n_steps
        gamma = getattr(model, "gamma", 0.99) if gamma is None else gamma
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = optimize_memory_usage, handle_timeout_termination
        self.dones: Any = {}  # `learn` marks a cut episode here. `add` sees that by itself
        self.frame_stack = frame_stack
        """The number of frames along an observation's first axis. Unless given, the first step shows it."""
        self._parent, self._cache_bytes, self._n_steps, self._gamma = folder, cache_mb << 20, n_steps, gamma
        self._is_dict = isinstance(observation_space, spaces.Dict)
        self._spaces = (
            dict(observation_space) if isinstance(observation_space, spaces.Dict) else {"": observation_space}
        )
        self._shapes: Any = self.obs_shape if self._is_dict else {"": self.obs_shape}
        if frame_stack not in (None, 1) and frame_stack not in self._possible_depths():
            raise InputError(f"Observations shaped {self.obs_shape} are no stacks of {frame_stack} frames.")
        self.log: ReplayLog | None = None
        self._following: list[tuple[Parts, int] | None] = [None] * n_envs
        """For each open episode, the observation that its next step starts from, and that one's padding."""

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[Any]
    ) -> None:
        steps = [(self._of_env(obs, index), self._of_env(next_obs, index)) for index in range(self.n_envs)]
        if self.frame_stack is None:
            depths = (d for d in self._possible_depths() if all(_begins_a_stack(a[""], b[""], d) for a, b in steps))
            self.frame_stack = next(depths, 1)
        if self.frame_stack > 1 and not all(_follows(now[""], then[""], self.frame_stack) for now, then in steps):
            raise InputError(
                f"These observations are no stacks of {self.frame_stack} frames, oldest first. To store each whole, "
                "pass replay_buffer_kwargs={'frame_stack': 1}."
            )
        if not np.isfinite(reward).all():
            raise InputError(f"A reward must be finite, but this step's are {reward}.")
        log, actions = self._create() if self.log is None else self.log, action.reshape(self.n_envs, self.action_dim)
        for index, (now, then) in enumerate(steps):
            expected = self._following[index]
            if expected and all(np.array_equal(values, now[key]) for key, values in expected[0].items()):
                padding = expected[1]
            else:  # a new episode, or the environment was reset in the middle of one
                self._end_episode(index)
                padding = _padding_of(now[""], self.frame_stack) if self.frame_stack > 1 else 0
            timed_out = self.handle_timeout_termination and infos[index].get("TimeLimit.truncated", False)
            terminated = bool(done[index] and not timed_out)
            log.add(self._row(now, padding), actions[index], reward[index], terminated, stream=index)
            self._following[index] = then, padding - int(np.sign(padding))
            if done[index]:
                self._end_episode(index)
        self.full, self.pos = log.rows >= self.buffer_size, log.rows % self.buffer_size
        if self.full and log.rows % max(self.buffer_size // 4, 256) == 0:
            log.prune(log.commit())

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draw a batch, with NumPy's global generator, which Stable-Baselines3 seeds."""
        batch = self._draw(batch_size)
        now, then = (self._observations(stacks, env) for stacks in (batch.observation, batch.next_observation))
        rewards = self._normalize_reward(batch.reward[:, None], env)
        discounts = batch.discount[:, None]
        actions, dones, returns = map(self.to_torch, (batch.action, (discounts == 0).astype(np.float32), rewards))
        kind: Any = DictReplayBufferSamples if self._is_dict else ReplayBufferSamples
        return kind(now, actions, then, dones, returns, self.to_torch(discounts) if self._n_steps > 1 else None)

    def reset(self) -> None:
        super().reset()
        if self.log is not None:
            self._delete()
        self.log, self._following = None, [None] * self.n_envs

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in ("log", "_delete")}
        if self.log is None:
            return state
        self.log.prune(self.log.commit())
        files = (path for path in self.log.path.rglob("*") if path.is_file())
        return state | {"files": {path.relative_to(self.log.path).as_posix(): path.read_bytes() for path in files}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        files = state.pop("files", None)
        vars(self).update(state, log=None)
        if files:
            folder = self._new_folder()
            for name, contents in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(contents)
            self._own(ReplayLog.open(folder, cache_bytes=self._cache_bytes))

    def _possible_depths(self) -> list[int]:
        shape = self._shapes.get("", ())
        return [depth for depth in range(_MAX_STACK, 1, -1) if len(shape) > 1 and shape[0] % depth == 0]

    def _of_env(self, observations: Any, index: int) -> Parts:
        parts = observations if self._is_dict else {"": observations}
        return {
            key: np.array(parts[key][index], space.dtype).reshape(self._shapes[key])
            for key, space in self._spaces.items()
        }

    def _row(self, observation: Parts, padding: int) -> Parts:
        """The columns to store for an observation. Only the newest frame of a stack is kept."""
        newest = (values[-(len(values) // (self.frame_stack or 1)) :] for values in observation.values())
        return {f"observation.{number}": values for number, values in enumerate(newest)} | {
            _PADDING: np.array(padding, np.int8)
        }

    def _end_episode(self, index: int) -> None:
        if self.log is not None and (last := self._following[index]):
            self.log.end_episode(self._row(*last), stream=index)
        self._following[index] = None

    def _new_folder(self) -> Path:
        """Make the folder of a new store, and delete those that killed processes have left beside it."""
        parent = Path(_temporary_folder_on_disk() if self._parent is None else self._parent)
        parent.mkdir(parents=True, exist_ok=True)
        prefix = f"dqnflow-replay-{platform.node()}-"
        for left in parent.glob(f"{prefix}*"):
            pid, _, rest = left.name.removeprefix(prefix).partition("-")
            if pid.isdecimal() and "-" not in rest and not psutil.pid_exists(int(pid)):
                shutil.rmtree(left, ignore_errors=True)
        return Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=parent)).resolve()

    def _create(self) -> ReplayLog:
        blank = {key: np.zeros(self._shapes[key], space.dtype) for key, space in self._spaces.items()}
        log = ReplayLog.create(
            self._new_folder(),
            observation={name: Field(x.shape, x.dtype.name) for name, x in self._row(blank, 0).items()},
            action=Field((self.action_dim,), np.dtype(self._maybe_cast_dtype(self.action_space.dtype)).name),
            capacity=self.buffer_size * self.n_envs,
            streams=self.n_envs,
            history=_MAX_STACK,
            cache_bytes=self._cache_bytes,
        )
        return self._own(log)

    def _own(self, log: ReplayLog) -> ReplayLog:
        self.log, self._delete = log, weakref.finalize(self, _delete, log)
        return log

    def _draw(self, count: int) -> Batch:
        """Sample steps uniformly. Those whose stacks reach back before the log are drawn again."""
        if self.log is None:
            raise InputError("The replay buffer is empty.")
        sampler = Sampler(
            self.log, stack=self.frame_stack or 1, n_step=self._n_steps, gamma=self._gamma if self._n_steps > 1 else 1
        )
        for index in () if sampler.ready else range(self.n_envs):  # the newest steps wait for their future
            self._end_episode(index)
        ready, steps, again = sampler.ready, np.zeros(count, np.int64), np.ones(count, bool)
        for _ in range(_MAX_DRAWS):
            steps[again] = np.random.randint(ready.start, ready.stop, again.sum())
            rows, streams = np.divmod(steps, self.n_envs)
            if not (again := self.log.columns[_PADDING].read(streams, rows) < 0).any():
                return sampler.load(steps)
        raise InputError("The replay buffer holds too few entire stacks of frames. Raise learning_starts.")

    def _observations(self, stacks: Parts, env: VecNormalize | None) -> Any:
        parts = {}
        for number, (key, shape) in enumerate(self._shapes.items()):
            frames = stacks[f"observation.{number}"]
            frames[np.arange(frames.shape[1]) < stacks[_PADDING][:, -1:]] = 0
            parts[key] = frames.reshape(len(frames), *shape)
        normalized = self._normalize_obs(parts if self._is_dict else parts[""], env)
        if isinstance(normalized, dict):
            return {key: self.to_torch(values, copy=False) for key, values in normalized.items()}
        return self.to_torch(normalized, copy=False)


def _calling_model() -> OffPolicyAlgorithm | None:
    """The model that is building a buffer. It passes its `n_steps` and `gamma` to no class but its own."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), OffPolicyAlgorithm):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def _temporary_folder_on_disk() -> Path:
    """The system's temporary folder, unless that lies in RAM, as it does on many Linux systems."""
    folder = Path(tempfile.gettempdir()).resolve()
    return cache_folder() / "replay" if is_in_ram(folder) else folder


def _follows(now: np.ndarray, then: np.ndarray, depth: int) -> bool:
    size = len(now) // depth
    return np.array_equal(now[size:], then[:-size])


def _padding_of(first: np.ndarray, depth: int) -> int:
    """The `_PADDING` of an episode's first stack. `VecFrameStack` pads with zeros; Gymnasium and we repeat a frame."""
    *older, newest = np.split(first, depth)
    if all(np.array_equal(frame, newest) for frame in older):
        return 0
    return 1 - depth if np.any(older) else depth - 1


def _begins_a_stack(now: np.ndarray, then: np.ndarray, depth: int) -> bool:
    """Whether a first step shows stacks of this depth. A picture of one colour fits any depth, and shows nothing."""
    return now.ndim == 3 and bool(np.ptp(now[-1])) and _follows(now, then, depth)


def _delete(log: ReplayLog) -> None:
    log.close()
    shutil.rmtree(log.path, ignore_errors=True)
