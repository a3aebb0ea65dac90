"""A plant that is the user's function dx/dt = f(t, x, u, p)."""

import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from dqn_core.control.plants.model import Initial, Matrices, PlantModel, SolverPoint, zero_order_hold
from dqn_core.control.plants.parameters import Named, Parameters
from dqn_core.control.plants.slopes import slopes
from dqn_core.errors import InputError, SimulatorError
from dqn_core.own_code.references import resolve
from dqn_core.spec.plant import Plant

Function = Callable[[float, np.ndarray, np.ndarray, Named], Any]

Trajectory = list[tuple[float, np.ndarray]]
"""The times and states of a solver's steps, from a sample's start up to, but without, its end."""

_MAX_SOLVER_STEPS = 20_000
_MIN_WATCHED_STEPS = 10  # in a sample of a plant that can fail. LSODA could pass over a whole parabola in one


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
        self.state_names = list(plant.states)
        self._plant, self._derivative, self._output = plant, derivative, output
        self._measured = [] if output else [self.state_names.index(name) for name in plant.sensors]
        self._solve = self._rk4 if plant.solver == "rk4" else self._lsoda

    def start(self, initial: Initial, u: np.ndarray, p: Parameters) -> None:
        self._x, self._p = np.array([value or 0.0 for value in initial]), p.named
        _check_size("ode", self._derivative(0.0, self._x.copy(), u.copy(), self._p), self.state_names)
        _check_size("output", self._outputs(0.0, self._x, u), list(self._plant.sensors))

    def advance(self, time: float, u: np.ndarray) -> list[SolverPoint]:
        self._x, path = self._solve(time, self._x, u)
        watched = path[1:] if self._plant.fail else []
        return [SolverPoint(t, x.tolist(), self._outputs(t, x, u).tolist()) for t, x in watched]

    def read(self, time: float, u: np.ndarray) -> tuple[list[float], list[float]]:
        return self._x.tolist(), self._outputs(time, self._x, u).tolist()

    def linearize(self, x: np.ndarray, u: np.ndarray, p: Parameters) -> Matrices:
        self.start(x.tolist(), u, p)

        def respond(x: np.ndarray, u: np.ndarray) -> np.ndarray:
            return np.concatenate([self._dxdt(0.0, x, u), self._outputs(0.0, x, u)])

        a, b, c, d = slopes(respond, x, u, self._plant, 1e-6)
        return Matrices(*zero_order_hold(a, b, self._plant.sample_time), c, d)

    def _dxdt(self, time: float, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Call the user's function with copies, since a user of MATLAB expects to be free to write into them."""
        return np.array(self._derivative(time, x.copy(), u.copy(), self._p), float).ravel()

    def _outputs(self, time: float, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        if not self._output:
            return x[self._measured]
        return np.array(self._output(time, x.copy(), u.copy(), self._p), float).ravel()

    def _rk4(self, time: float, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, Trajectory]:
        substeps, path = self._plant.substeps or 1, []
        h = self._plant.sample_time / substeps
        for substep in range(substeps):
            t = time + substep * h
            path.append((t, x))
            k1 = self._dxdt(t, x, u)
            k2 = self._dxdt(t + h / 2, x + h / 2 * k1, u)
            k3 = self._dxdt(t + h / 2, x + h / 2 * k2, u)
            k4 = self._dxdt(t + h, x + h * k3, u)
            x = x + h / 6 * (k1 + 2 * (k2 + k3) + k4)
        return x, path

    def _lsoda(self, time: float, x: np.ndarray, u: np.ndarray) -> tuple[np.ndarray, Trajectory]:
        """Solve a sample by `odeint`, which starts LSODA in microseconds. `solve_ivp` takes longer than the sample."""
        from scipy.integrate import ODEintWarning, odeint

        plant, path = self._plant, [(time, x)]
        end, tolerance = time + plant.sample_time, plant.tolerance or 1e-6

        def dxdt_noting_steps(t: float, x: np.ndarray, u: np.ndarray) -> np.ndarray:
            """Note LSODA's steps from its calls: a step's first has its state, and time goes back after a bad step."""
            while len(path) > 1 and path[-1][0] > t:
                path.pop()
            if path[-1][0] < t < end:
                path.append((t, x.copy()))
            return self._dxdt(t, x, u)

        with warnings.catch_warnings():
            warnings.simplefilter("error", ODEintWarning)  # it warns of a failure, and returns garbage
            try:
                solved: np.ndarray = odeint(
                    dxdt_noting_steps if plant.fail else self._dxdt,
                    x,
                    (time, end),
                    (u,),
                    rtol=tolerance,
                    atol=tolerance / 1000,
                    tcrit=(end,),
                    hmax=plant.sample_time / _MIN_WATCHED_STEPS if plant.fail else 0.0,
                    mxstep=_MAX_SOLVER_STEPS,
                    tfirst=True,
                )
            except ODEintWarning as warning:
                raise SimulatorError(
                    f"lsoda cannot solve '{self._plant.ode}' from t = {time:g} s and x = {x.tolist()}: "
                    f"{str(warning).partition(' Run with')[0]} If dx/dt jumps, as with sign(speed), smooth it with "
                    "tanh or set env.plant.solver to rk4. If the plant runs away, end the episode with env.plant.fail."
                ) from None
        return np.array(solved[1]), path


def _check_size(key: str, returned: Any, names: list[str]) -> None:
    if returned is None or np.size(returned) != len(names):
        raise InputError(f"env.plant.{key} must return one number for each of {names}, but returned {returned!r:.80}.")
