"""Running exported policies as their users would."""

import ctypes
import subprocess

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from dqn_core.algorithms.build import build_network
from dqn_core.envs.spaces import Spaces, action_elements
from dqn_core.networks.tensors import weights_of
from dqn_core.policy.policy import Policy
from tests.support.own_code import noise_spec, sample_batch
from tests.support.own_networks import untrained

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-Wconversion", "-Wdouble-promotion", "-Wshadow"]
DISCRETE_ACTIONS = {
    "discrete": Discrete(4, start=-1),
    "multi_discrete": MultiDiscrete([[2, 3], [1, 2]], start=[[5, -1], [7, 0]], dtype=np.int32),
    "multi_binary": MultiBinary(3),
}


def run(*command, given=None):
    done = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


class CompiledPolicy:
    """An exported C file, built with every warning as an error."""

    def __init__(self, source, action_size=1):
        self.library, self._action_size = source.with_suffix(".so"), action_size
        run("gcc", "-std=c99", *STRICT, "-shared", "-fPIC", source, "-o", self.library, "-lm")
        self._functions = ctypes.CDLL(str(self.library))

    def act(self, observation, mask=None):
        observation, action = np.array(observation, np.float32), np.zeros(self._action_size, np.float32)
        if mask is None:
            self._functions.policy_act(observation.ctypes, action.ctypes)
        else:
            self._functions.policy_act_masked(observation.ctypes, np.array(mask, np.uint8).ctypes, action.ctypes)
        return action


def leaves(batch):
    """The arrays of a Dict or Tuple, in order."""
    if isinstance(batch, dict | tuple):
        return [leaf for part in (batch.values() if isinstance(batch, dict) else batch) for leaf in leaves(part)]
    return [batch]


def scrambled(spec, overrides=None, action=None, masked=False):
    """A policy whose every weight is random, and large enough for its action to depend on its input."""
    policy, generator = untrained(spec, overrides), torch.Generator().manual_seed(0)
    if action is not None:
        spaces = Spaces(policy.spaces.observation, action, masked)
        policy = Policy(policy.spec, spaces, weights_of(build_network(policy.spec, spaces)))
    for name, weight in policy.network.named_parameters():
        spread = 0.1 if "bias" in name else 1.5 / weight[0].numel() ** 0.5
        weight.copy_(spread * torch.randn(weight.shape, generator=generator))
    return policy


def masked_case(action, overrides=None, count=200):
    """A policy with a stack and running statistics, observations of which some are clipped, and masks for them."""
    overrides = {"network": {"normalize": "running", "dueling": True}, **(overrides or {})}
    policy = scrambled(noise_spec("tuple", stack=2), overrides, DISCRETE_ACTIONS[action], masked=True)
    rng = np.random.default_rng(0)
    policy.network.preprocess.statistics["observation.1"].add(rng.normal([0.3, 0], [0.5, 0.05], (50, 2)))
    # Each element has one value that is legal for sure.
    sizes = action_elements(policy.spaces.action)[1]
    sure = np.hstack([np.eye(size, dtype=bool)[rng.integers(size, size=count)] for size in sizes])
    masks = (sure | (rng.random(sure.shape) < 0.5)).astype(np.int8)
    observations = sample_batch(policy.spaces.observation, count, 2)
    assert (policy.predict(observations, masks) != policy.predict(observations, np.ones_like(masks))).any()
    return policy, observations, masks
