"""Asking a run to stop: by Ctrl-C, SIGTERM, a file, or a time budget."""

import _thread
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from dqn_core.errors import InputError, Stopped
from dqn_core.runs.run import Run

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_DEADLINE_SECONDS = 9.0
_SHOW_CURSOR = b"\x1b[?25h\n"  # a progress bar hides it
BUDGET_SPENT = "its time budget is spent"


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[bool]:
    """Send SIGINT and SIGTERM to `handler`. Yields False off the main thread, where Python does not allow it."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield bool(numbers)
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def check_budget(seconds: float | None) -> None:
    if seconds is not None and not seconds > 0:
        raise InputError(f"The time budget must be above 0, but is {seconds}.")


def signal_reason(number: int) -> str:
    return "Ctrl-C was pressed" if number == signal.SIGINT else "it received SIGTERM"


class StopControl:
    """A request only sets `reason`. Training looks at it between steps, takes a checkpoint, and unwinds.

    With `owns_process`, a second Ctrl-C ends the process at once, and so does a stop that is still not
    done after nine seconds. The last checkpoint stands in both cases.
    """

    def __init__(self, run: Run, *, budget_seconds: float | None = None, owns_process: bool = False) -> None:
        self.reason: str | None = None
        self._run = run
        self._budget_end = None if budget_seconds is None else time.monotonic() + budget_seconds
        self._owns_process = owns_process
        self._requested_at = 0.0
        self._interruptible = False
        self._interrupted = False
        self._interrupts = 0
        self._has_signals = False

    def request(self, reason: str) -> None:
        if self.reason in (None, BUDGET_SPENT):  # a spent budget sets no deadline, and must not hold off one
            self._requested_at = time.monotonic()
            self.reason = reason

    def check(self) -> None:
        if self.reason:
            raise Stopped(self.reason)

    def seconds_left(self) -> float | None:
        """How long there still is to wind down, or None if there is no hurry."""
        if self.reason in (None, BUDGET_SPENT):
            return None
        return max(0.0, self._requested_at + _DEADLINE_SECONDS - time.monotonic())

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a request raise `Stopped` at any line, for code that never calls `check` and changes no state."""
        self.check()
        self._interruptible, self._interrupted = True, False  # the watcher repeats a request that falls just between
        try:
            yield
        except Exception:
            if not self._interrupted:
                raise
        finally:
            self._interruptible = False
        if self._interrupted:  # a simulator or a user's stage may have swallowed `Stopped`, or made it its own error
            self.check()

    @contextmanager
    def signals(self) -> Iterator[None]:
        """Take over SIGINT and SIGTERM. It nests, because Prefect installs its own handler around a flow."""
        with handling_signals(self._on_signal) as taken:
            had_signals, self._has_signals = self._has_signals, self._has_signals or taken
            try:
                yield
            finally:
                self._has_signals = had_signals

    @contextmanager
    def listening(self) -> Iterator[None]:
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(done,), name="dqnflow-stop", daemon=True)
        with self.signals():
            watcher.start()
            try:
                yield
            finally:
                done.set()
                watcher.join()

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            if self._owns_process:
                self._exit(130, "a second Ctrl-C ended it at once")
            raise KeyboardInterrupt
        self.request(signal_reason(number))
        if self._interruptible:
            self._interruptible, self._interrupted = False, True
            self.check()

    def _watch(self, done: threading.Event) -> None:
        announced = False
        while not done.wait(_POLL_SECONDS):
            if self._run.stop_path.exists():
                self.request("`dqnflow stop` asked for it")
            if self._budget_end is not None and time.monotonic() >= self._budget_end:
                self.request(BUDGET_SPENT)
            left = self.seconds_left()
            if left is None:
                continue
            if self._interrupts and not announced:
                announced = True
                logger.info("Stopping at a checkpoint. Press Ctrl-C again to exit at once.")
            if self._interruptible and self._has_signals:
                _wake_main_thread()
            if left == 0 and self._owns_process:
                self._exit(0, f"{self.reason}, and it did not wind down in time")

    def _exit(self, code: int, reason: str) -> None:
        if self._run.recorded_state()[0] == "running":
            self._run.set_state("stopped", reason)
        with suppress(OSError):  # not through `logging`, whose lock the interrupted code may hold
            if os.isatty(2):
                os.write(2, _SHOW_CURSOR)
            os.write(2, f"Stopped: {reason}. Go on with `dqnflow resume {self._run.name}`.\n".encode())
        os._exit(code)


def _wake_main_thread() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main(signal.SIGTERM)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
