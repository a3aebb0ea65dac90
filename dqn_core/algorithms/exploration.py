"""How actions depart from the greedy ones: ε-greedy, or Gaussian or Ornstein-Uhlenbeck noise."""

import math
from collections.abc import Callable

import numpy as np
from gymnasium.spaces import Box

from dqn_core.envs.actions import random_actions, within_bounds
from dqn_core.envs.spaces import Space
from dqn_core.spec.agent import Noise

Greedy = Callable[[], np.ndarray]
"""A function that works out the greedy actions. It is not called when they would all be thrown away."""


def epsilon_greedy(
    greedy: Greedy, space: Space, count: int, epsilon: float, rng: np.random.Generator, mask: np.ndarray | None = None
) -> np.ndarray:
    """`count` actions, each of which is random with the chance `epsilon`, among those that its `mask` allows."""
    explores = rng.random(count) < epsilon
    if explores.all():
        return random_actions(space, count, rng, mask)
    actions = within_bounds(space, greedy())
    if number := int(explores.sum()):
        actions[explores] = random_actions(space, number, rng, None if mask is None else mask[explores])
    return actions


class ActionNoise:
    """Noise for a Box of actions, with one process for each of `count` environments."""

    def __init__(self, spec: Noise, space: Box, count: int, spread: float = 1.0) -> None:
        """A `sigma` of 1 is `spread` times half of the range."""
        self._spec, self._spread = spec, spread
        self._space = space
        self._latest = np.zeros((count, *space.shape))

    def add_to(self, actions: np.ndarray, step: int, rng: np.random.Generator) -> np.ndarray:
        spec, space = self._spec, self._space
        draw = spec.sigma.at(step) * rng.standard_normal(self._latest.shape)
        if spec.kind == "ou":
            self._latest += math.sqrt(spec.dt) * draw - spec.theta * spec.dt * self._latest
        else:
            self._latest = draw
        return within_bounds(space, actions + self._spread * self._latest * (space.high / 2 - space.low / 2))

    def reset(self, index: int) -> None:
        self._latest[index] = 0

    def state(self) -> np.ndarray:
        return self._latest

    def load_state(self, state: np.ndarray) -> None:
        self._latest = state.copy()
