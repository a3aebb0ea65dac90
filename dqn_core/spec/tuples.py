"""From a spec's `kwargs` to the values that the user's code is called with."""

from typing import Any

from dqn_core.spec.reading.merging import TUPLE, is_tuple


def with_tuples(value: Any) -> Any:
    """A copy, in which each `{$tuple: [...]}` is a tuple."""
    if is_tuple(value):
        return tuple(with_tuples(value[TUPLE]))
    if isinstance(value, dict):
        return {key: with_tuples(item) for key, item in value.items()}
    return [with_tuples(item) for item in value] if isinstance(value, list) else value
