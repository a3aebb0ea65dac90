"""The road's bends and the traffic in its lanes."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

LANE_WIDTH = 3.6
LANE_OFFSETS = (LANE_WIDTH, 0.0, -LANE_WIDTH)
HALF_WIDTH = 1.5 * LANE_WIDTH
MAX_CURVATURE = 1 / 40
MAX_SPACING = 30.0
TRAFFIC_ACCELERATION = 2.0

_TRAFFIC_SPEEDS = (2.0, 9.0)


@dataclass(frozen=True)
class Road:
    """A road whose curvature is a sine of the distance, so that left and right bends alternate."""

    sharpness: float
    wavenumber: float
    phase: float

    @classmethod
    def draw(cls, rng: np.random.Generator) -> Self:
        sharpness = rng.uniform(0.5, 1) * MAX_CURVATURE
        return cls(sharpness, math.tau / rng.uniform(80, 160), rng.uniform(0, math.tau))

    def curvature(self, distance: float) -> float:
        return self.sharpness * math.sin(self.wavenumber * distance + self.phase)


@dataclass
class Lane:
    """An endless file of evenly spaced cars. They speed up and slow down together, and give way to nobody."""

    offset: float
    spacing: float
    distance: float
    """Where car number 0 is."""
    speed: float
    wanted_speed: float
    seconds_to_change: float
    acceleration: float = 0.0

    @classmethod
    def draw(cls, offset: float, rng: np.random.Generator) -> Self:
        """Draw a lane's traffic at random. The middle lane starts with a gap around distance 0."""
        spacing, speed = rng.uniform(0.75, 1) * MAX_SPACING, rng.uniform(*_TRAFFIC_SPEEDS)
        first = rng.uniform(0, 1) if offset else rng.uniform(0.4, 0.6)
        return cls(offset, spacing, first * spacing, speed, speed, rng.uniform(1, 5))

    def advance(self, dt: float, rng: np.random.Generator) -> None:
        self.seconds_to_change -= dt
        if self.seconds_to_change <= 0:
            self.wanted_speed, self.seconds_to_change = rng.uniform(*_TRAFFIC_SPEEDS), rng.uniform(4, 8)
        self.acceleration = min(max(self.wanted_speed - self.speed, -TRAFFIC_ACCELERATION), TRAFFIC_ACCELERATION)
        self.speed += dt * self.acceleration
        self.distance += dt * self.speed

    def nearest(self, distance: float) -> tuple[float, float]:
        """How far ahead of `distance` the next car and the previous one are. The second is negative."""
        ahead = (self.distance - distance) % self.spacing
        return ahead, ahead - self.spacing
