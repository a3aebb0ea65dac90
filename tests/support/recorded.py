"""Recorded data to read, and a short cut to what is read from it."""

from pathlib import Path

import numpy as np

from dqn_core.datasets.sources import open_source
from dqn_core.envs.factory import EnvFactory
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.init import ImportData


def read(file, env=None, discrete=True, **options):
    """Every transition by role, as lists."""
    env = env or EnvSpec()
    source = open_source(ImportData(file=str(file), **options), env, Path(file).parent / "runs")
    spaces = EnvFactory(env).spaces() if env.name else source.infer_spaces(discrete=discrete)
    rows = source.check(spaces)
    blocks = list(source.newest(rows, spaces))
    found = {role: np.concatenate([block[role] for block in blocks]).tolist() for role in blocks[0]}
    assert rows == len(found["action"])
    return found


def walk(rows=12):
    """Episodes of four steps that count up from 10, 20, ...: every other one terminates, and the rest time out."""
    episode, step = np.divmod(np.arange(rows), 4)
    seen = np.stack([10.0 * episode + 10 + step, -0.5 * step], 1)
    return {
        "observations": seen,
        "actions": np.arange(rows) % 3,
        "rewards": np.arange(rows) + 0.25,
        "next_observations": seen + np.array([1, -0.5]),
        "terminals": (step == 3) & (episode % 2 == 0),
        "timeouts": (step == 3) & (episode % 2 == 1),
    }


def assert_is_walk(found, rows=12):
    expected = walk(rows)
    for role in ("observation", "action", "reward", "next_observation"):
        np.testing.assert_array_equal(np.squeeze(found[role]), expected[f"{role}s"])
    assert found["terminated"] == expected["terminals"].tolist()
    assert np.flatnonzero(found["first"]).tolist() == list(range(0, rows, 4))
