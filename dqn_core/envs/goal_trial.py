"""Playing a simulator for a moment, to learn its rules for goals and to refuse those that relabelling would falsify."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from dqn_core.envs.actions import random_action
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.goals import GOAL_KEYS, GoalFunction, GoalRules, goal_parts, through_wrappers
from dqn_core.envs.simulator import SUCCESS_KEYS, blaming_simulator
from dqn_core.envs.spaces import MASK, MASK_KEY, Env, Spaces, as_array
from dqn_core.envs.stateful import parts_of
from dqn_core.errors import InputError, SimulatorError

_EPISODES, _EPISODE_STEPS = 6, 12


class GoalStep(NamedTuple):
    achieved: np.ndarray
    desired: np.ndarray
    info: dict[str, Any]
    terminated: bool
    unexplained: float
    """The step's reward, less that of `compute_reward`."""
    rewards: np.ndarray
    """What `compute_reward` gave right after the step: for the desired goal, and for the achieved one."""


class WatchedInfo(dict[str, Any]):
    """An `info` that notes which keys are asked for."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        super().__init__(info)
        self.asked: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.asked.add(str(key))
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)


def try_goals(factory: EnvFactory) -> GoalRules:
    """The rules of a copy of the simulator. It is closed again, so it holds no engine that training would need."""
    try:
        return GoalTrial(factory).rules()
    except SimulatorError as error:
        raise InputError(f"replay.hindsight: {error}") from error


class GoalTrial:
    def __init__(self, factory: EnvFactory) -> None:
        self._name = factory.spec.name
        self._steps: list[GoalStep] = []
        with factory.opened() as env:
            self._spaces = Spaces(env.observation_space, env.action_space, factory.spec.action_mask)
            self._parts = goal_parts(self._spaces)
            self._layers = parts_of(env, within=False)
            if not (owners := [layer for layer in self._layers if hasattr(layer, "compute_reward")]):
                raise self._refusal("has no method compute_reward(achieved_goal, desired_goal, info)")
            self._owner, outer = owners[0], self._layers[: self._layers.index(owners[0])]
            self._wrappers = [layer for layer in reversed(outer) if isinstance(layer, gym.RewardWrapper)]
            for seed in range(_EPISODES):
                try:
                    self._steps += self._play(env, seed)
                except SimulatorError:
                    if not self._steps:  # or else the run reports it, or restarts the simulator
                        raise
                    break

    def rules(self) -> GoalRules:
        steps = self._steps
        achieved, desired = np.array([s.achieved for s in steps]), np.array([s.desired for s in steps])
        # Each achieved goal meets its own goal, itself, another episode's goal, and another achieved one.
        pairs = np.concatenate([achieved] * 4), np.concatenate([desired, achieved, desired[::-1], achieved[::-1]])
        info = WatchedInfo(next((step for step in steps if not step.terminated), steps[0]).info)
        with blaming_simulator(self._name, "compute_reward"):
            compute_reward = GoalFunction(self._owner.compute_reward, info, *pairs)
            rewards = through_wrappers(compute_reward(*pairs), self._wrappers).reshape(4, -1)
            self._check_rewards(rewards, info, pairs)
        terminated = self._compute_terminated(dict(info), pairs)
        is_moved = terminated is not None and len(np.unique(terminated(*pairs))) > 1
        is_sparse = len(np.unique(rewards)) == 2
        others = [step.unexplained + step.rewards[0] - own for step, own in zip(steps, rewards[0], strict=True)]
        return GoalRules(
            self._name,
            compute_reward,
            self._wrappers,
            terminated if is_moved else None,
            is_sparse,
            has_other_terms=bool(info.asked) or not _are_close(rewards[0] + others, rewards[0]).all(),
            may_end_on_success=is_moved or (is_sparse and terminated is None),
            highest_reward=rewards.max(),
            closeness_of_a_miss=0.0 if is_moved else rewards.min(),
        )

    def _play(self, env: Env, seed: int) -> Iterator[GoalStep]:
        rng, (achieved, desired) = np.random.default_rng(seed), self._parts
        with blaming_simulator(self._name, "reset"):
            raw, info = env.reset(seed=seed)
            observation = self._spaces.split(raw)
        for _ in range(_EPISODE_STEPS):
            masks, before = {MASK: info[MASK_KEY]} if self._spaces.masked else {}, observation[desired]
            with blaming_simulator(self._name, "step"):
                raw, reward, terminated, truncated, info = self._step(env, random_action(self._spaces, masks, rng))
                observation, reward, info = self._spaces.split(raw), as_array(reward).item(), dict(info or {})
            goals = np.array([observation[desired], before, observation[achieved]])
            with blaming_simulator(self._name, "compute_reward"):
                pairs = np.array([observation[achieved]] * len(goals)), goals
                computed = GoalFunction(self._owner.compute_reward, info, *pairs)(*pairs)
                rewards = through_wrappers(computed, self._wrappers)
            own = np.abs(reward - rewards[:2]).argmin()  # a goal that moves may do so before the reward, or after it
            yield GoalStep(goals[2], goals[own], info, terminated, reward - rewards[own], rewards[[own, 2]])
            if terminated or truncated:
                return

    def _step(self, env: Env, action: np.ndarray) -> Any:
        """Take a step, and refuse wrappers that show other goals than those which `compute_reward` is written for."""
        inner, step = [], self._owner.step

        def noting_goals(action: Any) -> Any:
            raw, *_ = result = step(action)
            inner.append({key: as_array(raw[key]).copy() for key in GOAL_KEYS if isinstance(raw, dict) and key in raw})
            return result

        if isinstance(self._owner, gym.Env):
            vars(self._owner)["step"] = noting_goals
        try:
            result = env.step(int(action) if isinstance(env.action_space, gym.spaces.Discrete) else action)
        finally:
            vars(self._owner).pop("step", None)
        for key, goal in inner[-1].items() if inner else ():
            if (shown := as_array(result[0][key])).shape != goal.shape or not _are_close(shown, goal).all():
                raise self._refusal(
                    f"has a wrapper that changes the {key}, so compute_reward no longer fits it. Give that wrapper "
                    "its own compute_reward, or scale with network.normalize and stack with env.stack"
                )
        return result

    def _check_rewards(self, rewards: np.ndarray, info: WatchedInfo, pairs: tuple[np.ndarray, np.ndarray]) -> None:
        """Check `rewards`, which the closed simulator gave for `pairs` with one `info`, against the steps' own."""
        played = np.array([step.rewards for step in self._steps]).T
        unexplained = np.array([step.unexplained for step in self._steps])
        if _are_close(played[0] + unexplained, played[0]).mean() < 0.5:
            first = np.abs(unexplained).argmax()
            raise self._refusal(
                f"gave a reward of {played[0, first] + unexplained[first]:.6g} where its compute_reward gives "
                f"{played[0, first]:.6g}. Make the two agree. A wrapper that changes rewards must be a "
                "gymnasium.RewardWrapper, or have its own compute_reward"
            )
        if stale := info.asked.intersection(SUCCESS_KEYS):
            raise self._refusal(f"reads info['{min(stale)}'] in compute_reward, which is true only of the real goal")
        if (rewards == rewards[0]).all():
            raise self._refusal("gives the same compute_reward for every goal. It must use its argument desired_goal")
        gain, is_sum = rewards[1] - rewards[0], True
        for key in sorted(info.asked):  # random play may never raise a flag such as `crashed`
            if isinstance(flag := info.get(key), bool | np.bool_):
                flipped = GoalFunction(self._owner.compute_reward, info | {key: not flag}, *pairs)
                others = through_wrappers(flipped(*pairs), self._wrappers).reshape(4, -1)
                is_sum &= bool(_are_close(others[0] + gain, others[1]).all())
        if not (is_sum and _are_close(played[0] + gain, played[1]).all()):
            source = " or ".join(f"info['{key}']" for key in sorted(info.asked)) or "the simulator's state"
            raise self._refusal(
                f"has a compute_reward in which {source} changes what a goal is worth, and replay does not keep "
                "that. Add it as a term of its own, or make it a part of the goals"
            )

    def _compute_terminated(self, info: dict[str, Any], pairs: tuple[np.ndarray, np.ndarray]) -> GoalFunction | None:
        for layer in self._layers:
            if hasattr(layer, "compute_terminated"):
                with blaming_simulator(self._name, "compute_terminated"), suppress(NotImplementedError):
                    return GoalFunction(layer.compute_terminated, info, *pairs)
        return None

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"replay.hindsight: '{self._name}' {reason}.")


def _are_close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare elements to a float32's precision, on the scale of the largest."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    close: np.ndarray = np.abs(first - second) <= 1e-5 * max(np.abs(first).max(), np.abs(second).max())
    return close
