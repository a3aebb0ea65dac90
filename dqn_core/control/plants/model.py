"""What a simulator asks of a plant's model, whether that is an ODE, a linear system or an FMU."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from dqn_core.control.plants.parameters import Parameters

Initial = Sequence[float | None]
"""Initial states, with None for those that the spec leaves to the model."""


class Matrices(NamedTuple):
    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray


class SolverPoint(NamedTuple):
    """A model's values at one of its solver's steps between two samples."""

    time: float
    states: list[float]
    outputs: list[float]


class PlantModel(Protocol):
    """A plant's dynamics. In each method, `u` is the inputs and then the disturbances."""

    state_names: list[str]
    delay_states: Sequence[str] = ()
    """For each state that `linearize` adds for a dead time, the input of which it is an earlier value."""
    rounding: Mapping[str, Callable[[float], float]] = {}
    """The function that rounds each input or disturbance that is Boolean or whole, as an FMU's may be."""

    def start(self, initial: Initial, u: np.ndarray, p: Parameters) -> None:
        """Begin an episode at time 0."""

    def advance(self, time: float, u: np.ndarray) -> list[SolverPoint]:
        """Hold `u` for the sample that begins at `time`. Return the points within it if the plant can fail."""

    def read(self, time: float, u: np.ndarray) -> tuple[list[float], list[float]]:
        """The states and the outputs, while `u` is still held."""

    def linearize(self, x: np.ndarray, u: np.ndarray, p: Parameters) -> Matrices:
        """The discrete matrices for deviations from `x` and `u`. Disturbances may have no columns."""

    def close(self) -> None:
        return None


def zero_order_hold(a: np.ndarray, b: np.ndarray, seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """The exact discrete A and B of a continuous system whose input is held for `seconds`."""
    from scipy.linalg import expm

    states, inputs = b.shape
    both = expm(np.block([[a, b], [np.zeros((inputs, states + inputs))]]) * seconds)
    return both[:states, :states], both[:states, states:]
