"""A plant's derivatives by finite differences, also where it rounds a signal, as an encoder or a PWM does."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dqn_core.control.plants.model import Matrices
from dqn_core.control.plants.tracing.symbols import TURNS
from dqn_core.errors import InputError
from dqn_core.spec.plant import Plant

_WIDER = (3 + math.sqrt(5)) / 2  # irrational, so that two differences over a staircase do not agree by chance
_NEAREST = 1e-4  # as a part of the step: a jump that is nearer than this is at the operating point
_FARTHEST = 1000.0  # as a multiple of a variable's size: how far to look for the next count of a coarse sensor

Line = Callable[[float], float]
"""One result of a function, by the distance of one variable from the operating point."""


class _Jump(NamedTuple):
    distance: float
    """The distance from the operating point to just past the jump."""
    rise: float


class _Stairs(NamedTuple):
    slope: float
    width: float
    may_be_wrap: bool
    """Coarse stairs that run against a smooth term look just like a sawtooth."""


def slopes(
    function: Callable[[np.ndarray, np.ndarray], np.ndarray], x: np.ndarray, u: np.ndarray, plant: Plant, step: float
) -> Matrices:
    """The derivatives of `function(x, u)`, which returns a value for each state and then the outputs.

    They are central differences of relative size `step`, by the states and the inputs but not the disturbances. A
    result that moves in stairs, alone or on top of a smooth term, gets their mean slope.
    """
    point, order = np.concatenate([x, u]), len(x)
    results = [*(f"the change of '{name}'" for name in plant.states), *(f"the output '{n}'" for n in plant.sensors)]
    variables = [*plant.states, *plant.inputs]
    sizes = np.maximum(np.abs(point), 1)[: len(variables)]

    @functools.cache
    def moved(column: int, distance: float) -> np.ndarray:
        return function(*np.split(point + distance * (np.arange(len(point)) == column), [order]))

    def value(row: int, column: int, distance: float) -> float:
        try:
            with np.errstate(all="ignore"):
                return float(moved(column, distance)[row])
        except Exception:  # a plant need not be defined far from the point
            return math.nan

    def refusal(row: int, cause: str) -> InputError:
        return InputError(f"'{plant.name}' cannot be linearised: {results[row]} {cause}.")

    found = np.transpose([(moved(n, h) - moved(n, -h)) / (2 * h) for n, h in enumerate(step * sizes)])
    is_level = [not row.any() for row in found]
    switches = np.zeros(found.shape, bool)
    for row, column in np.argwhere(np.isfinite(found)).tolist():
        f, size, name = functools.partial(value, row, column), float(sizes[column]), variables[column]
        h, reach = step * size, size * (_FARTHEST if is_level[row] or max(row, column) >= order else 1)
        near, wide = f(h) - f(-h), f(_WIDER * h) - f(-_WIDER * h)
        is_smooth = math.isclose(near * _WIDER, wide, rel_tol=1e-4)
        smooth = found[row, column] if is_smooth else (f(2 * _WIDER * h) - f(_WIDER * h)) / (_WIDER * h)
        sides = [_jumps(f, sign * h * (_WIDER if is_smooth else _NEAREST), reach) for sign in (1, -1)]
        stairs = [each for jumps in sides if (each := _stairs(f, jumps, smooth, size))]
        # Beside a smooth term, two jumps are more likely two switches, as of a heater with two stages.
        if stairs and (not smooth or sum(map(len, sides)) > 2):
            if any(each.may_be_wrap for each in stairs):
                doubt = f"every {stairs[0].width:.3g}, which could be rounding or a wrap"
                raise refusal(row, f"follows '{name}' but jumps back {doubt}. Smooth those jumps in the model")
            found[row, column] = np.mean([each.slope for each in stairs])
        elif abs(near) > max(0.9 * abs(wide), step * max(abs(f(0)), 1)):
            remedy = "Set env.plant.operating_point away from that"
            raise refusal(row, f"jumps with '{name}' at {point[column]:g}. {remedy}")
        else:
            switches[row, column] = any(sides)
    for row, column in np.argwhere(switches):
        if (row >= order and not found[row].any()) or (column >= order and not found[:, column].any()):
            raise refusal(row, f"only switches with '{variables[column]}', and has no slope")
    return Matrices(found[:order, :order], found[:order, order:], found[order:, :order], found[order:, order:])


def _stairs(f: Line, jumps: list[_Jump], smooth: float, size: float) -> _Stairs | None:
    """The stairs that the first two jumps on one side show. `smooth` is the line's slope without its jumps.

    Unlike jumps, as where an absolute encoder completes its turn, are no stairs. Nor are those of a variable that
    wraps: they are a turn apart, or take back all that it has risen.
    """
    if len(jumps) < 2:
        return None
    first, second = jumps[:2]
    run, rise = second.distance - first.distance, (first.rise + second.rise) / 2
    if abs(first.distance) >= 2.5 * abs(run) or abs(first.rise - second.rise) >= abs(rise):
        return None
    if abs(run) < size / 100:  # fine stairs blur `smooth`, and their secant is too short to bend
        smooth = (f(second.distance) - f(first.distance) - rise) / run
    ratio, is_coarse = smooth * run / rise, abs(run) > 0.1
    is_turn = any(math.isclose(abs(run), turn, rel_tol=1e-4) for turn in TURNS)
    if (is_turn and abs(ratio) > 1e-3) or (is_coarse and abs(ratio + 1) < 1e-3):
        return None
    return _Stairs(smooth + rise / run, abs(run), is_coarse and -100 < ratio < -1e-3)


def _jumps(f: Line, first_step: float, reach: float) -> list[_Jump]:
    """The first three jumps of a line on one side, searched for in intervals that double in length."""
    found: list[_Jump] = []
    start, step = 0.0, first_step
    while len(found) < 3 and abs(step) < reach * (3 if found else 1) and math.isfinite(f(start + 2 * step)):
        if jump := _jump_between(f, start + step, start + 2 * step):
            found.append(jump)
        start, step = (jump.distance, first_step) if jump else (start, 2 * step)
    return found


def _jump_between(f: Line, start: float, end: float) -> _Jump | None:
    """Bisect towards the largest second difference, which fades on a curve, grows at a pole, and stays at a jump."""

    def bend(ends: tuple[float, float]) -> float:
        return abs(f(ends[0]) - 2 * f(sum(ends) / 2) + f(ends[1]))

    scale = abs(f(end) - f(start)) + bend((start, end))
    for _ in range(24):
        if not 1e-4 * scale + 1e-12 * abs(f(start)) < bend((start, end)) < 100 * scale:
            return None
        middle = (start + end) / 2
        start, end = max((start, middle), ((start + middle) / 2, (middle + end) / 2), (middle, end), key=bend)
    return _Jump(end, f(end) - f(start))
