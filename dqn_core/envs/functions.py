"""A simulator made of a `reset` and a `step` function, like MATLAB's `rlFunctionEnv`."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from dqn_core.envs.spaces import Env, Space, space_from_json
from dqn_core.own_code.references import resolve
from dqn_core.spec.env import Functions
from dqn_core.spec.reading.merging import with_tuples


class FunctionEnv(gym.Env[Any, Any]):
    """Runs the user's functions. They pass their own `state` along, so several environments can share them."""

    def __init__(
        self,
        reset: Callable[..., tuple[Any, Any]],
        step: Callable[[Any, Any], tuple[Any, float, bool, Any]],
        render: Callable[[Any], Any] | None,
        spaces: tuple[Space, Space],
        kwargs: dict[str, Any],
    ) -> None:
        self._reset, self._step, self._render, self._kwargs = reset, step, render, kwargs
        self.observation_space, self.action_space = spaces
        self.metadata = {"render_modes": ["rgb_array"] if render else []}
        self.render_mode = "rgb_array" if render else None
        self._state: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        result = self._reset(self.np_random, **self._kwargs)
        observation, self._state = _expect(result, "reset", "observation", "state")
        return observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self._step(action, self._state)
        observation, reward, done, self._state = _expect(result, "step", "observation", "reward", "done", "state")
        return observation, reward, done, False, {}

    def render(self) -> Any:
        return self._render(self._state) if self._render else None


def _expect(result: Any, function: str, *names: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple) or len(result) != len(names):
        raise TypeError(f"the {function} function must return the tuple ({', '.join(names)})")
    return result


def function_env_builder(functions: Functions, kwargs: dict[str, Any]) -> Callable[[bool], Env]:
    reset, step = (resolve(getattr(functions, name), f"env.functions.{name}") for name in ("reset", "step"))
    render = resolve(functions.render, "env.functions.render") if functions.render else None
    observations = space_from_json(functions.observation_space, "env.functions.observation_space")
    actions = space_from_json(functions.action_space, "env.functions.action_space")
    return lambda _: FunctionEnv(reset, step, render, (observations, actions), with_tuples(kwargs))
