"""Traits say when a key may change. A field declares them in its annotation, for itself and all keys below it."""

import enum
from collections.abc import Iterator

from pydantic import BaseModel

from dqn_core.spec.section import model_in


class Trait(enum.Enum):
    CHANGEABLE = "The key may change when a run is resumed."
    FIXED = "The key never changes, whatever its section allows."
    INCIDENTAL = "The key says where and how a run is kept and watched, so it splits no rows in `compare`."
    PER_PHASE = "A phase's `set` may change the key."
    PER_STAGE = "The `set` or `for_each` of a stage that plays the policy may change the key."


CHANGEABLE, FIXED, INCIDENTAL, PER_PHASE, PER_STAGE = Trait


def keys_with(trait: Trait, model: type[BaseModel]) -> Iterator[str]:
    """The dotted keys that declare `trait`."""
    for name, field in model.model_fields.items():
        if trait in field.metadata:
            yield name
        if inner := model_in(field.annotation):
            yield from (f"{name}.{key}" for key in keys_with(trait, inner))


def has_trait(key: str, trait: Trait, model: type[BaseModel]) -> bool:
    return any(f"{key}.".startswith(f"{declared}.") for declared in keys_with(trait, model))
