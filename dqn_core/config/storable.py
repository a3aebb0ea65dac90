"""A spec is stored as JSON. What that would alter behind a simulator's back is spelt another way, or refused."""

import math
from collections.abc import Mapping
from typing import Any

from dqn_core.config.merging import SPACES
from dqn_core.config.messages import explain_key
from dqn_core.config.yaml_text import Document, KeyPath
from dqn_core.errors import InputError


def storable(document: Document, source: str) -> Any:
    """The document's data, with the infinite bounds of declared spaces as the text `inf` and `-inf`."""

    def refusal(path: KeyPath, cause: str) -> InputError:
        return InputError(explain_key(path, f"{cause}.", document.places, source))

    def convert(value: Any, path: KeyPath) -> Any:
        if isinstance(value, Mapping):
            for key in value:
                if not isinstance(key, str):
                    raise refusal((*path, key), "a key must be text. Put it in quotes")
            return {key: convert(inner, (*path, key)) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, float) or math.isfinite(value):
            return value
        if math.isinf(value) and any(path[: len(space)] == space for space in SPACES):
            return str(value)
        raise refusal(path, f"must be a finite number, but is {value}")

    return convert(document.data, ())
