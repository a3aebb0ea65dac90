"""Feeding the network's running statistics from replay, which holds played and imported steps alike."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dqn_core.envs.goals import GoalRules, goal_parts
from dqn_core.networks.preprocess import Preprocess
from dqn_core.replay import ReplayLog
from dqn_core.spec.agent import AgentSpec
from dqn_core.training.glitches import GlitchFilter

_BLOCK_BYTES = 1 << 20


class Normalizer:
    def __init__(
        self, preprocess: Preprocess, log: ReplayLog, agent: AgentSpec, goal_rules: GoalRules | None = None
    ) -> None:
        self._rows = 0
        """How many rows of each stream have been counted."""
        self._statistics, self._reward_scale = preprocess.statistics, preprocess.reward_scale
        self._log, self._agent = log, agent
        self._goal_rules, self._filter = goal_rules, GlitchFilter(log)
        self._stand_ins = dict([goal_parts(preprocess.spaces)[::-1]] if goal_rules else [])
        """Hindsight replay shows the network achieved goals as desired ones, so their statistics count both."""
        self._returns = [0.0] * log.streams
        """The discounted sum of each stream's rewards, since its episode began."""
        self._episodes = [0] * log.streams

    def catch_up(self) -> None:
        """Count the new rows. Call it between rounds: within one, a batch must not depend on when it is loaded."""
        columns = self._log.columns
        for name, statistics in self._statistics.items():
            for streams, rows in self._new_steps(columns[name].layout.field.nbytes):
                statistics.add(self._filter.observations(name, streams, rows, statistics))
                if name in self._stand_ins:
                    statistics.add(self._filter.observations(self._stand_ins[name], streams, rows, statistics))
        if self._reward_scale is not None:
            if self._goal_rules and not self._reward_scale.count:  # no real episode may earn it for a long time
                self._reward_scale.add(np.array([self._goal_rules.highest_reward]))
            for streams, rows in self._new_steps(64):
                self._reward_scale.add(self._running_returns(streams, rows, float(self._reward_scale.peak)))
        self._rows = self._log.rows

    def _new_steps(self, bytes_each: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The streams and rows of the steps that have not been counted, in blocks."""
        log, block = self._log, max(1, _BLOCK_BYTES // bytes_each)
        for start in range(max(self._rows * log.streams, log.window.start), log.window.stop, block):
            rows, streams = np.divmod(np.arange(start, min(start + block, log.window.stop)), log.streams)
            yield streams, rows

    def _running_returns(self, streams: np.ndarray, rows: np.ndarray, peak: float) -> np.ndarray:
        episodes = self._log.columns["episode"].read(streams, rows)
        if self._agent.clip_rewards:
            rewards = self._log.columns["reward"].read(streams, rows).clip(-1, 1)
        else:
            rewards = self._filter.rewards(streams, rows, peak)
        found, gamma = [], self._agent.gamma
        for stream, reward, episode in zip(streams.tolist(), rewards.tolist(), episodes.tolist(), strict=True):
            earlier = self._returns[stream] if episode == self._episodes[stream] else 0.0
            self._returns[stream], self._episodes[stream] = gamma * earlier + reward, episode
            found.append(self._returns[stream])
        return np.array(found)

    def state(self) -> dict[str, Any]:
        return {"rows": self._rows, "returns": np.array(self._returns), "episodes": np.array(self._episodes)}

    def load_state(self, state: dict[str, Any]) -> None:
        self._rows, self._returns, self._episodes = state["rows"], state["returns"].tolist(), state["episodes"].tolist()
