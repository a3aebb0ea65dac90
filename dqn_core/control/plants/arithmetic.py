"""Choices between values without an `if`, which work alike on floats and on NumPy columns of many episodes."""

from typing import Any

import numpy as np


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return np.where(condition, chosen, otherwise)
    return chosen if condition else otherwise


def minimum(value: Any, high: Any) -> Any:
    return where(high < value, high, value)


def maximum(value: Any, low: Any) -> Any:
    return where(low > value, low, value)


def clip(value: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(value, low), high)
