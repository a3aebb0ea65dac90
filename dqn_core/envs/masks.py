"""Masks of the legal actions: finding them in a simulator, checking them, and testing actions against them."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from dqn_core.envs.spaces import MASK_KEY, Space, action_elements, as_array, one_line

SOURCES = f"info['{MASK_KEY}'], a part of the observation named {MASK_KEY}, or a method action_masks()"


def find_mask(env: gym.Env[Any, Any], observation: Any, info: Mapping[str, Any] | None) -> Any:
    """The mask as the simulator gives it, or None."""
    for source in (info, observation):
        if isinstance(source, Mapping) and source.get(MASK_KEY) is not None:
            return source[MASK_KEY]
    return env.get_wrapper_attr("action_masks")() if env.has_wrapper_attr("action_masks") else None


def as_mask(given: Any, space: Space, batch: tuple[int, ...] = ()) -> np.ndarray:
    """Check a mask, and return it as flags shaped (*batch, flags). A ValueError says what is wrong."""
    counts = action_elements(space)[1]
    is_per_element = isinstance(given, tuple | list) and len(given) == len(counts) > 1 and not batch
    flags = np.concatenate([as_array(each).ravel() for each in given]) if is_per_element else as_array(given)
    if flags.shape[: len(batch)] != batch or flags.size != np.prod(batch) * sum(counts):
        raise ValueError(
            f"has the shape {flags.shape}, but the actions {one_line(space)} need {(*batch, sum(counts))}: a flag for "
            "each value of each element"
        )
    if flags.dtype.kind not in "biuf" or ((flags != 0) & (flags != 1)).any():
        raise ValueError(f"must hold 1 for a legal action and 0 for an illegal one, but is {flags.tolist()!s:.80}")
    return flags.astype(np.int8).reshape(*batch, sum(counts))


def has_legal_action(masks: np.ndarray, space: Space) -> np.ndarray:
    """Whether each mask leaves a legal action. The masks' last axis, of flags, is reduced."""
    starts = np.cumsum([0, *action_elements(space)[1][:-1]])
    return np.asarray(np.maximum.reduceat(masks, starts, axis=-1).all(-1))


def flags_of(actions: np.ndarray, space: Space) -> np.ndarray:
    """The flags that each action needs, shaped (actions, elements)."""
    first, counts = action_elements(space)
    return np.asarray(actions.reshape(len(actions), -1).astype(np.int64) - first + np.cumsum([0, *counts[:-1]]))


def require_legal(actions: np.ndarray, masks: np.ndarray, space: Space) -> None:
    if not (legal := np.take_along_axis(masks, flags_of(actions, space), 1).all(1)).all():
        raise ValueError(f"it chose the action {actions[legal.argmin()]}, which the action mask forbids")


class ActionMask(gym.Wrapper[Any, Any, Any, Any]):
    """Moves the mask to `info`, as checked flags, from wherever the simulator has it."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        if isinstance(space := env.observation_space, gym.spaces.Dict) and MASK_KEY in space.spaces:
            self.observation_space = gym.spaces.Dict([item for item in space.items() if item[0] != MASK_KEY])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._masked(*self.env.reset(seed=seed, options=options), is_terminal=False)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = self._masked(observation, info, is_terminal=bool(terminated))
        return observation, reward, terminated, truncated, info

    def _masked(self, observation: Any, info: dict[str, Any], *, is_terminal: bool) -> tuple[Any, dict[str, Any]]:
        given, space = find_mask(self.env, observation, info), self.action_space
        if given is None and not is_terminal:
            raise ValueError(f"env.action_mask is true, but it gave no mask. It must give {SOURCES}")
        try:
            mask = np.zeros(sum(action_elements(space)[1]), np.int8) if given is None else as_mask(given, space)
        except ValueError as error:
            raise ValueError(f"its {MASK_KEY} {error}") from None
        if not (is_terminal or has_legal_action(mask, space)):
            raise ValueError(f"its {MASK_KEY} leaves no legal action in a state that is not terminal")
        if isinstance(observation, Mapping):
            observation = {key: value for key, value in observation.items() if key != MASK_KEY}
        return observation, {**(info or {}), MASK_KEY: mask}
