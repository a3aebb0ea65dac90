"""What a user's stage has set on a module, as in `plant.GAIN = 0.3`, in a form that a checkpoint can hold.

A resume does not run that stage again, so it sets the values itself. No pickle is stored, so only data is kept.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

import numpy as np

from dqn_core.own_code.variables import Item, Place, holder_of, members_in, set_member

Setting = dict[str, Any]
"""One value that a stage has set: its `place`, with an item's key as a list of one, and a `literal` or an `array`."""

_MAX_DEPTH = 6


def settings_in(place: Place, value: Any) -> Iterator[Setting]:
    """Yield a value as a setting or, if it is a dict or an instance that holds more than data, the data in it."""
    stored: Setting = {"place": [[step.key] if isinstance(step, Item) else step for step in place]}
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        yield stored | {"array": value.copy()}
    elif text := _literal(value):
        yield stored | {"literal": text}
    elif len(place) < _MAX_DEPTH:
        for step, member in members_in(value).items():
            yield from settings_in((*place, step), member)


def _literal(value: object) -> str | None:
    if value is None or type(value) in (bool, int, float, str, list, tuple, dict):
        with suppress(ValueError, SyntaxError, RecursionError), np.printoptions(legacy="1.25"):  # 0.3, with no type
            ast.literal_eval(text := repr(value))
            return text
    return None


def apply_setting(module: ModuleType, setting: Setting) -> None:
    place = tuple(Item(step[0]) if isinstance(step, list) else step for step in setting["place"])
    if any(isinstance(step, str) and step.startswith("__") for step in place):
        return  # a run may come from a stranger, and these lead out of the module
    if (holder := holder_of(module, place)) is not None:
        value = np.array(setting["array"]) if "array" in setting else ast.literal_eval(setting["literal"])
        set_member(holder, place[-1], value)
