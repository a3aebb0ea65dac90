"""Timing out a call that does not return."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

_TICK_SECONDS = 0.1


class Watchdog:
    """A thread that times one call after another, and calls `on_timeout` while one is over its limit.

    Time is counted in ticks, so that a machine that slept, or a job that was suspended, times nothing out.
    """

    def __init__(self, on_timeout: Callable[[], None] = lambda: None) -> None:
        self.timed_out = False
        self._on_timeout = on_timeout
        self._call: tuple[str, float | None] | None = None
        self._elapsed: tuple[object, float] = (None, 0.0)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="dqnflow-watchdog", daemon=True)
        self._thread.start()

    def begin(self, call: str, timeout: float | None = None) -> None:
        self.timed_out, self._call = False, (call, timeout)  # a new object, by which the thread tells calls apart

    def end(self) -> None:
        self._call = None

    @contextmanager
    def calling(self, call: str, timeout: float | None = None) -> Iterator[None]:
        self.begin(call, timeout)
        try:
            yield
        finally:
            self.end()

    @property
    def seconds(self) -> float:
        """How long the present call has taken, or 0 outside a call."""
        call, seconds = self._elapsed
        return seconds if call is self._call else 0.0

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            call, (earlier, seconds) = self._call, self._elapsed
            seconds = seconds + _TICK_SECONDS if call and call is earlier else 0.0
            self._elapsed = (call, seconds)
            if call and call[1] and seconds > call[1]:
                self.timed_out = True
                self._on_timeout()
            else:
                self._on_tick(call, seconds)

    def _on_tick(self, call: tuple[str, float | None] | None, seconds: float) -> None:
        """Let a subclass look at the present call, and at how long it has taken."""
