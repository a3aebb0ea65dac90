"""A plant's parameters: their nominal values, and those drawn for an episode."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from dqn_core.errors import InputError, suggest
from dqn_core.spec.plant import Distribution


class Named(SimpleNamespace):
    """The parameters or signals that a user's function gets. `p["motor.J"]` reaches a name that `p.J` cannot spell."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"env.plant has no '{name}'.{suggest(name, vars(self))}", name=name, obj=self)


class Parameters:
    """One value for each parameter. Without `rng`, a drawn parameter takes the middle of its distribution."""

    def __init__(
        self, declared: Mapping[str, Distribution | float | str], rng: np.random.Generator | None = None
    ) -> None:
        self._declared = declared
        count = len(declared)
        # Every parameter uses up its random numbers, so that fixing one leaves the draws of the others as they were.
        draws = np.array([rng.uniform(-1, 1, count), rng.standard_normal(count)]) if rng else np.zeros((2, count))
        self._draws = dict(zip(declared, draws.T.tolist(), strict=True))
        self.values: dict[str, float] = {}
        for name in declared:
            self[name]
        self.named = Named(**self.values)

    def __getitem__(self, value: float | str) -> float:
        """The number that a value of the spec stands for."""
        if not isinstance(value, str):
            return value
        if value.startswith("-"):
            return -self[value[1:]]
        if value not in self.values:
            self.values[str(value)] = self._draw(value)
        return self.values[value]

    def replace(self, name: str, value: float) -> None:
        self.values[name] = vars(self.named)[name] = value

    def get(self, value: float | str | None, default: float) -> float:
        return default if value is None else self[value]

    def non_negative(self, value: float | str, key: str) -> float:
        if (number := self[value]) < 0:
            raise InputError(f"env.plant.{key} cannot be negative, but is {number:g}.")
        return number

    def bound(self, value: float | str | None, key: str) -> float:
        return math.inf if value is None else self.non_negative(value, key)

    def is_drawn(self, value: float | str) -> bool:
        if not isinstance(value, str):
            return False
        declared = self._declared[value.removeprefix("-")]
        return isinstance(declared, Distribution) or self.is_drawn(declared)

    def _draw(self, name: str) -> float:
        declared = self._declared[name]
        if not isinstance(declared, Distribution):
            return self[declared]
        uniform, normal = self._draws[name]
        if declared.nominal is None:
            low, high = self.get(declared.min, 0), self.get(declared.max, 0)
            if low > high:
                raise InputError(f"env.plant.parameters.{name}: min ({low:g}) is above max ({high:g}).")
            return float((low + high) / 2 + uniform * (high - low) / 2)
        spread = self.non_negative(declared.spread or 0, f"parameters.{name}.spread")
        std = self.non_negative(declared.std or 0, f"parameters.{name}.std")
        return float(self[declared.nominal] * (1 + spread * uniform) + std * normal)
