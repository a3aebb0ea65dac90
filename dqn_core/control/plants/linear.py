"""A linear plant with dead times, sampled exactly: what matrices and transfer functions both become."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dqn_core.control.plants.arithmetic import take, where
from dqn_core.control.plants.model import Initial, Matrices, Numbers, PlantModel, SolverPoint, vector, zero_order_hold
from dqn_core.control.plants.parameters import Parameters
from dqn_core.errors import InputError
from dqn_core.spec.plant import Plant, parameter_names
from dqn_core.spec.plant_values import ParameterName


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
    substep: Stride
    """One of a sample's equal parts. Its `B_older` is for the part in which a dead time ends."""
    parts: int
    """The number of those parts, after each of which limits are checked. A plant that is not watched has one."""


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
        substep = Stride(a, b, sample.B_older)
        return SampledSystem(system, lags.astype(int), sample, substep, round(steps) if plant.is_watched else 1)
    sample = _stride(a, b, seconds, fractions)
    if not plant.is_watched:
        return SampledSystem(system, lags.astype(int), sample, sample, 1)
    modes = 4 * seconds * np.linalg.eigvals(a)  # a substep is a quarter radian of the fastest
    count = math.ceil(max(10, min(np.abs(modes).max(initial=0), 100), min(np.abs(modes.imag).max(initial=0), 2000)))
    return SampledSystem(system, lags.astype(int), sample, _stride(a, b, seconds / count, fractions * count % 1), count)


def _stride(a: np.ndarray, b: np.ndarray, seconds: float, fractions: np.ndarray) -> Stride:
    """The exact step over `seconds`, in the first `fractions` of which the columns still get their older inputs."""
    held_a, held_b = zero_order_hold(a, b, seconds)
    older = np.zeros_like(b)
    for column in np.flatnonzero(fractions):
        newer = zero_order_hold(a, b[:, [column]], seconds * (1 - fractions[column]))[1]
        older[:, column] = held_b[:, column] - newer[:, 0]
    return Stride(held_a, held_b, older)


class _Constants(NamedTuple):
    """What an episode needs of a `SampledSystem`, as arrays that can be laid end to end."""

    A: np.ndarray
    B: np.ndarray
    B_older: np.ndarray
    C: np.ndarray
    D: np.ndarray
    offset: np.ndarray
    rest: np.ndarray
    lags: np.ndarray
    substep_A: np.ndarray
    substep_B: np.ndarray
    substep_B_older: np.ndarray
    fractions: np.ndarray
    """For each column, the number of a sample's substeps that still get the older input."""
    parts: np.ndarray


class LinearModel(PlantModel):
    """The model of a linear plant. `sampled_with` gives its matrices for an episode's parameters.

    A state is x, x at the sample's end, the `v` that the outputs show, the sample's `v`, its difference from the older
    one, the earlier values of each element of `u`, and the matrices if they depend on parameters.
    """

    def __init__(self, plant: Plant, sampled_with: Callable[[Parameters], SampledSystem]) -> None:
        self._plant, self.sampled_with = plant, sampled_with
        system, lags, sample, *_ = sampled = sampled_with(Parameters(plant.parameters))
        self.state_names = list(plant.states) or [f"x{index + 1}" for index in range(len(system.A))]
        # An output with feedthrough shows the input of the sample that has just ended, which is one more ago.
        ages = lags + (sample.B_older.any(axis=0) | (system.D.any(axis=0) & (lags > 0)))
        self._delayed = [
            (source, age)
            for source in range(len(plant.inputs))
            for age in range(1, ages[system.sources == source].max(initial=0) + 1)
        ]
        self.delay_states = [list(plant.inputs)[source] for source, _ in self._delayed]
        self._sources, self._nominal = system.sources.tolist(), self._constants_of(sampled)
        self._shortest, self._longest = map(self._extreme_lags, (0, 1))
        sources = range(len(plant.inputs) + len(plant.disturbances))
        lengths = [1 + self._longest[system.sources == source].max(initial=0) for source in sources]
        self._names = [name for _, name in parameter_names(plant.transfer_function or plant.state_space)]
        self.constant_count = sum(each.size for each in self._nominal) if self._names else 0
        order, columns = system.B.shape
        ends = list(itertools.accumulate([order, order, columns, columns, columns, *lengths, self.constant_count]))
        blocks = [slice(int(start), int(end)) for start, end in itertools.pairwise([0, *ends])]
        self._x, self._end, self._shown, self._v, self._change, *self._lines, self._constants = blocks
        self.size = int(ends[-1])
        self._last: tuple[list[float], list[float]] = [], []

    def constants(self, p: Parameters) -> list[float]:
        if (values := [p[name] for name in self._names]) != self._last[0]:
            sampled = self.sampled_with(p)
            if (sampled.lags < self._shortest).any() or (sampled.lags > self._longest).any():
                raise InputError("env.plant.transfer_function: a delay is outside the range of its parameter.")
            self._last = values, np.concatenate(self._constants_of(sampled), None).tolist()
        return self._last[1]

    def start(self, constants: Numbers, initial: Initial, u: Numbers, p: Parameters) -> Numbers:
        state = [0.0] * self._constants.start + constants
        matrices, before = self._matrices(state), list(u)
        if not initial or any(value is None for value in initial):
            # A start from rest, which a disturbance at time 0 is a step from.
            before[len(self._plant.inputs) :] = [0.0] * len(self._plant.disturbances)
        rest = (matrices.rest @ vector([before[source] for source in self._sources])).tolist()
        state[self._x] = [at_rest if value is None else value for value, at_rest in zip(initial, rest, strict=True)]
        paths = zip(self._sources, matrices.lags.tolist(), strict=True)
        state[self._shown] = [where(lag > 0, before[source], u[source]) for source, lag in paths]
        for line, value in zip(self._lines, before, strict=True):
            state[line] = [value] * (line.stop - line.start)
        return state

    def hold(self, state: Numbers, u: Numbers) -> Numbers:
        state, matrices = list(state), self._matrices(state)
        histories = [[value, *state[line]] for value, line in zip(u, self._lines, strict=True)]
        columns = self._sources, matrices.lags.tolist(), self._shortest.tolist(), self._longest.tolist()
        v, older = (
            vector(
                [
                    take(histories[source][low + extra : high + extra + 1], lag - low)
                    for source, lag, low, high in zip(*columns, strict=True)
                ]
            )
            for extra in (0, 1)
        )
        for line, history in zip(self._lines, histories, strict=True):
            state[line] = history[:-1]
        end = matrices.A @ vector(state[self._x]) + matrices.B @ v + matrices.B_older @ (older - v)
        state[self._end], state[self._v], state[self._change] = end.tolist(), v.tolist(), (older - v).tolist()
        return state

    def substeps(self, state: Numbers) -> Any:
        return self._matrices(state).parts.item()

    def substep(self, time: Any, number: Any, state: Numbers, u: Numbers, p: Parameters) -> SolverPoint:
        state, matrices, count = list(state), self._matrices(state), self.substeps(state)
        x, shown = state[self._end], state[self._v]
        if self._plant.is_watched:  # the end comes in one stride all the same, so that limits change no result
            left = [fraction - number for fraction in matrices.fractions.tolist()]
            columns = list(zip(state[self._v], state[self._change], left, strict=True))
            whole = vector([where(left >= 1, v + change, v) for v, change, left in columns])
            part = vector([where((left > 0) & (left < 1), change, 0.0) for _, change, left in columns])
            moved = matrices.substep_A @ vector(state[self._x]) + matrices.substep_B @ whole
            moved = moved + matrices.substep_B_older @ part
            x = [where(number + 1 < count, *pair) for pair in zip(moved.tolist(), x, strict=True)]
            shown = [where(left > 1, v + change, v) for v, change, left in columns]
        state[self._x], state[self._shown] = x, shown
        return SolverPoint(time + self._plant.sample_time * ((number + 1) / count), state)

    def read(self, time: Any, state: Numbers, u: Numbers, p: Parameters) -> tuple[Numbers, Numbers]:
        matrices, x = self._matrices(state), state[self._x]
        return x, (matrices.C @ vector(x) + matrices.D @ vector(state[self._shown]) + matrices.offset).tolist()

    def linearize(self, x: np.ndarray, u: np.ndarray, p: Parameters, time: float = 0.0) -> Matrices:
        """The matrices with the inputs' dead times as further states, as MATLAB's `absorbDelay` gives them."""
        system, lags, sample, *_ = self.sampled_with(p)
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

    def _extreme_lags(self, side: int) -> np.ndarray:
        """Each column's lag when every dead time is as short as it can be, for `side` 0, or as long, for 1."""
        p = Parameters(self._plant.parameters)
        for delay in (each.delay for each in self._plant.transfer_functions):
            if isinstance(delay, ParameterName):
                seconds = max(p.extent(delay)[side], 0.0)
                p.replace(delay.bare, seconds if delay == delay.bare else -seconds)
        return self.sampled_with(p).lags

    def _constants_of(self, sampled: SampledSystem) -> _Constants:
        system, lags, sample, substep, count = sampled
        fractions = (np.round(system.delays / self._plant.sample_time, 9) - lags) * count
        fixed = system.C, system.D, system.offset, system.rest
        return _Constants(*sample, *fixed, lags, *substep, fractions, np.array([count]))

    def _matrices(self, state: Numbers) -> _Constants:
        if not self.constant_count:
            return self._nominal
        numbers, arrays = vector(state[self._constants]), []
        for like in self._nominal:
            arrays.append(numbers[: like.size].reshape(like.shape))
            numbers = numbers[like.size :]
        return _Constants(*arrays)
