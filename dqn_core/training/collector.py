"""Acting in the training environments and writing what happens to replay."""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dqn_core.algorithms.agent import Agent
from dqn_core.algorithms.exploration import Explorer
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.spaces import Spaces
from dqn_core.envs.stacks import Stacks
from dqn_core.replay import ReplayLog
from dqn_core.training.clock import Clock
from dqn_core.training.scores import Scores

logger = logging.getLogger(__name__)

Record = Callable[[int, Mapping[str, float]], None]
"""Takes a step and the metrics that belong to it."""


class Collector:
    def __init__(
        self,
        pool: EnvPool,
        spaces: Spaces,
        agent: Agent[Any],
        explorer: Explorer,
        log: ReplayLog,
        scores: Scores,
        record: Record,
        clock: Clock,
    ) -> None:
        self.pool = pool
        self.explorer = explorer
        self._agent = agent
        self._log = log
        self._scores = scores
        self._record = record
        self._clock = clock
        self._stacks = Stacks(spaces.fields, pool.count, agent.spec.env.stack)
        self._returns = [0.0] * pool.count
        self._lengths = [0] * pool.count
        self._first_values = [0.0] * pool.count

    def start(self) -> None:
        for index, observation in enumerate(self.pool.start()):
            self._stacks.push(index, observation, first=True)

    def step(self, step: int, meanwhile: Callable[[], None] = lambda: None) -> bool:
        """Take one step in every environment, and call `meanwhile` as they work. Return whether an episode ended."""
        clock, stacks, mark = self._clock, self._stacks, time.perf_counter()
        if 0 in self._lengths:
            starting = np.flatnonzero(np.equal(self._lengths, 0))
            values = self._agent.value({name: frames[starting] for name, frames in stacks.batch().items()}, step)
            for index, value in zip(starting.tolist(), values.tolist(), strict=True):
                self._first_values[index] = value
        actions = self.explorer.choose(lambda: self._agent.act(stacks.batch(), step), step)
        mark = clock.charge("acting", mark)
        finish = self.pool.begin_step(dict(enumerate(actions)))
        clock.charge("simulator", mark)
        meanwhile()
        mark = time.perf_counter()
        results = finish()
        mark = clock.charge("simulator", mark)
        ended = False
        for index, result in results.items():
            self._log.add(stacks.newest(index), actions[index], result.reward, result.outcome, stream=index)
            self._returns[index] += result.reward
            self._lengths[index] += 1
            if result.last_observation is not None:
                self._log.end_episode(result.last_observation, stream=index)
                self._score(index, step + index + 1, with_previous=ended)
                ended = True
            stacks.push(index, result.observation, first=result.last_observation is not None)
        clock.charge("storing", mark)
        return ended

    def state(self) -> dict[str, Any]:
        return {
            "envs": self.pool.state(),
            "explorer": self.explorer.state(),
            "stacks": self._stacks.frames,
            "returns": self._returns,
            "lengths": self._lengths,
            "first_values": self._first_values,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.explorer.load_state(state["explorer"])
        self._stacks.frames = {name: frames.copy() for name, frames in state["stacks"].items()}
        self._returns, self._lengths = state["returns"], state["lengths"]
        self._first_values = state["first_values"]
        restarted = {i: fresh for i, fresh in enumerate(self.pool.restore(state["envs"])) if fresh is not None}
        for index, observation in restarted.items():
            if self._lengths[index]:
                self._log.end_episode(self._stacks.newest(index), stream=index)
            self._forget_episode(index)
            self._stacks.push(index, observation, first=True)
        if restarted:
            logger.warning(
                "The simulator is not deterministic, or its episode was too long to repeat: %d of %d "
                "environments did not come back to where they were. Their episodes were cut, as by a time "
                "limit, and new ones started. Nothing is lost, but the run now differs from an unbroken one.",
                len(restarted),
                self.pool.count,
            )

    def _score(self, index: int, step: int, *, with_previous: bool) -> None:
        total, length = self._returns[index], self._lengths[index]
        self._scores.add_episode(total, length, with_previous=with_previous)
        metrics = {"return": total, "length": length, "return_avg": self._scores.average_return or 0.0}
        metrics["q0"] = self._first_values[index]
        self._record(step, {f"episode/{name}": value for name, value in metrics.items()})
        self._forget_episode(index)

    def _forget_episode(self, index: int) -> None:
        self._returns[index], self._lengths[index] = 0.0, 0
        self.explorer.end_episode(index)
