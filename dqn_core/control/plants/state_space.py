"""A linear plant, from A, B, C and D in a `.mat` or `.npz` file."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dqn_core.control.plants.model import Initial, Matrices, PlantModel, SolverPoint, zero_order_hold
from dqn_core.control.plants.parameters import Parameters
from dqn_core.errors import InputError
from dqn_core.extras import import_extra
from dqn_core.spec.plant import Plant

_KEY = "env.plant.state_space"
_CAPITALS, _LOWER_CASE = ([*"ABCDE", "Ts"], [*"abcde", "ts"])
_DELAYS = ["InputDelay", "OutputDelay", "IODelay", "ioDelay", "InternalDelay"]
_WANTED = [*_CAPITALS, *_LOWER_CASE, "dt", *_DELAYS]
_RECIPE = (
    "if hasdelay(sys), if isct(sys), sys = c2d(sys, {:g}); end, sys = absorbDelay(sys); end, "
    "[A,B,C,D,Ts] = ssdata(sys); save('{}.mat','A','B','C','D','Ts')"
)


class Substep(NamedTuple):
    """The matrices for one of the equal parts of a sample, after each of which the plant's limits are checked."""

    A: np.ndarray
    B: np.ndarray
    per_sample: int


def state_space_builder(plant: Plant) -> Callable[[], PlantModel]:
    assert plant.state_space
    path = Path(plant.state_space).expanduser()
    try:
        matrices, substep = _discrete(plant, _system_arrays(path, plant))
    except InputError:
        raise
    except Exception as error:  # each reader has errors of its own for a damaged file
        raise InputError(f"{_KEY}: cannot use {path}: {error}") from error
    return functools.partial(StateSpaceModel, plant, matrices, substep)


class StateSpaceModel(PlantModel):
    def __init__(self, plant: Plant, matrices: Matrices, substep: Substep) -> None:
        self.state_names = list(plant.states) or [f"x{index + 1}" for index in range(len(matrices.A))]
        self._plant, self._matrices, self._substep = plant, matrices, substep

    def start(self, initial: Initial, u: np.ndarray, p: Parameters) -> None:
        self._x = np.array([value or 0.0 for value in initial])

    def advance(self, time: float, u: np.ndarray) -> list[SolverPoint]:
        (a, b, c, d), substep, x, passed = self._matrices, self._substep, self._x, []
        self._x = a @ x + b @ u
        for number in range(1, substep.per_sample) if self._plant.fail else ():
            x, now = substep.A @ x + substep.B @ u, time + self._plant.sample_time * number / substep.per_sample
            passed.append(SolverPoint(now, x.tolist(), (c @ x + d @ u).tolist()))
        return passed

    def read(self, time: float, u: np.ndarray) -> tuple[list[float], list[float]]:
        return self._x.tolist(), (self._matrices.C @ self._x + self._matrices.D @ u).tolist()

    def linearize(self, x: np.ndarray, u: np.ndarray, p: Parameters) -> Matrices:
        return self._matrices


def _system_arrays(path: Path, plant: Plant) -> dict[str, np.ndarray]:
    """The file's A, B, C, D, E and Ts, as far as it has them."""
    stored = _read_file(path)
    # A saved workspace may hold a damping `d` or a step `dt` beside A and B.
    spellings = dict(zip(_CAPITALS, _CAPITALS if "A" in stored else _LOWER_CASE, strict=True))
    periods = [name for name in ("Ts", "ts", "dt") if name in stored]
    if periods and periods[0] not in ("Ts", spellings["Ts"]) and path.suffix.lower() == ".mat":
        raise ValueError(f"its {periods[0]} may be a sample time or not. Save Ts too: 0 if A and B are continuous.")
    found = {}
    for name, spelling in (spellings | {"Ts": next(iter(periods), "Ts")}).items():
        if (value := stored.get(spelling)) is not None:
            if value.dtype.kind not in "biuf" or not np.isfinite(value).all():
                raise ValueError(f"{name} must hold finite real numbers.")
            found[name] = value.astype(float)
    recipe = _RECIPE.format(plant.sample_time, path.stem)
    if not {"A", "B"} <= found.keys():
        raise ValueError(f"it has no arrays A and B. An ss object cannot be read; in MATLAB, write {recipe}")
    period = found.get("Ts", np.zeros(1)).item()
    tick = plant.sample_time if period == -1 else period or 1  # a discrete system counts its delays in samples
    for name in _DELAYS:
        if name in stored and not _is_delay_stated(name, np.ravel(stored[name]).astype(float) * tick, plant):
            raise ValueError(
                f"its {name} is not in the matrices. State it as the delay of env.plant's inputs or outputs, or in "
                f"MATLAB write {recipe}"
            )
    return found


def _is_delay_stated(name: str, seconds: np.ndarray, plant: Plant) -> bool:
    """Whether the delays of the plant's actuators or sensors cover a delay that was saved beside the matrices."""
    p = Parameters(plant.parameters)
    inputs = [p[each.delay] for each in plant.inputs.values()] + [0.0] * len(plant.disturbances)
    outputs = [p[each.delay] for each in plant.sensors.values()]
    stated = np.array({"InputDelay": inputs, "OutputDelay": outputs}.get(name, [min(inputs) + min(outputs)]))
    return bool(np.all((seconds if len(seconds) == len(stated) else seconds.max(initial=0)) <= stated * (1 + 1e-6)))


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".npz":
        with np.load(path) as file:
            return {name: file[name] for name in _WANTED if name in file}
    if path.suffix.lower() != ".mat":
        raise ValueError("it must be a .mat or a .npz file.")
    from scipy import io, sparse

    with path.open("rb") as file:
        if io.matlab.matfile_version(file)[0] < 2:
            stored = io.loadmat(file, variable_names=_WANTED)
            return {name: value.toarray() if sparse.issparse(value) else value for name, value in stored.items()}
    with import_extra("h5py", "hdf5", _KEY).File(path, "r") as file:
        # Version 7.3 is HDF5, with MATLAB's column-major axes reversed.
        return {name: np.array(file[name]).T for name in _WANTED if name in file}


def _discrete(plant: Plant, arrays: dict[str, np.ndarray]) -> tuple[Matrices, Substep]:
    inputs, outputs = [*plant.inputs, *plant.disturbances], list(plant.sensors)
    order = len(plant.states) or len(np.atleast_2d(arrays["A"]))

    def matrix(name: str, rows: int, columns: int, meaning: str) -> np.ndarray:
        value = arrays[name]
        is_vector = value.ndim < 2 and value.size == rows * columns == max(rows, columns)
        if value.shape != (rows, columns) and not is_vector:
            raise ValueError(f"{name} is {'×'.join(map(str, value.shape))}, but must be {rows}×{columns}: {meaning}.")
        return value.reshape(rows, columns)

    a = matrix("A", order, order, "a row and a column for each state")
    b = matrix("B", order, len(inputs), f"a row for each state, and a column for each of {inputs}")
    if "E" in arrays and arrays["E"].shape == a.shape and not np.array_equal(arrays["E"], np.eye(order)):
        raise ValueError("it has a matrix E, as a descriptor system does. Save what ssdata(sys) returns, without E.")
    if "C" in arrays:
        c = matrix("C", len(outputs), order, f"a row for each of the outputs {outputs}, and a column for each state")
        if not plant.outputs and not np.array_equal(c, np.eye(order)):
            raise ValueError("name the rows of its C in env.plant.outputs.")
        for name, row in zip(outputs, c, strict=True):
            picked = [state for state, weight in zip(plant.states, row, strict=False) if weight]
            if name in plant.states and picked and name not in picked:
                raise ValueError(f"the row of C for the output '{name}' measures {picked}, not the state '{name}'.")
    elif set(outputs) <= plant.states.keys():
        c = np.eye(order)[[list(plant.states).index(name) for name in outputs]]
    else:
        raise ValueError(f"it has no C, so the outputs {outputs} must be among env.plant.states.")
    d = np.zeros((len(outputs), len(inputs)))
    if "D" in arrays and arrays["D"].any():  # `ss(A, B, C, 0)` is common for any size
        d = matrix("D", *d.shape, f"a row for each of {outputs}, and a column for each of {inputs}")
    a, b, substep = _sampled(a, b, arrays.get("Ts", np.zeros(1)).item(), plant.sample_time)
    return Matrices(a, b, c, d), substep


def _sampled(a: np.ndarray, b: np.ndarray, period: float, sample_time: float) -> tuple[np.ndarray, np.ndarray, Substep]:
    """The matrices for a sample and for a substep: a discrete plant's step, or a quarter radian of the fastest mode.

    As in MATLAB, a period of 0 means continuous time, and −1 discrete time with no period stated.
    """
    if period == 0:
        modes = 4 * sample_time * np.linalg.eigvals(a)
        count = math.ceil(max(10, min(np.abs(modes).max(), 100), min(np.abs(modes.imag).max(), 2000)))
        return *zero_order_hold(a, b, sample_time), Substep(*zero_order_hold(a, b, sample_time / count), count)
    steps = 1.0 if period == -1 else sample_time / period
    if round(steps) < 1 or abs(steps - round(steps)) > 1e-6 * steps:
        raise ValueError(f"env.plant.sample_time ({sample_time:g}) is not a whole multiple of its Ts ({period:g}).")
    states, inputs = b.shape
    both = np.linalg.matrix_power(np.block([[a, b], [np.eye(inputs, states + inputs, states)]]), round(steps))
    return both[:states, :states], both[:states, states:], Substep(a, b, round(steps))
