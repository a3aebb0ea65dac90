"""The task: what the driver sees, does and earns."""

import math
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from dqn_core.envs.driving.car import LENGTH, Car
from dqn_core.envs.driving.road import (
    HALF_WIDTH,
    LANE_OFFSETS,
    LANE_WIDTH,
    MAX_CURVATURE,
    MAX_SPACING,
    TRAFFIC_ACCELERATION,
    Lane,
    Road,
)

if TYPE_CHECKING:
    from dqn_core.envs.driving.view import View

STEP_SECONDS = 0.1
TOP_SPEED = 10.0
FULL_LOCK = 180.0
FAILURE_REWARD = -10.0

_SUBSTEPS = 2
_PREVIEW_METRES = (0, 4, 8, 12, 16, 20)
_SAFE_GAP = 8.0


def _observation_space() -> gym.spaces.Box:
    across = HALF_WIDTH + LANE_WIDTH
    ahead = [(0, MAX_SPACING), (-across, across), (-TOP_SPEED, TOP_SPEED), (0, TOP_SPEED)]
    ahead += [(-TRAFFIC_ACCELERATION, TRAFFIC_ACCELERATION), (0, 1)]
    behind = [(-MAX_SPACING, 0), *ahead[1:]]
    own = [(0, TOP_SPEED), (-1, 1), (-1, 1), (-HALF_WIDTH, HALF_WIDTH), (-1, 1), (-FULL_LOCK, FULL_LOCK)]
    road = [(-MAX_CURVATURE, MAX_CURVATURE)] * len(_PREVIEW_METRES)
    bounds = np.array([own, road, *[ahead, behind] * len(LANE_OFFSETS)], np.float32)
    return gym.spaces.Box(bounds[..., 0], bounds[..., 1])


def _closeness(ahead: float) -> float:
    """How close another car is: 0 beyond the safe gap between bumpers, rising to 1 where the gap closes."""
    return min(max(1 - (abs(ahead) - LENGTH) / _SAFE_GAP, 0.0), 1.0)


class Driving(gym.Env[np.ndarray, np.ndarray]):
    """Lane keeping. Actions are the wanted speed in m/s and the steering wheel's angle in degrees, positive leftwards.

    Observation rows:

    - 0, the car: speed, side speed, yaw rate, offset from the middle lane's centre, heading, wheel angle.
    - 1, the road: its curvature 0, 4, ..., 20 m ahead.
    - 2 to 7, the next car ahead and behind in the left, middle and right lane: metres ahead, metres to the
      left, relative speed, speed, acceleration, closeness.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    car: Car
    road: Road
    lanes: list[Lane]

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = self._bounds = _observation_space()
        self.action_space = gym.spaces.Box(
            np.array([0, -FULL_LOCK], np.float32), np.array([TOP_SPEED, FULL_LOCK], np.float32)
        )
        self._view: View | None = None
        self._failure: str | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        self.road = Road.draw(rng)
        self.lanes = [Lane.draw(offset, rng) for offset in LANE_OFFSETS]
        speed = self.lanes[1].speed + rng.uniform(-1, 1)
        self.car = Car(speed=speed, offset=rng.uniform(-0.5, 0.5), heading=rng.uniform(-0.05, 0.05))
        self._view = self._failure = None
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        car = self.car
        speed, wheel = map(float, action)
        if math.isnan(speed) or math.isnan(wheel):
            raise ValueError(f"the action {action} holds NaN")
        speed, wheel = min(max(speed, 0.0), TOP_SPEED), min(max(wheel, -FULL_LOCK), FULL_LOCK)
        jerk, car.wheel = abs(wheel - car.wheel) / (2 * FULL_LOCK), wheel
        for _ in range(_SUBSTEPS):
            car.advance(speed, self.road.curvature(car.distance), STEP_SECONDS / _SUBSTEPS)
        for lane in self.lanes:
            lane.advance(STEP_SECONDS, self.np_random)
        self._failure = self._find_failure()
        if self._failure:
            return self._observe(), FAILURE_REWARD, True, False, {"failure": self._failure}
        straying = min(abs(car.offset) / (LANE_WIDTH / 2), 1.0)
        crowding = max(map(_closeness, self.lanes[1].nearest(car.distance)))
        return self._observe(), 1 - 0.4 * straying - 0.4 * crowding - 0.2 * jerk, False, False, {}

    def render(self) -> Any:
        from dqn_core.envs.driving.view import View  # workers never draw, and need not load Pillow

        self._view = self._view or View(self.road)
        return self._view.draw(self.car, self.lanes, self._failure)

    def _find_failure(self) -> str | None:
        car = self.car
        for lane in self.lanes:
            for ahead in lane.nearest(car.distance):
                if car.touches(ahead, lane.offset - car.offset):
                    return "crash"
        return "off the road" if abs(car.offset) + car.half_width > HALF_WIDTH else None

    def _observe(self) -> np.ndarray:
        car = self.car
        values = [car.speed, car.side_speed, car.yaw_rate, car.offset, car.heading, car.wheel]
        values += [self.road.curvature(car.distance + metres) for metres in _PREVIEW_METRES]
        for lane in self.lanes:
            shared = (lane.offset - car.offset, lane.speed - car.speed, lane.speed, lane.acceleration)
            for ahead in lane.nearest(car.distance):
                values += (ahead, *shared, _closeness(ahead))
        observation = np.array(values, np.float32).reshape(self._bounds.shape)
        return np.minimum(np.maximum(observation, self._bounds.low), self._bounds.high, out=observation)
