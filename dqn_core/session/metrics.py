"""The metrics of an open run: its journal, the latest value of each, and the learning curve."""

import operator
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from dqn_core.diagnostics.curve import Curve
from dqn_core.errors import StorageError
from dqn_core.runs.documents import Json
from dqn_core.runs.journal import Journal, read_journal
from dqn_core.runs.run import Run
from dqn_core.spec.model import Spec
from dqn_core.training.clock import Clock

CURVE = "curve.png"
_CURVE_SECONDS = 60.0


def time_metrics(clock: Clock) -> dict[str, float]:
    return {f"time/{part}_s": seconds for part, seconds in clock.split().items()}


class MetricLog:
    def __init__(self, run: Run, spec: Spec, committed: Json | None) -> None:
        """`committed` is what `commit` gave the checkpoint. Later points are dropped."""
        self.latest: dict[str, float] = {}
        self._journal = Journal(run.journal_path, committed)
        self.commit, self.close = self._journal.commit, self._journal.close
        self._curve = Curve(f"{run.name}: {spec.env.name or 'offline'}", spec.graph.phases)
        self._curve_path, self._drawn_at = run.artifacts_path / CURVE, time.monotonic()
        for entry in read_journal(run.journal_path, committed["bytes"] if committed else 0):
            self._note(entry.step, entry.metrics)

    def record(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        """Log the metrics that have no point at `step` yet, and return them."""
        return self._note(step, self._journal.add(step, metrics))

    def revise(self, step: int, metrics: Mapping[str, float]) -> dict[str, float]:
        """Replace the points at `step` whose value differs in `metrics`, and return the new ones."""
        changed = {name: value for name, value in metrics.items() if value != self.latest.get(name)}
        return self._note(step, self._journal.revise(step, changed))

    def draw_curve(self, offload: Callable[[Callable[[], None]], object] = operator.call) -> None:
        self._drawn_at = time.monotonic()
        offload(partial(self._curve.draw, self._curve_path))

    def draw_curve_if_due(self) -> None:
        if time.monotonic() - self._drawn_at > _CURVE_SECONDS:
            with suppress(StorageError):
                self.draw_curve()

    def _note(self, step: int, metrics: dict[str, float]) -> dict[str, float]:
        self._curve.add(step, metrics)
        self.latest.update(metrics)
        return metrics
