"""A linear plant with dead times, sampled exactly: what matrices and transfer functions both become."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dqn_core.control.plants.model import Initial, Matrices, PlantModel, SolverPoint, zero_order_hold
from dqn_core.control.plants.parameters import Parameters
from dqn_core.spec.plant import Plant


class LinearSystem(NamedTuple):
    """dx/dt = A x + B v and y = C x + D v + offset, where `v[j]` is `u[sources[j]]` as it was `delays[j]` ago."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray
    offset: np.ndarray
    sources: np.ndarray
    delays: np.ndarray
    rest: np.ndarray
    """The matrix that gives, from the `v` of before an episode, the states that the spec gives no initial value."""
    period: float = 0.0
    """As in MATLAB: 0 for continuous time, and −1 for discrete time with no period stated."""


class Stride(NamedTuple):
    """One step `x ← A x + B v + B_older (v_older − v)`, where `v_older` is `v` of one sample earlier."""

    A: np.ndarray
    B: np.ndarray
    B_older: np.ndarray
    """The part of B that a dead time's fraction of a sample leaves to the older input."""


class SampledSystem(NamedTuple):
    """A linear system at the plant's sample time, where `v[j]` is `u[system.sources[j]]` of `lags[j]` samples ago."""

    system: LinearSystem
    lags: np.ndarray
    sample: Stride
    substeps: list[Stride]
    """The equal parts of a sample, after each of which limits are checked. A plant that cannot fail has none."""


def sample_system(system: LinearSystem, plant: Plant) -> SampledSystem:
    """Discretise a system for inputs that are held over each sample."""
    a, b, seconds = system.A, system.B, plant.sample_time
    lags, fractions = np.divmod(np.round(system.delays / seconds, 9), 1)
    if system.period:
        steps = 1.0 if system.period == -1 else seconds / system.period
        if round(steps) < 1 or abs(steps - round(steps)) > 1e-6 * steps:
            raise ValueError(
                f"env.plant.sample_time ({seconds:g}) is not a whole multiple of its Ts ({system.period:g})."
            )
        states, inputs = b.shape
        both = np.linalg.matrix_power(np.block([[a, b], [np.eye(inputs, states + inputs, states)]]), round(steps))
        sample = Stride(both[:states, :states], both[:states, states:], np.zeros_like(b))
        substeps = [Stride(a, b, sample.B_older)] * round(steps) if plant.fail else []
        return SampledSystem(system, lags.astype(int), sample, substeps)
    substeps = []
    if plant.fail:  # each is a quarter radian of the fastest mode
        modes = 4 * seconds * np.linalg.eigvals(a)
        count = math.ceil(max(10, min(np.abs(modes).max(initial=0), 100), min(np.abs(modes.imag).max(initial=0), 2000)))
        shares = [tuple(np.clip(fractions * count - number, 0, 1)) for number in range(count)]
        strides = {each: _stride(a, b, seconds / count, np.array(each)) for each in set(shares)}
        substeps = [strides[each] for each in shares]
    return SampledSystem(system, lags.astype(int), _stride(a, b, seconds, fractions), substeps)


def _stride(a: np.ndarray, b: np.ndarray, seconds: float, fractions: np.ndarray) -> Stride:
    """The exact step over `seconds`, in the first `fractions` of which the columns still get their older inputs."""
    held_a, held_b = zero_order_hold(a, b, seconds)
    older = np.zeros_like(b)
    for column in np.flatnonzero(fractions):
        newer = zero_order_hold(a, b[:, [column]], seconds * (1 - fractions[column]))[1]
        older[:, column] = held_b[:, column] - newer[:, 0]
    return Stride(held_a, held_b, older)


class LinearModel(PlantModel):
    """The model of a linear plant. `sampled_with` gives its matrices for an episode's parameters."""

    def __init__(self, plant: Plant, sampled_with: Callable[[Parameters], SampledSystem]) -> None:
        self._plant, self.sampled_with = plant, sampled_with
        system, lags, sample, _ = sampled_with(Parameters(plant.parameters))
        self.state_names = list(plant.states) or [f"x{index + 1}" for index in range(len(system.A))]
        # An output with feedthrough shows the input of the sample that has just ended, which is one more ago.
        ages = lags + (sample.B_older.any(axis=0) | (system.D.any(axis=0) & (lags > 0)))
        self._delayed = [
            (source, age)
            for source in range(len(plant.inputs))
            for age in range(1, ages[system.sources == source].max(initial=0) + 1)
        ]
        self.delay_states = [list(plant.inputs)[source] for source, _ in self._delayed]

    def start(self, initial: Initial, u: np.ndarray, p: Parameters) -> None:
        self._sampled = sampled = self.sampled_with(p)
        before = u.copy()
        if None in initial or not initial:  # a start from rest, which a disturbance at time 0 is a step from
            before[len(self._plant.inputs) :] = 0
        rest = sampled.system.rest @ before[sampled.system.sources]
        self._x = np.array([at_rest if value is None else value for value, at_rest in zip(initial, rest, strict=True)])
        self._before, self._history = before, deque[np.ndarray](maxlen=int(sampled.lags.max()) + 2)
        self._paths = list(zip(sampled.system.sources.tolist(), sampled.lags.tolist(), strict=True))
        self._v = np.where(sampled.lags > 0, before[sampled.system.sources], u[sampled.system.sources])

    def advance(self, time: float, u: np.ndarray) -> list[SolverPoint]:
        self._history.appendleft(u.copy())
        self._v, sample, substeps = self._inputs(0), self._sampled.sample, self._sampled.substeps
        x, v, change, passed = self._x, self._v, self._inputs(1) - self._v, []
        self._x = sample.A @ x + sample.B @ v + sample.B_older @ change
        for number, stride in enumerate(substeps[:-1], 1):
            x, share = stride.A @ x + stride.B @ v + stride.B_older @ change, number / len(substeps)
            is_older = self._sampled.system.delays > (self._sampled.lags + share) * self._plant.sample_time
            outputs = self._outputs(x, v + is_older * change)
            passed.append(SolverPoint(time + self._plant.sample_time * share, x.tolist(), outputs))
        return passed

    def read(self, time: float, u: np.ndarray) -> tuple[list[float], list[float]]:
        return self._x.tolist(), self._outputs(self._x, self._v)

    def linearize(self, x: np.ndarray, u: np.ndarray, p: Parameters) -> Matrices:
        """The matrices with the inputs' dead times as further states, as MATLAB's `absorbDelay` gives them."""
        system, lags, sample, _ = self.sampled_with(p)
        order, size = len(system.A), len(system.A) + len(self._delayed)
        rows = np.eye(size + len(u))  # each picks one of the states, the earlier inputs and the inputs

        def earlier(source: int, age: int) -> np.ndarray:
            pair = (source, age)
            return np.asarray(rows[order + self._delayed.index(pair) if pair in self._delayed else size + source])

        paths = list(zip(system.sources, lags, strict=True))
        v, older = (np.array([earlier(source, lag + extra) for source, lag in paths]) for extra in (0, 1))
        moved = sample.A @ rows[:order] + sample.B @ v + sample.B_older @ (older - v)
        both = np.vstack([moved, *(earlier(source, age - 1) for source, age in self._delayed)])
        shown = system.C @ rows[:order] + system.D @ np.where(lags[:, None] > 0, older, v)
        return Matrices(both[:, :size], both[:, size:], shown[:, :size], shown[:, size:])

    def _inputs(self, extra_lag: int) -> np.ndarray:
        history, before = self._history, self._before
        ages = ((source, lag + extra_lag) for source, lag in self._paths)
        return np.array([(history[age] if age < len(history) else before)[source] for source, age in ages])

    def _outputs(self, x: np.ndarray, v: np.ndarray) -> list[float]:
        system = self._sampled.system
        return list((system.C @ x + system.D @ v + system.offset).tolist())
