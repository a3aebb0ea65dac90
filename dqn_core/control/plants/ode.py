"""A plant that is the user's function dx/dt = f(t, x, u, p)."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from dqn_core.control.plants.model import Initial, Matrices, Numbers, PlantModel, SolverPoint, zero_order_hold
from dqn_core.control.plants.parameters import Named, Parameters
from dqn_core.control.plants.slopes import slopes
from dqn_core.control.plants.tracing.branches import record
from dqn_core.control.plants.tracing.symbols import as_number
from dqn_core.errors import InputError, SimulatorError
from dqn_core.own_code.references import resolve
from dqn_core.spec.plant import Plant

Function = Callable[[float, np.ndarray, np.ndarray, Named], Any]

TOLERANCE = 1e-6
MAX_SOLVER_STEPS = 20_000
MIN_WATCHED_STEPS = 10  # in a sample of a plant that is watched. LSODA could pass over a whole parabola in one


def ode_builder(plant: Plant) -> Callable[[], PlantModel]:
    assert plant.ode
    output = _resolve_function(plant.output, "env.plant.output") if plant.output else None
    return functools.partial(OdeModel, plant, _resolve_function(plant.ode, "env.plant.ode"), output)


def _resolve_function(reference: str, key: str) -> Function:
    function: Function = resolve(reference, key)
    try:
        with suppress(ValueError):  # compiled code may have no signature
            inspect.signature(function).bind(*range(4))
    except TypeError:
        raise InputError(f"{key}: '{reference}' must take four arguments: (t, x, u, p).") from None
    return function


class OdeModel(PlantModel):
    def __init__(self, plant: Plant, derivative: Function, output: Function | None) -> None:
        self.state_names, self.size = list(plant.states), len(plant.states)
        self._plant, self._derivative, self._output = plant, derivative, output
        self._measured = [] if output else [self.state_names.index(name) for name in plant.sensors]
        self._substeps = (plant.substeps or 1) if plant.solver == "rk4" else 0

    def start(self, constants: Numbers, initial: Initial, u: Numbers, p: Parameters) -> Numbers:
        x = [0.0 if value is None else value for value in initial]
        if not p.is_symbolic:
            _check_size("ode", self._derivative(0.0, np.array(x), np.array(u), p.named), self.state_names)
            _check_size("output", self.read(0.0, x, u, p)[1], list(self._plant.sensors))
        return x

    def substeps(self, state: Numbers) -> int:
        return self._substeps

    def substep(self, time: Any, number: Any, state: Numbers, u: Numbers, p: Parameters) -> SolverPoint:
        """Take a step of the classical Runge-Kutta method."""
        h, x = self._plant.sample_time / self._substeps, np.array(state)
        t = time + number * h
        k1 = self.rates(t, x, u, p)
        k2 = self.rates(t + h / 2, x + h / 2 * k1, u, p)
        k3 = self.rates(t + h / 2, x + h / 2 * k2, u, p)
        k4 = self.rates(t + h, x + h * k3, u, p)
        return SolverPoint(time + (number + 1) * h, (x + h / 6 * (k1 + 2 * (k2 + k3) + k4)).tolist())

    def advance(self, time: float, state: Numbers, u: Numbers, p: Parameters) -> Iterator[SolverPoint]:
        return super().advance(time, state, u, p) if self._substeps else iter(self._lsoda(time, state, u, p))

    def read(self, time: Any, state: Numbers, u: Numbers, p: Parameters) -> tuple[Numbers, Numbers]:
        if not self._output:
            return state, [state[index] for index in self._measured]
        return state, _evaluate(self._output, self._plant.output, time, state, u, p).tolist()

    def rates(self, time: Any, x: Any, u: Any, p: Parameters) -> np.ndarray:
        """dx/dt."""
        return _evaluate(self._derivative, self._plant.ode, time, x, u, p)

    def linearize(self, x: np.ndarray, u: np.ndarray, p: Parameters, time: float = 0.0) -> Matrices:
        self.start([], x.tolist(), u.tolist(), p)

        def respond(x: np.ndarray, u: np.ndarray) -> np.ndarray:
            return np.concatenate([self.rates(time, x, u, p), self.read(time, x.tolist(), u.tolist(), p)[1]])

        a, b, c, d = slopes(respond, x, u, self._plant, 1e-6)
        return Matrices(*zero_order_hold(a, b, self._plant.sample_time), c, d)

    def _lsoda(self, time: float, state: Numbers, u: Numbers, p: Parameters) -> list[SolverPoint]:
        """Solve a sample by `odeint`, which starts LSODA in microseconds. `solve_ivp` takes longer than the sample."""
        from scipy.integrate import ODEintWarning, odeint

        plant, path = self._plant, [SolverPoint(time, state)]
        end, tolerance = time + plant.sample_time, plant.tolerance or TOLERANCE

        def rates_noting_steps(t: float, x: np.ndarray, u: Numbers, p: Parameters) -> np.ndarray:
            """Note LSODA's steps from its calls: a step's first has its state, and time goes back after a bad step."""
            while len(path) > 1 and path[-1].time > t:
                path.pop()
            if path[-1].time < t < end:
                path.append(SolverPoint(t, x.tolist()))
            return self.rates(t, x, u, p)

        with warnings.catch_warnings():
            warnings.simplefilter("error", ODEintWarning)  # it warns of a failure, and returns garbage
            try:
                solved: np.ndarray = odeint(
                    rates_noting_steps if plant.is_watched else self.rates,
                    state,
                    (time, end),
                    (u, p),
                    rtol=tolerance,
                    atol=tolerance / 1000,
                    tcrit=(end,),
                    hmax=plant.sample_time / MIN_WATCHED_STEPS if plant.is_watched else 0.0,
                    mxstep=MAX_SOLVER_STEPS,
                    tfirst=True,
                )
            except ODEintWarning as warning:
                raise SimulatorError(
                    f"lsoda cannot solve '{self._plant.ode}' from t = {time:g} s and x = {state}: "
                    f"{str(warning).partition(' Run with')[0]} If dx/dt jumps, as with sign(speed), smooth it with "
                    "tanh or set env.plant.solver to rk4. If the plant runs away, end the episode with env.plant.fail."
                ) from None
        return [*path[1:], SolverPoint(end, solved[1].tolist())]


def _evaluate(function: Function, name: str | None, time: Any, x: Any, u: Any, p: Parameters) -> np.ndarray:
    """Call a user's function with copies, since a user of MATLAB expects to be free to write into them."""
    if not p.is_symbolic:
        return np.array(function(time, np.array(x), np.array(u), p.named), float).ravel()

    def call(copy: Function) -> Numbers | None:
        returned = copy(time, np.array(x, object), np.array(u, object), p.named)
        return None if returned is None else list(map(as_number, np.array(returned, object).ravel()))

    return np.array(record(function, str(name), call), object)


def _check_size(key: str, returned: Any, names: list[str]) -> None:
    if returned is None or np.size(returned) != len(names):
        raise InputError(f"env.plant.{key} must return one number for each of {names}, but returned {returned!r:.80}.")
