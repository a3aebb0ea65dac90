"""A plant's parameters: their nominal values, and those drawn for an episode."""

import functools
import itertools
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from dqn_core.control.plants.tracing.symbols import Symbol, refuse_change
from dqn_core.errors import InputError, suggest
from dqn_core.spec.plant import Distribution

_FARTHEST_DRAW = 7.0  # standard deviations. One draw in 400 billion lies beyond


class Named(SimpleNamespace):
    """The parameters or signals that a user's function gets. `p["motor.J"]` reaches a name that `p.J` cannot spell."""

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"env.plant has no '{name}'.{suggest(name, vars(self))}", name=name, obj=self)


class _NamedSymbols(Named):
    __setattr__ = refuse_change


class Parameters:
    """One value for each parameter, or a column of them for a number of `episodes`.

    Those that are `given` are not drawn. Without `rng`, a drawn parameter takes the middle of its distribution.
    """

    is_symbolic = False
    """Whether the values are symbols, so that a step with them is being recorded."""

    def __init__(
        self,
        declared: Mapping[str, Distribution | float | str],
        rng: np.random.Generator | None = None,
        *,
        episodes: int | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        self._declared = declared
        self._draws: dict[str, Any] = {}
        if rng:  # every parameter uses up its random numbers, so that fixing one leaves the others' draws as they were
            shape = (len(declared),) if episodes is None else (len(declared), episodes)
            draws = [rng.uniform(-1, 1, shape), rng.standard_normal(shape)]
            pairs = zip(*(each.tolist() if episodes is None else each for each in draws), strict=True)
            self._draws = dict(zip(declared, pairs, strict=True))
        self.values: dict[str, Any] = dict(given or {})
        for name in declared:
            self[name]

    @functools.cached_property
    def named(self) -> Named:
        return (_NamedSymbols if self.is_symbolic else Named)(**self.values)

    def __getitem__(self, value: float | str) -> Any:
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

    def get(self, value: float | str | None, default: float) -> Any:
        return default if value is None else self[value]

    def non_negative(self, value: float | str, key: str) -> Any:
        if (least := _least(number := self[value])) < 0:
            raise InputError(f"env.plant.{key} cannot be negative, but is {least:g}.")
        return number

    def bound(self, value: float | str | None, key: str) -> Any:
        return math.inf if value is None else self.non_negative(value, key)

    def is_drawn(self, value: float | str) -> bool:
        if not isinstance(value, str):
            return False
        declared = self._declared[value.removeprefix("-")]
        return isinstance(declared, Distribution) or self.is_drawn(declared)

    def extent(self, value: float | str | None) -> tuple[float, float]:
        """The least and the most that a value of the spec can be in any episode."""
        if not isinstance(value, str):
            return value or 0.0, value or 0.0
        if value.startswith("-"):
            low, high = self.extent(value[1:])
            return -high, -low
        declared = self._declared[value]
        if not isinstance(declared, Distribution):
            return self.extent(declared)
        if declared.nominal is None:
            return self.extent(declared.min)[0], self.extent(declared.max)[1]
        spread, reach = self.extent(declared.spread)[1], _FARTHEST_DRAW * self.extent(declared.std)[1]
        corners = itertools.product(self.extent(declared.nominal), (-1, 1))
        ends = [nominal * (1 + side * spread) + side * reach for nominal, side in corners]
        return min(ends), max(ends)

    def _draw(self, name: str) -> Any:
        declared = self._declared[name]
        if not isinstance(declared, Distribution):
            return self[declared]
        uniform, normal = self._draws.get(name, (0.0, 0.0))
        if declared.nominal is None:
            low, high = self.get(declared.min, 0), self.get(declared.max, 0)
            if _least(high - low) < 0:
                low, high = max(np.broadcast(low, high), key=lambda ends: ends[0] - ends[1])
                raise InputError(f"env.plant.parameters.{name}: min ({low:g}) is above max ({high:g}).")
            return (low + high) / 2 + uniform * (high - low) / 2
        spread = self.non_negative(declared.spread or 0, f"parameters.{name}.spread")
        std = self.non_negative(declared.std or 0, f"parameters.{name}.std")
        return self[declared.nominal] * (1 + spread * uniform) + std * normal


class SymbolicParameters(Parameters):
    is_symbolic = True


def _least(number: Any) -> Any:
    """The least of a column. A symbol counts as 0, since the numbers that it stands for are checked when drawn."""
    return number.min() if isinstance(number, np.ndarray) else 0.0 if isinstance(number, Symbol) else number
