"""An episode as named signals: those that the simulator reports, or else its observations."""

import math
from array import array
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from dqn_core.control.plants.env import PlantEnv
from dqn_core.envs.spaces import Env, Spaces, as_array
from dqn_core.errors import InputError, SimulatorError, suggest

TIME = "time"
_MAX_ELEMENTS = 64  # a larger array, such as an image, is no signal

Signals = dict[str, np.ndarray]
"""Columns of one length, `time` first. A value that was not reported is NaN."""
T = TypeVar("T")


def look_up(signals: Mapping[str, T], name: str | float, key: str) -> T | float:
    """The signal called `name`, or `name` itself if that is a number. `key` is where the spec names it."""
    if not isinstance(name, str):
        return name
    if name not in signals:
        raise InputError(f"{key}: there is no signal '{name}'.{suggest(name, signals)}")
    return signals[name]


def sample_time(env: Env) -> float | None:
    """A plant's sample time, or the `dt` of Gymnasium's own simulators."""
    return getattr(env.unwrapped, "sample_time", None) or getattr(env.unwrapped, "dt", None)


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Flatten values to numbers: an array's elements become `NAME_0`, `NAME_1` and so on."""
    found = {}
    for name, value in values.items():
        if isinstance(value, int | float):
            found[str(name)] = float(value)
        elif (elements := as_array(value)).size <= _MAX_ELEMENTS:
            if elements.dtype.kind not in "biuf":
                raise SimulatorError(f"The signal '{name}' must be a number, but is {value!r:.60}.")
            names = [f"{name}_{index}" for index in range(elements.size)] if elements.size != 1 else [str(name)]
            found |= zip(names, map(float, elements.flat), strict=True)
    return found


class _GrowingColumns:
    def __init__(self) -> None:
        self.rows = 0
        self.columns: dict[str, array[float]] = {}

    def append(self, row: Mapping[str, float]) -> None:
        for column in self.columns.values():
            column.append(math.nan)
        self.rows += 1
        self.fill(row)

    def fill(self, values: Mapping[str, float]) -> None:
        """Set values of the last row."""
        for name, value in values.items():
            if name not in self.columns:
                self.columns[name] = array("d", [math.nan]) * self.rows
            self.columns[name][-1] = value


class SignalRecorder:
    """Collects an episode. A row has the signals at one time, the action then taken, and the reward that it earned."""

    def __init__(self, env: Env, spaces: Spaces) -> None:
        self._spaces, self._sample_time = spaces, sample_time(env) or 1.0
        self._plant = env.unwrapped if isinstance(env.unwrapped, PlantEnv) else None
        self._table = _GrowingColumns()
        self._reported: set[str] = set()
        self._steps = 0
        self._has_row = False
        self.latest: dict[str, float] = {}
        """The last row's signals."""

    def observe(self, observation: Any, info: Mapping[str, Any]) -> None:
        reported = info.get("signals")
        if not isinstance(reported, Mapping | None):
            raise SimulatorError(f"info['signals'] must map names to numbers, but is {reported!r:.60}.")
        if reported and not self._reported:
            self._table = _GrowingColumns()  # a simulator may report none at its reset
        self._has_row = bool(reported or not self._reported)
        if self._has_row:
            parts = self._spaces.observation_parts.items()
            values = _numbers(reported or {name: part.pick(observation) for name, part in parts})
            if self._plant:
                values |= self._fill_in_inputs(self._plant, values)
            self._reported.update(values if reported else ())
            self.latest = {TIME: self._steps * self._sample_time} | values
            self._table.append(self.latest)

    def _fill_in_inputs(self, env: PlantEnv, true: Mapping[str, float]) -> dict[str, float]:
        """Put the inputs that a plant reports after a step into the row before, and return them for the new row."""
        inputs, actuators = env.asked_inputs(), env.plant.inputs
        inputs |= {f"{name}_applied": true[name] for name, each in actuators.items() if each.delay or each.rate}
        if self._table.rows:
            self._table.fill(inputs)
        return inputs

    def note_step(self, action: Any, reward: float) -> None:
        self._steps += 1
        if self._has_row:
            values = _numbers({"reward": reward} if self._plant else {"action": action, "reward": reward})
            self._table.fill({name: value for name, value in values.items() if name not in self._reported})

    def signals(self) -> Signals:
        return {name: np.frombuffer(column) for name, column in self._table.columns.items()}
