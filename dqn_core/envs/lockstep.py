"""Stepping all of a process's simulators into shared arrays, where an observation is one short vector of floats.

A step that ends an episode, or is unusual in any other way, is left to `Simulator.step`, so the results are the same.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete

from dqn_core.control.plants.env import PlantEnv
from dqn_core.envs.groups import Results
from dqn_core.envs.history import History
from dqn_core.envs.silence import SilenceWatch
from dqn_core.envs.simulator import Simulator, Step
from dqn_core.errors import SimulatorError
from dqn_core.replay.log import OBSERVATION, Outcome
from dqn_core.spec.env import EnvSpec

_MAX_ROWS, _MAX_STEPS = 256, 8192  # that the shared arrays hold, of each environment and of all
_LONGEST_VECTOR = 128  # beyond it, NumPy checks an observation sooner than Python


class Stretch(NamedTuple):
    """Some steps of every environment, of which only the last may be unusual.

    The arrays are shaped (steps, environments, ...), and later steps overwrite them.
    """

    actions: np.ndarray
    observations: np.ndarray
    """What to act on after each step."""
    rewards: np.ndarray
    unusual: dict[int, Step]
    """The whole last `Step` of each environment that has more to tell, such as the end of an episode."""
    failed: dict[int, Step | SimulatorError]
    """If a simulator has failed in one further step: every environment's result of that one."""


class Lockstep:
    """Steps `simulators`. Their `histories` lag behind until a `pause`, which must precede any other use of either."""

    def __init__(self, simulators: Mapping[int, Simulator], histories: Sequence[History], watch: SilenceWatch) -> None:
        self._simulators, self._histories, self._watch = simulators, histories, watch
        spaces = simulators[0].spaces
        self.longest = max(1, min(_MAX_ROWS, _MAX_STEPS // len(histories)))
        """The most steps of each environment in a stretch."""
        shape, observation, action = (self.longest, len(histories)), spaces.fields[OBSERVATION], spaces.action_field
        self._actions = np.zeros((*shape, *action.shape), action.dtype)
        self._observations = np.zeros((*shape, *observation.shape), observation.dtype)
        self._rewards = np.zeros(shape)
        self._is_scalar = isinstance(spaces.action, Discrete)
        self._used = self._taken = 0
        self._has_wrapped = False
        self._unusual: Results = {}
        self._failed: Results = {}
        self._recorded = [0] * len(histories)
        """The row up to which each history is up to date."""

    def step(self, actions: np.ndarray) -> np.ndarray | None:
        """Step every simulator, and return the observations. After None, `take_stretch` must come next."""
        if self._used == self.longest:
            self._clear()
            self._has_wrapped = True
        row = self._used
        self._actions[row] = actions
        if unusual := self._step(row):
            self._finish(row, unusual)
            return None
        self._used = row + 1
        return None if row + 1 == self.longest else self._observations[row]

    def take_stretch(self) -> Stretch:
        """The steps since the last call. Those that have `failed` are for the caller to add to the histories."""
        rows = slice(self._taken, self._used)
        stretch = Stretch(
            self._actions[rows], self._observations[rows], self._rewards[rows], self._unusual, self._failed
        )
        self._taken, self._unusual, self._failed = self._used, {}, {}
        return stretch

    def pause(self) -> bool:
        """Bring the histories and the simulators up to date. Return whether there was a step since the last pause."""
        has_stepped = self._used > 0 or self._has_wrapped
        self._clear()
        self._has_wrapped = False
        return has_stepped

    def _clear(self) -> None:
        for index in range(len(self._histories)):
            self._catch_up(index)
        self._used, self._taken, self._recorded = 0, 0, [0] * len(self._histories)

    def _step(self, row: int) -> Results:
        """Fill a row of the arrays, and return the results that do not fit there."""
        observations, rewards = self._observations[row], []
        unusual: Results = {}
        actions = self._actions[row].tolist() if self._is_scalar else self._actions[row].copy()
        self._watch.begin("step")
        try:
            for index in range(len(observations)):
                simulator = self._simulators[index]
                try:
                    reward, returned = simulator.step_into(observations, index, actions[index])
                    if returned is not None:
                        unusual[index] = simulator.step_from(returned, self._due_seed(index))
                except SimulatorError as error:
                    reward, unusual[index] = 0.0, error
                rewards.append(reward)
        finally:
            self._watch.end()
        self._rewards[row] = rewards
        return unusual

    def _finish(self, row: int, unusual: Results) -> None:
        observations, rewards = self._observations[row], self._rewards[row]
        if any(isinstance(result, SimulatorError) for result in unusual.values()):
            for index, reward in enumerate(rewards.tolist()):
                plain = Step({OBSERVATION: observations[index].copy()}, reward, Outcome.NONE, None)
                self._failed[index] = unusual.get(index, plain)
            return
        for index, result in unusual.items():
            observations[index], rewards[index] = result.observation[OBSERVATION], result.reward
            self._histories[index].add_or_begin(self._actions[row, index], result)
            self._recorded[index] = row + 1
        self._used, self._unusual = row + 1, unusual

    def _due_seed(self, index: int) -> int | None:
        self._catch_up(index)
        return self._histories[index].due_seed

    def _catch_up(self, index: int) -> None:
        if (first := self._recorded[index]) < self._used:
            rows = slice(first, self._used), index
            self._histories[index].extend(self._actions[rows], self._observations[rows], self._rewards[rows])
            self._recorded[index] = self._used


class PlantLockstep(Lockstep):
    """Steps all episodes of a compiled plant in one call.

    Each is borrowed from its `PlantEnv`, which takes an episode's last step, and any that breaks, and draws the next.
    """

    def __init__(self, simulators: Mapping[int, Simulator], histories: Sequence[History], watch: SilenceWatch) -> None:
        super().__init__(simulators, histories, watch)
        batch, count = self._plant_env(0).batch, len(histories)
        assert batch.compiled
        self._rows = np.zeros((count, batch.columns.width))
        self._noise = np.zeros((self.longest, count, len(batch.plant.sensors)))
        self._is_left = np.zeros(count, bool)
        arrays = (self._rows, self._actions, self._noise, self._observations, self._rewards, self._is_left)
        self._step_plainly = batch.compiled.plain_stepper(*arrays)
        self._borrowed_at: dict[int, int] = {}
        """The row from which each borrowed episode has been stepped here."""
        self._stepped = 0

    def _clear(self) -> None:
        for index in list(self._borrowed_at):
            self._hand_back(index, self._stepped)
        super()._clear()

    def _step(self, row: int) -> Results:
        if len(self._borrowed_at) < len(self._rows):
            for index in self._simulators.keys() - self._borrowed_at.keys():
                self._rows[index], self._noise[row:, index] = self._plant_env(index).lend(self.longest - row)
                self._borrowed_at[index] = row
        unusual: Results = {}
        any_left, self._stepped = self._step_plainly(row), row + 1
        for index in self._is_left.nonzero()[0].tolist() if any_left else ():
            self._hand_back(index, row)
            self._watch.begin("step")
            try:
                unusual[index] = self._simulators[index].step(self._actions[row, index], self._due_seed(index))
            except SimulatorError as error:
                unusual[index] = error
            finally:
                self._watch.end()
        return unusual

    def _hand_back(self, index: int, row: int) -> None:
        self._plant_env(index).take_back(self._rows[index], row - self._borrowed_at.pop(index))

    def _plant_env(self, index: int) -> PlantEnv:
        env = self._simulators[index].env
        assert isinstance(env, PlantEnv)
        return env


def lockstep_class(simulator: Simulator, spec: EnvSpec) -> type[Lockstep] | None:
    """What can step copies of this simulator together, if anything."""
    env, space, action = simulator.env, simulator.spaces.observation, simulator.spaces.action
    if isinstance(env, PlantEnv) and env.batch.compiled:
        return PlantLockstep
    is_vector = isinstance(space, Box) and len(space.shape) == 1 and space.dtype in (np.float32, np.float64)
    is_plain = is_vector and simulator.spaces.fields[OBSERVATION].shape[0] <= _LONGEST_VECTOR
    has_rows = bool(action.shape) or isinstance(action, Discrete)  # a row of actions without a shape is no array
    return Lockstep if is_plain and has_rows and not (spec.action_mask or spec.log_info) else None
