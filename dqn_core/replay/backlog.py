"""Steps of all streams that wait to be added to the log together, at a small part of the cost of adding each."""

import numpy as np

from dqn_core.replay.log import OBSERVATION, ReplayLog

_STEPS = 4096


class Backlog:
    """Holds steps whose observation is one array. The log has them only after `write`. Nothing is checked."""

    def __init__(self, log: ReplayLog, longest: int) -> None:
        self._log, self._used = log, 0
        shape = (max(longest, _STEPS // log.streams), log.streams)
        fields = {name: log.columns[name].layout.field for name in (OBSERVATION, "action", "reward", "outcome")}
        self._columns = {name: np.zeros((*shape, *field.shape), field.dtype) for name, field in fields.items()}
        self._observations, self._actions, _, self._outcomes = self._columns.values()
        self._rewards = self._columns["reward"] = np.zeros(shape)  # `reward_range` takes them before they are rounded
        self._endings: list[tuple[int, int, np.ndarray]] = []

    def add(self, observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> None:
        """Take some steps of each stream, shaped (rows, streams, ...), and no more than `longest`."""
        if self._used + len(rewards) > len(self._rewards):
            self.write()
        rows = slice(self._used, self._used + len(rewards))
        self._observations[rows], self._actions[rows], self._rewards[rows] = observations, actions, rewards
        self._used = rows.stop

    def amend(self, stream: int, outcome: int, last_observation: np.ndarray | None) -> None:
        """Give a stream's newest step an outcome, and with `last_observation`, end its episode."""
        self._outcomes[self._used - 1, stream] = outcome
        if last_observation is not None:
            self._endings.append((self._used - 1, stream, last_observation))

    def write(self) -> None:
        if self._used:
            self._log.extend({name: values[: self._used] for name, values in self._columns.items()}, self._endings)
            self._outcomes[: self._used], self._used, self._endings = 0, 0, []
