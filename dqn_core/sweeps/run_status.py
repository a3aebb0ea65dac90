"""How a sweep's runs stand. One that trained on another machine is known from its mirror."""

import logging
import tempfile
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dqn_core.mirror.commits import Commit, Mirror
from dqn_core.mirror.lease import latest_term
from dqn_core.mirror.pull import pull_metrics
from dqn_core.mirror.store import MirrorError, Store
from dqn_core.runs.documents import Json
from dqn_core.runs.journal import Entry, read_journal
from dqn_core.runs.outcome import RunOutcome
from dqn_core.runs.run import CRASH_REASON, Run
from dqn_core.runs.signoff import run_verdict
from dqn_core.runs.workspace import Workspace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunStatus:
    state: str
    reason: str | None
    record: Json
    summary: Json
    """The summary of the run's last checkpoint."""
    remote: tuple[Mirror, Commit] | None = None
    """The run's mirror and its latest commit, if that has come further than the workspace."""

    @property
    def step(self) -> int:
        return int(self.summary.get("step", 0))

    @property
    def verdict(self) -> tuple[bool | None, str | None]:
        """Whether the run has met its requirements, and why. Both are None unless it has some, and has finished."""
        return run_verdict(self.outcome.stages)

    @property
    def outcome(self) -> RunOutcome:
        return RunOutcome(self.summary["stages"] if self.state == "finished" else {})


class RunStatuses:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._stores: dict[str, Store | None] = {}

    def of(self, name: str, url: str | None) -> RunStatus | None:
        """How a run stands, in the workspace or in the mirror at `url`. None if it does not exist yet."""
        here, there = self._in_workspace(name), self._in_mirror(name, url) if url else None
        if here is None or there is None or here.record["uid"] != there.record["uid"]:
            return here or there
        return max(here, there, key=lambda status: (status.step, status.state == "finished"))

    @contextmanager
    def open_run(self, name: str, status: RunStatus) -> Iterator[Run]:
        """Yield the workspace's run or, if the mirror has come further, a temporary copy of its records and metrics."""
        with tempfile.TemporaryDirectory() as folder:
            yield pull_metrics(*status.remote, Path(folder)) if status.remote else self.workspace.run(name)

    def journal(self, name: str, status: RunStatus) -> Iterator[Entry]:
        """The metrics that the run's last checkpoint covers."""
        with self.open_run(name, status) as run:
            if checkpoint := run.checkpoints.latest():
                yield from read_journal(run.journal_path, checkpoint.manifest["journal"]["bytes"])

    def _in_workspace(self, name: str) -> RunStatus | None:
        if not self.workspace.has(name):
            return None
        run = self.workspace.run(name)
        status = run.status()
        return RunStatus(status["state"], status["reason"], run.record(), status)

    def _in_mirror(self, name: str, url: str) -> RunStatus | None:
        try:
            if url not in self._stores:
                self._stores[url] = opened = Store(url)
                Mirror(opened, name).require_answer()
            if (store := self._stores[url]) is None or (commit := (mirror := Mirror(store, name)).latest()) is None:
                return None
            state: str = commit.state
            reason = commit.reason
            if state == "running" and not ((term := latest_term(mirror)) and term.expires > time.time()):
                state, reason = "crashed", CRASH_REASON
            return RunStatus(state, reason, commit.run, commit.summary, (mirror, commit))
        except MirrorError as error:
            logger.warning("%s Only what is in the workspace counts.", error)
            self._stores[url] = None
            return None


def metric_points(entries: Iterable[Entry], metric: str, seen: set[str]) -> np.ndarray:
    """A metric's points as rows of step and value. The names of all the entries' metrics are added to `seen`."""
    points = array("d")
    for entry in entries:
        seen.update(entry.metrics)
        if metric in entry.metrics:
            if points and points[-2] == entry.step:  # a stage that ran again replaces its earlier point
                del points[-2:]
            points.extend((entry.step, entry.metrics[metric]))
    return np.array(points).reshape(-1, 2)
