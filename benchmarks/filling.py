"""Filling a run's replay through `ReplayLog` with recorded steps, which is far quicker than playing them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from dqn_core.envs.actions import random_actions
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.simulator import Step
from dqn_core.processes.stopping import StopControl
from dqn_core.replay import ReplayLog
from dqn_core.runs.run import Run
from dqn_core.session.session import Session

FULL_FRAMES = str(Path(__file__).with_name("full-frames.yaml"))


@contextmanager
def opened(run: Run) -> Iterator[Session]:
    with run.hold(), Session(run, StopControl(run.stop_path)) as session:
        yield session


def record_play(session: Session, steps: int) -> list[Step]:
    """Random play in the run's real simulator."""
    with EnvPool(EnvFactory(session.spec.env), [0]) as pool:
        pool.start()
        return [pool.step({0: a})[0] for a in random_actions(session.spaces.action, steps, np.random.default_rng(0))]


def fill(log: ReplayLog, recording: Sequence[Step], steps: int) -> None:
    """Repeating costs nothing in realism: chunks are compressed one by one, and each is shorter than a recording."""
    for stream in range(log.streams):
        for step in islice(cycle(recording), steps // log.streams):
            log.add(step.observation, 0, step.reward, step.outcome, stream=stream)
            if step.last_observation is not None:
                log.end_episode(step.last_observation, stream=stream)
        if step.last_observation is None:
            log.end_episode(step.observation, stream=stream)
