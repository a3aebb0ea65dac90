"""Reading sequences: runs of one episode's transitions, each with the history that leads up to it."""

from dataclasses import dataclass

import numpy as np

from dqn_core.replay.sampler import Sampler, Stacks


@dataclass(frozen=True)
class Histories:
    """What a recurrent network reads, in order, to reach each transition of some sequences and its next observation.

    Arrays begin with the axes (sequences, positions). A history that is shorter than that repeats its last position.
    """

    observation: dict[str, np.ndarray]
    """The stacked frames by column name."""
    previous_action: np.ndarray
    is_first: np.ndarray
    """Whether a position is its episode's first, and so has no previous action."""
    positions: np.ndarray
    """The position of each transition's observation, shaped (sequences, length)."""
    next_positions: np.ndarray
    """The position of each transition's next observation."""


class SequenceSampler:
    """Chooses sequences of up to `length` transitions, and reads their histories.

    Sequences are rows of step numbers. A shorter one fills its row by repeating its steps, so no entry is padding.
    """

    def __init__(self, sampler: Sampler, *, length: int, burn_in: int = 0) -> None:
        self.sampler, self.length, self.burn_in = sampler, length, burn_in
        self._log = sampler.log
        self._single_steps = Sampler(sampler.log, stack=sampler.stack)

    def around(self, anchors: np.ndarray, offsets: np.ndarray, within: range) -> np.ndarray:
        """The sequences that begin `offsets` rows before their `anchors`, cut to their episodes and to `within`.

        If anchors are uniform, and offsets uniform below `length`, every step has the same expected share of the
        entries: a sequence is drawn in proportion to its length, and repeats its steps in inverse proportion.
        """
        rows, streams = np.divmod(anchors, self._log.streams)
        lowest = np.maximum(rows - offsets, self._first_rows(within.start, streams))
        highest = np.minimum(rows - offsets + self.length, self._first_rows(within.stop, streams)) - 1
        first, last = self._within_episode(streams, rows, lowest, highest)
        return self._filled(streams, first, last + 1 - first, rows - first)

    def covering(self, within: range) -> np.ndarray:
        """Sequences that share the steps of `within` among them. Each begins where the last one or an episode ended."""
        found = []
        for anchor in within[: self._log.streams]:
            rows, streams = np.divmod(np.arange(anchor, within.stop, self._log.streams), self._log.streams)
            episodes = self._log.columns["episode"].read(streams, rows)
            starts = np.flatnonzero((np.arange(len(rows)) - np.searchsorted(episodes, episodes)) % self.length == 0)
            found.append(self._filled(streams[starts], rows[starts], np.diff(starts, append=len(rows)), 0 * starts))
        return np.concatenate(found)

    def advise(self, steps: np.ndarray) -> None:
        """Start the disk reads of the sequences' burn-in."""
        earlier = steps[:, :1] - self._log.streams * np.arange(self.burn_in + 1)
        self._single_steps.advise(earlier[earlier >= self._log.window.start])

    def history(self, steps: np.ndarray, oldest: int, upcoming: Stacks | None = None) -> Histories:
        """Read the sequences' histories. Each begins `burn_in` steps early, or with its episode, or at `oldest`."""
        log, n_step = self._log, self.sampler.n_step
        rows, streams = np.divmod(steps, log.streams)
        streams, begin = streams[:, 0], rows.min(1)
        lowest = np.maximum(begin - self.burn_in, self._first_rows(oldest, streams))
        highest = np.minimum(rows.max(1) + n_step, np.array(log.columns["episode"].lengths)[streams]) - 1
        earliest, last = self._within_episode(streams, begin, np.maximum(lowest - 1, 0), highest)
        first = np.maximum(earliest, lowest)

        # Each position but the first is what followed a step, which may be an episode's last observation.
        taken = np.minimum(first[:, None] + np.arange(self.burn_in + self.length + n_step - 1), last[:, None])
        loaded = self._single_steps.load((taken * log.streams + streams[:, None]).ravel(), upcoming=upcoming)

        def by_sequence(values: np.ndarray) -> np.ndarray:
            return values.reshape(*taken.shape, *values.shape[1:])

        observation = {
            name: np.concatenate([loaded.observation[name][:: taken.shape[1], None], by_sequence(following)], 1)
            for name, following in loaded.next_observation.items()
        }
        actions = np.concatenate(
            [log.columns["action"].read(streams, earliest)[:, None], by_sequence(loaded.action)], 1
        )
        is_first = np.zeros(actions.shape[:2], bool)
        is_first[:, 0] = earliest == first
        next_rows = np.minimum(rows + self.sampler.horizon, last[:, None] + 1)
        return Histories(observation, actions, is_first, rows - first[:, None], next_rows - first[:, None])

    def _first_rows(self, step: int, streams: np.ndarray) -> np.ndarray:
        """Each stream's first row whose step number is `step` or more."""
        return np.asarray(-((streams - step) // self._log.streams))

    def _within_episode(
        self, streams: np.ndarray, rows: np.ndarray, lowest: np.ndarray, highest: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last row, from `lowest` to `highest`, that belong to the episode of each of `rows`."""
        span = np.minimum(lowest + np.arange((highest - lowest).max() + 1)[:, None], highest)
        episodes = self._log.columns["episode"]
        is_inside = episodes.read(streams, span) == episodes.read(streams, rows)
        return np.where(is_inside, span, rows).min(0), np.where(is_inside, span, rows).max(0)

    def _filled(self, streams: np.ndarray, first: np.ndarray, counts: np.ndarray, again: np.ndarray) -> np.ndarray:
        """Rows of step numbers: `counts` steps from the row `first`, then these in a cycle from the place `again`."""
        places, counts = np.arange(self.length), counts[:, None]
        places = np.where(places < counts, places, (places + again[:, None]) % counts)
        return np.asarray((first[:, None] + places) * self._log.streams + streams[:, None])
