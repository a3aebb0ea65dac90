"""Limits that a plant passes between two samples."""

import math

import numpy as np
import pytest
from scipy import signal

from tests.support.plant_models import response

RING = {  # one swing in each sample, between -1 and 1
    "sample_time": 1,
    "duration": 3,
    "states": {"x": 0, "v": math.tau},
    "inputs": {"u": {"min": -1, "max": 1}},
    "references": {"r": 2},
    "errors": {"e": {"reference": "r", "output": "x"}},
    "reward": {"weights": {"u": 1}},
}


def ring(t, x, u, p):
    return [x[1], -(math.tau**2) * x[0]]


def thrown(t, x, u, p):
    return [x[1], -2 * math.tau]


def is_high(signals, p):
    return signals.x > p.limit


@pytest.fixture(params=["lsoda", "rk4", "continuous", "discrete"])
def plant(request, tmp_path):
    if request.param in ("lsoda", "rk4"):
        return RING | {"ode": f"{__name__}:ring", "solver": request.param, "substeps": 50}
    a, b, period = np.array([[0, 1], [-(math.tau**2), 0]]), np.zeros((2, 1)), 0.05 * (request.param == "discrete")
    np.savez(tmp_path / "ring.npz", A=signal.cont2discrete((a, b, a, b), period)[0] if period else a, B=b, Ts=period)
    return RING | {"state_space": str(tmp_path / "ring.npz")}


@pytest.mark.parametrize(("limit", "rewards"), [(0.95, [-7]), (1.001, [0, 0, 0])])
def test_a_limit_is_checked_between_samples(plant, limit, rewards):
    for fail in (
        {"limits": {"x": {"max": "limit"}}},
        {"limits": {"e": {"max": 2 + limit}, "time": {"min": "-limit"}}},
        {"function": f"{__name__}:is_high"},
    ):
        found = response({"fail": fail | {"reward": -7}, "parameters.limit": limit}, 0, plant=plant)
        assert found["reward"].tolist() == rewards
        assert found["x"] == pytest.approx(0, abs=1e-3)


def test_a_peak_that_lsoda_could_pass_in_one_step():
    fail = {"limits": {"x": {"max": 0.98 * math.tau / 4}}, "reward": -7}
    assert response({"fail": fail}, 0, plant=RING | {"ode": f"{__name__}:thrown"})["reward"].tolist() == [-7]
