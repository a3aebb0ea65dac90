"""What may change when a run is resumed."""

import re
from collections.abc import Mapping
from typing import Any

from dqn_core.errors import InputError
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.load import load_spec
from dqn_core.spec.reading.merging import flatten
from dqn_core.spec.reading.secrets import refuse_secrets
from dqn_core.spec.traits import CHANGEABLE, FIXED, has_trait, keys_with


def change_spec(spec: Spec, overrides: Mapping[str, Any]) -> tuple[Spec, dict[str, list[Any]]]:
    """The spec with `overrides`, and the old and new value of each key that they change."""
    before = before_overrides(spec, overrides)
    absent = absent_stages(spec, overrides)
    changed = load_spec(before, {key: value for key, value in overrides.items() if key not in absent})
    differences = differing_keys(before, changed.to_json())
    if refused := [key for key in differences if not is_changeable(key)]:
        raise InputError(
            f"{', '.join(refused)} cannot change on resume. Start a new run, with init.weights to keep what "
            f"this one has learned. These can change: {', '.join(keys_with(CHANGEABLE, Spec))}."
        )
    refuse_secrets({key: new for key, (_, new) in differences.items()})
    return changed, differences


def differing_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The old and the new value of each."""
    old, new = flatten(before), flatten(after)
    return {key: [old.get(key), new.get(key)] for key in old | new if old.get(key) != new.get(key)}


def before_overrides(spec: Spec, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The spec's JSON. If `overrides` change the actor's optimiser, the keys that it inherited are spelt out."""
    data = spec.to_json()
    if any(str(key).startswith("actor_optimizer.") for key in overrides) or overrides.get("actor_optimizer"):
        data["actor_optimizer"] = data["actor_optimizer"] or spec.to_json()["optimizer"]
    return data


def absent_stages(spec: Spec, overrides: Mapping[str, Any]) -> dict[str, str]:
    """The overrides that remove a stage which is not there, with its name.

    On resume they are no error: a command that removed a stage must work when it is repeated, as by a retry.
    """
    removals = (re.fullmatch(r"pipeline\.([^.]+)", str(key)) for key, value in overrides.items() if value is None)
    return {found[0]: found[1] for found in removals if found and found[1] not in spec.pipeline}


def is_changeable(key: str) -> bool:
    return has_trait(key, CHANGEABLE, Spec) and not has_trait(key, FIXED, Spec)
