"""The road from above. The camera follows the car, which drives to the right."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dqn_core.envs.driving.car import LENGTH, STEERING_RATIO, TO_FRONT_AXLE, TO_REAR_AXLE, WIDTH, Car
from dqn_core.envs.driving.road import HALF_WIDTH, LANE_WIDTH, Lane, Road

_WIDTH, _HEIGHT = 400, 240
_ZOOM = 3  # drawn larger and scaled down, since Pillow does not smooth edges
_PIXELS_PER_METRE = 8 * _ZOOM
_CAR_AT = complex(0.42 * _WIDTH, 0.5 * _HEIGHT) * _ZOOM
_REACH = 42  # metres of road on either side of the car, which is past the picture's corners
_DASH_PERIOD = 6
_TREE_PERIOD = 5

_GRASS, _VERGE, _ASPHALT, _PAINT = "#7fb069", "#c9c2a3", "#41464f", "#f2f2ee"
_TREES = ("#3f7d47", "#4e8f4f", "#35704a")
_TRAFFIC = ("#e8e8e8", "#5b9bd5", "#9aa5b1", "#3fb8a8", "#8d7bd1")
_OWN, _FAILED, _GLASS, _TYRE, _BRAKE_LIGHT = "#ffb627", "#e5383b", "#1d2733", "#111111", "#ff2d2d"


class View:
    """Draws the scene. Points are complex numbers, in metres until `_pixels` converts them."""

    def __init__(self, road: Road) -> None:
        self._road = road
        self._font = ImageFont.load_default(11 * _ZOOM)
        self._image = Image.new("RGB", (_WIDTH * _ZOOM, _HEIGHT * _ZOOM))
        self._pen = ImageDraw.Draw(self._image)
        self._distances = self._angles = self._centres = np.zeros(0)

    def draw(self, car: Car, lanes: Sequence[Lane], failure: str | None) -> np.ndarray:
        self._lay_out(car.distance)
        self._pen.rectangle((0, 0, *self._image.size), _GRASS)
        self._draw_road()
        self._draw_trees()
        for index, lane in enumerate(lanes):
            for number in self._numbers_in_sight(lane.spacing, lane.distance):
                centre, forward = self._pose(lane.distance + number * lane.spacing, lane.offset)
                colour = _TRAFFIC[(2 * index + number) % len(_TRAFFIC)]
                self._draw_car(centre, forward, colour, braking=lane.acceleration < -0.3)
        centre, forward = self._pose(car.distance, car.offset)
        steer = math.radians(car.wheel) / STEERING_RATIO
        self._draw_car(centre, forward * _turn(car.heading), _FAILED if failure else _OWN, steer=steer)
        self._draw_dashboard(car, failure)
        return np.array(self._image.reduce(_ZOOM))

    def _lay_out(self, distance: float) -> None:
        """Trace the road's middle, a point per metre, with the car's place at the origin and heading along x."""
        self._distances = distance + np.arange(-_REACH, _REACH + 1.0)
        bends = np.array([self._road.curvature(at + 0.5) for at in self._distances[:-1]])
        angles = np.concatenate([[0], bends.cumsum()])
        self._angles = angles - angles[_REACH]
        centres = np.concatenate([[0], np.exp(1j * (self._angles[:-1] + bends / 2)).cumsum()])
        self._centres = centres - centres[_REACH]

    def _pose(self, distance: float, offset: float) -> tuple[complex, complex]:
        forward = _turn(float(np.interp(distance, self._distances, self._angles)))
        return complex(np.interp(distance, self._distances, self._centres)) + 1j * forward * offset, forward

    def _numbers_in_sight(self, period: float, origin: float = 0.0) -> range:
        first, last = (self._distances[[0, -1]] - origin) / period
        return range(math.ceil(first), math.floor(last) + 1)

    def _draw_road(self) -> None:
        left = 1j * np.exp(1j * self._angles)
        for half, colour in ((1.1, _VERGE), (0.45, _ASPHALT), (0.09, _PAINT), (-0.09, _ASPHALT)):
            edge = left * (HALF_WIDTH + half)
            self._pen.polygon(_pixels([*(self._centres + edge), *(self._centres - edge)[::-1]]), colour)
        for number in self._numbers_in_sight(_DASH_PERIOD):
            for offset in (LANE_WIDTH / 2, -LANE_WIDTH / 2):
                self._box(*self._pose(number * _DASH_PERIOD, offset), 2.4, 0.16, _PAINT)

    def _draw_trees(self) -> None:
        for number in self._numbers_in_sight(_TREE_PERIOD):
            # Seeded by its place, a tree stays put without drawing on the simulator's random stream.
            for side, (shift, away, size) in zip(
                (1, -1), np.random.default_rng(number % 997).random((2, 3)), strict=True
            ):
                centre, _ = self._pose((number + shift) * _TREE_PERIOD, side * (HALF_WIDTH + 3.5 + 9 * away))
                radius = (0.8 + size) * _PIXELS_PER_METRE
                shadow, crown = _pixels([centre + 0.35 - 0.35j, centre])
                self._pen.circle(shadow, radius, "#699a58")
                self._pen.circle(crown, radius, _TREES[(number + side) % len(_TREES)])

    def _draw_car(
        self, centre: complex, forward: complex, colour: str, *, steer: float = 0.0, braking: bool = False
    ) -> None:
        self._box(centre + 0.2 - 0.2j, forward, LENGTH, WIDTH, "#2f333a", corner=0.4)
        for side in (0.5j * WIDTH, -0.5j * WIDTH):
            self._box(centre + forward * (side + TO_FRONT_AXLE), forward * _turn(steer), 0.75, 0.3, _TYRE)
            self._box(centre + forward * (side - TO_REAR_AXLE), forward, 0.75, 0.3, _TYRE)
        self._box(centre, forward, LENGTH, WIDTH, colour, corner=0.35)
        self._box(centre - 0.3 * forward, forward, 2.7, WIDTH - 0.3, _GLASS, corner=0.25)
        self._box(centre - 0.45 * forward, forward, 1.4, WIDTH - 0.4, colour)
        for side in (0.5j, -0.5j) if braking else ():
            self._box(centre + forward * (side - LENGTH / 2), forward, 0.3, 0.5, _BRAKE_LIGHT)

    def _draw_dashboard(self, car: Car, failure: str | None) -> None:
        pen, z = self._pen, _ZOOM
        pen.rounded_rectangle((6 * z, 6 * z, 122 * z, 28 * z), 5 * z, _GLASS)
        pen.text((54 * z, 17 * z), f"{car.speed:.1f} m/s", _PAINT, self._font, "rm")
        pen.text((116 * z, 17 * z), f"{round(car.wheel)}°", _PAINT, self._font, "rm")
        hub = complex(72, 17) * z
        pen.circle((hub.real, hub.imag), 8 * z, outline=_OWN, width=2 * z)
        for spoke in (1, -1, 1j):
            tip = hub + 7 * z * spoke * _turn(-math.radians(car.wheel))
            pen.line((hub.real, hub.imag, tip.real, tip.imag), _OWN, 2 * z)
        if failure:
            pen.rounded_rectangle(((_WIDTH - 86) * z, 6 * z, (_WIDTH - 6) * z, 28 * z), 5 * z, _FAILED)
            pen.text(((_WIDTH - 46) * z, 17 * z), failure, _PAINT, self._font, "mm")

    def _box(
        self, centre: complex, forward: complex, length: float, width: float, colour: str, corner: float = 0.0
    ) -> None:
        x, y = length / 2, width / 2
        half = [complex(x - corner, -y), complex(x, corner - y), complex(x, y - corner), complex(x - corner, y)]
        self._pen.polygon(_pixels(centre + sign * forward * point for sign in (1, -1) for point in half), colour)


def _turn(angle: float) -> complex:
    return complex(math.cos(angle), math.sin(angle))


def _pixels(points: Iterable[complex]) -> list[tuple[float, float]]:
    placed = (_CAR_AT + point.conjugate() * _PIXELS_PER_METRE for point in points)
    return [(point.real, point.imag) for point in placed]
