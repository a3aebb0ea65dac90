"""The one definition of a plant's step: its instruments, references, reward and failure around its model.

Python runs it as it stands, on a row of floats. A plant is compiled by running it on a row of symbols, so it takes no
branch on a value.
"""

import math
import operator
from typing import Any

from dqn_core.control.plants.arithmetic import maximum, minimum, where
from dqn_core.control.plants.columns import BROKEN, FAILED, FINISHED, RUNNING, PlantColumns
from dqn_core.control.plants.conditioning import conditioning_of
from dqn_core.control.plants.instruments import sensors_of
from dqn_core.control.plants.model import Numbers, PlantModel
from dqn_core.control.plants.ode import OdeModel
from dqn_core.control.plants.parameters import Named, Parameters
from dqn_core.control.plants.scorer import Scorer
from dqn_core.control.plants.waveforms import value_at
from dqn_core.errors import SimulatorError
from dqn_core.spec.plant import Plant

_LARGEST = 1e18  # its square must still fit a float32

Signals = dict[str, Any]


class PlantStep:
    """The stages of an episode with the parameters `p`. Each changes a row in place.

    A step is `actuate`, then the model's steps with a `watch` between any two, then `sense`.
    """

    def __init__(self, plant: Plant, model: PlantModel, scorer: Scorer, columns: PlantColumns, p: Parameters) -> None:
        self._plant, self._model, self._scorer, self._columns, self._p = plant, model, scorer, columns, p
        self._conditioning, self._sensors = conditioning_of(plant, p), sensors_of(plant, p)
        self._output_names, self._measured_names = list(plant.sensors), plant.measured
        self._input_names, self._last_step = list(plant.inputs), plant.steps
        self._held_names = [*plant.inputs, *plant.disturbances]
        self._change_names, self._integral_names = list(plant.changes), list(plant.integrals)

    def start(self, row: Numbers) -> None:
        """Begin an episode in a row that has its parameters, its model's constants and its first noise."""
        plant, c, p = self._plant, self._columns, self._p
        row[c.conditioning] = self._conditioning.start()
        for line, command in zip(c.input_lines, row[c.commands], strict=True):
            row[line] = [command] * (line.stop - line.start)
        row[c.u] = row[c.commands] + [value_at(0.0, waveform, p) for waveform in plant.disturbances.values()]
        starts = (plant.states.get(name) for name in self._model.state_names)
        initial = [None if value is None else p[value] for value in starts]
        row[c.model] = self._model.start(row[c.constants], initial, row[c.u], p)
        row[c.parameters] = [p[name] for name in plant.parameters]  # an FMU may have rounded some
        row[c.substeps], row[c.changes] = self._model.substeps(row[c.model]), [0.0] * len(plant.inputs)
        signals, is_sound = self._sample(row, 0.0, first=True)
        row[c.margins] = self._scorer.margins(Named(**signals | self._asked(row)), p)
        row[c.least] = row[c.most] = [signals[name] for name in c.peak_names]
        row[c.status] = where(is_sound, RUNNING, BROKEN)

    def step(self, row: Numbers) -> None:
        """Take a whole step in Python, with the action and the noise that the row has."""
        c = self._columns
        self.actuate(row)
        points = self._model.advance(row[c.time], row[c.model], row[c.u], self._p)
        for number, point in enumerate(points):
            if number and self._plant.is_watched and not row[c.failures]:
                self.watch(row)
            row[c.point], row[c.model] = point
        self.sense(row)

    def actuate(self, row: Numbers) -> None:
        """Pass the action through its limits and delays, and hold what arrives."""
        c = self._columns
        last, state, u = self._commands(row), row[c.conditioning], []
        positions = self._conditioning.actuate(state, row[c.action])
        row[c.conditioning] = state
        for delay, line, position in zip(c.input_delays, c.input_lines, positions, strict=True):
            row[line], arrived = delay.push(row[line], position, self._p)
            u.append(arrived)
        row[c.changes] = map(operator.sub, self._commands(row), last)
        row[c.u] = u + row[c.disturbances]
        row[c.model] = self._model.hold(row[c.model], row[c.u])
        row[c.failures] = 0.0

    def substep(self, row: Numbers) -> None:
        """Take one fixed step of the model."""
        c = self._columns
        row[c.point], row[c.model] = self._model.substep(row[c.time], row[c.substep], row[c.model], row[c.u], self._p)

    def rates(self, row: Numbers) -> None:
        """Work out dx/dt at the point that an adaptive solver asks for."""
        assert isinstance(self._model, OdeModel)
        c = self._columns
        row[c.rates] = self._model.rates(row[c.point], row[c.model], row[c.u], self._p).tolist()

    def watch(self, row: Numbers) -> None:
        """Look for a failure and for peaks between two samples, where inputs, disturbances and integrals are held."""
        c = self._columns
        signals = self._signals(row) | self._asked(row) | self._true_values(row, row[c.point])[0]
        row[c.failures] += self._scorer.failures(Named(**signals), self._p)
        values = [signals[name] for name in c.peak_names]
        row[c.least], row[c.most] = map(minimum, row[c.least], values), map(maximum, row[c.most], values)

    def sense(self, row: Numbers) -> None:
        """Take the sample at the end of a step, and score it."""
        plant, c, p, scorer = self._plant, self._columns, self._p, self._scorer
        row[c.steps] += 1
        # Rounded, so that a step at 0.3 s comes at the third sample of 0.1 s, however the product falls.
        sampled, is_sound = self._sample(row, round(row[c.steps] * plant.sample_time, 12), first=False)
        signals = Named(**sampled | self._asked(row))
        row[c.running_reward] = row[c.reward] = scorer.reward(signals, p)
        status = where(row[c.steps] >= self._last_step, FINISHED, RUNNING)
        if plant.fail:
            row[c.margins] = scorer.margins(signals, p)
            row[c.failures] += scorer.failures(signals, p)
            row[c.reward] += where(row[c.failures] > 0, p[plant.fail.reward], 0.0)
            status = where(row[c.failures] > 0, FAILED, status)
        is_scored = abs(row[c.reward] + row[c.failures]) < math.inf
        row[c.status] = where(is_sound & is_scored, status, BROKEN)

    def _sample(self, row: Numbers, time: Any, *, first: bool) -> tuple[Signals, Any]:
        """Write a sample's signals and readings. Return the signals, and whether the plant has not run away."""
        plant, c, p = self._plant, self._columns, self._p
        signals, total = self._true_values(row, time)
        if (is_sound := abs(total) < _LARGEST) is False:
            raise SimulatorError(self._runaway_message(signals))
        held = row[c.u][: len(self._input_names)] + [value_at(time, each, p) for each in plant.disturbances.values()]
        signals |= zip(self._held_names, self._rounded(self._held_names, held), strict=True)
        readings = {}
        sensors = self._output_names, self._sensors, c.output_delays, c.output_lines, row[c.noise]
        for name, sensor, delay, line, draw in zip(*sensors, strict=True):
            row[line], delayed = delay.push([signals[name]] * delay.longest if first else row[line], signals[name], p)
            readings[name] = sensor.read(delayed, draw)
        state, known = row[c.conditioning], signals | readings
        signals |= zip(self._integral_names, state, strict=False)
        row[c.values] = self._conditioning.sense(state, [known[name] for name in self._measured_names], first)
        row[c.conditioning], row[c.signals] = state, [signals[name] for name in c.signal_names]
        return signals, is_sound

    def _true_values(self, row: Numbers, time: Any) -> tuple[Signals, Any]:
        """The signals that change within a sample, and the sum of the model's."""
        plant, c, p = self._plant, self._columns, self._p
        states, outputs = self._model.read(time, row[c.model], row[c.u], p)
        signals = dict(zip(self._model.state_names + self._output_names, states + outputs, strict=True), time=time)
        signals |= {name: value_at(time, waveform, p) for name, waveform in plant.reference_signals.items()}
        signals |= {name: signals[error.reference] - signals[error.output] for name, error in plant.errors.items()}
        return signals, sum(states) + sum(outputs)

    def _signals(self, row: Numbers) -> Signals:
        return dict(zip(self._columns.signal_names, row[self._columns.signals], strict=True))

    def _commands(self, row: Numbers) -> Numbers:
        return self._rounded(self._input_names, row[self._columns.commands])

    def _asked(self, row: Numbers) -> Signals:
        """The inputs as a reward sees them: the last action within its limits, and its change."""
        values = self._commands(row) + row[self._columns.changes]
        return dict(zip(self._input_names + self._change_names, values, strict=True))

    def _rounded(self, names: list[str], values: Numbers) -> Numbers:
        """Round those inputs or disturbances that are Boolean or whole in the model."""
        if not (rounding := self._model.rounding):
            return values
        return [rounding.get(name, float)(value) for name, value in zip(names, values, strict=True)]

    def _runaway_message(self, signals: Signals) -> str:
        names = self._model.state_names + self._output_names
        name = max(names, key=lambda name: math.inf if math.isnan(signals[name]) else abs(signals[name]))
        stiff = " If it is stiff, set env.plant.solver to lsoda." if self._plant.solver == "rk4" else ""
        return (
            f"The plant's '{name}' is {signals[name]:g} at t = {signals['time']:g} s. If the plant can run away, end "
            f"the episode before that with env.plant.fail.{stiff}"
        )
