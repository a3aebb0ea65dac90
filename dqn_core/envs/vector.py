"""Simulators that are a Gymnasium `VectorEnv` already, in any autoreset mode."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from dqn_core.envs.actions import random_actions
from dqn_core.envs.masks import as_mask, find_mask
from dqn_core.envs.spaces import MASK_KEY, Space, as_array
from dqn_core.errors import InputError

Vector = VectorEnv[Any, Any, Any]


def _mask_method(vector: Vector) -> Any:
    """The outermost `action_masks` method among a vector and its wrappers, or None."""
    inner = _mask_method(vector.env) if isinstance(vector, VectorWrapper) else None
    return getattr(vector, "action_masks", None) or inner


class VectorMember(gym.Env[Any, Any]):
    """One environment of a vector. It hands out what the vector has worked out, so that the wrappers and checks of a
    single environment serve it too."""

    def __init__(self, vector: Vector) -> None:
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space
        self.metadata, self.render_mode = vector.metadata, vector.render_mode
        self.first: Any = None
        self.result: Any = None
        """The member's latest step, or None while the vector spends a step on its reset."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.first

    def step(self, action: Any) -> Any:
        return self.result


class Members:
    """Steps a vector, and sorts its results by environment, with each episode's final observation in its place."""

    def __init__(self, vector: Vector) -> None:
        self.vector = vector
        self.envs = [VectorMember(vector) for _ in range(vector.num_envs)]
        self.is_resetting = np.zeros(vector.num_envs, bool)
        self._masks = _mask_method(vector)
        try:
            self._mode = AutoresetMode(vector.metadata.get("autoreset_mode"))
        except ValueError:
            raise InputError(
                f"{type(vector).__name__} does not say when it resets, and a guess could store wrong transitions. Set "
                "its metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
            ) from None
        if self._mode == AutoresetMode.NEXT_STEP and type(vector) in (SyncVectorEnv, AsyncVectorEnv):
            self._mode = AutoresetMode.DISABLED  # these can reset some environments at once, which saves the step

    def reset(self, seed: int | None) -> None:
        self.is_resetting[:] = False
        for env in self.envs:
            env.result = None
        self._begin(np.ones(len(self.envs), bool), *self.vector.reset(seed=seed))

    def step(self, actions: Sequence[Any]) -> None:
        batch = np.array(actions, self.vector.single_action_space.dtype)
        observations, *columns, infos = self.vector.step(batch)
        rewards, terminated, truncated = (as_array(column).reshape(len(self.envs)).tolist() for column in columns)
        ended, was_resetting = np.logical_or(terminated, truncated) & ~self.is_resetting, self.is_resetting
        for index, (observation, info) in enumerate(self._rows(observations, infos)):
            env = self.envs[index]
            if was_resetting[index] or (ended[index] and self._mode == AutoresetMode.SAME_STEP):
                env.first = observation, info
            if ended[index] and self._mode == AutoresetMode.SAME_STEP:
                if "final_obs" not in info:
                    raise ValueError("it resets in the same step, but has no info['final_obs'] for the ended episode")
                observation, info = info["final_obs"], info.get("final_info", {})
            env.result = (observation, rewards[index], terminated[index], truncated[index], info)
            if was_resetting[index]:
                env.result = None
        if self._mode == AutoresetMode.NEXT_STEP:
            self.is_resetting = ended
        elif self._mode == AutoresetMode.DISABLED and ended.any():
            self._begin(ended, *self.vector.reset(options={"reset_mask": ended.copy()}))

    def _begin(self, which: np.ndarray, observations: Any, infos: Any) -> None:
        for env, begins, row in zip(self.envs, which, self._rows(observations, infos), strict=True):
            if begins:
                env.first = row

    def _rows(self, observations: Any, infos: Any) -> list[tuple[Any, dict[str, Any]]]:
        if MASK_KEY not in infos and self._masks:
            infos = {**infos, MASK_KEY: self._masks()}
        count = len(self.envs)
        rows = _split(self.vector.single_observation_space, observations, count)
        return list(zip(rows, (_info_of(infos, index, count) for index in range(count)), strict=True))


def _split(space: Space, batch: Any, count: int) -> list[Any]:
    """Split a batch of observations by environment, into copies, since a reset may write over the vector's buffers."""
    if isinstance(space, gym.spaces.Dict):
        columns = [_split(inner, batch[key], count) for key, inner in space.spaces.items()]
        return [dict(zip(space.spaces, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, gym.spaces.Tuple):
        return list(zip(*(_split(inner, batch[at], count) for at, inner in enumerate(space.spaces)), strict=True))
    if len(batch) != count:
        raise ValueError(f"it returned {len(batch)} observations for {count} environments")
    return list(batch if space.shape is None else as_array(batch).copy())


def _info_of(infos: Mapping[Any, Any], index: int, count: int) -> dict[str, Any]:
    """Pick one environment's info out of a vector's. Beside each key, `_key` may say which environments have it."""
    info = {}
    for key, values in infos.items():
        if str(key).startswith("_") or (f"_{key}" in infos and not infos[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            info[key] = _info_of(values, index, count)
        elif (isinstance(values, list | tuple) or len(getattr(values, "shape", ()))) and len(values) == count:
            info[key] = values[index].clone() if hasattr(values, "clone") else copy.copy(values[index])
    return info


class FirstOfVector(VectorMember):
    """A vector's first environment as an ordinary one, for evaluation and rendering. If the vector's size is fixed,
    the others get the same action, or if they have masks, a legal one."""

    def __init__(self, vector: Vector) -> None:
        super().__init__(vector)
        self._members = Members(vector)
        self.vector = vector
        self._has_next = False
        self._action: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        members = self._members
        if seed is not None or not self._has_next:
            gym.Env.reset(self, seed=seed)
            members.reset(seed)
        elif members.is_resetting[0]:
            self._step_all()
        self._has_next = False
        return members.envs[0].first

    def step(self, action: Any) -> Any:
        self._action = action
        self._step_all()
        result = self._members.envs[0].result
        self._has_next = result[2] or result[3]
        return result

    def render(self) -> Any:
        frames = self.vector.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.vector.close()

    def _step_all(self) -> None:
        actions, space = [self._action], self.action_space
        for env in self._members.envs[1:]:
            has_begun = env.result is None or env.result[2] or env.result[3]
            observation, *_, info = env.first if has_begun else env.result
            if isinstance(space, gym.spaces.Box) or (mask := find_mask(env, observation, info)) is None:
                actions.append(self._action)
            else:
                actions.append(random_actions(space, 1, self.np_random, as_mask(mask, space)[None])[0])
        self._members.step(actions)
