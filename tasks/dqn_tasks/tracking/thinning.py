"""Choosing the journal's points that go to MLflow, which takes a thousand or two a second."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dqn_core.runs.journal import Entry

POINTS_PER_DOUBLING = 1000


class MetricPoint(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int
    is_revision: bool


class Thinning:
    """Keeps a metric's first 2,000 points, then every second up to 4,000, every fourth up to 8,000, and so on.

    MLflow cannot delete a point, so the choice depends only on how many came before, and never on how many follow
    or on where the run was resumed.
    """

    def __init__(self) -> None:
        self.newest_if_dropped: dict[str, MetricPoint] = {}
        self._counts: Counter[str] = Counter()

    def kept(self, entries: Iterable[Entry]) -> Iterator[MetricPoint]:
        """Yield the points to send. `entries` go on from those of the last call."""
        for entry in entries:
            for key, value in entry.metrics.items():
                number = self._counts[key]
                self._counts[key] += 1
                point = self.newest_if_dropped[key] = MetricPoint(
                    key, value, entry.timestamp_ms, entry.step, entry.is_revision
                )
                if entry.is_revision or number % 2 ** (number // (2 * POINTS_PER_DOUBLING)).bit_length() == 0:
                    del self.newest_if_dropped[key]
                    yield point
