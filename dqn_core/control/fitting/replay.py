"""Playing a log's inputs through a plant's model, for many values of its parameters at once."""

import math
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from dqn_core.control.fitting.open_loop import LinearLoop, SteppedLoop
from dqn_core.control.plants.batch import model_builder
from dqn_core.control.plants.fmu import read_fmu
from dqn_core.control.plants.parameters import Parameters
from dqn_core.control.plants.waveforms import value_at
from dqn_core.datasets.signal_log import SignalLog, Stretch
from dqn_core.errors import InputError
from dqn_core.spec.fit import Start
from dqn_core.spec.plant import Plant, parameter_names

_MAX_INITIAL_STATES = 200
_MAX_STEPS = 500_000
_MAX_STEPS_A_ROW = 200
_READINGS_PER_VALUE = 4
_MIN_READINGS = 12
_FINER = 4  # steps to a row, where rows are unevenly spaced


def usable_part(log: SignalLog, plant: Plant, names: Sequence[str]) -> SignalLog:
    """The log without the outputs that say nothing, and with no more stretches than can get initial states."""
    notices = list(log.notices)
    if not 1 / 1.02 < (ratio := log.interval / plant.sample_time) < 1.02:
        notices.append(
            f"its rows are {log.interval:.4g} s apart, and env.plant.sample_time is {plant.sample_time:g} s. If its "
            "times are not seconds, name their unit, as 'time [ms]' or 'time [min]'."
        )
        if ratio > _MAX_STEPS_A_ROW:
            raise InputError(f"{log.label}: {notices[-1]}")
    if len((fewer := in_pieces(log, plant, names, None)).stretches) < len(log.stretches):
        notices.append(f"the fit takes {len(fewer.stretches)} of its {len(log.stretches):,} episodes, evenly spread.")
        log = fewer
    least, kept = max(_MIN_READINGS, _READINGS_PER_VALUE * len(names)), []
    for column, (name, readings) in enumerate(zip(log.output_names, log.readings.T, strict=True)):
        if len(readings := readings[np.isfinite(readings)]) >= least and np.ptp(readings):
            kept.append(column)
            continue
        problem = "never changes" if len(readings) >= least else f"has {len(readings)} readings, and needs {least}"
        if not kept and name == log.output_names[-1]:
            raise InputError(f"{log.label}: nothing can be fitted, since '{name}' {problem}.")
        notices.append(f"'{name}' is left out, since it {problem}.")
    for name in plant.disturbances:
        if name not in log.stretches[0].inputs and not _is_fitted_waveform(plant, name, names):
            notices.append(f"it has no '{name}', so that disturbance keeps the value that it has at time 0.")
    stretches = [stretch._replace(outputs=stretch.outputs[:, kept]) for stretch in log.stretches]
    return SignalLog(log.label, [log.output_names[column] for column in kept], stretches, notices)


def in_pieces(log: SignalLog, plant: Plant, names: Sequence[str], rows: int | None) -> SignalLog:
    """The log in stretches of at least `rows` rows, and of those as many as can get initial states."""
    stretches = [
        Stretch(
            each.times[part] - each.times[part[0]], {k: v[part] for k, v in each.inputs.items()}, each.outputs[part]
        )
        for each in log.stretches
        for part in np.array_split(np.arange(len(each.times)), max(1, len(each.times) // rows) if rows else 1)
    ]
    count = min(len(stretches), max(1, _MAX_INITIAL_STATES // max(1, len(_free_states(plant, names)))))
    return log._replace(stretches=[stretches[number * len(stretches) // count] for number in range(count)])


class LogReplay:
    """Predicts a log's readings from a point: the parameters `names`, and then each stretch's estimated states.

    The model takes even steps. Each gets the mean of the logged inputs over it, and readings are interpolated between
    them, so times may be uneven and delays are smooth.
    """

    def __init__(self, plant: Plant, log: SignalLog, names: Sequence[str], start: Start) -> None:
        self.plant, self.log, self.names, self.start = plant, log, list(names), start
        self._states = _free_states(plant, names) if start == "estimated" else []
        self.step, self.duration = _step(plant, log), max(float(stretch.times[-1]) for stretch in log.stretches)
        if sum(stretch.times[-1] for stretch in log.stretches) > _MAX_STEPS * self.step:
            raise InputError(f"{log.label} takes over {_MAX_STEPS:,} steps of {self.step:g} s. Keep a part of it.")
        self.clock = np.vstack([np.c_[np.full_like(s.times, n), s.times] for n, s in enumerate(log.stretches)])
        """Each row's stretch, and its time within that."""
        self.progress = self.clock[:, 1] / self.duration
        delays = [each.delay for each in plant.inputs.values()] + [each.delay for each in plant.sensors.values()]
        whole = _names_behind(plant, delays)
        dead_times = _names_behind(plant, [each.delay for each in plant.transfer_functions])
        self.is_whole_delay = np.array([name in whole for name in names])
        self.is_delay = np.array([name in whole | dead_times for name in names])
        numbers = np.arange(len(names) + len(self._states))
        self.groups = np.concatenate([numbers[: len(names)], np.tile(numbers[len(names) :], len(log.stretches))])
        """A number for each value of a point, which the same state has in every stretch."""
        self._nominal = np.array([Parameters(plant.parameters)[name] for name in names])
        played = plant.model_copy(
            update={"sample_time": self.step, "duration": self.duration + self.step, "fail": None}
        )
        is_linear = plant.transfer_function or plant.state_space
        self._loop = (
            LinearLoop(played, self._states) if is_linear else SteppedLoop(played, self._ranges(), self._states)
        )

    def close(self) -> None:
        self._loop.close()

    @property
    def is_worth_trying(self) -> bool:
        """Whether this way to start differs from the simpler ones, and leaves enough readings for each value."""
        if self.start == "estimated":
            return bool(self._states) and _READINGS_PER_VALUE * len(self.groups) <= np.isfinite(self.log.readings).sum()
        p, plant = self._parameters(self._nominal), self.plant
        has_memory = plant.transfer_function or any(each.delay or each.rate for each in plant.inputs.values())
        differs = any(self._first_inputs(each, p) != self._stated_inputs(each, p) for each in self.log.stretches)
        return self.start == "spec" or bool(has_memory and differs)

    def feels(self, indices: np.ndarray) -> np.ndarray:
        """Whether each row depends on each of these values of a point."""
        stretches = (indices - len(self.names)) // max(len(self._states), 1)
        return np.asarray((indices < len(self.names)) | (stretches == self.clock[:, :1]))

    def first_guess(self) -> np.ndarray:
        """The nominal parameters, and each state's first reading or else its value at rest."""
        values, p = list(self._nominal), self._parameters(self._nominal)
        for stretch in self.log.stretches if self._states else ():
            known = self._loop.usual_states(p, np.array(self._first_inputs(stretch, p)))
            for name, readings in zip(self.log.output_names, stretch.outputs.T, strict=True):
                known[name] = next(iter(readings[np.isfinite(readings)]), known.get(name, 0.0))
            values += [known[name] for name in self._states]
        return np.array(values)

    def state_sizes(self) -> np.ndarray:
        """The size of each estimated state, as far as the first guess shows it. It is 0 where that shows none."""
        guesses = np.abs(self.first_guess()[len(self.names) :]).reshape(len(self.log.stretches), -1)
        spreads = dict(zip(self.log.output_names, np.nanstd(self.log.readings, axis=0), strict=True))
        return np.tile(np.maximum(guesses.max(0), [spreads.get(name, 0) for name in self._states]), len(guesses))

    def predict(self, points: np.ndarray) -> np.ndarray:
        """The outputs by point, row and output. They are NaN where the model has run away or failed."""
        parameters = [self._parameters(point[: len(self.names)]) for point in points]
        states = np.split(points[:, len(self.names) :], len(self.log.stretches), axis=1)
        return np.hstack([self._predict(*pair, parameters) for pair in zip(self.log.stretches, states, strict=True)])

    def _predict(self, stretch: Stretch, states: np.ndarray, parameters: list[Parameters]) -> np.ndarray:
        grid = self.step * np.arange(math.ceil(round(stretch.times[-1] / self.step, 6)) + 1)
        before = [(self._stated_inputs if self.start == "spec" else self._first_inputs)(stretch, p) for p in parameters]
        inputs = np.stack([self._inputs(stretch, grid, *pair) for pair in zip(parameters, before, strict=True)], axis=1)
        self._limit_rates(inputs, np.array(before), parameters)
        outputs = self._loop.play(parameters, np.array(before), states, inputs)
        predicted = np.empty((len(parameters), *stretch.outputs.shape))
        for column, name in enumerate(self.log.output_names):
            played, delay = outputs[..., list(self.plant.sensors).index(name)], self.plant.sensors[name].delay
            for number, p in enumerate(parameters):
                predicted[number, :, column] = np.interp(stretch.times - p[delay], grid, played[:, number])
        return predicted

    def _inputs(self, stretch: Stretch, grid: np.ndarray, p: Parameters, before: list[float]) -> np.ndarray:
        """The inputs and disturbances for each step, with the actuators' delays."""
        plant, columns = self.plant, []
        for name, earlier in zip([*plant.inputs, *plant.disturbances], before, strict=True):
            if (values := stretch.inputs.get(name)) is not None:
                times = np.concatenate([stretch.times, [grid[-1] + self.step]])
                areas = np.concatenate([[0], np.cumsum((values - earlier) * np.diff(times))])
                delay = p[plant.inputs[name].delay] if name in plant.inputs else 0
                columns.append(earlier + np.diff(np.interp(grid - delay, times, areas)) / self.step)
            elif _is_fitted_waveform(plant, name, self.names):
                columns.append(np.array([value_at(round(t, 12), plant.disturbances[name], p) for t in grid[:-1]]))
            else:
                columns.append(np.full(len(grid) - 1, value_at(0, plant.disturbances[name], p)))
        return np.column_stack(columns)

    def _limit_rates(self, inputs: np.ndarray, before: np.ndarray, parameters: list[Parameters]) -> None:
        for column, actuator in enumerate(self.plant.inputs.values()):
            if actuator.rate is not None:
                position, largest = before[:, column], self.step * np.array([p[actuator.rate] for p in parameters])
                for asked in inputs[..., column]:
                    asked[:] = position = position + np.minimum(np.maximum(asked - position, -largest), largest)

    def _ranges(self) -> dict[str, tuple[float, float]]:
        """The actuators' limits, and for each disturbance a range that it surely keeps within."""
        plant, ranges = self.plant, {name: (each.min, each.max) for name, each in self.plant.inputs.items()}
        for name, waveform in plant.disturbances.items():
            stated = [value_at(time, waveform, Parameters(plant.parameters)) for time in (0, self.duration)]
            size = max(np.abs(stretch.inputs.get(name, stated)).max() for stretch in self.log.stretches)
            reach = (1 + float(size)) * (1e4 if _is_fitted_waveform(plant, name, self.names) else 1)
            ranges[name] = -reach, reach
        return ranges

    def _stated_inputs(self, stretch: Stretch, p: Parameters) -> list[float]:
        """The inputs and disturbances from before a stretch: the spec's, unless a repeated first time shows them."""
        if stretch.times[1] == 0:
            return self._first_inputs(stretch, p)
        inputs = [min(max(p[each.initial], each.min), each.max) for each in self.plant.inputs.values()]
        is_held = not self.plant.transfer_function
        return inputs + [is_held * value_at(0, waveform, p) for waveform in self.plant.disturbances.values()]

    def _first_inputs(self, stretch: Stretch, p: Parameters) -> list[float]:
        first = {name: value_at(0, waveform, p) for name, waveform in self.plant.disturbances.items()}
        first |= {name: float(values[0]) for name, values in stretch.inputs.items()}
        return [first[name] for name in (*self.plant.inputs, *self.plant.disturbances)]

    def _parameters(self, values: np.ndarray) -> Parameters:
        return Parameters(self.plant.parameters | dict(zip(self.names, values.tolist(), strict=True)))


def _step(plant: Plant, log: SignalLog) -> float:
    """The model's step: the sample time, or less for a faster or uneven log, where the model allows that."""
    is_continuous = plant.ode or plant.transfer_function or getattr(plant.state_space, "Ts", None) == 0
    if not is_continuous:
        return plant.sample_time
    ratio = log.interval / plant.sample_time
    step = plant.sample_time if abs(ratio - 1) < 0.02 else log.interval / math.ceil(round(ratio, 2) or 1)
    steps = np.concatenate([stretch.times for stretch in log.stretches]) / step
    return step / _FINER if np.mean(np.abs(steps - np.round(steps))) > 0.05 else step


def _free_states(plant: Plant, names: Sequence[str]) -> list[str]:
    """The states whose initial values can be estimated, without those that a fitted parameter gives."""
    if plant.fmu:
        variables = read_fmu(plant).variables
        states = [name for name in plant.states if variables.has(name, variables.is_settable)]
    else:
        with closing(model_builder(plant)()) as model:
            states = model.state_names
    return [name for name in states if _names_behind(plant, [plant.states.get(name)]).isdisjoint(names)]


def _is_fitted_waveform(plant: Plant, disturbance: str, names: Sequence[str]) -> bool:
    return not _names_behind(plant, plant.disturbances[disturbance]).isdisjoint(names)


def _names_behind(plant: Plant, values: object) -> set[str]:
    """The parameters that these values of the spec stand for, directly or through others."""
    named = {name for _, name in parameter_names(values)}
    return named.union(*(_names_behind(plant, plant.parameters[name]) for name in named))
