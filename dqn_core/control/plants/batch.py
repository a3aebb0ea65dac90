"""Stepping many episodes of a plant at once: as machine code where that can be, and else in Python."""

import functools
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from dqn_core.control.plants.columns import BROKEN, RUNNING, PlantColumns
from dqn_core.control.plants.conditioning import conditioning_of
from dqn_core.control.plants.fmu import fmu_builder
from dqn_core.control.plants.instruments import sensors_of
from dqn_core.control.plants.model import Numbers, PlantModel
from dqn_core.control.plants.ode import MIN_WATCHED_STEPS, TOLERANCE, ode_builder
from dqn_core.control.plants.parameters import Parameters, SymbolicParameters
from dqn_core.control.plants.scorer import Scorer
from dqn_core.control.plants.state_space import state_space_builder
from dqn_core.control.plants.step import PlantStep
from dqn_core.control.plants.tracing.branches import NotCompiled
from dqn_core.control.plants.tracing.symbols import in_order, inputs
from dqn_core.control.plants.transfer_function import transfer_function_builder
from dqn_core.errors import InputError, SimulatorError
from dqn_core.spec.plant import Plant

if TYPE_CHECKING:
    from dqn_core.control.plants.compiled import CompiledStep

MAX_OPERATIONS = 10_000
"""The limit on the arithmetic of one stage of a step, which Numba takes about a millisecond each to compile."""

_CAPACITY = 256
_CHECKED_EPISODES = 12
_NUMERICAL = (SimulatorError, ArithmeticError, ValueError, AssertionError, RuntimeError)
"""The errors by which a plant says that it has left the range where it is defined."""


def model_builder(plant: Plant) -> Callable[[], PlantModel]:
    """Find a plant's dynamics, of whichever kind they are. The result builds a model."""
    if plant.transfer_function:
        return transfer_function_builder(plant)
    return (ode_builder if plant.ode else fmu_builder if plant.fmu else state_space_builder)(plant)


class _WatchedParameters(Parameters):
    """Parameters that note whether any was looked up by its name."""

    were_read = False

    def __getitem__(self, value: float | str) -> Any:
        self.were_read |= isinstance(value, str)
        return super().__getitem__(value)


class PlantBatch:
    """Steps rows of floats, each of which is the whole state of an episode. `columns` says what they hold.

    The plant is compiled when it is first played. `tolerance` replaces its own.
    """

    def __init__(
        self,
        plant: Plant,
        tolerance: float | None = None,
        *,
        model: PlantModel | None = None,
        scorer: Scorer | None = None,
    ) -> None:
        self.plant = plant = plant.model_copy(update={"tolerance": tolerance}) if tolerance else plant
        self._scorer = scorer or Scorer(plant)
        self.model = model or model_builder(plant)()
        try:
            self.columns = c = PlantColumns(plant, self.model, len(self._scorer.bounds))
            sensors_of(plant, Parameters(plant.parameters))
        except InputError:
            self.close()
            raise
        self.signal_names = c.signal_names
        self.capacity = 1 if plant.fmu else _CAPACITY
        """How many episodes to play at once. Only for an FMU is it a limit."""
        self._blank = np.zeros(c.width)
        longest = plant.sample_time / (MIN_WATCHED_STEPS if plant.is_watched else 1)
        self._blank[c.solver] = longest, longest, plant.tolerance or TOLERANCE, plant.sample_time
        self._steps: dict[bytes, PlantStep] = {}

    @property
    def obstacle(self) -> str | None:
        """Why the plant runs in Python, or None if it is compiled."""
        return self._compiled if isinstance(self._compiled, str) else None

    @property
    def compiled(self) -> "CompiledStep | None":
        return None if isinstance(self._compiled, str) else self._compiled

    def draw(
        self, rng: np.random.Generator, episodes: int | None = None, given: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """Draw a row of parameters for one episode, as `PlantEnv` does, or for each of several."""
        values = Parameters(self.plant.parameters, rng, episodes=episodes, given=given).values
        drawn = np.empty((episodes or 1, len(self.plant.parameters)))
        for column, name in enumerate(self.plant.parameters):
            drawn[:, column] = values[name]
        return drawn

    def start(self, parameters: np.ndarray, noise: np.ndarray, *, strict: bool = False) -> np.ndarray:
        """Begin an episode for each row of `parameters` and of standard normal `noise`.

        An episode that cannot begin, or later cannot go on, is `BROKEN`. With `strict`, its error is raised.
        """
        if self.plant.fmu and len(parameters) > 1:
            raise ValueError("An FMU plays one episode at a time.")
        rows = self._unstarted(parameters, noise)
        if compiled := self.compiled:
            compiled.start(rows)
        for row in rows:
            if not compiled or row[self.columns.status] == BROKEN:
                self._in_python(PlantStep.start, row, strict)
        return rows

    def step(self, rows: np.ndarray, actions: np.ndarray, noise: np.ndarray, *, strict: bool = False) -> None:
        """Take a step in each episode that is running. The others stand still."""
        c, compiled = self.columns, self.compiled
        actions, noise = np.ascontiguousarray(actions, float), np.ascontiguousarray(noise, float)
        if (actions.shape, noise.shape) != ((len(rows), len(c.input_lines)), (len(rows), len(c.output_lines))):
            raise ValueError(f"{len(rows)} episodes of {list(self.plant.inputs)} got actions of shape {actions.shape}.")
        statuses = rows[:, c.status].copy()
        if compiled and not compiled.step(rows, actions, noise):
            return
        for number, row in enumerate(rows):
            # Python takes again a step that the compiled plant could not, to get past it or to say what is wrong.
            if statuses[number] == RUNNING and (not compiled or row[c.status] == BROKEN):
                row[c.action], row[c.noise] = actions[number], noise[number]
                self._in_python(PlantStep.step, row, strict)

    def close(self) -> None:
        self.model.close()

    def _unstarted(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Rows with their parameters, which are checked, and with their model's constants and their first noise."""
        plant, c = self.plant, self.columns
        rows = np.repeat(self._blank[None], len(parameters), axis=0)
        rows[:, c.parameters], rows[:, c.noise] = parameters, noise
        p = self._parameters(rows[0, c.parameters].tolist() if len(rows) == 1 else rows[:, c.parameters].T)
        if self._has_checked_parameters:
            conditioning_of(plant, p), sensors_of(plant, p)
        for delay in (*c.input_delays, *c.output_delays):
            delay.check(p)
        for row in rows if self.model.constant_count else ():
            row[c.constants] = self.model.constants(self._parameters(row[c.parameters].tolist()))
        return rows

    @functools.cached_property
    def _has_checked_parameters(self) -> bool:
        """Whether a limit or a sensor names a parameter. If none does, this check serves every episode."""
        p = _WatchedParameters(self.plant.parameters)
        p.were_read = False
        with suppress(InputError):  # the episodes' own values decide
            conditioning_of(self.plant, p), sensors_of(self.plant, p)
            return p.were_read
        return True

    def _parameters(self, values: Any, kind: type[Parameters] = Parameters) -> Parameters:
        return kind(self.plant.parameters, given=dict(zip(self.plant.parameters, values, strict=True)))

    def _step_with(self, p: Parameters) -> PlantStep:
        return PlantStep(self.plant, self.model, self._scorer, self.columns, p)

    def _step_of(self, row: np.ndarray, *, anew: bool = False) -> PlantStep:
        parameters = row[self.columns.parameters]
        if anew or parameters.tobytes() not in self._steps:
            if len(self._steps) >= 4 * _CAPACITY:
                del self._steps[next(iter(self._steps))]
            self._steps[parameters.tobytes()] = self._step_with(self._parameters(parameters.tolist()))
        return self._steps[parameters.tobytes()]

    def _in_python(self, stage: Callable[[PlantStep, Numbers], None], row: np.ndarray, strict: bool) -> None:
        numbers, status = row.tolist(), self.columns.status
        try:
            stage(self._step_of(row, anew=stage is PlantStep.start), numbers)
        except Exception as error:
            if strict or isinstance(error, InputError) or not isinstance(error, _NUMERICAL):
                raise
            numbers[status] = BROKEN
        if strict or numbers[status] != BROKEN:
            row[:] = numbers
        row[status] = numbers[status]

    @functools.cached_property
    def _compiled(self) -> "CompiledStep | str":
        if self.plant.fmu or not self.plant.compile:
            return "it is an FMU" if self.plant.fmu else "env.plant.compile is false"
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                return self._compile()
        except NotCompiled as error:
            return str(error)

    def _compile(self) -> "CompiledStep":
        plant, c = self.plant, self.columns
        symbols = inputs(2 * c.width)
        step = self._step_with(self._parameters(symbols[c.parameters], SymbolicParameters))
        rng = np.random.default_rng(0)
        try:
            rows = self._unstarted(self.draw(rng, _CHECKED_EPISODES), rng.standard_normal((1, len(plant.sensors))))
            self._step_of(rows[0]).start(rows[0].tolist())
        except Exception as error:  # an episode meets it too, and says where
            raise NotCompiled(f"an episode cannot start: {error}") from None
        solver = "rates" if c.rates.stop > c.rates.start else "substep"
        stages = {}
        for name in ("start", "actuate", solver, *(["watch"] if plant.is_watched else []), "sense"):
            stages[name] = row = symbols[: c.width]
            getattr(step, name)(row)
            if len(in_order(row)) - c.width > MAX_OPERATIONS:
                raise NotCompiled(f"a step of its solver has over {MAX_OPERATIONS:,} operations")

        try:
            from dqn_core.control.plants.compiled import CompiledStep  # only now, since Numba is slow to import
            from dqn_core.control.plants.state_sizes import lower_floors

            compiled = CompiledStep(c, symbols, stages)
        except (OSError, RuntimeError) as error:  # no executable memory, or nowhere to keep compiled code
            raise NotCompiled(f"Numba cannot work here: {error}") from None
        compiled.check(rows.copy(), self._step_of, functools.partial(self._scatter, rng))
        if solver == "rates":
            low, high, initial = np.transpose([limits[:3] for limits in conditioning_of(plant).inputs])
            shares = np.geomspace(1, 0.01, len(rows))[:, None]  # the limits may be far too wide
            departures = rng.uniform(low, high, (len(rows), len(low))) - initial
            lower_floors(compiled, c, rows, initial + shares * departures)
        return compiled

    def _scatter(self, rng: np.random.Generator, rows: np.ndarray) -> None:
        """Move rows to random times and states, near and far, and give them random actions and noise."""
        plant, c, count = self.plant, self.columns, len(rows)
        low, high = np.transpose([(each.min, each.max) for each in plant.inputs.values()])
        rows[:, c.action] = rng.uniform(low, high, (count, len(low)))
        rows[:, c.noise] = rng.standard_normal(rows[:, c.noise].shape)
        rows[:, c.steps] = rng.integers(plant.steps, size=count)
        rows[:, c.time] = rows[:, c.point] = rows[:, c.steps] * plant.sample_time
        x = rows[:, c.model.start : c.model.start + len(self.model.state_names)]
        x += (np.abs(x) + 1) * rng.standard_normal(x.shape) * 10 ** rng.uniform(-2, 0.5, (count, 1))
