"""Step-response figures, against closed forms and against the example in MATLAB's manual."""

import math

import numpy as np
import pytest
from scipy import signal

from dqn_core.control.trials import figures
from dqn_core.control.trials.scenario import Player
from dqn_core.control.trials.step_response import final_error, measured_part, step_responses, stepinfo
from dqn_core.envs.factory import EnvFactory
from dqn_core.spec.simulation import StepResponse
from dqn_core.spec.task_arguments import STEP_FIGURES, Simulate
from tests.support.loops import second_order
from tests.support.plant_models import plant_spec

TIME = np.linspace(0, 20, 4001)


def lag(start, size):
    """The response of 1 / (0.5 s + 1)."""
    return size * (1 - np.exp(-np.maximum(TIME - start, 0) / 0.5))


def steps_of(y, reference, **keys):
    options = StepResponse(signal="y", reference="r", **keys)
    return step_responses(*measured_part({"time": TIME, "y": y, "r": reference + 0 * TIME}, options), options)


@pytest.mark.parametrize(("start", "level", "size"), [(0, 0, 1), (0, 0, -3), (2, 0, 1), (2, 50, 10), (2, 50, -60)])
def test_a_first_order_response(start, level, size):
    (found,) = steps_of(level + lag(start, size), level + size * (start <= TIME))
    assert (found.time, found.initial, found.final) == (start, level, level + size)
    assert found.rise_time == pytest.approx(0.5 * math.log(9), abs=1e-4)
    assert found.settling_time == found.transient_time == pytest.approx(0.5 * math.log(50), abs=1e-4)
    assert (found.overshoot, found.undershoot, found.steady_state_error) == pytest.approx((0, 0, 0), abs=1e-9)


@pytest.mark.parametrize(("level", "size"), [(0, 1), (7, -2)])
@pytest.mark.parametrize("damping", [0.2, 0.5, 0.8])
def test_a_second_order_response(damping, level, size):
    found, root = stepinfo(TIME, level + size * second_order(TIME, damping, 2), level + size), math.sqrt(1 - damping**2)
    overshoot = math.exp(-math.pi * damping / root)
    assert found.overshoot == pytest.approx(100 * overshoot, abs=1e-3)
    assert found.peak == pytest.approx(abs(size) * (1 + overshoot), abs=1e-4)
    assert found.peak_time == pytest.approx(math.pi / (2 * root), abs=0.005)
    assert abs(second_order(found.settling_time, damping, 2) - 1) == pytest.approx(0.02, abs=1e-5)
    assert np.abs(second_order(TIME[found.settling_time < TIME], damping, 2) - 1).max() <= 0.02


def test_the_example_in_the_manual_of_stepinfo():
    time, y = signal.step(([1, 5, 5], [1, 1.65, 5, 6.5, 2]), T=np.linspace(0, 100, 10_001))
    found = stepinfo(time, y, 2.5)._asdict()
    published = {"rise_time": 3.8456, "settling_time": 27.9762, "transient_time": 27.9762}
    published |= {"settling_min": 2.0689, "settling_max": 2.6873, "overshoot": 7.4915, "undershoot": 0, "peak": 2.6873}
    assert {key: found[key] for key in published} == pytest.approx(published, rel=3e-3)
    assert found["peak_time"] == pytest.approx(8.0530, abs=0.05)  # MATLAB samples its response more coarsely


def test_a_response_that_starts_the_wrong_way():
    found = stepinfo(TIME, 1 - (1 + 4 * TIME) * np.exp(-TIME), 1)  # (1 - 3 s) / (s + 1)², lowest at t = 0.75
    assert found.undershoot == pytest.approx(100 * (4 * math.exp(-0.75) - 1))
    assert found.transient_time < found.settling_time


def test_each_of_several_steps_is_measured_by_itself_and_a_window_picks_some():
    y, reference = lag(0, 1) + lag(8, -3) + 0.5 * (TIME > 18), 1 - 3 * (TIME >= 8)
    first, second = steps_of(y, reference)
    assert (first.time, first.final, second.time, second.final) == (0, 1, 8, -2)
    assert (first.settling_time, second.settling_time) == (pytest.approx(0.5 * math.log(50), abs=1e-4), None)
    (only,) = steps_of(y, reference, start=7, end=18)
    assert (only.time, only.settling_time) == pytest.approx((8, 0.5 * math.log(50)), abs=1e-4)


def test_a_scattered_initial_state_a_sine_and_a_ramp():
    assert [step.time for step in steps_of(lag(2, 1) + 0.03 * np.exp(-TIME), TIME >= 2)] == [2]
    assert steps_of(np.sin(TIME - 1), np.sin(TIME)) == steps_of(0 * TIME, 0) == []
    (ramp,) = steps_of(np.clip(TIME - 3, 0, 4), np.clip(TIME - 2, 0, 4))
    assert (ramp.final, ramp.rise_time) == pytest.approx((4, 3.2))


@pytest.mark.parametrize(
    ("y", "rises"),
    [
        (lag(0, 0.5), False),
        (0 * TIME, False),
        (lag(0, 0.95), True),
        (1 - np.cos(TIME * math.pi * 4.5 / 20), True),  # it ends right on the reference
        (np.where(TIME < 5, lag(0, 1), np.nan), False),
    ],
)
def test_a_response_that_never_settles_has_no_settling_time_and_neither_has_the_worst(y, rises):
    (bad,), good = steps_of(y, 1), steps_of(lag(0, 1), 1)
    assert bad.settling_time is None
    assert (bad.rise_time is not None) == rises
    parts = [episode(good), episode([bad]), episode(good)]
    assert figures.combine(parts)["settling_time_max"] is None
    assert episode([*good, bad])["settling_time_max"] is None


@pytest.mark.parametrize("y", [0 * TIME, lag(0, 0.5), lag(0, 0.89), lag(0, -1), 1e-9 * np.sin(TIME)])
def test_a_response_that_never_rises_has_only_an_error_and_so_has_the_worst(y):
    (bad,), good = steps_of(y, 1), steps_of(lag(0, 1), 1)
    scenarios = [figures.combine([episode(good), episode([bad]), episode(good)]), episode(good)]
    for found in (figures.combine(scenarios), episode([*good, bad])):
        assert [key for key in STEP_FIGURES if found[key] is not None] == ["steady_state_error_max"]
        assert found["steady_state_error_max"] == pytest.approx(1 - y[-1])


def test_a_response_that_settles_has_an_overshoot_whatever_the_rise_limits():
    (found,) = steps_of(lag(0, 0.99), 1, rise_limits=(0, 1))
    assert (found.rise_time, found.overshoot) == (None, 0)


@pytest.mark.parametrize("hertz", [0.05, 0.1, 0.33, 1, 10])
@pytest.mark.parametrize("phase", [0, 0.15, 2])
def test_errors_under_a_sine_do_not_cancel(hertz, phase):
    reference = np.sin(math.tau * hertz * TIME + phase)
    assert final_error(0 * TIME, reference) == pytest.approx(2 / math.pi, rel=0.02)
    assert final_error(reference - np.exp(-2 * TIME), reference) < 1e-6


@pytest.mark.parametrize(("level", "phase"), [(0, 0.15), (0, 1.5), (3, 0.15)])
def test_the_error_under_a_swinging_disturbance_is_that_of_a_whole_period(level, phase):
    waves = {"references.r.step": {"time": 1, "size": level}}
    waves["disturbances.d.sine"] = {"amplitude": 0.5, "frequency": 0.25, "phase": phase}
    spec = plant_spec({"duration": 12, "parameters.tau": 0.01} | waves).env
    options = Simulate(step_response={"signal": "y", "reference": "r"})
    with (factory := EnvFactory(spec))() as env:
        player = Player(env, "lag", spec, factory.spaces(), options)
        found = player.play(lambda: lambda reading: [reading.measured["r"] / 2], 0, 120).figures
    assert found["steady_state_error_max"] == pytest.approx(2 / math.pi, rel=0.02)


def test_the_errors_of_a_limit_cycle_do_not_cancel():
    (found,) = steps_of(1 - np.cos(math.tau * TIME), 1)
    assert found.steady_state_error == pytest.approx(2 / math.pi, rel=0.01)


def episode(steps, total=0.0, terminated=False):
    return figures.episode_figures(total, 10, terminated) | figures.step_figures(steps)


def test_an_episode_without_a_step_counts_only_if_it_was_terminated():
    good = episode(steps_of(lag(0, 1), 1))
    assert figures.combine([episode([]), good])["settling_time_max"] == good["settling_time_max"]
    assert figures.combine([episode([], terminated=True), good])["settling_time_max"] is None
    assert figures.combine([episode([])])["overshoot_max"] is None


def test_returns_combine_as_if_all_episodes_were_one_list():
    returns = [1.0, -4.0, 9.0, 2.5, 3.0]
    each = [episode([], total) for total in returns]
    found = figures.combine([figures.combine(each[:1]), figures.combine(each[1:])])
    assert [found[f"return_{key}"] for key in ("mean", "std", "min", "max")] == pytest.approx(
        [np.mean(returns), np.std(returns), -4, 9]
    )
