"""Turning step numbers into transitions: frame stacks and n-step returns are assembled here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from dqn_core.errors import InputError
from dqn_core.replay.log import LAST, Outcome, ReplayLog
from dqn_core.text.foreign import described

Stacks = Mapping[str, np.ndarray]
Rescore = Callable[[np.ndarray, np.ndarray, np.ndarray], None]
"""Changes rewards and terminal flags in place, before they are summed. Both are shaped (horizon, batch), as is the
third argument, which says which of them lie within the sampled step's episode."""


@dataclass(frozen=True)
class Batch:
    """Transitions whose TD target is `reward + discount * value(next_observation)`."""

    observation: dict[str, np.ndarray]
    """The stacked frames by column name, each shaped (batch, stack, ...), oldest frame first."""
    action: np.ndarray
    reward: np.ndarray
    """The discounted sum of up to n rewards."""
    discount: np.ndarray
    """γ to the power of the steps really taken, or 0 if they reached a terminal state."""
    next_observation: dict[str, np.ndarray]


class Sampler:
    """Reads transitions from a log. An episode's first frame fills the stack until it has more."""

    def __init__(
        self,
        log: ReplayLog,
        *,
        stack: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        clip_rewards: bool = False,
        life_loss: bool = False,
    ) -> None:
        if not isinstance(log, ReplayLog):
            raise InputError(f"A Sampler reads a ReplayLog, but got {described(log)}. Pass ReplayLog.open(FOLDER).")
        if n_step < 1 or not 1 <= stack <= log.history + 1:
            raise InputError(f"n_step must be at least 1, and stack from 1 to {log.history + 1} for this log.")
        self.log = log
        self.stack = stack
        self.n_step = n_step
        self.horizon = n_step
        """The rewards that `load` sums. It may be set to anything from 1 to `n_step`, and `ready` stays the same."""
        self._clip_rewards = clip_rewards
        self._life_loss = life_loss
        self._powers = gamma ** np.arange(n_step + 1)
        # Offsets from a sampled row. Time is the first axis of every index array below.
        self._offsets = np.arange(1 - stack, n_step + 1)[:, None]

    @property
    def _span(self) -> np.ndarray:
        return self._offsets[: self.stack + self.horizon]

    @property
    def ready(self) -> range:
        """The step numbers that can be sampled: the window, less the newest steps, whose future is open."""
        log = self.log
        window, rows = log.window, log.rows
        numbers = log.columns["episode"]
        if rows and any(numbers.at(stream, rows - 1).item() == now for stream, now in enumerate(log.episodes)):
            rows -= self.n_step
        return range(window.start, max(window.start, rows * log.streams))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw step numbers, uniformly and with replacement."""
        ready = self.ready
        if not ready:
            raise InputError("The replay log holds no complete transition yet.")
        return rng.integers(ready.start, ready.stop, count)

    def sample(self, count: int, rng: np.random.Generator) -> Batch:
        return self.load(self.draw(count, rng))

    def advise(self, steps: np.ndarray) -> None:
        """Start the disk reads for a later `load`, all at once. It pays when the store is larger than RAM."""
        rows, streams = np.divmod(steps, self.log.streams)
        span = (rows + self._span).clip(0, self.log.rows - 1)
        for name, column in self.log.columns.items():
            if not name.startswith(LAST):
                column.advise(streams, span)

    def load(self, steps: np.ndarray, *, rescore: Rescore | None = None, upcoming: Stacks | None = None) -> Batch:
        """Read these steps. Those newer than `ready` need `upcoming`: the stacks that the streams act on next."""
        log, now = self.log, self.stack - 1
        rows, streams = np.divmod(steps, log.streams)
        span = rows + self._span
        lengths = np.array(log.columns["episode"].lengths)[streams]
        stored = np.minimum(np.maximum(span, 0), lengths - 1)
        episodes = np.where(
            span < lengths, log.columns["episode"].read(streams, stored), np.array(log.episodes)[streams]
        )
        in_episode = (episodes == episodes[now]) & (span >= 0)

        rewards = log.columns["reward"].read(streams, stored[now:-1])
        outcomes = log.columns["outcome"].read(streams, stored[now:-1])
        terminal = outcomes != Outcome.NONE.value if self._life_loss else outcomes == Outcome.TERMINATED.value
        if rescore:
            rescore(rewards, terminal, in_episode[now:-1])
        counted = in_episode[now:-1] & (terminal.cumsum(0) == terminal)
        taken = counted.sum(0)
        if self._clip_rewards:
            rewards = rewards.clip(-1, 1)
        reward = (rewards * counted * self._powers[: self.horizon, None]).sum(0)
        discount = np.where((terminal & counted).any(0), 0.0, self._powers[taken])

        first = rows - in_episode[:now].sum(0)
        frames = np.maximum(np.array([span[: now + 1], span[: now + 1] + taken]), first)
        ended = (~in_episode[now + taken, np.arange(len(steps))]).nonzero()[0]
        frames[1, -1, ended] -= 1  # a stand-in row; the episode's last observation replaces it below
        newest = (frames[1, -1] == lengths).nonzero()[0]
        frames[1, -1, newest] -= 1  # likewise
        observation, next_observation = {}, {}
        for name in log.observation_names:
            values = log.columns[name].read(streams, frames)
            if ended.size:
                values[1, -1, ended] = log.columns[LAST + name].read(streams[ended], episodes[now, ended])
            if upcoming:
                values[1, -1, newest] = upcoming[name][streams[newest], -1]
            observation[name], next_observation[name] = values.swapaxes(1, 2)
        action = log.columns["action"].read(streams, rows)
        return Batch(observation, action, reward.astype(np.float32), discount.astype(np.float32), next_observation)
