"""The dynamic bicycle model, in SI units. Left and anticlockwise are positive."""

import math
from dataclasses import dataclass

MASS = 1575.0
YAW_INERTIA = 2875.0
TO_FRONT_AXLE = 1.2
TO_REAR_AXLE = 1.6
FRONT_STIFFNESS = 38_000.0  # N/rad, for the axle's two tyres together
REAR_STIFFNESS = 66_000.0
STEERING_RATIO = 16.0
LENGTH = 4.5
WIDTH = 1.8

_SPEED_LAG = 0.5
_HARDEST_BRAKING = -6.0
_HARDEST_ACCELERATION = 3.0
_SLIP_DAMPING = FRONT_STIFFNESS + REAR_STIFFNESS
_YAW_DAMPING = FRONT_STIFFNESS * TO_FRONT_AXLE**2 + REAR_STIFFNESS * TO_REAR_AXLE**2
_COUPLING = FRONT_STIFFNESS * TO_FRONT_AXLE - REAR_STIFFNESS * TO_REAR_AXLE


@dataclass
class Car:
    """The driver's car. Its velocities are in its own frame, and its pose is relative to the middle of the road."""

    speed: float = 0.0
    side_speed: float = 0.0
    yaw_rate: float = 0.0
    distance: float = 0.0
    offset: float = 0.0
    heading: float = 0.0
    wheel: float = 0.0
    """The steering wheel's angle, in degrees."""

    def advance(self, wanted_speed: float, curvature: float, dt: float) -> None:
        self.speed += dt * min(max((wanted_speed - self.speed) / _SPEED_LAG, _HARDEST_BRAKING), _HARDEST_ACCELERATION)
        self._turn(dt)
        cos, sin = math.cos(self.heading), math.sin(self.heading)
        along = (self.speed * cos - self.side_speed * sin) / (1 - curvature * self.offset)
        self.distance += dt * along
        self.offset += dt * (self.speed * sin + self.side_speed * cos)
        self.heading += dt * (self.yaw_rate - curvature * along)

    def _turn(self, dt: float) -> None:
        # Slip angles divide by the speed, so an explicit step blows up in a slow car. This is a backward
        # Euler step with both equations multiplied by the speed, which holds at a standstill too.
        speed = self.speed
        push = dt * speed * FRONT_STIFFNESS * math.radians(self.wheel) / STEERING_RATIO
        a, b = MASS * speed + dt * _SLIP_DAMPING, dt * (_COUPLING + MASS * speed * speed)
        c, d = dt * _COUPLING, YAW_INERTIA * speed + dt * _YAW_DAMPING
        side = MASS * speed * self.side_speed + push
        yaw = YAW_INERTIA * speed * self.yaw_rate + push * TO_FRONT_AXLE
        determinant = a * d - b * c
        self.side_speed = (side * d - b * yaw) / determinant
        self.yaw_rate = (a * yaw - c * side) / determinant

    @property
    def half_width(self) -> float:
        """How far the car's corners reach across the road."""
        return (WIDTH * abs(math.cos(self.heading)) + LENGTH * abs(math.sin(self.heading))) / 2

    def touches(self, ahead: float, left: float) -> bool:
        """Whether the car overlaps one that points along the road, `ahead` and `left` of its own centre."""
        if abs(ahead) > LENGTH + WIDTH:
            return False
        cos, sin = math.cos(self.heading), math.sin(self.heading)
        long = (LENGTH * (1 + abs(cos)) + WIDTH * abs(sin)) / 2
        wide = WIDTH / 2 + self.half_width
        # Two rectangles overlap unless an axis of one of them separates them.
        return (
            max(abs(ahead), abs(ahead * cos + left * sin)) < long
            and max(abs(left), abs(left * cos - ahead * sin)) < wide
        )
