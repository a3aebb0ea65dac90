"""A simulator's rules for goals, which say what a step would have earned and whether it would have ended."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from dqn_core.envs.simulator import failure
from dqn_core.envs.spaces import Spaces, as_array, one_line
from dqn_core.errors import InputError, RunError

GOAL_KEYS = ("achieved_goal", "desired_goal")

Method = Callable[..., Any]


def goal_parts(spaces: Spaces) -> tuple[str, str]:
    """The names of the observation's parts that hold the achieved goal and the desired one."""
    names = {part.path: name for name, part in spaces.observation_parts.items()}
    if missing := [key for key in GOAL_KEYS if (key,) not in names]:
        raise InputError(
            "replay.hindsight needs a Dict observation in which achieved_goal and desired_goal are one array each, "
            f"but {one_line(spaces.observation)} has no such {missing[0]}."
        )
    achieved, desired = (spaces.observation_parts[names[key,]] for key in GOAL_KEYS)
    if (
        achieved.field.shape != desired.field.shape
        or not np.can_cast(achieved.field.dtype, desired.field.dtype, "same_kind")
        or (desired.categories and achieved.space != desired.space)
    ):
        raise InputError(
            f"replay.hindsight puts an achieved_goal in the place of a desired_goal, but {one_line(achieved.space)} "
            f"does not fit into {one_line(desired.space)}."
        )
    return names[achieved.path], names[desired.path]


def _as_batch(method: Method, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
    return method(achieved, desired, info)


def _as_batch_with_infos(method: Method, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
    return method(achieved, desired, np.full(len(achieved), info, object))


def _row_by_row(method: Method, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
    return [as_array(method(*pair, info)).item() for pair in zip(achieved, desired, strict=True)]


class GoalFunction:
    """Calls a `compute_reward` or a `compute_terminated` on many pairs of goals, always with the same `info`.

    It passes whole batches if, on the goals that it is built with, that gives the same values as one call for each.
    """

    def __init__(self, method: Method, info: Mapping[str, Any], achieved: np.ndarray, desired: np.ndarray) -> None:
        self._method, self._info = method, info
        results = {}
        for self._call in (_as_batch, _as_batch_with_infos, _row_by_row):
            with suppress(Exception):
                results[self._call] = self(achieved, desired)
        expected = [*results.values()][-1] if results else self(achieved, desired)  # which then raises
        self._call = next(call for call, values in results.items() if np.allclose(values, expected, equal_nan=True))
        self.is_vectorized = self._call is not _row_by_row

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        values = self._call(self._method, achieved.copy(), desired.copy(), self._info)  # it may change its arguments
        return as_array(values).astype(np.float64).reshape(len(achieved))


def through_wrappers(rewards: np.ndarray, wrappers: Sequence[gym.RewardWrapper[Any, Any]]) -> np.ndarray:
    """What these wrappers, the innermost first, make of each reward."""
    for wrapper in wrappers:
        values, places = np.unique(rewards, return_inverse=True)
        rewards = np.array([float(wrapper.reward(value)) for value in values])[places]
    return rewards


@dataclass(frozen=True)
class GoalRules:
    """What hindsight replay asks of a simulator. `goal_trial.try_goals` makes one."""

    name: str | None
    compute_reward: GoalFunction
    wrappers: Sequence[gym.RewardWrapper[Any, Any]]
    """The reward wrappers around the layer that has `compute_reward`, the innermost first."""
    compute_terminated: GoalFunction | None
    """None if the simulator has no such method, or one that the goals do not move."""
    is_sparse: bool
    """Whether the reward has one value for a goal that is reached, and one for all others."""
    has_other_terms: bool
    """Whether a step's reward may hold more than its goals tell, such as a cost that is read from `info`."""
    may_end_on_success: bool
    """Whether to assume that reaching a goal ends the episode, until an episode shows otherwise."""
    highest_reward: float
    closeness_of_a_miss: float
    """A `closeness` that ends no episode."""

    def reward(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """The reward for each pair of goals, apart from any other terms."""
        return self._checked(
            "compute_reward", lambda: through_wrappers(self.compute_reward(achieved, desired), self.wrappers)
        )

    def closeness(self, achieved: np.ndarray, desired: np.ndarray, reward: np.ndarray) -> np.ndarray:
        """A figure that is highest where a goal ends the episode: `compute_terminated`, or else the `reward`."""
        terminated = self.compute_terminated
        return self._checked("compute_terminated", lambda: terminated(achieved, desired)) if terminated else reward

    def success_rate(self, achieved: np.ndarray, desired: np.ndarray) -> float | None:
        """The share of the goals that are reached, or None if the reward only grows with their closeness."""
        return float((self.reward(achieved, desired) == self.highest_reward).mean()) if self.is_sparse else None

    def _checked(self, method: str, call: Callable[[], np.ndarray]) -> np.ndarray:
        """Failures are no `SimulatorError`, since that would take a checkpoint in the middle of a round's sampling."""
        try:
            values = call()
        except Exception as error:
            raise RunError(str(failure(self.name, method, error))) from error
        if not np.isfinite(values).all():
            raise RunError(f"The {method} of '{self.name}' gave NaN or infinity for a goal that was achieved.")
        return values
