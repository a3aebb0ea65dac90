"""Laying one part of a spec over another: mappings merge key by key, and anything else replaces."""

from collections.abc import Callable, Mapping
from itertools import permutations
from typing import Any

from dqn_core.spec.reading.yaml_text import KeyPath
from dqn_core.spec.tasks import task_row

_REPLACES: dict[KeyPath, list[tuple[str, str]]] = {
    ("env",): [pair for pair in permutations(("id", "make", "functions", "plant"), 2) if pair != ("functions", "id")],
    ("eval",): [("episodes", "steps")],
    ("pipeline", "*"): [("at", "every"), ("every", "at")],
}
"""By section: a key, and the inherited one that makes the same choice another way."""
SPACES = {("env", "functions", "observation_space"), ("env", "functions", "action_space"), ("init", "action_space")}
TUPLE = "$tuple"
_CLEARED_BY_NULL = {("env", "kwargs"), ("network", "kwargs"), ("agent", "options")}


def is_tuple(value: Any) -> bool:
    """Whether `value` is a spec's `{$tuple: [...]}`, which is one value like a list."""
    return isinstance(value, Mapping) and TUPLE in value


def with_tuples(value: Any) -> Any:
    """Copy a spec's `kwargs` for the user's code, with a tuple for each `{$tuple: [...]}`."""
    if is_tuple(value):
        return tuple(with_tuples(value[TUPLE]))
    if isinstance(value, dict):
        return {key: with_tuples(item) for key, item in value.items()}
    return [with_tuples(item) for item in value] if isinstance(value, list) else value


def merge(base: dict[str, Any], layer: Mapping[str, Any], path: KeyPath = ()) -> None:
    """Merge `layer` into `base`, in place. `path` is where in a spec the two stand."""
    section = ("pipeline", "*") if len(path) == 2 and path[0] == "pipeline" else path
    overridden = task_row(layer.get("task", base.get("task"))).section if section == ("pipeline", "*") else None
    for key, replaced in _REPLACES.get(section, ()):
        if layer.get(key) is not None and replaced not in layer:
            base.pop(replaced, None)
    for key, value in layer.items():
        if isinstance(value, Mapping):
            # A declared space is one value: half of a box and half of a discrete would be neither.
            is_one_value = is_tuple(value) or is_tuple(base.get(key)) or ((*path, key) in SPACES and "type" in value)
            if is_one_value or not isinstance(base.get(key), dict):
                base[key] = {}
            merge(base[key], value, (overridden,) if key == "with" and overridden else (*path, key))
        else:
            base[key] = {} if value is None and (*path, key) in _CLEARED_BY_NULL else value


def flatten(data: Mapping[str, Any], prefix: str = "", is_value: Callable[[Any], bool] = is_tuple) -> dict[str, Any]:
    """Nested mappings as one mapping of dotted keys. Those that pass `is_value` stay whole."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, Mapping) and value and not is_value(value):
            flat |= flatten(value, f"{prefix}{key}.", is_value)
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_stated(written: Mapping[str, Any], key: str) -> bool:
    """Whether a spec as it was written has a dotted key, or has a plain value such as null for a section around it."""
    found: Any = written
    for part in key.split("."):
        if not isinstance(found, Mapping):
            break
        if part not in found:
            return False
        found = found[part]
    return True
