"""A spec is stored as JSON. What that would alter behind a simulator's back is spelt another way, or refused."""

import math
from collections.abc import Mapping
from typing import Any

from dqn_core.errors import InputError
from dqn_core.spec.reading.merging import SPACES, TUPLE, is_tuple
from dqn_core.spec.reading.messages import explain_key
from dqn_core.spec.reading.yaml_text import Document, KeyPath


def storable(document: Document, source: str) -> Any:
    """The document's data, with the infinite bounds of declared spaces as the text `inf` and `-inf`, and the
    tuples in any `kwargs` as `{$tuple: [...]}`."""

    def refusal(path: KeyPath, cause: str) -> InputError:
        return InputError(explain_key(path, f"{cause}.", document.places, source))

    def convert(value: Any, path: KeyPath) -> Any:
        if is_tuple(value) and (len(value) > 1 or not isinstance(value[TUPLE], list | tuple)):
            raise refusal((*path, TUPLE), f"a tuple is a list under this key alone, such as {{{TUPLE}: [64, 40]}}")
        if isinstance(value, Mapping):
            for key in value:
                if not isinstance(key, str):
                    raise refusal((*path, key), "a key must be text. Put it in quotes")
            return {key: convert(inner, (*path, key)) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            items = [convert(item, (*path, index)) for index, item in enumerate(value)]
            return {TUPLE: items} if isinstance(value, tuple) and path[-1] != TUPLE and _is_argument(path) else items
        if not isinstance(value, float) or math.isfinite(value):
            return value
        if math.isinf(value) and any(path[: len(space)] == space for space in SPACES):
            return str(value)
        raise refusal(path, f"must be a finite number, but is {value}")

    return convert(document.data, ())


def _is_argument(path: KeyPath) -> bool:
    """Whether `path` lies within a `kwargs`. A stage's `set` and `for_each` have dotted keys, and the second holds a
    list of values for each."""
    is_grid = path[:1] == ("pipeline",) and path[2:3] == ("for_each",) and all(isinstance(part, str) for part in path)
    return "kwargs" in ".".join(map(str, path)).split(".")[:-1] and not is_grid
