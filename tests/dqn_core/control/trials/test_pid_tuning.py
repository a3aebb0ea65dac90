"""A `pid` baseline that is given no gains, and baselines that play many episodes at once."""

import itertools
from contextlib import closing

import numpy as np
import pytest

from dqn_core.control.trials.baselines import tuning_problem
from dqn_core.control.trials.scenario import Player, check_scenario
from dqn_core.envs.factory import EnvFactory
from dqn_core.errors import InputError, SimulatorError
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.loop import Loop
from dqn_core.spec.reading.merging import flatten
from dqn_core.spec.simulation import Pid
from dqn_core.spec.task_arguments import Simulate
from tests.support.controllers import LOADED, PID, random_policy

SEEDS = list(range(20))
ERROR = {"errors": {"e": {"reference": "r", "output": "y"}}}


def player(plant, **baselines):
    env = EnvSpec.model_validate({"plant": plant})
    factory = EnvFactory(env)
    return Player(factory(), "plant", env, factory.spaces(), Simulate.model_validate({"baselines": baselines}))


def played(plant, baseline):
    """The baseline's loops, its mean cost, and how many of its episodes failed."""
    trial = player(plant, b=baseline)
    with closing(trial.env):
        controller = trial.controller("b")
        figures = [episode.figures for episode in trial.episodes("b", controller, SEEDS, 10_000)]
    costs, failures = np.transpose([(-each["return_mean"], each["terminated"]) for each in figures])
    return controller.loops, costs.mean(), failures.sum()


def test_no_gains_on_a_grid_beat_the_tuned_ones():
    _, cost, _ = played(LOADED, "pid")
    grid = itertools.product([0.5, 1, 2, 3], [1, 3, 6])
    assert cost < min(played(LOADED, {"kind": "pid", "kp": kp, "ki": ki})[1] for kp, ki in grid)


def test_a_long_dead_time_and_a_large_negative_gain():
    plant = {"transfer_function": {"num": [-300], "den": [5, 1], "delay": 15}, "sample_time": 1, "duration": 120}
    plant |= {"inputs": {"u": {"min": -1, "max": 1}}, "outputs": ["y"], "references": {"r": 1}} | ERROR
    plant |= {"reward": {"weights": {"e": 1}}}
    simc = {"kind": "pid", "kp": -5 / (300 * 30), "ki": -1 / (300 * 30)}  # Skogestad's rule
    assert 15 < played(plant, "pid")[1] < 0.8 * played(plant, simc)[1]


CROSSED = {
    "state_space": {"A": [[-1, 0], [0, -1]], "B": [[1, 2], [300, 100]]},
    "sample_time": 0.2,
    "duration": 6,
    "states": ["y", "z"],
    "inputs": {"a": {"min": -9, "max": 9}, "b": {"min": -9, "max": 9}},
    "references": {"r": 1, "s": -100},
    "errors": {"e": {"reference": "r", "output": "y"}, "f": {"reference": "s", "output": "z"}},
    "reward": {"weights": {"e": 1, "f": 1e-4, "a_change": 0.1, "b_change": 0.1}},
}


def test_inputs_are_paired_by_their_relative_gains():
    loops, cost, _ = played(CROSSED, "pid")
    assert [loop[:2] for loop in loops] == [("b", "y"), ("a", "z")]
    assert cost < 2 * played(CROSSED, "lqr")[1]
    assert played(CROSSED, "pid")[0] == loops


def test_loops_that_have_gains_keep_them():
    given = {"a": {"error": "f", "kp": 0.00123456}, "b": {"error": "e"}}
    (kept, tuned), _, _ = played(CROSSED, {"kind": "pid", "loops": given})
    assert kept[3:] == (0.00123456, 0, 0, 0)
    assert tuned.kp > 0


@pytest.mark.learning
def test_a_pendulum_on_a_cart_gets_a_loop_for_its_angle():
    matrices = {"A": [[0, 1, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1], [0, 0, 30, 0]], "B": [[0], [2], [0], [4]]}
    plant = {"state_space": matrices, "sample_time": 0.04, "duration": 3, "states": ["y", "v", "angle", "w"]} | ERROR
    plant |= {"inputs": {"u": {"min": -9, "max": 9}}, "outputs": ["y", "angle"], "references": {"r": 0.2}}
    plant |= {"fail": {"limits": {"angle": {"min": -0.5, "max": 0.5}}, "reward": -1}}  # failing at once would be cheap
    plant |= {"reward": {"weights": {"e": 10, "u": 0.01}}}
    loops, cost, failures = played(plant, "pid")
    assert ([loop.signal for loop in loops], failures) == (["y", "angle"], 0)
    assert cost < 1.3 * played(plant, "lqr")[1]


@pytest.mark.learning
def test_a_plant_that_runs_in_python_is_tuned_with_less_effort():
    plant = LOADED | {"duration": 2.5, "parameters": LOADED["parameters"] | {"goal": 2, "weight": -1, "noise": 0}}
    assert played(plant | {"compile": False}, "pid")[1] < 1.05 * played(plant, "pid")[1]


@pytest.mark.parametrize(
    ("plant", "baseline", "message"),
    [
        (CROSSED, {"kp": 1}, "for one input, but the plant has a, b"),
        (CROSSED, {"loops": {"a": {}}}, "baselines.pid.loops.a needs its error, one of e, f"),
        (CROSSED, {"loops": {"c": {"error": "e", "kp": 1}}}, "'c' is no input"),
        (LOADED | {"errors": {}, "observe": None, "reward": {"weights": {"u": 1}}}, {}, "nothing to control"),
    ],
)
def test_loops_that_cannot_be_tuned_are_refused_before_training(plant, baseline, message):
    with pytest.raises(InputError, match=message):
        check_scenario(player(plant, pid=baseline))


def test_the_pid_of_the_spec_gives_the_pairing():
    nominal = random_policy({"controller.pid.u": {"signal": "y", "reference": 2, "kp": 1}}).spec.env
    assert tuning_problem(Pid(), nominal, "pid")[1] == [Loop("u", "y", 2)]


@pytest.mark.parametrize("name", ["policy", "pid", "lqr"])
def test_episodes_side_by_side_have_the_signals_of_those_played_alone(name):
    changes = {"inputs.u": {"rate": 8, "delay": 0.1, "initial": "weight"}, "fail.reward": -9}
    changes |= {"fail.limits.y.max": 2.5 if name != "policy" else 1.5}
    policy = random_policy(PID | {"env.stack": 2} | {f"env.plant.{key}": value for key, value in changes.items()})
    trial = player(policy.spec.env.plant, pid={"kp": 1, "ki": 3}, lqr="lqr")
    controller = trial.controller(name, policy)
    together = list(trial.episodes(name, controller, SEEDS[:8], 35))
    assert {each.figures["terminated"] for each in together} == {0, 1}
    for seed, episode in enumerate(together):
        alone = trial.play(trial.starting(controller, name), seed, 35)
        assert list(episode.signals) == list(alone.signals)
        assert flatten(episode.figures) == pytest.approx(flatten(alone.figures), abs=1e-4)
        for signal, values in alone.signals.items():
            assert episode.signals[signal] == pytest.approx(values, abs=1e-4, nan_ok=True)


def test_an_episode_that_runs_away_among_others_says_so():
    plant = LOADED | {"parameters": LOADED["parameters"] | {"tau": -0.05}}
    trial = player(plant, pid={"kp": 0.1})
    with pytest.raises(SimulatorError, match="The plant's"):
        list(trial.episodes("pid", trial.controller("pid"), SEEDS, 10_000))
