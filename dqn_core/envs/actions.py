"""Actions that fit an action space."""

from collections.abc import Callable
from functools import partial

import numpy as np
from gymnasium.spaces import Box, Discrete

from dqn_core.envs.spaces import MASK, Observation, Space, Spaces, action_elements, one_line
from dqn_core.errors import DivergedError, InputError
from dqn_core.spec.env import HUGE_BOUND

_FEW_NUMBERS = 32


def refuse_huge_bounds(space: Space) -> None:
    """Refuse action bounds that stand for "no limit". Exploration and the actor's output are spread over them."""
    if isinstance(space, Box) and np.dtype(space.dtype).kind == "f":
        limit = min(HUGE_BOUND, float(np.finfo(space.dtype).max) / 2)
        if max(np.abs(space.low).max(), np.abs(space.high).max()) >= limit:
            raise InputError(
                f"Box actions must be floats with finite bounds, but the space is {one_line(space)}, and a bound of "
                f"{limit:g} or more counts as infinite: the agent spreads its actions over the whole range. State the "
                "range that the simulator really takes, in a larger unit if need be."
            )


def random_actions(space: Space, count: int, rng: np.random.Generator, mask: np.ndarray | None = None) -> np.ndarray:
    """Draw actions uniformly, from those that `mask` allows. The mask is shaped (count, flags)."""
    if isinstance(space, Box):
        return within_bounds(space, rng.uniform(space.low, space.high, (count, *space.shape)))
    first, counts = action_elements(space)
    draws = rng.random((count, len(counts)))
    if mask is None:
        chosen = (draws * counts).astype(np.int64)
    else:
        ranks = [flags.cumsum(1) for flags in np.split(mask, np.cumsum(counts[:-1], dtype=int), axis=1)]
        chosen = np.stack(
            [(r > draw[:, None] * r[:, -1:]).argmax(1) for r, draw in zip(ranks, draws.T, strict=True)], 1
        )
    return np.asarray(chosen + first).reshape(count, *space.shape or ())


def random_action(spaces: Spaces, observation: Observation, rng: np.random.Generator) -> np.ndarray:
    """Draw one action that is legal after `observation`."""
    action: np.ndarray = random_actions(spaces.action, 1, rng, observation[MASK][None] if spaces.masked else None)[0]
    return action


def newest_masks(spaces: Spaces, stacks: Observation) -> np.ndarray | None:
    """The action masks of the newest frames of stacks shaped (batch, stack, ...), or None if there are none."""
    return stacks[MASK][:, -1] if spaces.masked else None


def combinations(space: Space) -> np.ndarray:
    """Every action of a MultiDiscrete or MultiBinary space, with the last element changing fastest."""
    first, counts = action_elements(space)
    strides = np.cumprod([1, *counts[:0:-1]])[::-1]
    return np.asarray(np.arange(np.prod(counts))[:, None] // strides % counts + first).reshape(-1, *space.shape or ())


def bounding(space: Space, count: int) -> Callable[[np.ndarray], np.ndarray]:
    """`within_bounds` for the float32 actions of `count` environments, as a function that may return its argument.

    Python checks a few numbers sooner than NumPy does.
    """
    if not (isinstance(space, Box) and space.dtype == np.float32 and count * space.low.size <= _FEW_NUMBERS):
        return partial(within_bounds, space)
    low, high = float(space.low.max()), float(space.high.min())

    def bounded(actions: np.ndarray) -> np.ndarray:
        for value in actions.ravel().tolist():
            if not low <= value <= high:
                return within_bounds(space, actions)
        return actions

    return bounded


def within_bounds(space: Space, actions: np.ndarray) -> np.ndarray:
    if not isinstance(space, Box):
        return actions if isinstance(space, Discrete) else actions.astype(space.dtype)
    if np.count_nonzero(np.isnan(actions)):  # this runs at every step, and `any` and `clip` take twice as long
        raise DivergedError("The actor's output turned NaN. Lower the learning rates, or scale the rewards.")
    bounded: np.ndarray = np.minimum(np.maximum(actions.astype(space.dtype, copy=False), space.low), space.high)
    return bounded
