"""Networks as a user would write them, and short cuts to a policy and to what a run has stored."""

import numpy as np
import torch
from torch import nn

from dqn_core.algorithms.build import build_network
from dqn_core.envs.factory import EnvFactory
from dqn_core.networks.tensors import weights_of
from dqn_core.policy.policy import Policy
from dqn_core.replay import ReplayLog, Sampler
from dqn_core.spec.reading.load import load_spec

NETWORKS = __name__


class Features(nn.Module):
    def __init__(self, shape, width=5):
        super().__init__()
        inputs = sum(map(np.prod, shape.values())) if isinstance(shape, dict) else np.prod(shape)
        self.layers = nn.Sequential(nn.Linear(int(inputs), width), nn.BatchNorm1d(width), nn.Dropout(0.2))

    def forward(self, inputs):
        parts = inputs.values() if isinstance(inputs, dict) else [inputs]
        return self.layers(torch.cat([part.view(part.shape[0], -1) for part in parts], 1))


class Branching(Features):
    """Its path depends on the data, which no trace can follow."""

    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)


def untrained(spec, overrides=None):
    spec = load_spec(spec, {"network.hidden": [8], **(overrides or {})})
    spaces = EnvFactory(spec.env).spaces()
    return Policy(spec, spaces, weights_of(build_network(spec, spaces)))


def stored(run, **sampling):
    """Every transition that can be sampled from a run's replay, in order."""
    with ReplayLog.open(run.replay_path) as log:
        sampler = Sampler(log, **{"gamma": 1, **sampling})
        return sampler.load(np.array(sampler.ready))
