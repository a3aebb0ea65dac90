"""Asking a run to stop: by Ctrl-C, another signal, a file, or a time budget."""

import _thread
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import ClassVar, NamedTuple, NoReturn

from dqn_core.errors import InputError, Stopped
from dqn_core.processes.child import exit_now, fork_this_process
from dqn_core.processes.guard import start_guard
from dqn_core.processes.signals import STOP_SIGNALS

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_DEADLINE_SECONDS = 9.0
KILL_SECONDS = 9.5
_WAKE = getattr(signal, "SIGURG", signal.SIGTERM)  # asks for nothing, but interrupts whatever the main thread waits for
_SHOW_CURSOR = b"\x1b[?25h\n"  # a progress bar hides it
BUDGET_SPENT = "its time budget is spent"


@contextmanager
def handling_signals(
    handler: Callable[[int, FrameType | None], None], numbers: Sequence[int] = STOP_SIGNALS
) -> Iterator[bool]:
    """Send the signals to `handler`. Yields False off the main thread, where Python does not allow it."""
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    # `nohup` has asked for a closed terminal to end nothing.
    heeded = {n for n in numbers if signal.Signals(n).name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN}
    previous = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield bool(numbers)
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def interrupt_start(_: int, frame: FrameType | None) -> NoReturn:
    """Handle Ctrl-C while a command starts. Imports and forks may swallow `KeyboardInterrupt`, or crash on it, so amid
    those the process ends at once."""
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code is fork_this_process.__code__ or caller.f_globals.get("__name__") == "importlib._bootstrap":
            _show_cursor()
            exit_now(130)
    raise KeyboardInterrupt


def check_budget(seconds: float | None) -> None:
    if seconds is not None and not seconds > 0:
        raise InputError(f"The time budget must be above 0, but is {seconds}.")


def signal_reason(number: int) -> str:
    return "Ctrl-C was pressed" if number == signal.SIGINT else f"it received {signal.Signals(number).name}"


class ProcessOwner(NamedTuple):
    """The run that this process exists for, and whose stop may therefore end the process."""

    name: str
    record_stop: Callable[[str], None]
    """Notes on disk that the run was stopped, and why, just before the process is ended by force."""


class StopControl:
    """Hears the requests to stop a run: a signal, a file at `stop_path`, a spent budget, or a call of `request`.

    A request only sets `reason`. Training looks at it between steps, takes a checkpoint, and unwinds. With an `owner`,
    a second Ctrl-C ends the process at once, and so does a stop that is still not done after nine seconds. The last
    checkpoint stands in both cases.
    """

    _listening: ClassVar[list["StopControl"]] = []
    """The controls that listen on the main thread, outermost first: a user's stage may train a run of its own."""
    _of_owner: ClassVar["StopControl | None"] = None

    def __init__(
        self, stop_path: Path, *, budget_seconds: float | None = None, owner: ProcessOwner | None = None
    ) -> None:
        self.reason: str | None = None
        self._has_progressed = False
        self._stop_path = stop_path
        self._budget_end = None if budget_seconds is None else time.monotonic() + budget_seconds
        self._owner = owner
        self._requested_at = 0.0
        self._interruptible = False
        self._interrupted = False
        self._interrupts = 0
        self._has_signals = False
        self._is_stuck: Callable[[], bool] | None = None
        self._outer: list[StopControl] = []

    @classmethod
    def of_owner(cls) -> "StopControl | None":
        """The control of the run that owns this process, once it has begun to listen."""
        return cls._of_owner

    def note_progress(self) -> None:
        """Let a spent budget stop the run. Until now it waits, or a short one could go on the same start for ever."""
        self._has_progressed = True

    def request(self, reason: str) -> None:
        if reason == BUDGET_SPENT and not (self._has_progressed or (self._is_stuck and self._is_stuck())):
            self._budget_end = time.monotonic()
        elif self.reason in (None, BUDGET_SPENT):  # a spent budget sets no deadline, and must not hold off one
            self._requested_at = time.monotonic()
            self.reason = reason

    def check(self) -> None:
        """Raise `Stopped` if there has been a request."""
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
    def breaking_off(self, is_stuck: Callable[[], bool]) -> Iterator[None]:
        """Let a request raise `Stopped` at any line while `is_stuck`, which says that a simulator is slow to answer."""
        self._is_stuck = is_stuck
        try:
            yield
        finally:
            self._is_stuck = None

    @contextmanager
    def signals(self) -> Iterator[None]:
        """Take over the stop signals. It nests, because Prefect installs its own handler around a flow."""
        with handling_signals(self._on_signal, (*STOP_SIGNALS, _WAKE)) as taken:
            had_signals, self._has_signals = self._has_signals, self._has_signals or taken
            try:
                yield
            finally:
                self._has_signals = had_signals

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take over the stop signals, and watch the stop file and the budget from a thread."""
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(done,), name="dqnflow-stop", daemon=True)
        with self.signals(), ExitStack() as stack:
            if self._has_signals:
                self._outer = list(self._listening)
                self._listening.append(self)
                stack.callback(self._listening.remove, self)
                stack.callback(self._interrupt_outer)
                if self._owner and sys.platform != "win32":
                    stack.enter_context(self._guarded(self._owner))
            if self._owner:
                StopControl._of_owner = self
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(done.set)
            yield

    @contextmanager
    def _guarded(self, owner: ProcessOwner) -> Iterator[None]:
        """Run the guard, since neither a handler nor the watcher can run while a simulator's C code holds the GIL."""
        heeded = " ".join(str(int(number)) for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN)
        message = (
            f"Run '{owner.name}' was asked to stop, but hung, probably within its simulator, and was killed. "
            "Its last checkpoint stands. With env.timeout_seconds, a simulator that hangs loses no steps."
        )
        arguments = ("training", os.getpid(), KILL_SECONDS, self._stop_path, heeded, message)
        with start_guard(*arguments, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as guard:
            assert guard.stdin
            os.set_blocking(guard.stdin.fileno(), False)
            earlier = signal.set_wakeup_fd(guard.stdin.fileno(), warn_on_full_buffer=False)
            try:
                yield
            finally:
                signal.set_wakeup_fd(earlier)
                guard.kill()

    def _interrupt_outer(self) -> None:
        """Mark the stage that trained this run as interrupted by a stop, even if it goes on to return."""
        for outer in self._outer:
            outer._interrupted |= outer.seconds_left() is not None

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            if self._owner:
                _exit(self._owner, 130, "a second Ctrl-C ended it at once")
            raise KeyboardInterrupt
        if number in STOP_SIGNALS:
            for control in (self, *self._outer):
                control.request(signal_reason(number))
        if self.reason and self._interruptible:
            self._interruptible, self._interrupted = False, True
            self.check()
        if self._is_stuck and self._is_stuck():
            self.check()

    def _watch(self, done: threading.Event) -> None:
        announced = False
        while not done.wait(_POLL_SECONDS):
            if self._stop_path.exists():
                self.request("`dqnflow stop` asked for it")
            if self._budget_end is not None and time.monotonic() >= self._budget_end:
                self.request(BUDGET_SPENT)
            for outer in self._outer:
                if outer.reason and outer.seconds_left() is not None:
                    self.request(outer.reason)
            left, is_stuck = self.seconds_left(), self._is_stuck
            is_due = (left is not None and self._interruptible) or (self.reason and is_stuck and is_stuck())
            if is_due and self._has_signals and self._listening[-1:] in ([], [self]):
                _wake_main_thread()
            if self._interrupts and not announced:
                announced = True
                logger.info("Stopping at a checkpoint. Press Ctrl-C again to exit at once.")
            if left == 0 and self._owner:
                _exit(self._owner, 0, f"{self.reason}, and it did not wind down in time")


def _exit(owner: ProcessOwner, code: int, reason: str) -> NoReturn:
    owner.record_stop(reason)
    _show_cursor()
    with suppress(OSError):  # not through `logging`, whose lock the interrupted code may hold
        os.write(2, f"Stopped: {reason}. Go on with `dqnflow resume {owner.name}`.\n".encode())
    os._exit(code)


def _show_cursor() -> None:
    with suppress(OSError):
        if os.isatty(2):
            os.write(2, _SHOW_CURSOR)


def _wake_main_thread() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main(_WAKE)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
