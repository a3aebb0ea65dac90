"""Plants whose responses are known in closed form, and ways to play them."""

from contextlib import closing

import numpy as np

from dqn_core.envs.factory import EnvFactory
from dqn_core.spec.reading.load import load_spec

HERE = __name__

LAG = {
    "ode": f"{HERE}:lag",
    "sample_time": 0.1,
    "duration": 2,
    "parameters": {"gain": 2, "tau": 0.5},
    "states": {"y": 0},
    "inputs": {"u": {"min": -5, "max": 5}},
    "reward": {"weights": {"y": 1}},
}
TRACKING = {
    "parameters.goal": {"min": 1, "max": 3},
    "parameters.noise": 0.05,
    "parameters.tau": {"nominal": 0.5, "spread": 0.2},
    "outputs.y.noise": "noise",
    "references.r.step": {"time": 0.3, "size": "goal"},
    "errors.e": {"reference": "r", "output": "y", "integral_limit": 0.4},
    "observe": ["e", "e_integral", "y", "u"],
    "reward.weights": {"y": 0, "e": 1, "u": 0.1, "u_change": 0.2},
}


def lag(t, x, u, p):
    return [(p.gain * sum(u) - x[0]) / p.tau]


def lag_in_place(t, x, u, p):
    u *= p.gain
    x -= sum(u)
    return -x / p.tau


def spring(t, x, u, p):
    return [x[1], 9 * (u[0] - x[0]) - 1.2 * x[1]]


def stiff(t, x, u, p):
    return [1e6 * (u[0] - x[0]), x[0] - x[1]]


def pendulum(t, x, u, p):
    return [x[1], -9 * np.sin(x[0]) + u[0]]


def dry_friction(t, x, u, p):
    return [u[0] - 2 * np.sign(x[0])]


def forced(t, x, u, p):
    return np.cos(t)


def squared(t, x, u, p):
    return [x[0] ** 2 + p["gain"] * u[0]]


def distance(signals, p):
    return -p.gain * abs(signals.y - signals["u"])


def is_late(signals, p):
    return signals.time > p.tau


def plant_spec(changes=None, kwargs=None, plant=LAG):
    """`changes` are dotted keys below `env.plant`. Compiling takes a second, so they must ask for it."""
    plant = {"compile": False} | plant
    overrides = {f"env.plant.{key}": value for key, value in (changes or {}).items()}
    return load_spec({"env": {"plant": plant, "kwargs": kwargs or {}}, "agent": {"kind": "td3"}}, overrides)


def make(changes=None, kwargs=None, plant=LAG, render=False):
    return EnvFactory(plant_spec(changes, kwargs, plant).env)(render=render)


def episode(env, control=1.0, seed=0):
    """Each signal's values, with `measured.NAME`, `observation` and `reward`. `control` may take the measurements."""
    observation, info = env.reset(seed=seed)
    rows, rewards, over = [], [], False
    while True:
        measured = {f"measured.{name}": value for name, value in info["measured"].items()}
        rows.append({**info["signals"], **measured, "observation": observation})
        if over:
            return {name: np.array([row[name] for row in rows]) for name in rows[0]} | {"reward": np.array(rewards)}
        action = control(info["measured"]) if callable(control) else control
        observation, reward, failed, ended, info = env.step(np.atleast_1d(action))
        rewards.append(reward)
        over = failed or ended


def response(changes=None, control=1.0, **options):
    with closing(make(changes, **options)) as env:
        return episode(env, control)
