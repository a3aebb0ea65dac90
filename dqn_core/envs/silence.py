"""Noticing that a simulator does not answer."""

import logging
from collections.abc import Callable

from dqn_core.processes.watchdog import Watchdog

logger = logging.getLogger(__name__)

WARNING_SECONDS = 20.0


class SilenceWatch(Watchdog):
    """A watchdog on a simulator's calls, which also warns when one is slow."""

    def __init__(
        self,
        name: str | None,
        on_timeout: Callable[[], None] = lambda: None,
        on_warning: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        """`on_warning` is called with each warning, and with None once the simulator has answered after all."""
        self._name, self._warn_at, self._on_warning = name, WARNING_SECONDS, on_warning
        self._slow_call: object = None
        super().__init__(on_timeout)

    def _on_tick(self, call: tuple[str, float | None] | None, seconds: float) -> None:
        if self._slow_call and self._slow_call is not call:
            self._slow_call = None
            self._on_warning(None)
        if call and seconds > self._warn_at:
            method, timeout = call
            warning = f"The simulator '{self._name}' has not answered its {method} for over {self._warn_at:.0f} s."
            warning += "" if timeout else " It may hang; env.timeout_seconds would make that an error."
            logger.warning(warning)
            self._on_warning(warning)
            self._slow_call = call
            self._warn_at *= 3  # a simulator that is always slow is not news each time
