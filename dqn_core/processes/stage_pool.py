"""A new process for each run of a stage, so that no stage sees what training or another stage left behind."""

import importlib
import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from dqn_core.errors import DqnflowError, RunError, Stopped
from dqn_core.processes.child import CAN_FORK, Child, Parent, exit_now, kill_tree
from dqn_core.processes.fork_server import ForkServer, seed_anew
from dqn_core.processes.signals import STOP_SIGNALS
from dqn_core.processes.watchdog import Watchdog

_PROGRESS_SECONDS = 0.05


class StageProcesses:
    """Runs stages in processes that have imported the module `preload`, but none of the user's code.

    With `forks`, they come from a fork server. Otherwise each takes seconds to start.
    """

    def __init__(self, preload: str, *, forks: bool = CAN_FORK) -> None:
        self._preload, self._forks = preload, forks
        self._server: ForkServer | None = None
        self._running: set[Child] = set()
        self._waiting_preloads: list[str] = []
        self._is_cancelled = False
        self._lock = threading.Lock()

    @property
    def is_serving(self) -> bool:
        """Whether a fork server has been started."""
        return self._server is not None

    def start(self) -> None:
        """Begin the imports, so that the first stage need not wait for them. Call it again after `cancel`."""
        with self._lock:
            self._is_cancelled = False
            if self._forks:
                self._ensure_server()

    def start_as_copy(self) -> None:
        """Do the imports here, and fork the server from this process, which must be fit for that as a `Child`'s is."""
        importlib.import_module(self._preload)
        self._server = ForkServer(__name__, ends_children=True, is_copy=True)

    def preload(self, name: str, *, can_wait: bool = False) -> None:
        """Import a further module, or call a `module:function`, once for all later stages, where they are forked.

        What `can_wait` is left until the first stage has started, so that it takes no core from the start of the run.
        """
        with self._lock:
            if can_wait:
                self._waiting_preloads.append(name)
            elif self._server:
                self._server.preload(name, os.environ)

    def run(self, work: bytes, label: str, timeout: float | None) -> Any:
        """Call the pickled function in a new process, with a function that it calls to show progress."""
        with self._lock:
            if self._is_cancelled:
                raise Stopped("the run has ended")
            child = self._ensure_server().fork() if self._forks else Child.start(__name__)
            self._running.add(child)
            while self._server and self._waiting_preloads:
                self._server.preload(self._waiting_preloads.pop(), os.environ)
        try:
            with Watchdog(lambda: kill_tree(child.process.pid)) as watchdog, child.incoming:
                kind, value = _last_message(child, self._preload, work, watchdog, timeout)
        finally:
            code = child.process.wait()
            with self._lock:
                was_cancelled = child not in self._running
                self._running.discard(child)
        if kind == "result":
            return value
        if was_cancelled:
            raise Stopped("the run has ended")
        if kind == "error":
            raise value
        if watchdog.timed_out:
            raise RunError(
                f"Stage '{label}' made no progress for {timeout:g} s, and was ended. If it needs longer, raise its "
                "timeout_seconds."
            )
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"died, with exit code {code}"
        raise RunError(f"The process of stage '{label}' {how}.")

    def cancel(self) -> None:
        """Kill the stages that are running, and refuse new ones."""
        with self._lock:
            self._is_cancelled = True
            if self._running and self._server and self._server.is_importing():  # they have no process to kill yet
                self._close_server()
            while self._running:
                kill_tree(self._running.pop().process.pid)

    def close(self) -> None:
        self.cancel()
        with self._lock:
            self._close_server()

    def _close_server(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    def _ensure_server(self) -> ForkServer:
        if self._server and self._server.has_ended():
            self._close_server()
        if not self._server:
            self._server = ForkServer(__name__, ends_children=True)
            self._server.preload(self._preload)
        return self._server


def _last_message(
    child: Child, preload: str, work: bytes, watchdog: Watchdog, timeout: float | None
) -> tuple[str, Any]:
    """Send the work, pass the child's log on, and return its `result`, its `error`, or `none` if it dies."""
    child.send((preload, sys.path, os.getcwd(), dict(os.environ), work))
    child.hang_up()
    for kind, value in child:
        watchdog.begin("stage", timeout)  # the first message comes after the imports, which are not timed
        if kind == "log":
            name, level, text = value
            logging.getLogger(name).log(level, "%s", text)
        elif kind != "progress":
            return kind, value
    return "none", None


class _ToParent(logging.Handler):
    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent
        self._progress_due = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(("log", (record.name, record.levelno, record.getMessage())))

    def progress(self) -> None:
        if (now := time.monotonic()) > self._progress_due:
            self._progress_due = now + _PROGRESS_SECONDS
            self._parent.send(("progress", None))


def main(parent: Parent) -> NoReturn:
    """Run one stage, within its own process."""
    parent.exit_when_dead()
    for number in STOP_SIGNALS:  # a stage is ended at once, and a resume starts it again
        signal.signal(number, signal.SIG_DFL)
    to_parent = _ToParent(parent)
    try:
        import torch

        preload, path, folder, environment, work = parent.receive()
        importlib.import_module(preload)
        seed_anew()
        torch.set_num_threads(1)  # beside training, more would spend their time waiting for each other
        for name in ("dqn_core", preload.partition(".")[0]):
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = [to_parent], False
            logger.setLevel(logging.INFO)
        sys.path[:] = path
        parent.send(("progress", None))
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        reply = "result", pickle.loads(work)(to_parent.progress)
    except BaseException as error:
        explained = error if isinstance(error, DqnflowError) else RunError(f"A stage's process failed with {error!r}.")
        explained.add_note(traceback.format_exc())
        reply = "error", explained
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    parent.send(reply)
    exit_now(0)
