"""A plant with every instrument, and policies of every kind for it."""

import numpy as np
import torch

from tests.support.exports import scrambled


def tanks(t, x, u, p):
    return [u[0] - x[0] + 0.3 * x[1] - u[2], 2 * u[1] - 2 * x[1]]


PLANT = {
    "ode": f"{__name__}:tanks",
    "solver": "rk4",
    "compile": False,
    "sample_time": 0.05,
    "duration": 8,
    "parameters": {"band": 9, "slew": 1.234567},
    "states": {"level": 0.2, "heat": 0},
    "inputs": {
        "pump": {"min": -2, "max": 3, "rate": "slew", "delay": 0.15, "initial": 0.7},
        "burner": {"min": 0.25, "max": 2},
    },
    "outputs": {"level": {"delay": 0.1}, "heat": {"noise": 0.05}},
    "references": {"goal": {"sine": {"amplitude": 1.5, "frequency": 0.3}}, "warmth": 1},
    "disturbances": {"leak": {"step": {"time": 3, "size": 0.5}}},
    "errors": {
        "gap": {"reference": "goal", "output": "level", "integral_band": "band", "integral_limit": 0.1},
        "chill": {"reference": "warmth", "output": "heat"},
    },
    "observe": ["gap_integral", "pump", "gap", "chill_integral", "burner", "time", "leak", "level"],
    "reward": {"weights": {"gap": 1}},
    "units": {"level": "m³*/h", "pump": "V"},
}
SPEC = {"env": {"plant": PLANT, "kwargs": {"band": 0.8}, "stack": 3}, "agent": {"kind": "td3"}}
LOOPS = {"pump": {"error": "gap", "kp": 2, "ki": 3, "kd": 0.1}, "burner": {"error": "chill", "kp": 1, "ki": 4}}

_GRU, _PID = {"network.recurrent": {"size": 5}}, {"controller": {"pid": LOOPS, "authority": 0.2, "tune": True}}
_BPTT = {"agent.kind": "bptt", "env.plant.compile": True}
KINDS = {
    "ddpg": {"agent.kind": "ddpg", "env.stack": 1, **_PID},
    "td3": {},
    "sac": {"agent.kind": "sac", **_GRU, **_PID},
    "ppo": {"agent.kind": "ppo", **_GRU},
    "ppo_pid": {"agent.kind": "ppo", **_PID},
    "bptt": _BPTT,
    "bptt_pid": _BPTT | _GRU | _PID,
    "pid_alone": {"controller": {"pid": LOOPS, "authority": 0}},
}


def tank_policy(kind, overrides=None):
    """A policy with random weights for the plant."""
    policy = scrambled(SPEC, {"network.activation": "tanh", **KINDS[kind], **(overrides or {})})
    if policy.spec.agent.kind == "bptt":
        policy.network.scale_actions(np.array([0.1, 0.1]))
        policy.network.scale_features(np.random.default_rng(0).normal(0.2, 3, (50, 3, len(policy.network.centre))), 1)
    if policy.network.pid is not None and policy.network.pid.log_factors is not None:
        policy.network.pid.log_factors.copy_(torch.linspace(-0.3, 0.3, 6))
    return policy
