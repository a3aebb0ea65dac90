import numpy as np
import pytest
from scipy import signal

from dqn_core.errors import InputError, SimulatorError
from tests.support.plant_models import HERE, LAG, episode, make, response

SECOND_ORDER = {**LAG, "states": ["y", "v"]}


@pytest.mark.parametrize("solver", [{}, {"solver": "rk4", "substeps": 5}])
def test_step_responses_are_those_of_the_closed_form(solver):
    first = response(solver | {"states.y": 0.5}, 1.5)
    assert first["time"] == pytest.approx(np.arange(21) / 10)
    assert first["y"] == pytest.approx(3 - 2.5 * np.exp(-2 * first["time"]), abs=2e-5)

    second = response(solver | {"ode": f"{HERE}:spring"}, plant=SECOND_ORDER)
    t, damped = second["time"], np.sqrt(9 - 0.36)
    swing = np.cos(damped * t) + 0.6 / damped * np.sin(damped * t)
    assert second["y"] == pytest.approx(1 - np.exp(-0.6 * t) * swing, abs=2e-5)

    assert response(solver | {"ode": f"{HERE}:forced"})["y"] == pytest.approx(np.sin(t), abs=2e-5)


def test_a_stiff_plant_needs_no_option_and_rk4_says_why_it_fails():
    found = response({"ode": f"{HERE}:stiff"}, plant=SECOND_ORDER)
    t = found["time"]
    assert found["v"] == pytest.approx(1 - (1e6 * np.exp(-t) - np.exp(-1e6 * t)) / (1e6 - 1), abs=1e-5)
    with pytest.raises(SimulatorError, match=r"'y' is .* at t = 0.1 s.* stiff, set env.plant.solver to lsoda"):
        response({"ode": f"{HERE}:stiff", "solver": "rk4"}, plant=SECOND_ORDER)


def test_a_solver_that_gives_up_is_an_error_with_a_remedy():
    with pytest.raises(SimulatorError, match=r"lsoda cannot solve .*dry_friction.* smooth it"):
        response({"ode": f"{HERE}:dry_friction", "states.y": 0.05})


def test_an_output_function_sees_the_input_that_is_still_held():
    found = response({"output": f"{HERE}:squared", "outputs": ["z"]})
    assert found["z"] == pytest.approx(found["y"] ** 2 + 2 * (found["time"] > 0))
    assert "measured.y" not in found


def test_a_function_that_returns_the_wrong_size_is_named():
    with pytest.raises(InputError, match=r"env.plant.ode must return one number for each of \['y', 'v'\]"):
        response(plant=SECOND_ORDER)
    with pytest.raises(InputError, match=r"env.plant.output must return one number for each of \['a', 'b'\]"):
        response({"output": f"{HERE}:squared", "outputs": ["a", "b"]})


def test_linearising_takes_the_operating_point_and_leaves_the_episode_alone():
    changes = {"ode": f"{HERE}:pendulum", "outputs": ["y"], "disturbances.d": 1, "operating_point.y": 2}
    env = make(changes, plant=SECOND_ORDER).unwrapped
    continuous = np.array([[0, 1], [-9 * np.cos(2), 0]]), np.array([[0], [1]]), np.eye(1, 2), np.zeros((1, 1))
    for found, expected in zip(env.linearize(), signal.cont2discrete(continuous, 0.1)[:4], strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-8)
    assert env.operating_point() == {"y": 2, "v": 0, "u": 0, "d": 1}
    assert (episode(env, lambda _: env.linearize() and 1)["y"] == episode(env)["y"]).all()


def test_linearising_takes_nominal_parameters():
    env = make({"parameters.tau": {"min": 0.1, "max": 0.3}, "operating_point.y": 3}).unwrapped
    env.reset(seed=1)
    assert env.linearize().A.item() == pytest.approx(np.exp(-0.5))
    assert np.ravel(env.response_at_operating_point()) == pytest.approx([3 * np.exp(-0.5), 3], rel=1e-5)
