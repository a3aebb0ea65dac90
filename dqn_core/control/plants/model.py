"""What a simulator asks of a plant's model, whether that is an ODE, matrices or an FMU."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dqn_core.control.plants.parameters import Parameters

Initial = Sequence[float | None]
"""Initial states, with None for those that the spec leaves to the model."""
Rounding = dict[str, Callable[[float], float]]
"""For each Boolean or whole input or disturbance of an FMU, what arrives of a value."""


class Matrices(NamedTuple):
    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray


class Point(NamedTuple):
    """Where a model was at one of its solver's steps."""

    time: float
    states: list[float]
    outputs: list[float]


class Model(Protocol):
    """Throughout, `u` is the inputs and then the disturbances."""

    state_names: list[str]
    rounding: Rounding

    def start(self, initial: Initial, u: np.ndarray, p: Parameters) -> None:
        """Begin an episode at time 0."""

    def advance(self, time: float, u: np.ndarray) -> list[Point]:
        """Hold `u` for the sample that begins at `time`. A plant that can fail returns the points within it."""

    def read(self, time: float, u: np.ndarray) -> tuple[list[float], list[float]]:
        """The states and the outputs, while `u` is still held."""

    def linearize(self, x: np.ndarray, u: np.ndarray, p: Parameters) -> Matrices:
        """Discrete at the sample time, for deviations from this point. Disturbances may have no columns."""

    def close(self) -> None: ...


def zero_order_hold(a: np.ndarray, b: np.ndarray, seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """The exact discrete A and B of a continuous system whose input is held for `seconds`."""
    from scipy.linalg import expm

    states, inputs = b.shape
    both = expm(np.block([[a, b], [np.zeros((inputs, states + inputs))]]) * seconds)
    return both[:states, :states], both[:states, states:]
