"""What a person sees while a run trains: a progress bar on a terminal, and plain lines anywhere else."""

import errno
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TextIO, cast

from dqn_core.text.safe_text import printable, without_passwords

if TYPE_CHECKING:
    from dqn_core.training.monitor import Progress

LOGGERS = [logging.getLogger(name) for name in ("dqn_core", "dqn_tasks", "dqnflow")]

_LINE_SECONDS = 10.0


class _Output:
    """A standard stream that outlives its reader. A closed terminal fails every write, which would turn a stop into
    a failure of whatever printed next, be it the progress bar or a simulator."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_if_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_if_closed():
            self._stream.flush()

    @contextmanager
    def _discarding_if_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def _print_notice(message: str) -> None:
    """Print a message safely. It may quote a user's keys, a file's cells or a server's address."""
    with suppress(OSError):  # a full disk must not end the run
        # The stream is looked up each time, since the progress bar swaps it to keep lines above the bar.
        print(printable(without_passwords(message), keep="\n\t"), file=sys.stderr, flush=True)


def print_error(error: Exception) -> None:
    _print_notice("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_notice(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def showing_notices() -> Iterator[None]:
    """Print dqnflow's log messages to standard error."""
    handler = _Notices()
    own = (id(sys.__stdout__), id(sys.__stderr__))  # a notebook's streams stay, and ours are wrapped once
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream is not None and id(stream) in own:
                output = stack.enter_context(redirect(cast(TextIO, _Output(stream))))
                stack.callback(output.flush)
        for logger in LOGGERS:
            if not any(isinstance(existing, _Notices) for existing in logger.handlers):
                stack.callback(setattr, logger, "propagate", logger.propagate)
                stack.callback(logger.removeHandler, handler)
                stack.callback(logger.setLevel, logger.level)
                logger.addHandler(handler)
                logger.propagate = False
                logger.setLevel(logger.level or logging.INFO)
        yield


def describe(progress: "Progress") -> str:
    step, total = progress.step, progress.total
    return "  ".join([f"{step:,}/{total:,}" if total else f"step {step:,}", *progress_figures(progress)])


def progress_figures(progress: "Progress") -> list[str]:
    step, total, speed = progress.step, progress.total, progress.steps_per_s
    parts = [f"{speed:,.0f} steps/s"] if speed else []
    if progress.average_return is not None:
        parts.append(f"return {progress.average_return:,.1f}")
    parts.append(f"RAM {progress.rss_mb:,.0f} MB")
    if total and speed:
        parts.append(f"{timedelta(seconds=round(max(0, total - step) / speed))} left")
    return parts


@contextmanager
def showing_progress() -> Iterator[Callable[["Progress"], None]]:
    lines = throttled(lambda now: _print_notice(f"{now.stage}  {describe(now)}"), _LINE_SECONDS)
    with showing_notices(), _bar() if sys.stderr.isatty() else nullcontext(lines) as show:
        yield show


def throttled(show: Callable[["Progress"], None], seconds: float, delay: float = 0) -> Callable[["Progress"], None]:
    """Pass progress on to `show` at most once in `seconds`, and not before `delay` has passed."""
    due = time.monotonic() + delay

    def show_if_due(progress: "Progress") -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + seconds
            show(progress)

    return show_if_due


@contextmanager
def _bar() -> Iterator[Callable[["Progress"], None]]:
    from rich import progress as rich
    from rich.console import Console
    from rich.table import Column

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(None, table_column=Column(ratio=1)),
        rich.TextColumn("{task.fields[figures]}", markup=False),
    )
    console = Console(stderr=True, highlight=False, markup=False)
    with rich.Progress(*columns, console=console, auto_refresh=False, transient=True, expand=True) as bar:
        task = bar.add_task("starting", total=None, figures="")

        def show(now: "Progress") -> None:
            bar.update(task, description=now.stage, completed=now.step, total=now.total, figures=describe(now))
            bar.refresh()

        yield show
