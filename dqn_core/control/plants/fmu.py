"""A plant that is a co-simulation FMU of FMI 2 or 3, run by FMPy."""

import functools
import itertools
import math
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import chdir, closing, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from dqn_core.control.plants.fmu_experiment import Experiment, experiment_of, fixed_step_error, is_multiple
from dqn_core.control.plants.fmu_variables import Values, Variables
from dqn_core.control.plants.model import Initial, Matrices, Numbers, PlantModel, SolverPoint
from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.plants.slopes import slopes
from dqn_core.errors import InputError, SimulatorError
from dqn_core.extras import import_extra
from dqn_core.spec.plant import Plant

_KEY = "env.plant.fmu"


class FmuFile(NamedTuple):
    path: Path
    description: Any
    variables: Variables
    library: str
    """The path, within the file, of the binary for this machine."""


def read_fmu(plant: Plant) -> FmuFile:
    assert plant.fmu
    path = Path(plant.fmu).expanduser().absolute()
    fmpy = import_extra("fmpy", "fmu", _KEY)
    try:
        description = fmpy.read_model_description(path, validate=False)
        with zipfile.ZipFile(path) as file:
            names = file.namelist()
    except Exception as error:  # FMPy raises plain Exceptions
        raise InputError(f"{_KEY}: cannot read {path}: {error}") from error
    if description.coSimulation is None or description.fmiVersion == "1.0":
        raise InputError(f"{_KEY}: {path.name} is not a co-simulation FMU of FMI 2 or 3. Export it again as one.")
    # FMPy's own `supported_platforms` knows no Arm Linux.
    platforms = [fmpy.platform_tuple, fmpy.platform] if description.fmiVersion == "2.0" else [fmpy.platform_tuple]
    for platform in platforms:
        library = f"binaries/{platform}/{description.coSimulation.modelIdentifier}{fmpy.sharedLibraryExtension}"
        if library in names:
            return FmuFile(path, description, Variables(description), library)
    offered = {parts[1] for name in names if len(parts := PurePosixPath(name).parts) > 2 and parts[0] == "binaries"}
    raise InputError(
        f"{_KEY}: {path.name} has no binary for {platforms[-1]}, only: {', '.join(sorted(offered)) or 'none'}. "
        "Export it for this platform, or with its source code and then run `fmpy compile` on it."
    )


def fmu_builder(plant: Plant) -> Callable[[], PlantModel]:
    file = read_fmu(plant)
    _check_names(plant, file.variables)
    experiment = experiment_of(plant, file.description)
    step = None if experiment.fixed_step else experiment.preferred_step
    if step and not is_multiple(plant.sample_time, step) and _loses_actions(plant, file, step):
        raise fixed_step_error(plant, step)
    return functools.partial(FmuModel, plant, file, experiment)


def _check_names(plant: Plant, variables: Variables) -> None:
    def is_input(variable: Any) -> bool:
        return bool(variable.causality == "input")

    started = [name for name, value in plant.states.items() if value is not None]
    for key, names, test, kind in (
        ("inputs", plant.inputs, is_input, "input"),
        ("disturbances", plant.disturbances, is_input, "input"),
        ("outputs", plant.outputs, bool, "variable"),
        ("states", plant.states, bool, "variable"),
        ("states", started, variables.is_settable, "start value"),
    ):
        for name in names:
            if not variables.has(name, test):
                hint = variables.hint(name, test)
                raise InputError(f"env.plant.{key}: {plant.name} has no scalar {kind} '{name}'.{hint}")


def _loses_actions(plant: Plant, file: FmuFile, step: float) -> bool:
    """Whether pulses of the inputs, shorter than the FMU's preferred `step`, are by turns kept and lost.

    FMI 2 has no way to declare a fixed internal step, so its FMUs give that as their preferred one.
    """
    samples = round(step / plant.sample_time, 6)
    length = plant.sample_time * math.ceil(samples / 4) if samples >= 2 else step / 2
    period = math.ceil(round(step / length, 6))
    plant = plant.model_copy(update={"sample_time": length, "duration": 5 * period * length, "substeps": 1})
    p = Parameters(plant.parameters)
    low, high = np.array([(each.min, each.max) for each in plant.inputs.values()]).T
    middle, raised = (np.pad(low + share * (high - low), (0, len(plant.disturbances))) for share in (0.5, 0.9))

    def response(pulse: int | None) -> list[Any]:
        state = model.start([], [None] * len(plant.states), middle.tolist(), p)
        held = [(raised if sample == pulse else middle).tolist() for sample in range(plant.steps)]
        return [list(model.advance(n * plant.sample_time, state, u, p))[-1].state for n, u in enumerate(held)]

    with closing(FmuModel(plant, file, experiment_of(plant, file.description))) as model:
        try:
            calm = response(None)
            # A direct feedthrough shows even a lost pulse while it lasts, so only what follows counts.
            lost = [response(pulse)[pulse + 1 :] == calm[pulse + 1 :] for pulse in range(3 * period)]
        except Exception as error:
            if isinstance(error, InputError) and samples >= 2:
                raise  # the pulses were whole samples, so an episode would meet it too
            return False  # an FMU that fails says so in the first episode
    return sum(one != other for one, other in itertools.pairwise(lost)) >= 4  # a plant that saturates turns once


class FmuModel(PlantModel):
    """An instance of an FMU, run from its own unpacked copy.

    Each copy's library has its own global variables, so even an FMU that allows one instance in a process, as
    Simulink's do, can be run several times. A state is only what was last read from it: the named states and the
    outputs. So it plays one episode at a time.
    """

    def __init__(self, plant: Plant, file: FmuFile, experiment: Experiment) -> None:
        fmpy = import_extra("fmpy", "fmu", _KEY)
        self.state_names, self.size = list(plant.states), len(plant.states) + len(plant.sensors)
        self._plant, self._experiment = plant, experiment
        self._variables = variables = file.variables
        self._parameters = {name: variables[name] for name in variables.parameters_of(plant)}
        inputs = {name: variables[name] for name in (*plant.inputs, *plant.disturbances)}
        self._inputs = list(inputs.values())
        self.rounding = {name: element.nearest for name, element in inputs.items() if not element.is_real}
        self._states = [variables[name] for name in plant.states]
        self._outputs = [variables[name] for name in plant.sensors]
        self._is_fmi2 = file.description.fmiVersion == "2.0"
        self._is_used = self._is_running = False
        self._folder = tempfile.TemporaryDirectory(prefix="dqnflow-fmu-", ignore_cleanup_errors=True)
        folder = self._folder.name
        try:
            fmpy.extract(file.path, folder)
            with chdir(folder):  # FMPy changes the working directory, and does not change it back if loading fails
                self._fmu = fmpy.instantiate_fmu(
                    folder, file.description, "CoSimulation", library_path=str(Path(folder, file.library))
                )
        except Exception as error:
            self._folder.cleanup()
            raise InputError(f"{_KEY}: cannot load {plant.name}: {str(error).replace(folder, plant.name)}") from error

    def start(self, constants: Numbers, initial: Initial, u: Numbers, p: Parameters) -> Numbers:
        fmu, experiment = self._fmu, self._experiment
        self._renew_instance()
        self._values = values = Values(fmu, self._is_fmi2)
        given = {("parameters", name): self._parameter(name, p) for name in self._parameters}
        states = zip(self.state_names, initial, strict=True)
        given |= {("states", name): value for name, value in states if value is not None}
        starts = [(self._variables[name], value) for (_, name), value in given.items()]
        if structural := [each for each in starts if each[0].variable.causality == "structuralParameter"]:
            fmu.enterConfigurationMode()
            values.set(structural)
            fmu.exitConfigurationMode()
        timing = {"tolerance": experiment.tolerance, "startTime": experiment.start, "stopTime": experiment.stop}
        if self._is_fmi2:
            fmu.setupExperiment(**timing)
        values.set(each for each in starts if each not in structural)
        fmu.enterInitializationMode(**{} if self._is_fmi2 else timing)
        values.set(zip(self._inputs, u, strict=True))
        fmu.exitInitializationMode()
        self._is_running = True
        for (key, name), value in given.items():
            self._require_kept(key, name, value)
        return self._state()

    def advance(self, time: float, state: Numbers, u: Numbers, p: Parameters) -> Iterator[SolverPoint]:
        self._values.set(zip(self._inputs, u, strict=True))
        step = self._plant.sample_time / self._experiment.substeps
        self._is_running = False  # the standard forbids `terminate` after an error
        # `time` is rounded, and a step must begin just where the last one ended.
        first = round(time / self._plant.sample_time) * self._experiment.substeps
        for substep in range(self._experiment.substeps):
            now = (first + substep) * step
            if substep and self._plant.is_watched:
                yield SolverPoint(now, self._state())
            result = self._fmu.doStep(self._experiment.start + now, step)
            if not self._is_fmi2 and (result[1] or substep == self._experiment.substeps - 1):
                self._require_reached(now + step, *result[1:])
        self._is_running = True
        yield SolverPoint(time + self._plant.sample_time, self._state())

    def read(self, time: Any, state: Numbers, u: Numbers, p: Parameters) -> tuple[Numbers, Numbers]:
        return state[: len(self._states)], state[len(self._states) :]

    def linearize(self, x: np.ndarray, u: np.ndarray, p: Parameters, time: float = 0.0) -> Matrices:
        """Linearise by single steps from start values around the point, since few FMUs give derivatives."""
        if not self._states or not all(self._variables.is_settable(each.variable) for each in self._states):
            raise InputError(
                f"{self._plant.name} cannot be linearised unless env.plant.states names all its states, "
                "and each has a start value that can be set."
            )

        def respond(x: np.ndarray, u: np.ndarray) -> np.ndarray:
            first = self.start([], x.tolist(), u.tolist(), p)
            *_, last = self.advance(0.0, first, u.tolist(), p)
            return np.array(last.state[: len(x)] + first[len(x) :])

        return slopes(respond, x, u, self._plant, 1e-4)

    def close(self) -> None:
        if self._fmu is not None:
            self._terminate()
            self._free_instance()
            self._fmu.freeLibrary()
            self._fmu = None
            self._folder.cleanup()

    def _state(self) -> Numbers:
        return self._values.get(self._states) + self._values.get(self._outputs)

    def _parameter(self, name: str, p: Parameters) -> float:
        """A parameter's value. A Boolean or whole one that is drawn is rounded, also in `p`."""
        element, value = self._parameters[name], p[name]
        if (nearest := element.nearest(value)) != value:
            if not p.is_drawn(name):
                kind = element.variable.type
                raise InputError(f"env.plant.parameters.{name}: {self._plant.name}'s {kind} cannot be {value:g}.")
            p.replace(name, nearest)
        return nearest

    def _require_kept(self, key: str, name: str, value: float) -> None:
        """Refuse a start value that was not kept, as one with `initial="approx"` need not be."""
        element = self._variables[name]
        if element.is_real or not element.variable.causality.lower().endswith("parameter"):
            (found,) = self._values.get([element])
            if not math.isclose(found, value, rel_tol=1e-6, abs_tol=1e-9):
                raise InputError(
                    f"env.plant.{key}.{name}: {self._plant.name} was given the start value {value:g}, but starts at "
                    f"{found:g}. Set the parameter from which it calculates that, or export it with an exact one."
                )

    def _require_reached(self, time: float, has_ended: bool, is_early: bool, own_time: float) -> None:
        """Check what FMI 3 returns for a sample's last step. An FMU that does not report its time leaves it at 0."""
        plant, reached = self._plant, own_time - self._experiment.start
        if has_ended and time < plant.steps * plant.sample_time * (1 - 1e-9):
            raise SimulatorError(f"{plant.name} ended the simulation before t = {time:g} s.")
        slack = max(plant.sample_time / 100, 1.001 * (self._experiment.fixed_step or 0))
        if (own_time or is_early) and abs(reached - time) > slack:
            raise InputError(
                f"{plant.name} was to step to t = {time:g} s, but is at {reached:g} s. If it takes fixed steps, "
                "make env.plant.sample_time a whole multiple of them."
            )

    def _renew_instance(self) -> None:
        self._terminate()
        if self._is_used and self._plant.fmu_reset == "reset":
            self._fmu.reset()
        elif self._is_used:
            self._free_instance()
            self._fmu.instantiate()
        self._is_used = True

    def _terminate(self) -> None:
        if self._is_running:
            self._is_running = False
            with suppress(Exception):  # its episode is over, so nothing is lost
                self._fmu.terminate()

    def _free_instance(self) -> None:
        """Free the instance but keep the library, which FMPy's own `freeInstance` would unload."""
        (self._fmu.fmi2FreeInstance if self._is_fmi2 else self._fmu.fmi3FreeInstance)(self._fmu.component)
