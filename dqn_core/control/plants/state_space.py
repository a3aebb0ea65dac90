"""A linear plant, from A, B, C and D in the spec, or in a `.mat` or `.npz` file."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dqn_core.control.plants.linear import LinearModel, LinearSystem, SampledSystem, sample_system
from dqn_core.control.plants.model import PlantModel
from dqn_core.control.plants.parameters import Parameters
from dqn_core.errors import InputError
from dqn_core.extras import import_extra
from dqn_core.spec.linear_models import StateSpace
from dqn_core.spec.plant import Plant, parameter_names

_KEY = "env.plant.state_space"
_CAPITALS, _LOWER_CASE = ([*"ABCDE", "Ts"], [*"abcde", "ts"])
_DELAYS = ["InputDelay", "OutputDelay", "IODelay", "ioDelay", "InternalDelay"]
_WANTED = [*_CAPITALS, *_LOWER_CASE, "dt", *_DELAYS]
_RECIPE = (
    "if hasdelay(sys), if isct(sys), sys = c2d(sys, {:g}); end, sys = absorbDelay(sys); end, "
    "[A,B,C,D,Ts] = ssdata(sys); save('{}.mat','A','B','C','D','Ts')"
)


def state_space_builder(plant: Plant) -> Callable[[], PlantModel]:
    nominal = Parameters(plant.parameters)
    if isinstance(plant.state_space, StateSpace):
        sampled_with = functools.partial(_sampled_from_spec, plant, plant.state_space)
        sampled = sampled_with(nominal)
        if parameter_names(plant.state_space):
            return functools.partial(LinearModel, plant, sampled_with)
    else:
        path = Path(plant.state_space or "").expanduser()
        try:
            sampled = _sampled(plant, _system_arrays(path, plant))
        except InputError:
            raise
        except Exception as error:  # each reader has errors of its own for a damaged file
            raise InputError(f"{_KEY}: cannot use {path}: {error}") from error
    return functools.partial(LinearModel, plant, lambda _: sampled)


def _sampled_from_spec(plant: Plant, written: StateSpace, p: Parameters) -> SampledSystem:
    arrays = {key: np.array([[p[value] for value in row] for row in rows]) for key, rows in written.matrices.items()}
    flat = {key: value[0] for key, value in arrays.items() if len(value) == 1 and key != "A"}  # a row or a column
    try:
        return _sampled(plant, arrays | flat | {"Ts": np.array(written.Ts)})
    except ValueError as error:
        raise InputError(f"{_KEY}: {error}") from None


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


def _sampled(plant: Plant, arrays: dict[str, np.ndarray]) -> SampledSystem:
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
    columns, period = np.arange(len(inputs)), arrays.get("Ts", np.zeros(1)).item()
    system = LinearSystem(a, b, c, d, np.zeros(len(outputs)), columns, np.zeros(len(inputs)), np.zeros_like(b), period)
    return sample_system(system, plant)
