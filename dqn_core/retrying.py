"""Trying again until a time is up."""

from collections.abc import Callable
from typing import TypeVar

import tenacity

T = TypeVar("T")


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
