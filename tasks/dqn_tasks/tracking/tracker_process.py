"""The process behind `Tracker`. It receives the run's state, and sends warnings for the user.

An empty warning says that it has tried to send the run's outcome.
"""

import os
import threading
import time
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from dqn_core.processes.child import Parent
from dqn_core.processes.importing import importing
from dqn_core.runs.run import CRASH_REASON, Run, State
from dqn_core.runs.workspace import Workspace
from dqn_tasks.preloading import load_mlflow
from dqn_tasks.tracking.quiet import prepare_process, short_cause

_REST_SECONDS = 5.0  # between syncs, so that a burst of checkpoints costs one upload
_LAST_TRIES_SECONDS = 20.0
_ORPHAN_SECONDS = 30.0
_ORPHAN_EXTENSIONS = 5


class _Inbox:
    """The latest message from the training process."""

    def __init__(self, parent: Parent) -> None:
        self.message: tuple[State, str | None] = ("running", None)
        self.news = threading.Event()
        self.closed = threading.Event()
        self.urgent = threading.Event()
        """Set once the run has an outcome."""
        parent.listen(self._on_message, self._on_close)

    def _on_message(self, message: tuple[State, str | None]) -> None:
        self.message = message
        self.news.set()
        if message[0] != "running":
            self.urgent.set()

    def _on_close(self) -> None:
        self.closed.set()
        self.urgent.set()
        self.news.set()
        if self.message[0] == "running":  # nobody is left to end a call that hangs
            for _ in range(_ORPHAN_EXTENSIONS):
                used = time.process_time()
                time.sleep(_ORPHAN_SECONDS)
                if time.process_time() - used < 1:  # else it is only slow, as on a machine that ran out of memory
                    break
            os._exit(1)


def _outcome_on_disk(run: Run, pid: int) -> tuple[State, str | None] | None:
    """How the run stands now that process `pid` has gone without a word, or None if another trains it.

    The run may have been resumed, and even finished, before this tracker got its turn.
    """
    state, reason = run.recorded_state()
    if state != "running":
        return state, reason
    return None if run.recorded_pid() not in (pid, None) and run.is_held() else ("crashed", CRASH_REASON)


def main(parent: Parent, *home_and_name: str) -> NoReturn:
    """Track a run. If it does not exist yet, its workspace, its name and the variables are the first message."""
    prepare_process()
    if not home_and_name:
        with importing(), suppress(Exception):  # an error is met again, and reported, once there is a run
            import_module("mlflow")  # the rest would take a core from what the run waits for
        if not (order := parent.receive()):
            os._exit(0)
        home_and_name = order[:2]
        os.environ |= order[2]  # the user's modules may have set some
        prepare_process()
    os._exit(_track(parent, *home_and_name))  # a normal exit would take half a second


def _track(parent: Parent, home: str, name: str) -> int:
    inbox, workspace = _Inbox(parent), Workspace(home)
    if not workspace.has(name):  # killed and removed before this process was up
        return 0
    run = workspace.run(name)
    syncer, failing, give_up_at = None, False, None
    with run.tracker_lock():  # the tracker of a killed process may still be at work
        from dqn_tasks.tracking.mlflow_store import MlflowStore
        from dqn_tasks.tracking.mlflow_sync import MlflowSync

        while True:
            inbox.news.clear()
            is_last = inbox.closed.is_set()
            message = inbox.message
            if is_last and message[0] == "running":
                if (outcome := _outcome_on_disk(run, parent.pid)) is None:
                    return 0
                message = outcome
            try:
                syncer = syncer or MlflowSync(MlflowStore(workspace), run)
                syncer.sync(*message, None if is_last else lambda: inbox.message)
            except Exception as error:
                if not failing:
                    cause = short_cause(error)
                    parent.send(f"MLflow cannot be written ({cause}). Training goes on, and the points will follow.")
                syncer, failing = None, True
                if message[0] != "running":
                    parent.send("")
                if is_last and time.monotonic() > (give_up_at := give_up_at or time.monotonic() + _LAST_TRIES_SECONDS):
                    return 1
                time.sleep(2)
                continue
            if failing:
                parent.send("MLflow can be written again, and has caught up.")
            failing = False
            if is_last:
                return 0
            if message[0] != "running":
                parent.send("")
            else:
                with suppress(Exception):
                    load_mlflow()  # now, so that the run's end need not wait for it
            inbox.urgent.wait(_REST_SECONDS)
            if not inbox.closed.is_set():
                inbox.news.wait()
