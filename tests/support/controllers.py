"""A lag under a load, and policies for it with random weights."""

import numpy as np

from dqn_core.algorithms.build import build_network
from dqn_core.envs.factory import EnvFactory
from dqn_core.networks.tensors import weights_of
from dqn_core.policy.policy import Policy
from dqn_core.spec.reading.load import load_spec
from tests.support.plant_models import LAG

LOADED = LAG | {
    "solver": "rk4",
    "duration": 4,
    "parameters": {"gain": 2, "tau": 0.5, "goal": {"min": 1, "max": 3}, "weight": {"min": -2, "max": 0}, "noise": 0.02},
    "outputs": {"y": {"noise": "noise"}},
    "references": {"r": "goal"},
    "disturbances": {"load": {"step": {"time": 2, "size": "weight"}}},
    "errors": {"e": {"reference": "r", "output": "y", "integral_limit": 0.4}},
    "observe": ["e", "e_integral", "load", "y", "u"],
    "reward": {"weights": {"e": 1, "u_change": 0.01}},
}
PID = {"controller.pid.u": {"kp": 0.5, "ki": 1, "kd": 0.05}}


def loaded_spec(overrides=None):
    return load_spec({"env": {"plant": LOADED}, "agent": {"kind": "td3"}, "network": {"hidden": [8]}}, overrides)


def random_policy(overrides=None, size=0.3):
    spec, rng = loaded_spec(overrides), np.random.default_rng(0)
    spaces = EnvFactory(spec.env).spaces()
    weights = weights_of(network := build_network(spec, spaces))
    for name, parameter in network.named_parameters():
        weights[name] = (size * rng.standard_normal(tuple(parameter.shape))).astype(np.float32)
    return Policy(spec, spaces, weights)


def closed_loop(policy, seed=0):
    """The true signals of an episode in which the policy's controller gets nothing but the readings."""
    env, controller, is_over = policy.make_env(), policy.controller(), False
    infos = [env.reset(seed=seed)[1]]
    while not is_over:
        *_, is_over, info = env.step(controller.step([infos[-1]["measured"][n] for n in controller.measured_names]))
        infos.append(info)
    return {name: np.array([info["signals"][name] for info in infos]) for name in infos[0]["signals"]}
