"""Reading more records than a Prefect server gives in one reply."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_PAGE = 200


def read_all(read: Callable[..., list[T]], **query: Any) -> list[T]:
    """Call `read`, a method of the client such as `read_flow_runs`, for page after page."""
    found: list[T] = []
    while len(page := read(**query, offset=len(found), limit=_PAGE)) == _PAGE:
        found += page
    return found + page
