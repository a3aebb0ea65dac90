"""Real Atari frames from random play, recorded once and shared by the benchmarks."""

import numpy as np

from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool
from dqn_core.replay import Field, ReplayLog
from dqn_core.spec.env import EnvSpec

GAMES = ("BeamRider", "Breakout", "Enduro", "Pong", "Qbert", "Seaquest", "SpaceInvaders")
FRAME = Field((84, 84), "uint8")


def record(game, steps):
    """A list of (frame, action, step result)."""
    factory = EnvFactory(EnvSpec(id=f"{game}NoFrameskip-v4", pixels={}))
    actions = np.random.default_rng(0).integers(factory.spaces().action.n, size=steps)
    played = []
    with EnvPool(factory, [0]) as pool:
        observation = pool.start()[0]
        for action in actions:
            result = pool.step({0: action})[0]
            played.append((observation["observation"], action, result))
            observation = result.observation
    return played


def fill(path, played, steps, **options):
    """A committed log of `steps` transitions, with the recording repeated as often as that takes."""
    log = ReplayLog.create(path, observation=FRAME, action=Field((), "int64"), capacity=steps, **options)
    for number in range(steps):
        frame, action, result = played[number % len(played)]
        log.add(frame, action, result.reward, result.outcome)
        if result.last_observation is not None:
            log.end_episode(result.last_observation)
    log.commit()
    return log
