"""A log of a plant's signals as the observations and rewards that its simulator would have given."""

import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from dqn_core.control.plants.conditioning import conditioning_of, value_names
from dqn_core.control.plants.parameters import Named, Parameters
from dqn_core.control.plants.scorer import Scorer
from dqn_core.control.plants.waveforms import value_at
from dqn_core.errors import InputError
from dqn_core.spec.plant import Plant, parameter_names


def loggable_names(plant: Plant) -> list[str]:
    """The signals whose columns are read, where a log has them."""
    return _sources(plant, [*plant.observed, *_scored_names(plant), *plant.inputs])


def required_names(plant: Plant) -> list[str]:
    """The signals, other than inputs, without which a log gives no observation."""
    fixed = fixed_references(plant)
    return [name for name in _sources(plant, plant.observed) if name not in plant.inputs and name not in fixed]


def fixed_references(plant: Plant) -> list[str]:
    """The references that are the same in every episode, so that a log need not hold them."""
    p = Parameters(plant.parameters)
    waveforms = plant.reference_signals
    return [name for name in waveforms if not any(p.is_drawn(used) for _, used in parameter_names(waveforms[name]))]


def _sources(plant: Plant, signals: Iterable[str]) -> list[str]:
    """The logged signals from which `signals` are worked out."""
    names: list[str] = []
    loops = {term: loop for loop in plant.loops for term in loop.terms}
    for name in signals:
        if loop := loops.get(name):
            names += [each for each in (loop.signal, loop.reference, loop.input) if isinstance(each, str)]
        elif error := plant.errors.get(plant.integrals.get(name, name)):
            names += [error.output, error.reference]
        else:
            names.append(name)
    return [name for name in dict.fromkeys(names) if name != "time"]


def _scored_names(plant: Plant) -> list[str]:
    """The signals that the reward and the failure may read."""
    if plant.reward.function or (plant.fail and plant.fail.function):
        return plant.signal_names
    names = [name for name, weight in plant.reward.weights.items() if weight]
    return [plant.changes.get(name, name) for name in (*names, *(plant.fail.limits if plant.fail else ()))]


class PlantLog:
    """One pass over a log that has the signals `logged`, a block of rows at a time."""

    def __init__(self, plant: Plant, logged: Collection[str]) -> None:
        self._plant, self._p = plant, Parameters(plant.parameters)
        known = {*logged, *fixed_references(plant)}
        self.unobserved = [
            name
            for name in dict.fromkeys(_scored_names(plant))
            if name not in plant.observed and known.issuperset(_sources(plant, [name]))
        ]
        """The signals beside the observation that the log gives, and that the reward or the failure may read."""
        self.from_spec = [name for name in _sources(plant, plant.observed + self.unobserved) if name not in logged]
        """The references that the log lacks, and that take the spec's values."""
        self.passed_over: dict[str, None] = {}
        """The keys of `env.plant.fail` that read a signal which the log lacks."""
        self._conditioning = conditioning_of(plant)
        self._state = self._conditioning.start()
        self._step = 0
        self._scorer = Scorer(plant)

    def signals(
        self, columns: Mapping[str, np.ndarray], first: np.ndarray, skipped: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The observations of the next rows, and their `unobserved` signals.

        `first` marks the rows that begin an episode. Where a gap is why, `skipped` has the number of samples that are
        missing, and elsewhere it is negative.
        """
        plant = self._plant
        names = [*plant.observed, *self.unobserved]
        times, needed = self._times(first, skipped), _sources(plant, names)

        def column(name: str) -> np.ndarray:
            if name == "time":
                return times
            if name in self.from_spec:
                waveform = plant.reference_signals[name]
                return np.array([value_at(time, waveform, self._p) for time in times.tolist()], float)
            return np.asarray(columns[name], float).reshape(len(first)) if name in needed else np.zeros(len(first))

        measured, actions = (np.stack(list(map(column, each)), axis=1) for each in (plant.measured, plant.inputs))
        conditioned = dict(zip(value_names(plant), self._conditioned(measured, actions, first).T, strict=True))
        values = np.stack([conditioned[name] if name in conditioned else column(name) for name in names], axis=1)
        return values[:, : len(plant.observed)].astype(np.float32), values[:, len(plant.observed) :]

    def outcomes(
        self, before: np.ndarray, actions: np.ndarray, after: np.ndarray, *, with_rewards: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rewards of transitions and which of them fail, judged by measured signals and nominal parameters.

        A row of `before` and `after` is an observation, then any `unobserved` signals.
        """
        plant, p = self._plant, self._p
        known = self._signals_after(before, actions, after)
        rows = [
            {name: value for name, value in zip(known, row, strict=True) if not math.isnan(value)}
            for row in np.transpose(list(known.values())).tolist()
        ]
        failed = np.zeros(len(rows), bool)
        for name, limits in (plant.fail.limits if plant.fail else {}).items():
            if name in known:
                failed |= (known[name] < p.get(limits.min, -math.inf)) | (known[name] > p.get(limits.max, math.inf))
            else:
                self.passed_over[f"limits.{name}"] = None
        fails = self._scorer.fail_function
        for index, row in enumerate(rows):
            try:
                failed[index] |= bool(fails and fails(Named(**row), p.named))
            except AttributeError as error:
                self.passed_over[f"function, which reads '{self._lacking_signal(error)}'"] = None
        if not with_rewards:
            return np.zeros(len(rows)), failed
        try:
            rewards = np.array([self._scorer.reward(Named(**row), p) for row in rows])
        except AttributeError as error:
            name = self._lacking_signal(error)
            raise InputError(
                f"The plant's reward needs '{name}', which the log does not give in every row. Give the log a column "
                f"'{plant.changes.get(name, name)}' beside the observed signals, or a reward column."
            ) from None
        return rewards + failed * (p[plant.fail.reward] if plant.fail else 0), failed

    def _lacking_signal(self, error: AttributeError) -> str:
        """The signal that a user's function asked for in vain. Any other error is the function's own."""
        plant = self._plant
        if not isinstance(error.obj, Named) or error.obj is self._p.named:
            raise error
        if error.name not in (*plant.signal_names, *plant.changes) and not plant.fmu:
            raise InputError(str(error)) from None
        return str(error.name)

    def _signals_after(self, before: np.ndarray, actions: np.ndarray, after: np.ndarray) -> dict[str, np.ndarray]:
        def by_name(names: list[str], rows: np.ndarray) -> dict[str, np.ndarray]:
            return dict(zip(names, np.asarray(rows, float).reshape(len(rows), -1).T, strict=False))

        plant = self._plant
        names = [*plant.observed, *self.unobserved]
        earlier, known = by_name(names, before), by_name(plant.observed, after)
        for name, values in by_name(list(plant.inputs), actions).items():
            known[name] = values.clip(plant.inputs[name].min, plant.inputs[name].max)
        known |= {change: known[name] - earlier[name] for change, name in plant.changes.items() if name in earlier}
        for name, error in plant.errors.items():  # any two of an error, its reference and its output give the third
            for wanted, first, sign, second in (
                (name, error.reference, -1, error.output),
                (error.output, error.reference, -1, name),
                (error.reference, error.output, 1, name),
            ):
                if first in known and second in known:
                    known.setdefault(wanted, known[first] + sign * known[second])
        return by_name(names, after) | known

    def _times(self, first: np.ndarray, skipped: np.ndarray) -> np.ndarray:
        """The seconds since each row's episode began. They run on through a gap that is shorter than an episode."""
        times, steps = [], self._plant.steps
        for begins, missing in zip(first.tolist(), skipped.tolist(), strict=True):
            self._step = 0 if begins and not 0 <= missing < steps else self._step + 1 + missing * begins
            times.append(round(self._step * self._plant.sample_time, 12))
        return np.array(times)

    def _conditioned(self, measured: np.ndarray, actions: np.ndarray, first: np.ndarray) -> np.ndarray:
        """The values that a controller would have worked out at each row, had it taken the logged actions."""
        conditioning, values = self._conditioning, np.zeros((len(first), len(value_names(self._plant))))
        for row, begins in enumerate(first.tolist()):
            if begins:
                self._state = conditioning.start()
            values[row] = conditioning.sense(self._state, measured[row].tolist(), begins)
            conditioning.actuate(self._state, actions[row].tolist())
        return values
