"""What stands between a controller and a plant for one episode: actuators, sensors and the integrators of errors."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from dqn_core.control.plants.parameters import Parameters
from dqn_core.errors import InputError
from dqn_core.spec.plant import Plant


def clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


class Delay:
    """A delay of whole samples, which gives its first value until a later one has come through."""

    def __init__(self, seconds: float | str, key: str, plant: Plant, p: Parameters) -> None:
        samples = p.non_negative(seconds, key) / plant.sample_time
        self.samples = round(samples)
        if abs(samples - self.samples) > 1e-6 and not p.is_drawn(seconds):
            raise InputError(
                f"env.plant.{key}: {p[seconds]:g} s is not a whole number of samples of {plant.sample_time:g} s."
            )
        self._line: deque[float] = deque(maxlen=self.samples + 1)

    def __call__(self, value: float) -> float:
        self._line.append(value)
        return self._line[0]


class SimulatedActuator:
    """An input's actuator: it saturates an action, then limits its rate, then delays it."""

    def __init__(self, name: str, plant: Plant, p: Parameters) -> None:
        spec = plant.inputs[name]
        self._limits = spec.min, spec.max
        self._largest_change = p.bound(spec.rate, f"inputs.{name}.rate") * plant.sample_time
        self.delay = Delay(spec.delay, f"inputs.{name}.delay", plant, p)
        self.command = self._position = clip(p[spec.initial], *self._limits)
        self.applied = self.delay(self.command)

    def set(self, action: float) -> None:
        self.command = command = clip(action, *self._limits)
        self._position = clip(command, self._position - self._largest_change, self._position + self._largest_change)
        self.applied = self.delay(self._position)


class SimulatedSensor:
    def __init__(self, name: str, plant: Plant, p: Parameters, rng: np.random.Generator) -> None:
        spec = plant.sensors[name]
        self.noise = p.non_negative(spec.noise, f"outputs.{name}.noise")
        self.delay = Delay(spec.delay, f"outputs.{name}.delay", plant, p)
        self.resolution = p.non_negative(spec.resolution, f"outputs.{name}.resolution")
        self._rng = rng

    def read(self, value: float) -> float:
        reading = self.delay(value) + self.noise * self._rng.standard_normal()
        return round(reading / self.resolution) * self.resolution if self.resolution else reading


class Integrator:
    """An error's integral by forward Euler, as in Simulink: it starts at 0, and lacks the present error."""

    def __init__(self, error: str, plant: Plant, p: Parameters) -> None:
        self._limit = p.bound(plant.errors[error].integral_limit, f"errors.{error}.integral_limit")
        self._band = p.bound(plant.errors[error].integral_band, f"errors.{error}.integral_band")
        self._sample_time = plant.sample_time
        self._sum = 0.0

    def reset(self) -> None:
        self._sum = 0.0

    def __call__(self, error: float) -> float:
        before = self._sum
        if abs(error) <= self._band:
            self._sum = clip(before + self._sample_time * error, -self._limit, self._limit)
        return before


def tracking_errors(plant: Plant, values: Mapping[str, float]) -> dict[str, float]:
    return {name: values[error.reference] - values[error.output] for name, error in plant.errors.items()}
