"""Choices between values without an `if`, which work alike on floats, on NumPy columns of episodes and on symbols."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dqn_core.control.plants.tracing.symbols import Symbol, apply, as_number


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if condition is True or condition is False:
        return chosen if condition else otherwise
    if isinstance(condition, Symbol):
        return apply("where", condition, chosen, otherwise)
    if isinstance(condition, np.ndarray):
        return np.where(condition, chosen, otherwise)
    return chosen if condition else otherwise


def minimum(value: Any, high: Any) -> Any:
    return where(high < value, high, value)


def maximum(value: Any, low: Any) -> Any:
    return where(low > value, low, value)


def clip(value: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(value, low), high)


def sin(angle: Any) -> Any:
    return apply("sin", angle) if isinstance(angle, Symbol) else math.sin(angle)


def take(values: Sequence[Any], index: Any, value_of: Callable[[Any], Any] = as_number) -> Any:
    """`value_of` the element at an index, or of the nearest one if the index lies outside."""
    index = clip(index, 0, len(values) - 1)
    if not isinstance(index, Symbol) or len(values) == 1:
        return value_of(values[0 if len(values) == 1 else int(index)])
    numbers = list(map(value_of, values))
    found = apply("take", tuple(0.0 if isinstance(each, Symbol) else float(each) for each in numbers), index)
    for place, number in enumerate(numbers):
        found = where(index == place, number, found) if isinstance(number, Symbol) else found
    return found


def count_up_to(value: Any, rising: Sequence[Any]) -> Any:
    """How many of the rising numbers are at or below `value`."""
    if not isinstance(value, Symbol) and not isinstance(rising, tuple):
        return bisect.bisect_right(rising, value)
    if any(isinstance(each, Symbol) for each in rising):
        return sum(each <= value for each in rising)
    return apply("search", tuple(map(float, rising)), value)


def interpolate(x: Any, xs: Sequence[Any], ys: Sequence[Any], value_of: Callable[[Any], Any] = as_number) -> Any:
    """Interpolate a table linearly, and hold its ends. `xs` is a tuple if it may hold symbols."""
    after = count_up_to(x, xs)
    start, end, first = take(xs, after - 1), take(xs, after), take(ys, after - 1, value_of)
    return first + (take(ys, after, value_of) - first) * (x - start) / where(start < end, end - start, 1.0)
