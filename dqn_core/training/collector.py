"""Acting in the training environments and writing what happens to replay."""

import logging
from collections.abc import Callable, Mapping
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from dqn_core.algorithms.acting import input_reader
from dqn_core.algorithms.protocol import Algorithm, Setup
from dqn_core.envs.actions import newest_masks, random_actions
from dqn_core.envs.actor import MEMORY, Actor
from dqn_core.envs.lockstep import Lockstep, Stretch
from dqn_core.envs.pool import Environments
from dqn_core.envs.simulator import Reset, Step
from dqn_core.networks.preprocess import Preprocess, Tensors
from dqn_core.replay import ReplayLog
from dqn_core.replay.backlog import Backlog
from dqn_core.replay.log import OBSERVATION
from dqn_core.seeds import derive_seed
from dqn_core.training.clock import Clock

logger = logging.getLogger(__name__)


class EndedEpisode(NamedTuple):
    step: int
    """The step with which the episode ended."""
    total_reward: float
    length: int
    first_value: float
    """The return that the algorithm expected at its start."""
    logged: Mapping[str, float]
    """The keys of `env.log_info`."""


class Collector:
    def __init__(
        self,
        algorithm: Algorithm,
        actor: Actor,
        preprocess: Preprocess,
        setup: Setup,
        environments: Environments,
        log: ReplayLog,
        clock: Clock,
        seed: int,
    ) -> None:
        self._algorithm, self._actor, self._preprocess, self._setup = algorithm, actor, preprocess, setup
        self._environments, self._log, self._clock = environments, log, clock
        self._stacks = actor.stacks()
        self._backlog: Backlog | None = None
        # A new network with `controller` is its PID, around which the algorithm explores from the start.
        self._random_until = 0 if setup.spec.controller else setup.prefill
        self.step = 0
        """The step that the last call of `collect` has reached."""
        count = environments.count
        self._rng = np.random.default_rng(derive_seed(seed, "explore"))
        self._returns = [0.0] * count
        self._lengths = [0] * count
        self._first_values = [0.0] * count
        # A simulator may fail or hang in the middle of a step, and a checkpoint then holds how far that had come.
        self._actions: np.ndarray | None = None
        self._waiting = list(range(count))
        self._ended: list[EndedEpisode] = []

    def start(self) -> None:
        for index, observation in enumerate(self._environments.start()):
            self._actor.observe(index, observation, first=True)

    def collect(
        self, step: int, end: int, meanwhile: Callable[[], None], interrupt: Callable[[], bool]
    ) -> list[EndedEpisode]:
        """Take a step in every environment, call `meanwhile` as they work, and return the episodes that ended.

        In lockstep it goes on towards `end`, until an episode ends or `interrupt` says so. `step` then says how far it
        has come, even after an error.
        """
        self.step, count, timed = step, len(self._lengths), self._clock.timed
        if self._actions is None and len(self._waiting) == count and (lockstep := self._environments.lockstep):
            self._backlog = self._backlog or Backlog(self._log, lockstep.longest)
            self._collect_in_lockstep(lockstep, end, interrupt)
        if self._waiting:
            self.write_backlog()
        while self._waiting:  # more than once only after `env.on_error` has restarted a simulator
            if self._actions is None:
                timed("acting", self._note_first_values, self.step)
                self._actions = timed("acting", self._act, self.step)
            finish = timed("simulator", self._environments.begin_step, {i: self._actions[i] for i in self._waiting})
            meanwhile()
            timed("storing", self._store, self._actions, timed("simulator", finish))
        ended, self._ended, self._waiting = self._ended, [], list(range(count))
        return ended

    def write_backlog(self) -> None:
        """Put the steps so far into the log. Call it before reading the log's newest steps."""
        if self._backlog:
            self._clock.timed("storing", self._backlog.write)

    def _collect_in_lockstep(self, lockstep: Lockstep, end: int, interrupt: Callable[[], bool]) -> None:
        step, count, observe = self.step, len(self._lengths), self._actor.observe_all
        first, acting, simulating, now = self._stacks[OBSERVATION][:, -1].copy(), 0.0, 0.0, perf_counter()
        self._note_first_values(step)
        try:
            while True:
                self._actions = actions = self._act(step)
                acted = perf_counter()
                observations = lockstep.step(actions)
                acting, now = acting + acted - now, perf_counter()
                simulating, step = simulating + now - acted, step + count
                self._actions = None
                if observations is None or step >= end or interrupt():
                    break
                observe(observations)
        finally:
            stretch = lockstep.take_stretch()
            self._clock.add("acting", acting)
            self._clock.add("simulator", simulating)
            self._clock.timed("storing", self._store_stretch, first, stretch)
        if stretch.failed:
            self._actions = actions
            self.write_backlog()
            self._store(actions, self._clock.timed("simulator", self._environments.recover, actions, stretch))
            return
        observe(stretch.observations[-1])
        for index, result in stretch.unusual.items():
            if result.last_observation is not None:
                self._end_episode(self.step - count, index, result)
                self._actor.observe(index, result.observation, first=True)
        self._waiting = []

    def _store_stretch(self, first: np.ndarray, stretch: Stretch) -> None:
        """Count a stretch's steps and put them into the backlog. `first` is what its first actions were chosen for."""
        if not (rows := len(stretch.rewards)):
            return
        assert self._backlog
        self._backlog.add(np.concatenate([first[None], stretch.observations[:-1]]), stretch.actions, stretch.rewards)
        for index, result in stretch.unusual.items():
            last = result.last_observation
            self._backlog.amend(index, result.outcome, None if last is None else last[OBSERVATION])
        # One by one, so that the sums do not depend on where stretches end.
        self._returns = np.add.accumulate(np.concatenate([[self._returns], stretch.rewards]))[-1].tolist()
        self._lengths = [length + rows for length in self._lengths]
        self.step += stretch.rewards.size

    @cached_property
    def _read_inputs(self) -> Callable[[], Tensors]:
        """Made at its first use, since the zeros that the actor holds before then need not be an observation."""
        return input_reader(self._actor, self._preprocess, self._setup)

    def _act(self, step: int) -> np.ndarray:
        is_random, is_recurrent = step < self._random_until, MEMORY in self._stacks
        inputs = self._read_inputs() if is_recurrent or not is_random else {}
        if is_random:
            spaces = self._setup.spaces
            actions = random_actions(spaces.action, len(self._lengths), self._rng, newest_masks(spaces, self._stacks))
        else:
            actions = self._algorithm.act(inputs, step, self._rng)
        if is_recurrent:
            self._actor.remember(actions, self._algorithm.recurrent_states(inputs))
        return actions

    def _store(self, actions: np.ndarray, results: dict[int, Step | Reset]) -> None:
        actor, again = self._actor, []
        for index, result in results.items():
            if isinstance(result, Reset):
                if result.failed:
                    self._cut_episode(index)
                    if index in self._waiting:
                        again.append(index)
                actor.observe(index, result.observation, first=True)
                continue
            self._log.add(actor.newest(index), actions[index], result.reward, result.outcome, stream=index)
            self._returns[index] += result.reward
            self._lengths[index] += 1
            if result.last_observation is not None:
                self._log.end_episode(result.last_observation, stream=index)
                self._end_episode(self.step, index, result)
            actor.observe(index, result.observation, first=result.last_observation is not None)
        self._actions, self._waiting = None, again
        if not again:
            self.step += len(self._lengths)

    def cut_episodes(self) -> None:
        """End the open episodes in replay, as a time limit would. They are not scored."""
        self.write_backlog()
        for index in range(self._environments.count):
            self._cut_episode(index)

    def state(self) -> dict[str, Any]:
        return {
            "envs": self._environments.state(),
            "rng": self._rng.bit_generator.state,
            "stacks": self._actor.state(),
            "returns": self._returns,
            "lengths": self._lengths,
            "first_values": self._first_values,
            "unfinished": {"actions": self._actions, "waiting": self._waiting, "ended": list(map(list, self._ended))},
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        self._actor.load_state(state["stacks"])
        self._returns, self._lengths = state["returns"], state["lengths"]
        self._first_values = state["first_values"]
        unfinished = state["unfinished"]
        self._actions, self._waiting = unfinished["actions"], list(unfinished["waiting"])
        self._ended = [EndedEpisode(*fields) for fields in unfinished["ended"]]
        if state["envs"] is None:  # they have run on, while the trainer was rebuilt
            return
        restarted = {i: fresh for i, fresh in enumerate(self._environments.restore(state["envs"])) if fresh is not None}
        for index, observation in restarted.items():
            self._cut_episode(index)
            self._actor.observe(index, observation, first=True)
        if restarted:
            self._actions = None
            failed = self._environments.restarts > 0
            logger.warning(
                "The simulator %s: %d of %d "
                "environments did not come back to where they were. Their episodes were cut, as by a time "
                "limit, and new ones started. Nothing is lost, but the run now differs from an unbroken one.",
                "has failed" if failed else "is not deterministic, or its episode was too long to repeat",
                len(restarted),
                self._environments.count,
            )

    def _note_first_values(self, step: int) -> None:
        if 0 not in self._lengths:
            return
        starting = [index for index, length in enumerate(self._lengths) if not length]
        values = self._algorithm.value(self._setup.inputs(self._preprocess, self._actor.stacks(starting)), step)
        for index, value in zip(starting, values.tolist(), strict=True):
            self._first_values[index] = value * self._preprocess.reward_unit

    def _end_episode(self, step: int, index: int, last: Step) -> None:
        total, length, value = self._returns[index], self._lengths[index], self._first_values[index]
        self._ended.append(EndedEpisode(step + index + 1, total, length, value, last.logged))
        self._forget_episode(index)

    def _cut_episode(self, index: int) -> None:
        if self._lengths[index]:
            self._log.end_episode(self._actor.newest(index), stream=index)
        self._forget_episode(index)

    def _forget_episode(self, index: int) -> None:
        self._returns[index], self._lengths[index] = 0.0, 0
        self._algorithm.end_episode(index)
