"""Proportional prioritised sampling (Schaul et al. 2016) over a sliding window of step numbers."""

from typing import Any

import numpy as np

from dqn_core.errors import InputError

_FAN_OUT = 32
_BLOCK_STEPS = 1 << 17  # set at a time, since an import brings millions at once
_FLOOR = 1e-6  # keeps a transition with no error from never being seen again


class Priorities:
    """A sum tree that takes 4.3 bytes per step of capacity.

    Every sum is recomputed from its children, never adjusted, so the tree cannot drift, and it is a pure
    function of its leaves, which is all that a checkpoint stores.
    """

    BYTES_PER_STEP = 4.3

    def __init__(self, capacity: int, alpha: float) -> None:
        self._capacity = capacity
        self._alpha = alpha
        self._window = range(0)
        self._highest = 1.0
        self._levels: list[np.ndarray] = []
        size, dtype = capacity, "float32"
        while not self._levels or size > 1:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT), dtype))
            dtype = "float64"

    def admit(self, ready: range) -> None:
        """Move the window to `ready`. Steps that enter it get the highest priority seen so far."""
        old = self._window
        self._fill(range(old.start, min(ready.start, old.stop)), 0.0)
        self._fill(range(max(old.stop, ready.start), ready.stop), self._highest)
        self._window = range(ready.start, max(old.stop, ready.stop))

    def update(self, steps: np.ndarray, errors: np.ndarray) -> None:
        """Set the priorities of `steps` from their absolute errors. Steps outside the window are ignored."""
        inside = (steps >= self._window.start) & (steps < self._window.stop)
        values = (np.abs(errors[inside]).astype(np.float64) + _FLOOR) ** self._alpha
        self._highest = float(values.max(initial=self._highest))
        self._set(steps[inside], values)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw step numbers, each with a probability proportional to its priority."""
        if not self._window:
            raise InputError("No step has been admitted yet.")
        mass = rng.random(count) * self._levels[-1].sum(dtype=np.float64)
        nodes, each = np.zeros(count, np.int64), np.arange(count)
        for level in reversed(self._levels):
            sums = level[nodes].cumsum(1, dtype=np.float64)
            # Rounding must not carry the search past the last child that has any mass.
            mass = np.minimum(mass, np.nextafter(sums[:, -1], 0))
            child = (sums <= mass[:, None]).sum(1)
            mass -= np.where(child > 0, sums[each, child - 1], 0)
            nodes = nodes * _FAN_OUT + child
        return self._window.start + (nodes - self._window.start) % self._capacity

    def weights(self, steps: np.ndarray, beta: float) -> np.ndarray:
        """Importance weights, scaled so that the largest along the last axis is 1."""
        priorities = self._levels[0].reshape(-1)[steps % self._capacity]
        weights: np.ndarray = (priorities.min(-1, keepdims=True) / priorities) ** beta
        return weights.astype(np.float32)

    def state(self) -> dict[str, Any]:
        used = min(self._window.stop, self._capacity)
        return {
            "window": [self._window.start, self._window.stop],
            "highest": self._highest,
            "leaves": self._levels[0].reshape(-1)[:used],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._window, self._highest = range(*state["window"]), state["highest"]
        self._levels[0].reshape(-1)[: len(state["leaves"])] = state["leaves"]
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            for start in range(0, len(below), 4096):
                part = below[start : start + 4096]
                above.reshape(-1)[start : start + len(part)] = _sums(part)

    def _fill(self, steps: range, value: float) -> None:
        for start in steps[::_BLOCK_STEPS]:
            self._set(np.arange(start, min(start + _BLOCK_STEPS, steps.stop)), value)

    def _set(self, steps: np.ndarray, values: np.ndarray | float) -> None:
        nodes = steps % self._capacity
        self._levels[0].reshape(-1)[nodes] = values
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            nodes = np.unique(nodes // _FAN_OUT)
            above.reshape(-1)[nodes] = _sums(below[nodes])


def _sums(groups: np.ndarray) -> np.ndarray:
    # A running sum has one order of addition, whatever the shape; `sum` may pair terms differently.
    return groups.cumsum(1, dtype=np.float64)[:, -1]
