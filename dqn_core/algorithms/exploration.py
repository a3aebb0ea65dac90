"""How actions depart from the greedy ones: ε-greedy, or Gaussian or Ornstein-Uhlenbeck noise."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from dqn_core.config.agent import AgentSpec
from dqn_core.envs.actions import random_actions, within_bounds
from dqn_core.envs.spaces import Space

Greedy = Callable[[], np.ndarray]
"""Works out the greedy actions. It is not called when they would all be thrown away."""


def epsilon_greedy(greedy: Greedy, space: Space, count: int, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    explores = rng.random(count) < epsilon
    if explores.all():
        return random_actions(space, count, rng)
    actions = within_bounds(space, greedy())
    if number := int(explores.sum()):
        actions[explores] = random_actions(space, number, rng)
    return actions


class Explorer:
    """Chooses the actions of the training environments."""

    def __init__(self, spec: AgentSpec, space: Space, count: int, prefill: int, seed: int) -> None:
        self._spec = spec
        self._space = space
        self._count = count
        self._prefill = prefill
        self._rng = np.random.default_rng(seed)
        self._noise = np.zeros((count, *(space.shape or ())))

    def choose(self, greedy: Greedy, step: int) -> np.ndarray:
        space, rng = self._space, self._rng
        if step < self._prefill:
            return random_actions(space, self._count, rng)
        if not isinstance(space, Box):
            return epsilon_greedy(greedy, space, self._count, self._spec.epsilon.at(step), rng)
        noise = self._spec.noise
        draw = noise.sigma.at(step) * rng.standard_normal(self._noise.shape)
        if noise.kind == "ou":
            self._noise += math.sqrt(noise.dt) * draw - noise.theta * noise.dt * self._noise
        else:
            self._noise = draw
        return within_bounds(space, greedy() + self._noise * (space.high / 2 - space.low / 2))

    def end_episode(self, index: int) -> None:
        self._noise[index] = 0

    def metrics(self, step: int) -> dict[str, float]:
        if isinstance(self._space, Box):
            return {"train/noise_sigma": self._spec.noise.sigma.at(step)}
        return {"train/epsilon": 1.0 if step < self._prefill else self._spec.epsilon.at(step)}

    def state(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state, "noise": self._noise}

    def load_state(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        self._noise = state["noise"].copy()
