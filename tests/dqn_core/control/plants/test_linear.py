"""Transfer functions, matrices that are written in the spec, and sensors that round."""

from contextlib import closing

import numpy as np
import pytest
from scipy import signal

from dqn_core.control.trials.scenario import Player
from dqn_core.envs.factory import EnvFactory
from dqn_core.errors import InputError
from dqn_core.spec.task_arguments import Simulate
from tests.support.plant_models import episode, make, plant_spec, response

PLANT = {
    "sample_time": 0.1,
    "duration": 3,
    "inputs": {"u": {"min": -5, "max": 5}},
    "outputs": ["y"],
    "reward": {"weights": {"y": 1}},
}
ACTIONS = np.random.default_rng(0).uniform(-5, 5, 30).astype(np.float32)


def played(plant):
    actions = iter(ACTIONS)
    return episode(make(plant=plant), lambda _: next(actions))


def lag_step(t, gain, lag, delay):
    return gain * -np.expm1(-np.maximum(t - delay, 0) / lag)


@pytest.mark.parametrize("delay", [0, 0.03, 0.3, 0.47])
@pytest.mark.parametrize(
    ("num", "den"), [([2], [0.5, 1]), ([-1, 3], [1, 0.4, 9]), ([2, 1], [1, 4]), ([1], [1, 2, 0]), ([0, 0, 3], [0, 2])]
)
def test_a_transfer_function_agrees_with_scipy_and_with_its_own_matrices(num, den, delay):
    plant = PLANT | {"transfer_function": {"num": num, "den": den, "delay": delay}}
    fine = np.concatenate([np.zeros(round(delay * 100)), np.repeat(ACTIONS, 10), [0]])[:301]
    a, b, c, d = signal.tf2ss(np.trim_zeros(num, "f"), np.trim_zeros(den, "f"))
    expected = signal.lsim((a, b, c, 0), fine, np.arange(301) / 100, interp=False)[1][10::10] + d.item() * fine[9::10]
    assert played(plant)["y"][1:] == pytest.approx(expected, abs=1e-10)
    a, b, c, d = make(plant=plant).unwrapped.linearize()
    x, linearised = np.zeros(len(a)), []
    for action in ACTIONS:
        x = a @ x + b[:, 0] * action
        linearised.append((c @ x + d[:, 0] * action).item())
    assert linearised == pytest.approx(expected, abs=1e-10)


def test_coefficients_and_the_dead_time_are_drawn_for_each_episode():
    drawn = {"gain": {"min": 1, "max": 3}, "lag": {"nominal": 0.5, "spread": 0.5}, "dead": {"min": 0, "max": 1}}
    model = {"num": "gain", "den": ["lag", 1], "delay": "dead", "offset": 20}
    env = make(plant=PLANT | {"transfer_function": model, "parameters": drawn})
    for seed in range(3):
        found, p = episode(env, seed=seed), env.reset(seed=seed)[1]["parameters"]
        assert found["y"] == pytest.approx(20 + lag_step(found["time"], p["gain"], p["lag"], p["dead"]))


def test_factors_multiply_however_far_apart_their_poles_are():
    found = response(plant=PLANT | {"transfer_function": {"num": [[2], [3]], "den": [[1e-7, 1], [1e-7, 1], [2, 1]]}})
    assert found["y"] == pytest.approx(lag_step(found["time"], 6, 2, 2e-7), rel=1e-6)


def test_it_starts_at_rest_and_a_disturbance_is_a_step_at_its_input():
    plant = PLANT | {"transfer_function": {"num": 2, "den": [0.5, 1], "delay": 0.25}, "disturbances": {"load": 3}}
    found = response({"inputs.u.initial": 1}, plant=plant)
    assert found["y"] == pytest.approx(2 + lag_step(found["time"], 6, 0.5, 0.25))


def test_the_entries_of_a_list_add_up_by_output():
    entries = [
        {"input": "u", "output": "y", "num": 2, "den": [1, 1], "delay": 0.15},
        {"input": "load", "output": "y", "num": -1, "den": [0.3, 1], "delay": 1},
        {"input": "u", "output": "z", "num": 4, "den": [2, 1]},
    ]
    found = response(plant=PLANT | {"transfer_function": entries, "outputs": ["y", "z"], "disturbances": {"load": 3}})
    assert found["y"] == pytest.approx(lag_step(found["time"], 2, 1, 0.15) + lag_step(found["time"], -3, 0.3, 1))
    assert found["z"] == pytest.approx(lag_step(found["time"], 4, 2, 0))


@pytest.mark.parametrize(("limit", "steps"), [(1.99, 3), (2.01, 30)])
def test_a_limit_is_watched_between_samples_behind_a_dead_time(limit, steps):
    ringing = {"num": (20 * np.pi) ** 2, "den": [1, 0, (20 * np.pi) ** 2], "delay": 0.23}  # it peaks at 2, at 0.28 s
    plant = PLANT | {"transfer_function": ringing, "fail": {"limits": {"y": {"max": limit}}, "reward": -1}}
    assert len(response(plant=plant)["y"]) == steps + 1


def test_lqr_knows_the_dead_time():
    plant = PLANT | {"references": {"r": 1}, "errors": {"e": {"reference": "r", "output": "y"}}}
    plant |= {"reward": {"weights": {"e": 1, "u": 1e-3}}, "duration": 6}

    def cost(delay, changes):
        env = plant_spec(changes, plant=plant | {"transfer_function": {"num": 2, "den": [1, 1], "delay": delay}}).env
        with closing((factory := EnvFactory(env))()) as simulator:
            options = Simulate.model_validate({"baselines": {"b": {"kind": "lqr"}}})
            player = Player(simulator, "plant", env, factory.spaces(), options)
            return -player.play(player.baseline("b"), 0, 100).figures["return_mean"]

    assert cost(1, {}) == pytest.approx(cost(0, {"inputs.u.delay": 1}), rel=1e-4)
    assert cost(0.9, {}) < cost(0.95, {}) < cost(1, {})


def test_written_matrices_agree_with_scipy_and_take_parameters():
    matrices = {"A": [[0, 1], ["-stiffness", -0.4]], "B": [0, 2], "C": [1, 0], "D": 0}
    found = played(PLANT | {"state_space": matrices, "parameters": {"stiffness": 9}})
    expected = signal.lsim(([2], [1, 0.4, 9]), [*ACTIONS, 0], found["time"], interp=False)[1]
    assert found["y"] == pytest.approx(expected, abs=1e-10)
    discrete = PLANT | {"state_space": {"A": 0.5, "B": 1, "Ts": 0.1}, "states": {"y": 8}}
    assert response(plant=discrete)["y"][:3].tolist() == [8, 5, 3.5]


def test_a_sensor_rounds_its_noisy_reading():
    found = response({"outputs.y": {"resolution": 0.25, "noise": 0.01}})
    assert (found["measured.y"] % 0.25 == 0).all()
    assert 0.1 < np.abs(found["measured.y"] - found["y"]).max() < 0.125 + 0.04


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transfer_function": {"num": [1, 0, 0], "den": [0, 1, 1]}}, "is improper: num has degree 2, and den only 1"),
        ({"transfer_function": {"num": 1, "den": [0]}}, "den is zero"),
        ({"transfer_function": {"num": 1, "den": ["1 2 1"]}}, "den: needs commas"),
        ({"transfer_function": {"num": 1}}, r"^[^\n]*transfer_function.den: is missing.$"),
        ({"transfer_function": {"num": 1, "den": ["lag", 1]}}, "'lag' is neither a number nor a parameter"),
        ({"transfer_function": {"num": 1, "den": ["a", 1]}, "parameters": {"a": 0}}, "first coefficient of den"),
        ({"transfer_function": {"num": 1, "den": 1, "delay": -1}}, "delay cannot be negative"),
        ({"transfer_function": {"num": 1, "den": 1}, "outputs": ["y", "z"]}, "with several outputs"),
        ({"transfer_function": {"num": 1, "den": 1}, "states": ["y"]}, "has none to name"),
        ({"transfer_function": [{"num": 1, "den": 1, "input": "v"}]}, "'v' is no input"),
        ({"transfer_function": [{"num": 1, "den": 1}, {"num": 1}]}, r"^[^\n]*transfer_function.1.den: is missing.$"),
        ({"state_space": {"A": [[0, 1], [2]], "B": 1}}, r"^[^\n]*state_space: A has rows of different lengths.$"),
        ({"state_space": {"A": [[0, 1], [2, 3]], "B": 1, "C": [1, 0]}}, "state_space: B is 1, but must be 2×1"),
        ({"state_space": {"A": 1}}, r"^[^\n]*state_space.B: is missing.$"),
    ],
)
def test_a_model_that_makes_no_sense_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        make(plant=PLANT | changes)
