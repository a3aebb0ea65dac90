"""The plant's side of the instruments: delays, and the noise and the rounding of its sensors."""

from typing import Any, NamedTuple

import numpy as np

from dqn_core.control.plants.arithmetic import take, where
from dqn_core.control.plants.model import Numbers
from dqn_core.control.plants.parameters import Parameters
from dqn_core.errors import InputError
from dqn_core.spec.plant import Plant


class Delay:
    """A delay of whole samples. Its line holds the `longest` latest values, the newest first."""

    def __init__(self, seconds: float | str, key: str, plant: Plant) -> None:
        self._seconds, self._key, self._sample_time = seconds, key, plant.sample_time
        nominal = Parameters(plant.parameters)
        samples = nominal.non_negative(seconds, key) / plant.sample_time
        self.nominal: int = round(samples)
        if abs(samples - self.nominal) > 1e-6 and not nominal.is_drawn(seconds):
            raise InputError(
                f"env.plant.{key}: {nominal[seconds]:g} s is not a whole number of samples of {plant.sample_time:g} s."
            )
        self._shortest, self.longest = (max(round(end / plant.sample_time), 0) for end in nominal.extent(seconds))

    def check(self, p: Parameters) -> None:
        """Refuse parameters that ask for a delay which the line cannot give."""
        if isinstance(self._seconds, str):
            samples = np.rint(p.non_negative(self._seconds, self._key) / self._sample_time)
            if samples.min() < self._shortest or samples.max() > self.longest:
                raise InputError(f"env.plant.{self._key} is outside the range of its parameter, '{self._seconds}'.")

    def push(self, line: Numbers, value: Any, p: Parameters) -> tuple[Numbers, Any]:
        """The line with a new value in it, and the value that comes out."""
        values = [value, *line]
        if self._shortest == self.longest:
            return values[:-1], values[-1]
        samples = round(p[self._seconds] / self._sample_time)
        return values[:-1], take(values[self._shortest :], samples - self._shortest)


class SimulatedSensor(NamedTuple):
    noise: Any
    resolution: Any

    def read(self, value: Any, draw: Any) -> Any:
        """A reading of a value. `draw` is from the standard normal distribution."""
        reading, rounds = value + self.noise * draw, self.resolution > 0
        if rounds is False:
            return reading
        return where(rounds, round(reading / self.resolution) * self.resolution, reading)


def sensors_of(plant: Plant, p: Parameters) -> list[SimulatedSensor]:
    return [
        SimulatedSensor(
            *(p.non_negative(getattr(sensor, key), f"outputs.{name}.{key}") for key in SimulatedSensor._fields)
        )
        for name, sensor in plant.sensors.items()
    ]
