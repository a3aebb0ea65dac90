"""Turning what a spec written in Python holds into plain values: code into its name, and arrays into lists."""

import re
from collections.abc import Mapping
from typing import Any

from dqn_core.text.foreign import is_simulator

_TAKES_CODE = re.compile(
    r"""
    (pipeline\.[^.]+\.(set|for_each)\.)?
    ( env\.(make|register|wrappers(\.name)?|functions\.(reset|step|render)|plant\.(ode|output|(reward|fail)\.function))
    | network\.module
    | agent\.kind
    | pipeline\.[^.]+\.(task|with\.baselines\.[^.]+(\.kind)?)
    )""",
    re.VERBOSE,
)
_PASSED_ON = {"kwargs", "options"}  # the user's code would get a list where it was given an array


def plain(value: Any, key: str = "") -> Any:
    """Copy a spec, its overrides or a grid. `key` is the dotted key at which `value` stands."""
    if isinstance(value, Mapping):
        return {part: plain(inner, f"{key}.{part}" if key else str(part)) for part, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(plain(item, key) for item in value)
    if is_code(value):
        return name_of(value) if _TAKES_CODE.fullmatch(key) else value
    if hasattr(value, "tolist") and (getattr(value, "ndim", None) == 0 or _PASSED_ON.isdisjoint(key.split("."))):
        return value.tolist()
    return value


def is_code(value: Any) -> bool:
    """Whether a value is a function, a class or another callable, as opposed to a simulator that is already built."""
    return callable(value) and (isinstance(value, type) or not is_simulator(value))


def name_of(code: Any) -> str:
    from dqn_core.own_code.objects import OBJECTS  # it imports NumPy, which a spec of plain values does without

    return OBJECTS.name(code)
