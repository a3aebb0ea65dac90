"""What a simulator asks of a plant's model, whether that is an ODE, a linear system or an FMU."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.plants.tracing.symbols import Symbol

Numbers = list[Any]
"""Floats, or symbols while a step is recorded."""

Initial = Sequence[Any | None]
"""Initial states, with None for those that the spec leaves to the model."""


class Matrices(NamedTuple):
    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray


class SolverPoint(NamedTuple):
    """A model's state after one of its solver's steps."""

    time: Any
    state: Numbers


class PlantModel(Protocol):
    """A plant's dynamics. In each method, `u` is the inputs and then the disturbances.

    All that an episode needs of it is a `state` of `size` numbers, which the caller keeps. Only an FMU has more. Where
    `p.is_symbolic`, the numbers are symbols, and a method may take no branch on them.
    """

    state_names: list[str]
    size: int
    constant_count: int = 0
    """How many numbers at the end of a state are the `constants` of its episode."""
    delay_states: Sequence[str] = ()
    """For each state that `linearize` adds for a dead time, the input of which it is an earlier value."""
    rounding: Mapping[str, Callable[[float], float]] = {}
    """The function that rounds each input or disturbance that is Boolean or whole, as an FMU's may be."""

    def constants(self, p: Parameters) -> list[float]:
        """What Python works out from the parameters before an episode starts."""
        return []

    def start(self, constants: Numbers, initial: Initial, u: Numbers, p: Parameters) -> Numbers:
        """The state at time 0."""

    def hold(self, state: Numbers, u: Numbers) -> Numbers:
        """The state once a sample's `u` has arrived."""
        return state

    def substeps(self, state: Numbers) -> Any:
        """The number of fixed steps in a sample. A model with none has an `advance` of its own."""
        return 0

    def substep(self, time: Any, number: Any, state: Numbers, u: Numbers, p: Parameters) -> SolverPoint:
        """Take one of the fixed steps, counted from 0, of the sample that begins at `time`."""
        return SolverPoint(time, state)

    def advance(self, time: float, state: Numbers, u: Numbers, p: Parameters) -> Iterator[SolverPoint]:
        """The points of the sample that begins at `time`: those at which a plant may fail, and last its end."""
        for number in range(int(self.substeps(state))):
            yield (point := self.substep(time, number, state, u, p))
            state = point.state

    def read(self, time: Any, state: Numbers, u: Numbers, p: Parameters) -> tuple[Numbers, Numbers]:
        """The named states and the outputs, while `u` is still held."""

    def linearize(self, x: np.ndarray, u: np.ndarray, p: Parameters, time: float = 0.0) -> Matrices:
        """The discrete matrices for deviations from `x` and `u`, at an ODE's `time`. Disturbances may have no
        columns."""

    def close(self) -> None:
        return None


def zero_order_hold(a: np.ndarray, b: np.ndarray, seconds: float) -> tuple[np.ndarray, np.ndarray]:
    """The exact discrete A and B of a continuous system whose input is held for `seconds`."""
    from scipy.linalg import expm

    states, inputs = b.shape
    both = expm(np.block([[a, b], [np.zeros((inputs, states + inputs))]]) * seconds)
    return both[:states, :states], both[:states, states:]


def vector(numbers: Numbers) -> np.ndarray:
    """Floats as an array of floats, and symbols as an array of objects."""
    return np.array(numbers, object if any(isinstance(each, Symbol) for each in numbers) else float)
