"""The built-in PID and LQR."""

from contextlib import closing

import numpy as np
import pytest

from dqn_core.control.trials.pid import pid_controller
from dqn_core.control.trials.scenario import Player
from dqn_core.envs.factory import EnvFactory
from dqn_core.errors import InputError
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.loop import Loop
from dqn_core.spec.task_arguments import Simulate
from tests.support.loops import LOOPS

MOTOR = {
    "ode": f"{LOOPS}:motor",
    "sample_time": 0.01,
    "duration": 4,
    "solver": "rk4",
    "parameters": {"torque": 0},
    "states": ["angle", "speed", "current"],
    "inputs": {"volts": {"min": -12, "max": 12}},
    "references": {"target": 1},
    "disturbances": {"load": "torque"},
    "errors": {"error": {"reference": "target", "output": "angle"}},
    "reward": {"weights": {"error": 1, "volts": 0.01}},
}


def angle_loop(volts, **gains):
    plant = EnvSpec.model_validate({"plant": MOTOR | {"sample_time": 0.1, "inputs": {"volts": volts}}}).plant
    controller = pid_controller(plant, [Loop("volts", "angle", "target", **gains)])
    return lambda target, angle: controller.step([angle, 0, 0, target]).item()


def test_the_three_terms_of_a_pid():
    loop = angle_loop({"min": -999, "max": 999}, kp=2, ki=10, kd=3, tf=0.2)
    assert loop(5, 1) == 2 * 4
    assert loop(5, 2) == pytest.approx(2 * 3 + 10 * 0.4 - 3 / 0.3)
    assert loop(50, 2) == pytest.approx(2 * 48 + 10 * 0.7 - 10 * 0.2 / 0.3)  # a new reference gives no kick


@pytest.mark.parametrize("sign", [1, -1])
def test_a_saturated_pid_does_not_wind_up(sign):
    loop = angle_loop({"min": -2, "max": 2}, kp=sign, ki=2.5 * sign)
    assert [loop(1, 0) for _ in range(100)][-1] == 2 * sign
    assert loop(1, 1.5) == pytest.approx(0.5 * sign)  # the integral had stopped at 2 - 1


def test_a_pid_that_a_rate_holds_back_does_not_wind_up():
    loop = angle_loop({"min": -99, "max": 99, "rate": 1}, kp=5, ki=100)
    assert [loop(1, 0) for _ in range(10)] == pytest.approx(np.arange(1, 11) / 10)
    assert loop(1, 1) == pytest.approx(0.9)


def play(plant, baseline, reference="target", start=None, **scenario):
    nominal = EnvSpec.model_validate({"plant": plant})
    factory = EnvFactory(nominal.model_copy(update={"kwargs": scenario}))
    response = {"signal": "angle", "reference": reference, "start": start}
    options = Simulate.model_validate({"baselines": {"b": baseline}, "step_response": response})
    with closing(factory()) as env:
        player = Player(env, "plant", nominal, factory.spaces(), options)
        return player.play(player.baseline("b"), 0, 10_000)


def test_lqr_costs_what_the_riccati_equation_says():
    with closing(EnvFactory(EnvSpec.model_validate({"plant": MOTOR}))()) as env:
        a, b, _, _ = env.unwrapped.linearize()
    p = q = np.diag([1.0, 0, 0])
    for _ in range(2000):
        p = q + a.T @ p @ a - a.T @ p @ b @ np.linalg.solve(0.01 + b.T @ p @ b, b.T @ p @ a)
    found = play(MOTOR, "lqr").figures
    assert -found["return_mean"] == pytest.approx(p[0, 0] - 1, rel=1e-3)  # the reward leaves out the first error
    assert found["return_mean"] > play(MOTOR, {"kind": "pid", "kp": 8, "kd": 0.8}).figures["return_mean"]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"outputs": ["angle"]},
        {"inputs": {"volts": {"min": -1, "max": 1, "delay": 0.1}}, "outputs": {"angle": {"delay": 0.05}}},
        {"reward": {"weights": {"error": 1, "error_integral": 10, "volts_change": 1}}},
        {"errors": {}, "reward": {"weights": {"angle": 1, "volts": 0.01}}},
    ],
)
def test_lqr_holds_its_reference_against_an_unknown_load(changes):
    found = play(MOTOR | changes, "lqr", torque=8).figures
    assert found["steady_state_error_max"] < 2e-3
    assert found["settling_time_max"] < 3


def test_feedforward_alone_tracks_only_without_a_load():
    baseline = {"kind": "lqr", "tracking": "feedforward", "weights": {"error": 1, "volts": 0.1}}
    assert play(MOTOR, baseline).figures["steady_state_error_max"] < 1e-4
    assert play(MOTOR, baseline, torque=8).figures["steady_state_error_max"] > 0.05


PENDULUM = {
    "ode": f"{LOOPS}:pendulum",
    "sample_time": 0.02,
    "duration": 4,
    "states": {"angle": 0.3, "speed": 0},
    "inputs": {"torque": {"min": -10, "max": 10}},
    "outputs": ["angle"],
    "reward": {"weights": {"angle": 1, "torque": 0.01}},
}


def test_lqr_balances_a_pendulum_that_it_linearised_off_its_equilibrium():
    assert play(PENDULUM, "lqr", reference=0).figures["steady_state_error_max"] < 1e-3


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"angle": 1}, "has none on 'volts'"), ({"angel": 1}, "Did you mean 'angle'"), ({"volts": 1}, "no stable loop")],
)
def test_weights_that_make_no_lqr(weights, message):
    with pytest.raises(InputError, match=message):
        play(MOTOR, {"kind": "lqr", "weights": weights})


def test_a_row_holds_the_input_that_was_chosen_there():
    plant = MOTOR | {"inputs": {"volts": {"min": -12, "max": 12, "delay": 0.02}}}
    signals = play(plant, {"kind": "pid", "kp": 10}).signals
    assert signals["volts"][:-1] == pytest.approx((10 * signals["error"][:-1]).clip(-12, 12))
    assert signals["volts_applied"][:4] == pytest.approx([0, 0, *signals["volts"][:2]])


def test_an_episode_that_fails_after_it_has_settled_has_no_figures():
    assert play(MOTOR, "lqr").figures["settling_time_max"] < 3.5
    failed = play(MOTOR | {"fail": {"limits": {"time": {"max": 3.9}}, "reward": -1}}, "lqr").figures
    assert (failed["terminated"], failed["settling_time_max"], failed["overshoot_max"]) == (1, None, None)


def test_the_error_on_a_last_ramp_counts():
    episode = play(MOTOR | {"references": {"target": {"constant": 1, "ramp": {"time": 3, "slope": 2}}}}, "lqr")
    at_the_end = abs(episode.signals["error"][-20:].mean())
    assert episode.figures["steady_state_error_max"] == pytest.approx(at_the_end)
    assert at_the_end > 5 * episode.steps[0].steady_state_error


@pytest.mark.parametrize(("start", "steps"), [(0.5, 1), (1, 1), (3, 0)])
def test_what_is_left_of_an_error_at_start_is_no_step(start, steps):
    plant = MOTOR | {"references": {"target": {"step": {"time": 1, "size": 1}}}}
    assert play(plant, "lqr", start=start).figures["step_responses"] == steps


def tanks(t, x, u, p):
    """The upper tank drains into the lower one."""
    return [np.sqrt(x[1]) - np.sqrt(x[0]), u[0] - np.sqrt(x[1])]


@pytest.mark.parametrize("baseline", ["lqr", {"kind": "pid", "kp": 1, "ki": 1}, {"kind": "pid", "kp": 1}])
@pytest.mark.parametrize("delay", [0, 0.2])
def test_a_plant_at_rest_on_its_reference_stays_there(baseline, delay):
    plant = MOTOR | {"ode": f"{__name__}:tanks", "sample_time": 0.1, "states": {"angle": 9, "upper": 9}}
    plant |= {"inputs": {"volts": {"min": 0, "max": 10, "initial": 3, "delay": delay}}, "references": {"target": 9}}
    signals = play(plant | {"outputs": {"angle": {"delay": delay}}}, baseline).signals
    assert signals["volts"] == pytest.approx(3, abs=1e-5)
    assert signals["angle"] == pytest.approx(9, abs=1e-5)
