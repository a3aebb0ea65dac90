"""Plain Python, as models are written, compiled and differentiated. And what is left to Python, with its line."""

import abc
import functools
import inspect
import math
import os
import random
from dataclasses import dataclass
from enum import Enum
from math import sqrt
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from numpy import linalg
from scipy import interpolate, special

from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.episodes import Episodes
from dqn_core.control.plants.tape import Tape
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool
from dqn_core.errors import SimulatorError
from tests.support.plant_models import plant_spec, response

A = np.array([[0, 1.5], [-2, -0.5]])
ORDER = np.array([1, 0])
TABLE = {"at": [-1, 0, 0.5, 2], "values": np.array([3, 1, 2, -1])}
LIMITS = SimpleNamespace(low=-0.3, high=0.4)


@dataclass(frozen=True, slots=True)
class Valve:
    gain: float = 2.0

    @property
    def half(self):
        return self.gain / 2

    def flow(self, drop):
        return self.half * math.copysign(math.sqrt(abs(drop)), drop)


class Point(NamedTuple):
    a: float
    b: float

    def length(self):
        return math.hypot(self.a, self.b)


class Mode(Enum):
    HEAT = 1


VALVE, ORIGIN = Valve(), Point(0.1, 0.2)


def dead_zone(value, width=0.2):
    if value > width:
        return value - width
    elif value < -width:
        return value + width
    return 0


def side_of(value):
    return 1 if value > 0 else 0


def scaled_by(factor):
    return lambda value: factor * math.exp(value)


GROWTH, NARROW = scaled_by(0.5), functools.partial(dead_zone, width=0.1)


def filled_in(x, p):
    dx = np.zeros(2)
    dx[0] = x[1]
    dx[1:] += np.sin(x[:1])
    matrix = A.copy()
    matrix[1, 1] = x[0]
    return np.sum(matrix @ dx)


def written_into(x, p):
    x[0] = max(x[0], 0)
    x *= p["k"]
    x[x < -0.5] = -0.5
    return x[0] + x[1]


def imports_late(x, p):
    import math as m
    from math import cos

    return m.atan2(x[0], x[1]) + cos(x[0])


def covers_all_cases(x, p):
    if x[0] > 0 and not x[1] > 0.3:
        slope = 2
    elif x[0] <= 0 or x[1] > 0.3:
        slope = -1
    if abs(x[0]) > 50:
        raise ValueError(f"{x[0]:.1f} is too far")
    return slope * x[0]


def looped(x, p):
    total = 0
    for power, value in enumerate(x, 1):
        total += value**power if -0.5 < value < 0.5 else float(value) / 3
    return total


def writes_through_numpy(x, p):
    matrix, weights = np.zeros((2, 2)), np.array([-1.0, 2.0])
    np.fill_diagonal(matrix, 2)
    np.clip(weights, 0, 1, out=weights)
    return weights @ matrix @ x


class Part(abc.ABC):
    _GAIN = 3.0

    @abc.abstractmethod
    def flow(self, drop): ...


class Pipe(Part):
    @classmethod
    def flow(cls, drop):
        return cls._GAIN * drop


def is_open(value):
    if value > 1:
        return False
    return value > 0


ON_EACH = np.vectorize(GROWTH)

SMOOTH = [
    writes_through_numpy,
    lambda x, p: np.fmax(np.sqrt(x[0]), 0) + np.nan_to_num(np.sqrt(x))[1],
    lambda x, p: Pipe().flow(x[0]) + ON_EACH(x)[1] + (is_open(x[0]) & (x[1] > 0)) * x[0],
    lambda x, p: np.select([x[0] < 0, x[0] < 1], [x[1], x[0]], 2) + math.isclose(x[0], 1, abs_tol=0.3) * x[1],
    lambda x, p: x[0] - round(x[0]) + (x[1] - p.k * math.floor(x[1] / p.k + 0.5)),
    lambda x, p: x[0] - (x[0] + 0.35) // 0.7 * 0.7,
    filled_in,
    written_into,
    imports_late,
    covers_all_cases,
    looped,
    lambda x, p: sum(a * sqrt(2 * max(h, 0)) for a, h in zip((0.07, 0.05), x, strict=True)),
    lambda x, p: (math.sqrt(x[0]) if x[0] > 0 else 0) + (math.log(x[1], 3) if x[1] > 0.1 else 1),
    lambda x, p: x @ A @ x[ORDER] + np.dot(np.array([[1, x[0]], [0, 2.0]], dtype=float), x)[0],
    lambda x, p: np.clip(x[0], LIMITS.low, LIMITS.high) + np.clip(x, None, p.k / 9).sum() + min(x) + np.max(x),
    lambda x, p: np.interp(x[0], TABLE["at"], TABLE["values"]) + np.interp(x[1], [0, p.k], [x[0], 1], left=7),
    lambda x, p: linalg.solve([[x[0], 3], [2 + np.cos(x[1]), x[1]]], x)[1] + np.linalg.det(A + np.diag(x)),
    lambda x, p: np.linalg.norm(x) + (np.linalg.inv(A) @ x)[0] + np.cross([*x, 1], [1, 2, x[0]])[0],
    lambda x, p: VALVE.flow(x[0]) + Valve(p.k).flow(x[1]) + Point(*x).length() + ORIGIN.b * Mode.HEAT.value,
    lambda x, p: dead_zone(x[0]) + NARROW(x[1]) + GROWTH(x[0]) + np.polyval([1, 2, 3], x[0]),
    lambda x, p: np.where(x > 0, np.sqrt(np.maximum(x, 0)), x).mean() + np.sign(x[0]) * x[1] + (x[0] > 0) * x[0],
    lambda x, p: np.concatenate([np.tanh(x), [np.deg2rad(x[0])]]).prod() + special.expit(x[0]) + math.erf(x[1]),
    lambda x, p: (3 * x[0] + np.pi) % (2 * np.pi) + 9 * x[1] - math.tau * round(9 * x[1] / math.tau),
    lambda x, p: np.asarray(x, np.float64).astype(float)[0] / (np.finfo(float).eps + np.exp(x).item(1)),
    lambda x, p: sum(dead_zone(x[0] + n / 10) for n in range(-6, 6)) + x[side_of(x[0])],
    lambda x, p: abs(x[0]) ** 1.5 + p.k ** x[1] + 1 / (2 + x[0] ** 2) + math.asin(math.tanh(x[1]) / 2),
]
ROUNDED = [  # each has a mean slope of 1 in x[0]
    lambda x, p: round(x[0] / 0.01) * 0.01,
    lambda x, p: round(x[0], 2),
    lambda x, p: np.round(x, 1)[0],
    lambda x, p: math.floor(x[0] * 4096 / math.tau) * math.tau / 4096,
    lambda x, p: int(x[0] * 10) / 10,
    lambda x, p: x[0] // 0.25 * 0.25,
    lambda x, p: x[0] - x[0] % 0.25,
    lambda x, p: -(x[0] - 2 * (round(x[0] / 0.01) * 0.01)),
]


def every_idiom(t, x, u, p):
    return [idiom(x.copy(), p) for idiom in SMOOTH + ROUNDED]


def follow(t, x, u, p):
    return u


@pytest.fixture(scope="module")
def idioms():
    """A plant whose states after one step are its inputs, and whose outputs are the idioms of those."""
    names = [f"y{number}" for number in range(len(SMOOTH + ROUNDED))]
    plant = {"ode": f"{__name__}:follow", "output": f"{__name__}:every_idiom", "solver": "rk4", "compile": True}
    plant |= {"sample_time": 1, "duration": 1, "parameters": {"k": 2}, "states": ["a", "b"], "outputs": names}
    plant |= {"inputs": {name: {"min": -2, "max": 2} for name in "uv"}, "reward": {"weights": {"a": 1}}}
    batch = PlantBatch(plant_spec(plant=plant).env.plant)
    assert batch.obstacle is None
    return batch


POINTS = np.random.default_rng(0).uniform(-1.5, 1.5, (100, 2))


@np.errstate(invalid="ignore")
def in_python(points):
    class P(SimpleNamespace):
        __getitem__ = SimpleNamespace.__getattribute__

    return np.array([every_idiom(0, x, None, P(k=2.0)) for x in points], float)


def test_compiled_idioms_give_pythons_values(idioms):
    tape = Tape(idioms, len(POINTS), 1)  # it never falls back on Python
    tape.reset(0)
    assert tape.step(POINTS)[0] == pytest.approx(in_python(POINTS), rel=1e-9, abs=1e-12)


def test_their_derivatives_are_those_of_differences_and_pass_through_rounding(idioms):
    tape, count = Tape(idioms, len(POINTS), 1), len(SMOOTH + ROUNDED)
    differences = np.array([in_python(POINTS + h) - in_python(POINTS - h) for h in 1e-6 * np.eye(2)]).T / 2e-6
    differences[len(SMOOTH) :] = [1, 0]
    for number, expected in enumerate(differences):
        tape.reset(0)
        _, rewards, _, margins = tape.step(POINTS)
        found = tape.back(np.eye(count)[[number] * len(POINTS)], 0 * rewards, margins)
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-6), number


def test_the_root_of_zero_and_a_branch_that_is_not_taken_leave_gradients_finite(idioms):
    tape = Tape(idioms, 2, 1)
    tape.reset(0)
    observations, rewards, _, margins = tape.step(np.array([[0.0, 0.0], [-1.0, -1.0]]))
    assert np.isfinite(tape.back(np.ones_like(observations), rewards, margins)).all()


CALLS, MEMORY, BUFFER, LOG = 0, {"last": 0.0}, np.zeros(1), []
SPLINE = interpolate.CubicSpline([-9, 0, 9], [-9, 0, 9])


def counts(t, x, u, p):
    global CALLS
    CALLS += 1  # here
    return u - x


def remembers(t, x, u, p):
    MEMORY["last"] = x[0]  # here
    return u - x


def logs(t, x, u, p):
    LOG.append(float(t))  # here
    return u - x


def reuses_an_array(t, x, u, p):
    BUFFER[0] = u[0] - x[0]  # here
    return BUFFER


def writes_into_p(t, x, u, p):
    p.seen = x[0]  # here
    return u - x


def persists(t, x, u, p):
    if x[0] > 100:
        persists.tripped = True  # here
    return u - x * (1 + getattr(persists, "tripped", 0))


class Relay:
    is_on = False
    _rng = np.random.default_rng(0)


def latches(t, x, u, p):
    if x[0] > 100:
        Relay.is_on = True  # here
    return u - x * (1 + Relay.is_on)


def draws_in_a_class(t, x, u, p):
    return u - x + (Relay._rng.random() < 1e-12)  # here


@np.vectorize
def _kicked(value):
    return value + (random.random() < 1e-12)  # here


def draws_for_each(t, x, u, p):
    return u - _kicked(x)


def writes_a_file(t, x, u, p):
    with open(os.devnull, "w") as file:  # here
        file.write(str(t))
    return u - x


def takes_bits(t, x, u, p):
    return u - x * (1 + (int(x[0] / 100) & 2))  # here


def draws(t, x, u, p):
    return u - x + (random.random() < 1e-12)  # here


def draws_with_numpy(t, x, u, p):
    return u - x + 0 * np.random.randn()  # here


def uses_a_spline(t, x, u, p):
    return u - SPLINE(x)  # here


def iterates(t, x, u, p):
    level = x[0]
    while level > 100:  # here
        level -= 100
    return u - level


def indexes(t, x, u, p):
    return u - x * [1, 1][int(t > 1)]  # here


def catches(t, x, u, p):
    try:
        return u - math.sqrt(x[0]) ** 2
    except ValueError:  # here
        return u


def _helper(x):
    return np.linalg.lstsq([[1.0]], x)[0]  # here


def fails_in_a_helper(t, x, u, p):
    return u - _helper(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (counts, "keeps a value"),
        (remembers, "keeps a value"),
        (logs, "keeps a value"),
        (reuses_an_array, "writes into an array"),
        (writes_into_p, "keeps a value"),
        (persists, "keeps a value"),
        (latches, "keeps a value"),
        (draws_in_a_class, "uses Generator"),
        (draws_for_each, "uses Random.random"),
        (writes_a_file, "uses open"),
        (takes_bits, "the bits"),
        (draws, "uses Random.random"),
        (draws_with_numpy, "randn"),
        (uses_a_spline, "uses CubicSpline"),
        (iterates, "length of a loop"),
        (indexes, "an index"),
        (catches, "catches errors"),
        (fails_in_a_helper, "on symbols it fails with"),
    ],
)
def test_what_cannot_be_compiled_runs_in_python_and_its_line_is_named(function, cause):
    changes = {"ode": f"{__name__}:{function.__name__}", "compile": True}
    with EnvPool(EnvFactory(plant_spec(changes).env), [0]) as pool:
        (notice,) = pool.notices()
    helpers = {fails_in_a_helper: _helper, draws_for_each: _kicked.pyfunc}
    lines, first = inspect.getsourcelines(helpers.get(function, function))
    line = first + next(number for number, text in enumerate(lines) if "# here" in text)
    assert f"test_tracing.py, line {line} " in notice
    assert cause in notice
    assert response(changes)["y"][-1] == pytest.approx(1 - math.exp(-2), rel=1e-5)
    assert all(isinstance(value, float) for value in [*LOG, MEMORY["last"]])


def _in_the_table(value):
    if value > 0.5:
        raise ValueError(f"{value:.2f} is beyond the table")
    return value


def _valve(drop):
    return math.sqrt(drop)


def drops_a_nan(t, x, u, p):
    """Each way to be undefined beyond 0.5, in a `min` that would turn a NaN into 1."""
    if p.way == 0:
        flow = min(1, _in_the_table(x[0]))
    elif p.way == 1:
        flow = min(1, math.sqrt(0.5 - x[0]))
    elif p.way == 2:
        flow = min(1, _valve(0.5 - x[0]))
    else:
        flow = np.minimum(1, np.sqrt(0.5 - x[0]))
    return 2 * u - flow


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("way", "message"), [(0, "beyond the table"), (1, "domain"), (2, "domain"), (3, "is nan")])
def test_an_error_of_pythons_is_not_lost_in_a_min(way, message):
    changes = {"ode": f"{__name__}:drops_a_nan", "solver": "rk4", "compile": True, "parameters.way": way}
    batch = PlantBatch(plant_spec(changes).env.plant)
    assert batch.obstacle is None
    with pytest.raises((ValueError, SimulatorError), match=message):
        Episodes(batch, [0], strict=True).play(np.ones((20, 1, 1)))


def tells_symbols_from_numbers(t, x, u, p):
    return u - x * (1 if type(x[0]).__name__ == "float64" else 2)


def test_a_compiled_plant_that_differs_from_python_is_not_used():
    changes = {"ode": f"{__name__}:tells_symbols_from_numbers", "solver": "rk4", "compile": True}
    batch = PlantBatch(plant_spec(changes).env.plant)
    assert "other numbers than in Python" in batch.obstacle
    assert Episodes(batch, [0]).play(np.ones((20, 1, 1)))[-1, 0, 1] == pytest.approx(1 - math.exp(-2), rel=1e-5)
