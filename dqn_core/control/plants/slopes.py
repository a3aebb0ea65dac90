"""A plant's derivatives by finite differences, also where it rounds a signal, as an encoder or a PWM does."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dqn_core.control.plants.model import Matrices
from dqn_core.errors import InputError
from dqn_core.spec.plant import Plant

_WIDER = (3 + math.sqrt(5)) / 2  # irrational, so that two differences over a staircase do not agree by chance
_NEAREST = 1e-4  # as a part of the step: nothing nearer to the point is told from the point
_FARTHEST = 1000.0  # as a multiple of a variable's size: how far to look for the next count of a coarse sensor

Line = Callable[[float], float]
"""One result of a function, by the distance of one variable from the point."""


class _Edge(NamedTuple):
    """Where a line leaves a level: between the distances `before` and `after`."""

    before: float
    after: float


def slopes(
    function: Callable[[np.ndarray, np.ndarray], np.ndarray], x: np.ndarray, u: np.ndarray, plant: Plant, step: float
) -> Matrices:
    """The derivatives of `function(x, u)`, which returns a value for each state and then the outputs.

    They are central differences of relative size `step`, by the states and the inputs but not the disturbances.
    """
    point, order = np.concatenate([x, u]), len(x)
    results = [*(f"the change of '{name}'" for name in plant.states), *(f"the output '{n}'" for n in plant.sensors)]
    variables = [*plant.states, *plant.inputs]
    sizes = np.maximum(np.abs(point), 1)[: len(variables)]

    @functools.cache
    def moved(column: int, distance: float) -> np.ndarray:
        return function(*np.split(point + distance * (np.arange(len(point)) == column), [order]))

    def line(row: int, column: int) -> Line:
        def value(distance: float) -> float:
            try:
                with np.errstate(all="ignore"):
                    return float(moved(column, distance)[row])
            except Exception:  # a plant need not be defined far from the point
                return math.nan

        return value

    found = np.transpose([(moved(n, h) - moved(n, -h)) / (2 * h) for n, h in enumerate(step * sizes)])
    is_still = [not row.any() for row in found]
    switches = np.zeros(found.shape, bool)
    for (row, column), slope in np.ndenumerate(found):
        f, size = line(row, column), sizes[column]
        h, reach = step * size, size * (_FARTHEST if is_still[row] or max(row, column) >= order else 1)
        near, wide = 2 * h * slope, f(_WIDER * h) - f(-_WIDER * h)
        if not math.isfinite(slope) or (slope and math.isclose(near * _WIDER, wide, rel_tol=1e-4)):
            continue
        stairs, switches[row, column] = _staircase(f, _NEAREST * h, reach)
        if stairs is not None:
            found[row, column] = stairs
        elif abs(near) > max(0.9 * abs(wide), step * max(abs(f(0)), 1)):
            raise InputError(
                f"'{plant.name}' cannot be linearised: {results[row]} jumps with '{variables[column]}' at "
                f"{point[column]:g}. Set env.plant.operating_point away from that."
            )
    for row, column in np.argwhere(switches):
        if (row >= order and not found[row].any()) or (column >= order and not found[:, column].any()):
            raise InputError(
                f"'{plant.name}' cannot be linearised: {results[row]} only switches with '{variables[column]}', "
                "and has no slope."
            )
    return Matrices(found[:order, :order], found[:order, order:], found[order:, :order], found[order:, order:])


def _staircase(f: Line, nearest: float, reach: float) -> tuple[float | None, bool]:
    """The slope of a line that moves in stairs around 0, or else None; and whether it jumps without one.

    Each side's slope is that from the middle of its first riser to the middle of its second. Unlike risers, as where
    an absolute encoder completes its turn, give none.
    """
    sides, jumps = [], False
    for sign in (1, -1):
        first = _next_edge(f, 0.0, sign * nearest, reach)
        second = first and _next_edge(f, first.after, sign * nearest, 3 * reach)
        if not first or (second and abs(second.before - first.after) < nearest):
            continue  # it is level, or it moves smoothly from there
        jumps = True
        if second and abs(first.after) < 2.5 * abs(second.after - first.after):
            rises = [f(edge.after) - f(edge.before) for edge in (first, second)]
            if abs(rises[0] - rises[1]) < abs(sum(rises)) / 2:
                sides.append(sum(rises) / 2 / (second.after - first.after))
    return (float(np.mean(sides)), False) if sides else (None, jumps)


def _next_edge(f: Line, start: float, first_step: float, reach: float) -> _Edge | None:
    level, inside, outside = f(start), 0.0, first_step
    while (value := f(start + outside)) == level:
        if abs(outside) >= reach:
            return None
        inside, outside = outside, outside * 10
    if not math.isfinite(value):
        return None
    for _ in range(24):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if f(start + middle) == level else (inside, middle)
    return _Edge(start + inside, start + outside)
