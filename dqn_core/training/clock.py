"""Where a run's wall time goes."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

PARTS = (
    *("startup", "simulator", "acting", "storing", "sampling", "update", "update_wait", "loop"),
    *("checkpoint", "stages", "end_stages", "orchestration", "shutdown"),
)


class Clock:
    """Seconds spent on each part, summed over resumes. With `train.overlap`, `update` is on a second thread."""

    def __init__(self) -> None:
        self.parts = dict.fromkeys(PARTS, 0.0)
        self._loaded = dict(self.parts)
        self._origin = self._made_at = self._accounted_to = time.perf_counter()
        self._thread = threading.get_ident()
        self._open_blocks: list[str] = []

    @property
    def seconds(self) -> float:
        """The run's wall time so far, without `startup`."""
        return time.perf_counter() - self._origin

    def timed(self, part: str, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function, and add its time to `part`. This is cheap enough for every step."""
        start = time.perf_counter()
        result = function(*arguments)
        spent = time.perf_counter() - start
        self.parts[part] += spent
        if threading.get_ident() == self._thread:
            self._accounted_to += spent
        return result

    def add(self, part: str, seconds: float) -> None:
        """Charge time that the training thread has measured by itself."""
        self.parts[part] += seconds
        self._accounted_to += seconds

    @contextmanager
    def charging(self, part: str) -> Iterator[None]:
        """Charge a block's time, less what is charged to other parts within it."""
        self._settle()
        self._open_blocks.append(part)
        try:
            yield
        finally:
            self._settle()
            self._open_blocks.pop()

    def end_startup(self, launched_at: float) -> None:
        """Charge all that lies between the `perf_counter` reading `launched_at` and now."""
        self._settle()
        self._origin += self._accounted_to - self._made_at
        self.parts = self._loaded | {"startup": self._loaded["startup"] + self._accounted_to - launched_at}

    def split(self) -> dict[str, float]:
        self._settle()
        return {**self.parts, "total": self.seconds + self.parts["startup"]}

    def state(self) -> dict[str, Any]:
        self._settle()
        return {"seconds": self.seconds, "parts": dict(self.parts)}

    def load_state(self, state: dict[str, Any]) -> None:
        self._origin = self._made_at - state["seconds"]
        self.parts |= state["parts"]
        self._loaded = dict(self.parts)

    def _settle(self) -> None:
        now = time.perf_counter()
        if self._open_blocks:
            self.parts[self._open_blocks[-1]] += now - self._accounted_to
        self._accounted_to = now
