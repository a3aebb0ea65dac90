"""Reading one metric of the named runs and sweeps. Only what a checkpoint covers counts."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dqn_core.errors import InputError, suggest
from dqn_core.runs.documents import Json
from dqn_core.runs.journal import read_journal
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.sweeps.run_status import RunStatuses, metric_points
from dqn_core.sweeps.sweep import Sweep

logger = logging.getLogger(__name__)

MAX_POINTS = 200


@dataclass(frozen=True)
class Series:
    """One metric of one run."""

    name: str
    state: str
    record: Json
    step: int
    last: float
    best: float
    steps: np.ndarray
    """The steps of the curve. Neighbouring points are averaged if there are many."""
    values: np.ndarray
    code: dict[str, str]
    """Hashes of the user's own code."""
    changed: list[str]
    """The modules and libraries that changed on a resume."""

    @property
    def seed(self) -> int:
        return int(self.record["spec"]["seed"])


def read_series(workspace: Workspace, names: Sequence[str], metric: str) -> list[Series]:
    found, lacking = [], []
    metrics: set[str] = set()
    statuses = RunStatuses(workspace)
    for name, url in dict(runs_named(workspace, names)).items():
        series = None
        if status := statuses.of(name, url):
            with statuses.open_run(name, status) as run:
                series = _read(run, status.state, metric, metrics)
        if series:
            found.append(series)
        else:
            lacking.append(name)
    if not found:
        raise InputError(f"None of these runs has a point of '{metric}' yet.{suggest(metric, metrics)}")
    if lacking:
        logger.warning("Left out, for lack of a point of '%s': %s.", metric, ", ".join(lacking))
    return found


def runs_named(workspace: Workspace, names: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each run's name and, if it belongs to a sweep, its mirror's URL."""
    sweeps = workspace.sweep_names()
    for name in names:
        if workspace.has(name):
            yield name, None
        elif name in sweeps:
            yield from ((run, entry["mirror"]) for run, entry in Sweep(workspace, name).record()["runs"].items())
        else:
            hint = suggest(name, [*sweeps, *workspace.names()])
            raise InputError(f"There is no run or sweep '{name}' in {workspace.home}.{hint}")


def _read(run: Run, state: str, metric: str, metrics: set[str]) -> Series | None:
    if (checkpoint := run.checkpoints.latest()) is None:
        return None
    points = metric_points(read_journal(run.journal_path, checkpoint.manifest["journal"]["bytes"]), metric, metrics)
    if not len(curve := points[np.isfinite(points[:, 1])]):
        return None
    steps, values = np.array([part.mean(axis=0) for part in np.array_split(curve, min(len(curve), MAX_POINTS))]).T
    last, best = float(curve[-1, 1]), float(curve[:, 1].max())
    machine = checkpoint.manifest["machine"]
    code, changed = machine["code"], machine["changed"]
    return Series(run.name, state, run.record(), checkpoint.step, last, best, steps, values, code, changed)
