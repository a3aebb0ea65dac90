"""The scores so far, which the stop and save rules and the progress bar read."""

from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any


class Scores:
    def __init__(self, window: int) -> None:
        self.episodes = 0
        self.evaluations = 0
        self.episode_return: float | None = None
        """The return of the latest episode; the best, if several ended together."""
        self.eval_return: float | None = None
        self._sums: dict[str, list[float]] = {}
        self._returns: deque[float] = deque(maxlen=window)
        self._lengths: deque[int] = deque(maxlen=window)

    def add_episode(self, total: float, length: int, *, with_previous: bool = False) -> None:
        self.episodes += 1
        previous = self.episode_return
        self.episode_return = max(total, previous) if with_previous and previous is not None else total
        self._returns.append(total)
        self._lengths.append(length)

    def add_to_summary(self, figures: Mapping[str, float]) -> int:
        """Add an episode's figures to those that are not yet logged. Return how many episodes those are."""
        for key, value in figures.items():
            total, count = self._sums.get(key, (0.0, 0))
            self._sums[key] = [total + value, count + 1]
        return int(max(count for _, count in self._sums.values()))

    def take_summary(self) -> dict[str, float]:
        """The means of the figures that are not yet logged."""
        sums, self._sums = self._sums, {}
        return {key: total / count for key, (total, count) in sums.items()}

    def add_evaluation(self, mean: float) -> None:
        self.evaluations += 1
        self.eval_return = mean

    def forget_evaluation(self) -> None:
        self.eval_return = None

    @property
    def window_is_full(self) -> bool:
        return len(self._returns) == self._returns.maxlen

    @property
    def average_return(self) -> float | None:
        return fmean(self._returns) if self._returns else None

    @property
    def average_length(self) -> float | None:
        return fmean(self._lengths) if self._lengths else None

    def state(self) -> dict[str, Any]:
        return {
            "episodes": self.episodes,
            "evaluations": self.evaluations,
            "episode_return": self.episode_return,
            "eval_return": self.eval_return,
            "returns": list(self._returns),
            "lengths": list(self._lengths),
            "sums": dict(self._sums),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.episodes, self.evaluations = state["episodes"], state["evaluations"]
        self.episode_return, self.eval_return = state["episode_return"], state["eval_return"]
        self._returns.extend(state["returns"])
        self._lengths.extend(state["lengths"])
        self._sums = dict(state["sums"])
