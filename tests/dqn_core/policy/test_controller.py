"""The whole controller that `policy.controller()` returns."""

import math

import numpy as np
import pytest

from dqn_core.errors import InputError
from tests.support.controllers import PID, closed_loop, random_policy

STATEFUL = {"env.stack": 3, "network.recurrent": {"size": 4}, "env.plant.inputs.u.rate": 6}
READINGS = np.random.default_rng(0).normal(size=(12, 3, 3))


@pytest.mark.parametrize("changes", [{}, STATEFUL, STATEFUL | PID | {"controller.tune": True}])
def test_from_readings_alone_it_moves_the_plant_as_the_policy_does(changes):
    policy = random_policy(changes)
    env, is_over = policy.make_env(), False
    (observation, info), inputs = env.reset(seed=0), [0]
    while not is_over:
        observation, _, _, is_over, info = env.step(policy.act(observation))
        inputs.append(info["signals"]["u"])
    assert policy.controller().measured_names == ["y", "r", "load"]
    assert np.ptp(inputs) > 0.5
    assert closed_loop(policy)["u"].tolist() == inputs


def test_it_limits_its_own_rate_from_where_the_input_stands():
    controller = random_policy(STATEFUL, size=3).controller()
    controller.reset(inputs=[2])
    changes = np.diff([2, *(controller.step(readings[0]).item() for readings in READINGS)])
    assert abs(changes).max() == pytest.approx(0.6)


@pytest.mark.parametrize("changes", [STATEFUL, STATEFUL | PID])
def test_its_state_is_one_vector_that_another_can_go_on_from(changes):
    policy = random_policy(changes)
    first, second = policy.controller(), policy.controller()
    fresh = first.state
    actions = [first.step(readings[0]) for readings in READINGS[:6]]
    second.state = first.state
    assert all(first.step(readings[0]) == second.step(readings[0]) for readings in READINGS[6:])
    first.state = fresh
    assert [first.step(readings[0]) for readings in READINGS[:6]] == actions
    with pytest.raises(InputError, match="shape"):
        first.state = fresh[1:]


@pytest.mark.parametrize("changes", [STATEFUL, STATEFUL | PID])
def test_episodes_side_by_side_go_as_each_would_alone(changes):
    policy = random_policy(changes)
    many, one = policy.controller(), policy.controller()
    many.reset(episodes=3)
    together = np.array([many.step(readings) for readings in READINGS])
    for episode in range(3):
        one.reset()
        alone = [one.step(dict(zip(("y", "r", "load"), readings[episode], strict=True))) for readings in READINGS]
        assert together[:, episode] == pytest.approx(np.array(alone), abs=1e-5)
        assert many.state[episode] == pytest.approx(one.state, abs=1e-5)


@pytest.mark.parametrize(
    ("readings", "message"),
    [
        ([math.nan, 1, 0], "'y' is nan"),
        ([0, -math.inf, 0], "'r' is -inf"),
        ({"y": 0, "r": 1, "load": None}, "'load' is nan"),
        ([0, 0, 1e39], "'load' is 1e"),
        ([-3e38, 3e38, 0], "overflow"),
        ({"y": 0, "r": 1}, "no 'load'"),
        ([0, 1], "takes y, r, load in the shape"),
        (["high", 1, 0], "takes numbers"),
    ],
)
def test_a_bad_reading_is_refused_and_changes_nothing(readings, message):
    controller = random_policy(STATEFUL).controller()
    controller.step([0, 1, 0])
    before = controller.state
    with pytest.raises(InputError, match=message):
        controller.step(readings)
    assert (controller.state == before).all()


def test_without_a_plant_it_takes_observations_and_keeps_its_own_state():
    policy = random_policy({"env": {"plant": None, "id": "Pendulum-v1", "stack": 2}, "network.recurrent": {"size": 4}})
    controller = policy.controller()
    for observation in READINGS[:, 0].clip(-1, 1):
        assert controller.step(observation) == policy.act(observation)
        with pytest.raises(InputError, match="observation"):
            controller.step([math.nan, 0, 0])
