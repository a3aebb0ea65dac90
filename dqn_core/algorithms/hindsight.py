"""Hindsight experience replay (Andrychowicz et al. 2017), with goals from later in the same episode.

Goals, rewards and endings are replaced as a batch is loaded, so the log holds only what happened.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from dqn_core.algorithms.prefetcher import Prefetcher
from dqn_core.algorithms.protocol import Algorithm, Setup, Transitions
from dqn_core.envs.actor import Actor
from dqn_core.envs.goals import GoalRules, goal_parts
from dqn_core.networks.preprocess import Preprocess
from dqn_core.replay import Outcome, ReplayLog
from dqn_core.replay.futures import last_rows, next_values
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.traits import PER_PHASE, keys_with

_KEPT = -1  # in the place of a goal's row, for a transition that keeps its real goal
_BLOCK_BYTES = 1 << 20


class HindsightReplay(Prefetcher):
    """Replays a share of the transitions as if a goal that their episode achieved later had been the desired one.

    The log holds only what happened. Goals, rewards and endings are replaced as a batch is loaded, before it is
    normalised. The goals are chosen with the transitions, so a batch does not depend on when it is loaded.
    """

    def __init__(
        self, algorithm: Algorithm, preprocess: Preprocess, setup: Setup, log: ReplayLog, actor: Actor
    ) -> None:
        super().__init__(algorithm, preprocess, setup, log, actor)
        assert setup.spec.replay.hindsight
        assert setup.goal_rules
        self._log, self._rules, self._share = log, setup.goal_rules, setup.spec.replay.hindsight.share
        self._parts = goal_parts(setup.spaces)
        self._endings = GoalEndings(log, self._rules, self._parts, setup.spec.env)
        self._goal_rows = self._steps
        """For each of the steps that were drawn, the row that led to its new goal."""

    def draw(self, count: int, step: int) -> None:
        super().draw(count, step)
        self._goal_rows = self._steps
        if self._steps.size:
            self._endings.catch_up()
            rows, streams = np.divmod(self._steps, self._log.streams)
            later = self._rng.integers(rows, last_rows(self._log, streams, rows), endpoint=True)
            self._goal_rows = np.where(self._rng.random(rows.shape) < self._share, later, _KEPT)

    def _load(self, steps: np.ndarray, weights: np.ndarray | None) -> Transitions:
        goal_rows = self._goal_rows[self._next_batch :].ravel()[: len(steps)]
        achieved, desired = self._parts
        chosen, field = goal_rows != _KEPT, self._log.columns[desired].layout.field
        goals = np.zeros((len(steps), *field.shape), field.dtype)
        goals[chosen] = next_values(self._log, achieved, steps[chosen] % self._log.streams, goal_rows[chosen])
        batch = self._sampler.load(steps, rescore=partial(self._rescore, steps, chosen, goals))
        for stacks in (batch.observation, batch.next_observation):
            stacks[desired][chosen] = goals[chosen, None]
        return Transitions.of(batch, steps, weights, self._preprocess, self._setup)

    def _rescore(
        self,
        steps: np.ndarray,
        chosen: np.ndarray,
        goals: np.ndarray,
        rewards: np.ndarray,
        terminal: np.ndarray,
        in_episode: np.ndarray,
    ) -> None:
        """Rewrite `rewards` and `terminal`, shaped (horizon, batch), for the `goals` of the `chosen` steps."""
        offsets, places = at = (in_episode & chosen).nonzero()
        if not places.size:
            return
        rows, streams = np.divmod(steps[places], self._log.streams)
        rows, rules, endings = rows + offsets, self._rules, self._endings
        achieved = next_values(self._log, self._parts[0], streams, rows)
        reward = rules.reward(achieved, goals[places])
        ends = endings.ends_at(rules.closeness(achieved, goals[places], reward))
        # What did not come from the real goal stays: a cost of acting, a crash and its penalty.
        if (real := (terminal[at] | rules.has_other_terms).nonzero()[0]).size:
            real_reward, closeness = real_scores(self._log, rules, self._parts, streams[real], rows[real])
            reward[real] += (rewards[at][real] - real_reward) * (rows[real] >= endings.first_row)
            ends[real] |= terminal[at][real] & ~endings.ends_at(closeness)
        rewards[at], terminal[at] = reward, ends

    def state(self) -> dict[str, Any]:
        return super().state() | {"goal_rows": self._goal_rows, "endings": self._endings.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self._goal_rows = state["goal_rows"].copy()
        self._endings.load_state(state["endings"])


def real_scores(
    log: ReplayLog, rules: GoalRules, parts: tuple[str, str], streams: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The reward and the closeness of these rows for their real goals.

    A goal that moves may do so before the step is scored or after, so the one is taken that explains its reward.
    """
    achieved, desired = (next_values(log, name, streams, rows) for name in parts)
    reward, before = rules.reward(achieved, desired), log.columns[parts[1]].read(streams, rows)
    if (moved := (before != desired).reshape(len(rows), -1).any(1).nonzero()[0]).size:
        stored = log.columns["reward"].read(streams[moved], rows[moved])
        other = rules.reward(achieved[moved], before[moved])
        is_better = np.abs(stored - other) < np.abs(stored - reward[moved])
        reward[moved[is_better]], desired[moved[is_better]] = other[is_better], before[moved[is_better]]
    return reward, rules.closeness(achieved, desired, reward)


class GoalEndings:
    """Learns from the real steps how close to a goal an episode ends: closer than any episode has gone on from."""

    def __init__(self, log: ReplayLog, rules: GoalRules, parts: tuple[str, str], env: EnvSpec) -> None:
        self._log, self._rules, self._parts = log, rules, parts
        self._simulator = env.model_dump_json(include=set(keys_with(PER_PHASE, EnvSpec)), exclude_defaults=True)
        self.first_row = 0
        """The first row of the present simulator. An earlier phase's may have had other rules."""
        self._rows = 0
        self._closest = np.full(2, -math.inf)
        """The highest closeness of a step that went on, and of one that terminated."""

    def ends_at(self, closeness: np.ndarray) -> np.ndarray:
        went_on, terminated = self._closest
        is_ending = terminated > went_on or self._rules.may_end_on_success
        ends: np.ndarray = is_ending & (closeness > max(went_on, self._rules.closeness_of_a_miss))
        return ends

    def catch_up(self) -> None:
        """Look at the rows that are new, apart from the newest, whose next observation may be missing."""
        log = self._log
        block = max(1, _BLOCK_BYTES // log.columns[self._parts[0]].layout.field.nbytes)
        stop = (log.rows - 1) * log.streams
        for start in range(max(self._rows * log.streams, log.window.start), stop, block):
            rows, streams = np.divmod(np.arange(start, min(start + block, stop)), log.streams)
            _, closeness = real_scores(log, self._rules, self._parts, streams, rows)
            terminated = log.columns["outcome"].read(streams, rows) == Outcome.TERMINATED.value
            np.maximum.at(self._closest, terminated.astype(int), closeness)
        self._rows = max(self._rows, log.rows - 1)

    def state(self) -> dict[str, Any]:
        return {"simulator": self._simulator, "first_row": self.first_row, "rows": self._rows, "closest": self._closest}

    def load_state(self, state: dict[str, Any]) -> None:
        if state["simulator"] == self._simulator:
            self.first_row, self._rows, self._closest = state["first_row"], state["rows"], state["closest"].copy()
        else:
            self.first_row = self._rows = self._log.rows
