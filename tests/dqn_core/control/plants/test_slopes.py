"""Linearising plants that round, switch or jump."""

import math

import numpy as np
import pytest

from dqn_core.control.plants.slopes import slopes
from dqn_core.errors import InputError
from tests.support.plant_models import HERE, make, plant_spec


def slope_of(output, at=0.0, step=1e-6):
    plant = plant_spec({"output": f"{HERE}:squared", "outputs": ["seen"]}).env.plant
    return slopes(lambda x, u: np.array([u[0] - x[0], output(x[0])]), np.array([at]), np.zeros(1), plant, step).C.item()


@pytest.mark.parametrize("rounded", [round, math.floor, math.ceil, int])
@pytest.mark.parametrize("count", [1e-9, 3e-7, 1e-6, 1e-4, 0.001534, 0.5, 25])
def test_a_rounded_output_has_the_slope_of_the_plant(rounded, count):
    for at, step in [(0, 1e-6), (0, 1e-4), (0.123, 1e-6), (-160, 1e-4)]:
        assert slope_of(lambda x: count * rounded(-3 * x / count), at, step) == pytest.approx(-3, rel=2e-3)


@pytest.mark.parametrize(
    ("output", "at", "slope"),
    [
        (lambda x: round(math.sin(x), 3), 1, math.cos(1)),
        (lambda x: round(math.sqrt(x), 3), 0.25, 1),  # not defined far from the point
        (lambda x: round(max(x, 0), 2), 0, 1),  # a converter at the end of its range
        (lambda x: float(np.float32(7 * x)), 100, 7),
        (lambda x: round(math.cos(x), 3), 0, 0),
        (lambda x: x**3, 0, 0),
        (lambda x: min(x, 1), 2, 0),
        (lambda x: max(abs(x) - 0.1, 0), 0, 0),
        (lambda x: x % math.tau, 1, 1),
        (lambda x: 5, 0, 0),
    ],
)
def test_other_outputs_have_their_own_slope(output, at, slope):
    assert slope_of(output, at) == pytest.approx(slope, rel=5e-3, abs=1e-6)


def test_an_output_or_a_change_without_a_slope_is_named():
    with pytest.raises(InputError, match="the output 'seen' only switches with 'y'"):
        slope_of(lambda x: float(x > 3))
    with pytest.raises(InputError, match="the output 'seen' jumps with 'y' at 0"):
        slope_of(lambda x: x % math.tau)
    with make({"ode": f"{HERE}:dry_friction"}) as env, pytest.raises(InputError, match="the change of 'y' jumps"):
        env.unwrapped.linearize()
    with make({"ode": f"{HERE}:dry_friction", "operating_point.y": 0.5}) as env:
        assert np.ravel(env.unwrapped.linearize()) == pytest.approx([1, 0.1, 1, 0])


def pulse_width(t, x, u, p):
    return [round(u[0] * 16) / 16 - x[0] + np.sign(u[1])]


def test_a_rounded_input_has_a_slope_too_and_a_disturbance_needs_none():
    with make({"ode": f"{__name__}:pulse_width", "disturbances.d": 0}) as env:
        assert np.ravel(env.unwrapped.linearize()) == pytest.approx([math.exp(-0.1), 1 - math.exp(-0.1), 1, 0])


@pytest.mark.parametrize("rounded", [round, math.floor])
@pytest.mark.parametrize("at", [0, 0.007, 6.28])
def test_the_turn_of_an_absolute_encoder_is_no_stair(rounded, at):
    count = math.tau / 1024
    assert slope_of(lambda x: count * (rounded(x / count) % 1024), at) == pytest.approx(1, rel=1e-3)


def test_a_coarse_count_has_its_slope_beside_a_smooth_term():
    plant = plant_spec({"output": f"{HERE}:squared", "outputs": ["seen"]}).env.plant
    found = slopes(lambda x, u: np.array([-x[0], 50 * round(x[0] / 50) + u[0]]), np.zeros(1), np.zeros(1), plant, 1e-6)
    assert (found.C.item(), found.D.item()) == pytest.approx((1, 1), rel=1e-3)


@pytest.mark.parametrize("rounded", [round, math.floor])
@pytest.mark.parametrize("count", [1e-9, 3e-7, 1e-6, 4e-6, 1e-4, 0.001534, 0.5, 1, 25])
def test_a_state_that_enters_both_rounded_and_smoothly_has_both_slopes(rounded, count):
    for at, step in [(0, 1e-6), (0, 1e-4), (0.123, 1e-6), (-160, 1e-4)]:
        assert slope_of(lambda x: count * rounded(x / count) + 0.1 * x, at, step) == pytest.approx(1.1, rel=2e-3)


@pytest.mark.parametrize(
    ("output", "at", "slope"),
    [
        (lambda x: round(x) + math.sin(x), 0, 2),
        (lambda x: round(x, 3) + math.sin(x), 1, 1 + math.cos(1)),
        (lambda x: round(x, 2) - 3 * x, 0, -2),
        (lambda x: x % math.tau - 5 * x, 1, -4),  # an angle that wraps is not rounded
        (lambda x: x % 2.5, 1, 1),
        (lambda x: x + (x > 1) + (x > 2), 0, 1),  # nor are two switches
        (math.tan, 0.3, 1 / math.cos(0.3) ** 2),
        (lambda x: math.sin(40 * x), 0, 40),
    ],
)
def test_stairs_on_a_curve_are_told_from_other_jumps(output, at, slope):
    assert slope_of(output, at) == pytest.approx(slope, rel=1e-3)


def test_an_output_that_may_be_rounded_or_may_wrap_is_named():
    with pytest.raises(InputError, match="the output 'seen' follows 'y' but jumps back every 1,"):
        slope_of(lambda x: x - 0.3 * round(x))
