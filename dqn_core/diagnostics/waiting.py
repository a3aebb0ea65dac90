"""Telling the user what a run is waiting for."""

import logging
import time

logger = logging.getLogger(__name__)

_FIRST_SECONDS = 5.0
_NEXT_SECONDS = 15.0


class WaitNotice:
    """Tells the user, now and then, that a wait goes on. A short wait passes in silence."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._since = time.monotonic()
        self._due = _FIRST_SECONDS

    def show_if_due(self) -> bool:
        """Log the notice if it is time to. Return False, so that the call can be part of a wait's condition."""
        if (waited := time.monotonic() - self._since) >= self._due:
            self._due = waited + _NEXT_SECONDS
            logger.info("Waiting for %s (%.0f s so far). Ctrl-C leaves the rest to a resume.", self._what, waited)
        return False
