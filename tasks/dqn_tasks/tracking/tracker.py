"""The training process's handle on the process that talks to MLflow."""

import logging
import os
import threading
from collections.abc import Callable

from dqn_core.processes.child import Child
from dqn_core.retrying import wait_with_notices
from dqn_core.runs.run import Run, State
from dqn_core.runs.workspace import Workspace

logger = logging.getLogger(__name__)

_MAX_WAIT_SECONDS = 300

TRACKER_MODULE = "dqn_tasks.tracking.tracker_process"


class Tracker:
    """Copies a run to MLflow from another process, where MLflow's imports, locks and timeouts cannot slow training.

    If the training process is killed, that process marks the MLflow run as crashed. `started` is a child that runs
    `TRACKER_MODULE` with no arguments, and has got ahead with its imports."""

    def __init__(self, workspace: Workspace, run: Run, started: Child | None = None) -> None:
        self._run = run
        self._child = started or Child.start(TRACKER_MODULE, workspace.home, run.name)
        if started:
            started.send((str(workspace.home), run.name, dict(os.environ)))
        self._state: tuple[State, str | None] = ("running", None)
        self._flushed = threading.Event()
        self._child.listen(lambda notice: logger.warning("%s", notice) if notice else self._flushed.set())
        self.notify()

    def notify(self) -> None:
        """Tell the tracker, without waiting, that there is something new on disk."""
        self._child.send(self._state)

    def flush(self, state: State, reason: str | None, is_hurried: Callable[[], bool]) -> None:
        """Send the run's outcome, and wait until the tracker has tried once to bring MLflow up to date."""
        self._state = (state, reason)
        self.notify()
        self._wait(lambda: self._flushed.is_set() or is_hurried())

    def close(self, state: State, reason: str | None, seconds_left: Callable[[], float | None]) -> None:
        """Send the run's outcome, and wait for it to arrive for as long as `seconds_left` allows."""
        self._state = (state, reason)
        self.notify()
        self.hang_up()
        self._wait(lambda: (left := seconds_left()) is not None and left < 2)
        if self._child.close():
            logger.warning(
                "MLflow does not have all of this run yet. Nothing is lost: `dqnflow resume %s` sends the rest.",
                self._run.name,
            )

    def hang_up(self) -> None:
        """Leave the tracker as a kill would. It reports how the run stands on disk, and ends."""
        self._child.hang_up()

    def abandon(self) -> None:
        """Kill the tracker before it writes any more, because the MLflow run is no longer ours to write."""
        self._child.kill()
        self._child.close()

    def _wait(self, is_enough: Callable[[], bool]) -> None:
        what = "MLflow to take the last of the run"
        wait_with_notices(what, lambda: self._child.has_ended() or is_enough(), _MAX_WAIT_SECONDS)
