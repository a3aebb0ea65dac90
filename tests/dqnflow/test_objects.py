"""Functions and classes in place of `module:name`."""

import functools
import operator
import re
import sys
import threading
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from scipy import interpolate, signal, stats

import dqnflow
from dqn_core.own_code.objects import OBJECTS
from dqn_core.spec.reading.python_values import name_of, plain
from dqnflow import InputError
from tests.support.runs import TINY_SIZES, train

SMALL = TINY_SIZES | {"env.count": 1, "train.kernels": "torch", "stop.steps": 200}
SMALL |= {"pipeline": {"train": {"task": "train_epoch"}}}
CELL = """
import gymnasium as gym

PUSH, steps, rewards = 10.0, 0, []

class Counting(gym.Wrapper):
    def step(self, action):
        global steps
        steps += 1
        rewards.append(1)
        return self.env.step(action)

def make():
    env = gym.make("CartPole-v1")
    env.unwrapped.force_mag = PUSH
    return Counting(env)
"""


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    """A function that starts a notebook's kernel anew, runs a cell in it, and returns its `__main__`."""
    monkeypatch.chdir(tmp_path)

    def restart(cell=""):
        OBJECTS.__init__()
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        exec(cell, vars(main))
        return main

    return restart


def run(spec, name, overrides=None, **options):
    return dqnflow.train(spec, name, SMALL | (overrides or {}), services=False, **options)


def extend(name, overrides=None):
    return dqnflow.resume(name, {"stop.steps": 300} | (overrides or {}), services=False)


def test_a_run_of_objects_resumes_exactly_when_given_them_again_and_only_then(kernel, tmp_path, caplog):
    main = kernel(CELL)
    run(main.make, "cut")
    whole = run(main.make, "whole", {"stop.steps": 300})
    assert main.steps >= 500
    assert dqnflow.status("cut")["env"] == dqnflow.status("whole")["env"]  # counting is no change

    kernel()
    with pytest.raises(InputError, match="The run was made from the Python object 'make', and stores no"):
        extend("cut")
    for edited in (CELL.replace("10.0", "11.0"), CELL.replace("step(action)", "step(1 - action)")):
        main = kernel(edited)
        with pytest.raises(InputError, match="the one here has other code"):
            extend("cut")
        with pytest.raises(InputError, match="given here has other code"):
            extend("cut", {"env.make": main.make})
        with pytest.raises(InputError, match="given here has other code"):
            run(main.make, "cut", resume_if_exists=True)
    assert (dqnflow.status("cut")["step"], dqnflow.status("cut")["changes"]) == (200, [])

    main = kernel(f"# A comment, which moves every line.\n{CELL}")
    assert extend("cut").weights_sha256 == whole.weights_sha256
    for path in (path for path in (tmp_path / "runs").rglob("*") if path.is_file()):
        assert not re.search(b"cloudpickle|force_mag", path.read_bytes())

    main.PUSH = 20.0
    with pytest.raises(InputError, match="reads other values") as refusal:
        dqnflow.evaluate("cut")
    reference = dqnflow.status("cut")["env"]
    assert f"replacing='{reference}'" in str(refusal.value)
    dqnflow.provide(main.make, replacing=reference)
    assert extend("cut", {"stop.steps": 320}).step == 320
    assert dqnflow.compare("cut", metric="episode/return")["rows"][0]["runs"][0]["changed"] == [reference]


def test_local_classes_and_closures_reach_workers_and_stages(kernel, workspace, processes):
    def spec_with(bonus):
        class Bonus(gym.RewardWrapper):
            def reward(self, reward):
                return reward + bonus

        class Encoder(torch.nn.Flatten):
            def __init__(self, shape):
                super().__init__()

        def note(context):
            return {"bonus": bonus, "action": context.policy().act([0, 0, 0, 0])}

        env = {"make": lambda: gym.make("CartPole-v1"), "wrappers": [Bonus], "workers": 1}
        stages = {
            "evaluate": {"task": "evaluate", "at": "end"},
            "note": {"task": note, "at": "end", "background": True},
        }
        return {"env": env, "network": {"module": Encoder}, "pipeline": SMALL["pipeline"] | stages}

    kernel()
    sizes = {key: value for key, value in SMALL.items() if key != "pipeline"}
    stages = train(workspace, plain(spec_with(2)), sizes, "local", processes).status()["stages"]
    assert stages["evaluate"]["outputs"]["return_mean"] == 3 * stages["evaluate"]["outputs"]["length_mean"]
    assert stages["note"]["outputs"]["bonus"] == 2

    kernel()
    dqnflow.provide(spec_with(3))
    with pytest.raises(InputError, match="made from the Python object"):
        dqnflow.evaluate("local", home=workspace.home)
    dqnflow.provide(spec_with(2))
    assert dqnflow.evaluate("local", home=workspace.home)["step"] == 200


def test_a_global_that_only_an_inner_class_reads_counts_and_reaches_workers_and_stages(kernel, workspace, processes):
    cell = """
import gymnasium as gym

PAY = 3.0

def make():
    class Paid(gym.RewardWrapper):
        pay = PAY

        def reward(self, reward):
            return self.pay

    return Paid(gym.make("CartPole-v1"))
"""
    other, main = name_of(kernel(cell.replace("3.0", "4.0")).make), kernel(cell)
    assert name_of(main.make) != other
    spec = plain({"env": {"make": main.make, "workers": 1}})
    overrides = SMALL | {"stop.steps": 20, "pipeline.evaluate": {"task": "evaluate", "at": "end"}}
    outputs = train(workspace, spec, overrides, "inner", processes).status()["stages"]["evaluate"]["outputs"]
    assert outputs["return_mean"] == 3 * outputs["length_mean"]


def test_what_an_import_finds_is_named_as_in_a_file():
    spec = {"env": {"make": CartPoleEnv}, "pipeline": {"easy": {"set": {"env.wrappers": [gym.wrappers.ClipAction]}}}}
    assert plain(spec) == {
        "env": {"make": "gymnasium.envs.classic_control.cartpole:CartPoleEnv"},
        "pipeline": {"easy": {"set": {"env.wrappers": ["gymnasium.wrappers.transform_action:ClipAction"]}}},
    }


class Scaled:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self):
        return self.gain


class Closable(Scaled):
    def close(self):
        pass


TRACKS = [{"bends": 1}, {"bends": 2}, {"bends": 3}]


@pytest.mark.parametrize(
    "given",
    [
        Scaled,
        lambda value: Scaled(value).__call__,
        lambda value: lambda: value,
        lambda value: lambda gain=value: gain,
        lambda value: functools.partial(gym.make, f"Env-v{value}"),
        lambda value: functools.partial(Scaled, torch.full([2], value)),
        lambda value: functools.partial(Scaled, gym.envs.registration.EnvSpec(f"Env{value}")),
        Closable,
        operator.itemgetter,
        lambda value: functools.partial(Scaled, TRACKS, TRACKS[value]),
        lambda value: Scaled(interpolate.CubicSpline([0, 1, 2], [0, value, 0])),
        lambda value: Scaled(signal.lti([value], [1, 1])),
        lambda value: Scaled(stats.norm(0, value)),
        lambda value: Scaled(np.vectorize(lambda x: value * x)),
        lambda value: Scaled(gym.spaces.Dict(cell=gym.spaces.Discrete(value))),
        lambda value: Scaled(gym.make("Pendulum-v1", g=value)),
    ],
)
def test_an_objects_name_follows_what_it_holds(given):
    assert name_of(given(1)) == name_of(given(1)) != name_of(given(2))


def test_a_simulator_that_cannot_be_pickled_is_refused_only_for_workers(kernel):
    kernel()
    lock = threading.Lock()

    def make():
        with lock:
            return gym.make("CartPole-v1")

    assert run(make, "here", {"stop.steps": 20}).step == 20
    with pytest.raises(InputError, match="cannot be sent to a worker"):
        run(make, "there", {"env.workers": 1})
