"""A compiled solver with error control, and its derivative.

Like LSODA, it begins each sample with an explicit method, and changes to an implicit one when the plant proves stiff.
They are Dormand and Prince's 5(4) pair, and the Rosenbrock method RODAS of order 4(3), from Hairer and Wanner, "Solving
Ordinary Differential Equations", volumes I and II. Both have the stages

    k[i] = M (f(t + times[i] h, x + Σ A[i, j] k[j]) + Σ C[i, j] k[j] / h + D[i] h ∂f/∂t)

where M is h for the first, and the inverse of I / (γ h) − ∂f/∂x for the second.
"""

import functools
import math
from typing import Any

import numpy as np
from numba import carray  # type: ignore[attr-defined]

from dqn_core.control.plants.kernels import (
    DXDT,
    MODEL,
    ORDER,
    POINT,
    PROGRAM_SIZE,
    RATES,
    RATES_BACK,
    SOLVER,
    TIME,
    WATCH,
    WIDTH,
    call,
    copy,
)
from dqn_core.control.plants.ode import MAX_SOLVER_STEPS
from dqn_core.control.plants.tracing.routines import inner, routine


def _padded(*rows: list[float]) -> np.ndarray:
    return np.array([np.pad(np.array(row, float), (0, 7 - len(row))) for row in rows])


_FIFTH_ORDER = [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84]
_LAST_POINT = [1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895]
_EXPLICIT_A = _padded(
    [],
    [1 / 5],
    [3 / 40, 9 / 40],
    [44 / 45, -56 / 15, 32 / 9],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
    _FIFTH_ORDER,
)
_IMPLICIT_A = _padded(
    [],
    [1.544],
    [0.9466785280815826, 0.2557011698983284],
    [3.314825187068521, 2.896124015972201, 0.9986419139977817],
    _LAST_POINT,
    [*_LAST_POINT, 1],
    [*_LAST_POINT, 1, 1],
)
_A = np.array([_EXPLICIT_A, _IMPLICIT_A])
"""By method. The point of the seventh stage is the step's result, and only the explicit method takes that stage."""
_C = _padded(
    [],
    [-5.6688],
    [-2.430093356833875, -0.2063599157091915],
    [-0.1073529058151375, -9.594562251023355, -20.47028614809616],
    [7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616],
    [8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136, -6.058818238834054],
)
_D = np.array([0.25, -0.1043, 0.1035, -0.0362, 0, 0])
_GAMMA = 0.25
_TIMES = _padded([0, 1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1], [0, 0.386, 0.21, 0.63, 1, 1])
_ERRORS = _padded([71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40], [0, 0, 0, 0, 0, 1])

_BULGE = np.array(
    [
        *(-12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072),
        *(701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423),
    ]
)
"""The weights of the fourth-order term of the explicit method's dense output."""

_DIFFERENCE = 1.5e-8
# A solver's work is rows of the state's size: x, the stages, their points, ∂f/∂t, a spare one, M and its inverse.
_X, _K, _POINTS, _RESULT, _DRIFT, _SPARE, _M = 0, 1, 8, 14, 15, 16, 17


@inner
def _floor(program: np.ndarray, state: int) -> float:
    """The size below which a state's error is absolute. Its inverse follows the rest of the program."""
    return float(1 / program[PROGRAM_SIZE + state])


@inner
def _rates(program: np.ndarray, row: np.ndarray, time: float, work: np.ndarray, point: int) -> None:
    row[program[POINT]] = time
    for n in range(program[ORDER]):
        row[program[MODEL] + n] = work[point, n]
    call(program, RATES, row, row)


@inner
def _linearize(program: np.ndarray, row: np.ndarray, time: float, h: float, work: np.ndarray) -> None:
    """Work out ∂f/∂t and M by differences, which see a rounded signal as the stages do."""
    order, rates = program[ORDER], program[DXDT]
    matrix, delay = _M + order, _DIFFERENCE * (abs(time) + h)
    _rates(program, row, time, work, _X)
    for n in range(order):
        work[_SPARE, n] = row[rates + n]
    _rates(program, row, time + delay, work, _X)
    for n in range(order):
        work[_DRIFT, n] = (row[rates + n] - work[_SPARE, n]) / delay
    for column in range(order):
        value = work[_X, column]
        distance = _DIFFERENCE * max(abs(value), _floor(program, column))
        work[_X, column] += distance
        _rates(program, row, time, work, _X)
        work[_X, column] = value
        for n in range(order):
            work[_M + n, column] = n == column
            work[matrix + n, column] = (n == column) / (_GAMMA * h) - (row[rates + n] - work[_SPARE, n]) / distance
    for at in range(order):  # Gauss-Jordan elimination
        best = at
        for n in range(at + 1, order):
            if abs(work[matrix + n, at]) > abs(work[matrix + best, at]):
                best = n
        pivot = work[matrix + best, at]
        for half in range(_M, matrix + 1, order):
            for column in range(order):
                value = work[half + best, column] / pivot
                work[half + best, column] = work[half + at, column]
                work[half + at, column] = value
        for n in range(order):
            factor = work[matrix + n, at]
            if n != at and factor:
                for column in range(order):
                    work[_M + n, column] -= factor * work[_M + at, column]
                    work[matrix + n, column] -= factor * work[matrix + at, column]


@inner
def _attempt(program: np.ndarray, row: np.ndarray, time: float, h: float, is_stiff: int, work: np.ndarray) -> float:
    """Try a step from x. Return its largest error, as a multiple of what the tolerance allows."""
    order, model, rates = program[ORDER], program[MODEL], program[DXDT]
    if is_stiff:
        _linearize(program, row, time, h, work)
    for stage in range(7):
        for n in range(order):
            value = work[_X, n]
            for earlier in range(stage):
                value += _A[is_stiff, stage, earlier] * work[_K + earlier, n]
            work[_POINTS + stage, n] = row[model + n] = value
        if is_stiff and stage == 6:
            break
        row[program[POINT]] = time + _TIMES[is_stiff, stage] * h
        call(program, RATES, row, row)
        for n in range(order):
            work[_K + stage, n] = h * row[rates + n]
        if is_stiff:
            for n in range(order):
                value = row[rates + n] + _D[stage] * h * work[_DRIFT, n]
                for earlier in range(stage):
                    value += _C[stage, earlier] / h * work[_K + earlier, n]
                work[_SPARE, n] = value
            for n in range(order):
                value = 0.0
                for column in range(order):
                    value += work[_M + n, column] * work[_SPARE, column]
                work[_K + stage, n] = value
    largest = 0.0
    for n in range(order):
        value = 0.0
        for stage in range(7 - is_stiff):
            value += _ERRORS[is_stiff, stage] * work[_K + stage, n]
        value = abs(value) / (_floor(program, n) + max(abs(work[_X, n]), abs(work[_RESULT, n])))
        largest = max(largest, value) if value < math.inf else math.inf
    return float(largest / row[program[SOLVER] + 2])


@inner
def _watch_within(program: np.ndarray, row: np.ndarray, time: float, h: float, work: np.ndarray) -> None:
    """Look for a failure at even points within an explicit step, by its dense output."""
    order, model = program[ORDER], program[MODEL]
    parts = math.ceil(h / row[program[SOLVER] + 1] - 1e-6)
    for n in range(order):
        work[_SPARE, n] = 0.0
        for stage in range(7):
            work[_SPARE, n] += _BULGE[stage] * work[_K + stage, n]
    for part in range(1, parts):
        share = part / parts
        for n in range(order):
            rise = work[_RESULT, n] - work[_X, n]
            lead = work[_K, n] - rise
            bend = lead + share * (rise - work[_K + 6, n] - lead + (1 - share) * work[_SPARE, n])
            row[model + n] = work[_X, n] + share * (rise + (1 - share) * bend)
        row[program[POINT]] = time + share * h
        call(program, WATCH, row, row)
    for n in range(order):
        row[model + n] = work[_RESULT, n]


@inner
def _solve(program: np.ndarray, row: np.ndarray, work: np.ndarray, steps: np.ndarray) -> int:
    """Solve a sample, and return its number of steps. `steps` gets the time, length, method and x of those that fit.

    Without room in `steps`, it looks for a failure on the way. A sample that cannot be solved leaves NaN.
    """
    order, model, solver = program[ORDER], program[MODEL], program[SOLVER]
    h, longest, seconds = row[solver], row[solver + 1], row[solver + 3]
    done, count, is_stiff, watches = 0.0, 0, 0, program[WATCH] and not len(steps)
    for n in range(order):
        work[_X, n] = row[model + n]
    for attempt in range(MAX_SOLVER_STEPS):
        time, wanted = row[program[TIME]] + done, min(h, longest) if is_stiff else h
        is_last = done + 1.001 * wanted >= seconds
        h = seconds - done if is_last else wanted
        error = _attempt(program, row, time, h, is_stiff, work)
        factor = min(max(0.9 * error ** (-0.25 if is_stiff else -0.2), 0.1), 6.0)
        if error <= 1:
            if count < len(steps):
                steps[count, 0], steps[count, 1], steps[count, 2] = time, h, is_stiff
                copy(work[_X], steps[count], 3)
            if not count:  # the next sample begins with a jump of its inputs too
                row[solver] = h * factor
            if watches and not is_stiff:
                _watch_within(program, row, time, h, work)
            done, count = done + h, count + 1
            if is_last:
                return count
            rise = run = 0.0  # the last two stages are at one time, so they show the fastest mode
            for n in range(order):
                rise += abs(work[_K + 6, n] - work[_K + 5, n])
                run += abs(work[_POINTS + 6, n] - work[_POINTS + 5, n])
                work[_X, n] = work[_RESULT, n]
            if (rise > run and h < min((seconds - done) / 20, longest)) or 4 * attempt > MAX_SOLVER_STEPS:
                is_stiff = 1
            if watches:
                row[program[POINT]] = time + h
                call(program, WATCH, row, row)
        h *= factor
        if h < 1e-30 * seconds:
            break
    row[model] = math.nan
    return 0


def _forward(row_data: Any, gradient_data: Any, program_data: Any) -> None:
    program = carray(program_data, PROGRAM_SIZE + program_data[ORDER])
    work = np.zeros((_M + 2 * program[ORDER], program[ORDER]))
    _solve(program, carray(row_data, program[WIDTH]), work, work[:0])


def _backward(row_data: Any, gradient_data: Any, program_data: Any) -> None:
    """Solve the sample again, and go back through its steps, whose lengths and M count as constants."""
    program = carray(program_data, PROGRAM_SIZE + program_data[ORDER])
    order, model, rates = program[ORDER], program[MODEL], program[DXDT]
    held, gradient = carray(row_data, program[WIDTH]), carray(gradient_data, program[WIDTH])
    row, work = np.empty(len(held)), np.zeros((_M + 2 * order + _POINTS, order))
    by = work[_M + 2 * order :]
    steps, count = work[:0], 16
    while count > len(steps):
        steps = np.empty((count, 3 + order))
        copy(held, row, 0)
        count = _solve(program, row, work, steps)
    for n in range(order):
        by[_X, n] = gradient[model + n]
    for number in range(count - 1, -1, -1):
        time, h, is_stiff = steps[number, 0], steps[number, 1], int(steps[number, 2])
        for n in range(order):
            work[_X, n] = steps[number, 3 + n]
            for stage in range(6):
                by[_K + stage, n] = _A[is_stiff, 6, stage] * by[_X, n]
        if number < count - 1:  # the last step's stages are still there
            _attempt(program, row, time, h, is_stiff, work)
        for stage in range(5, -1, -1):
            for n in range(order):
                value = h * by[_K + stage, n]
                if is_stiff:
                    value = 0.0
                    for column in range(order):
                        value += work[_M + column, n] * by[_K + stage, column]
                    for earlier in range(stage):
                        by[_K + earlier, n] += _C[stage, earlier] / h * value
                gradient[rates + n], gradient[model + n], row[model + n] = value, 0.0, work[_POINTS + stage, n]
            row[program[POINT]] = time + _TIMES[is_stiff, stage] * h
            call(program, RATES_BACK, row, gradient)
            for n in range(order):
                by[_X, n] += gradient[model + n]
                for earlier in range(stage):
                    by[_K + earlier, n] += _A[is_stiff, stage, earlier] * gradient[model + n]
    copy(by[_X], gradient, model)


@functools.cache
def solver_routine(*, backward: bool) -> Any:
    """The solver or its derivative, compiled or loaded from Numba's cache."""
    return routine(_backward if backward else _forward)
