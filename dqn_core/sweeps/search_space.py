"""Checking a study's ranges against its spec, before anything trains."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from dqn_core.errors import InputError
from dqn_core.runs.documents import Json
from dqn_core.sweeps.ranges import Interval, Range

T = TypeVar("T")


def check_keys(ranges: Mapping[str, Range], overrides: Mapping[str, object]) -> None:
    if not ranges:
        raise InputError("A study needs a range, such as --range optimizer.lr=log:1e-4..1e-2.")
    for key in ranges:
        if key == "seed":
            raise InputError("The seed cannot be tuned. --seeds says how many each trial is scored on.")
        if key.partition(".")[0] in ("storage", "tracking"):
            raise InputError(f"{key} says where runs are kept, and cannot be tuned.")
        if key in overrides:
            raise InputError(f"{key} is both in --range and in --set. Leave it out of one.")


def try_extremes(ranges: Mapping[str, Range], check: Callable[[Json], T]) -> list[T]:
    """Call `check` with each end and each choice, and return its results. It refuses one with an InputError."""
    return [_try(ranges, key, value, check) for key, found in ranges.items() for value in found.extremes]


def with_integer_keys(ranges: Mapping[str, Range], read_spec: Callable[[Json], object]) -> dict[str, Range]:
    """The ranges, with each interval made an integer one if its key takes no fraction."""
    result = dict(ranges)
    for key, found in ranges.items():
        if isinstance(found, Interval) and found.has_whole_ends:
            try:
                _try(ranges, key, found.low + 0.5, read_spec)
            except InputError:
                result[key] = replace(found, integer=True)
    return result


def _try(ranges: Mapping[str, Range], key: str, value: object, check: Callable[[Json], T]) -> T:
    """Check a value with the other keys at their first ends, or else at their last, since it may suit only some."""
    first, last = ({other: found.extremes[end] for other, found in ranges.items()} | {key: value} for end in (0, -1))
    try:
        return check(first)
    except InputError as error:
        try:
            return check(last)
        except InputError:
            raise error from None
