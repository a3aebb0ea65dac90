"""Trying again until a time is up."""

import logging
import math
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_NOTICE_SECONDS = 5.0
_NEXT_NOTICE_SECONDS = 15.0


def keep_trying(call: Callable[[], T], error: type[Exception], seconds: float) -> T:
    """Repeat a call while it raises `error`, for up to `seconds`. After that the error is raised."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(error),
        wait=tenacity.wait_exponential(0.02, max=1),
        stop=tenacity.stop_after_delay(seconds),
        reraise=True,
    )(call)


def wait_for(condition: Callable[[], T], seconds: float) -> T | None:
    """Poll a condition and return its first true result, or None after `seconds`."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_not_result(bool),
        wait=tenacity.wait_fixed(0.1),
        stop=tenacity.stop_after_delay(seconds),
        retry_error_callback=lambda _: None,
    )(condition)


def wait_with_notices(what: str, condition: Callable[[], object], seconds: float = math.inf) -> None:
    """Poll a condition for up to `seconds`, and tell the user now and then `what` the run is waiting for."""
    since, due = time.monotonic(), _FIRST_NOTICE_SECONDS
    while not condition() and (waited := time.monotonic() - since) < seconds:
        if waited >= due:
            due = waited + _NEXT_NOTICE_SECONDS
            logger.info("Waiting for %s (%.0f s so far). Ctrl-C leaves the rest to a resume.", what, waited)
        time.sleep(0.05)
