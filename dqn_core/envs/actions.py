"""Actions that fit an action space."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from dqn_core.envs.spaces import Space
from dqn_core.errors import DivergedError


def random_actions(space: Space, count: int, rng: np.random.Generator) -> np.ndarray:
    if isinstance(space, Discrete):
        return (rng.random(count) * int(space.n)).astype(np.int64) + int(space.start)
    assert isinstance(space, Box)
    return within_bounds(space, rng.uniform(space.low, space.high, (count, *space.shape)))


def within_bounds(space: Space, actions: np.ndarray) -> np.ndarray:
    if not isinstance(space, Box):
        return actions
    if np.isnan(actions).any():
        raise DivergedError("The actor's output turned NaN. Lower the learning rates, or scale the rewards.")
    return actions.astype(space.dtype).clip(space.low, space.high)
