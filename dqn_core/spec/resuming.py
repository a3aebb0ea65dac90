"""The rules of resuming: which keys may change, and what it means to repeat the command that started a run."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from dqn_core.errors import InputError
from dqn_core.own_code.references import is_object
from dqn_core.spec.edges import texts_in
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.load import load_spec
from dqn_core.spec.reading.merging import flatten
from dqn_core.spec.reading.secrets import refuse_secrets
from dqn_core.spec.traits import CHANGEABLE, FIXED, INCIDENTAL, has_trait, keys_with

_MAX_SHOWN = 12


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
            + _about_objects(differences[key] for key in refused)
        )
    refuse_secrets({key: new for key, (_, new) in differences.items()})
    return changed, differences


def _about_objects(changes: Iterable[list[Any]]) -> str:
    """A line to append to a refusal, if a value that differs names an object of Python's."""
    for old, new in changes:
        if stored := sorted(set(filter(is_object, texts_in(old))) - set(texts_in(new))):
            return (
                f"\nThe object given here has other code than '{stored[0]}', or reads other values. To go on with it, "
                f"call dqnflow.provide(NEW, replacing='{stored[0]}'), and then dqnflow.resume with the name alone."
            )
    return ""


def differing_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The dotted keys whose values differ, each with its old and its new value."""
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


def _once_had(record: dict[str, Any], key: str, value: object) -> bool:
    history = [record["resolved"], *(change["keys"] for change in record["changes"])]
    return any(key in keys and keys[key][0] == value for keys in history)


def without_earlier_values(record: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the overrides that would only undo a later change to the run."""
    spec = Spec.model_validate(record["spec"])

    def is_new(key: str) -> bool:
        try:
            differences = change_spec(spec, {key: overrides[key]})[1]
        except InputError:  # the resume says why, unless it is right together with the others
            return True
        return not differences or not all(_once_had(record, each, new) for each, (_, new) in differences.items())

    return {key: value for key, value in overrides.items() if is_new(key)}


def keeping_defaults(asked: Spec, stored: Mapping[str, Any], stated: Collection[str]) -> Spec:
    """Give `asked` a stored spec's value for each key that neither of them has `stated`.

    Defaults follow a run's length and change between releases, and neither makes a repeated command another one.
    """
    stated = {*stated, *(f"actor_{key}" for key in stated if key.startswith("optimizer."))}

    def keep(new: Any, old: Any, key: str) -> Any:
        if isinstance(new, dict) and isinstance(old, dict) and key != "pipeline":
            prefix = f"{key}." if key else ""
            return new | {name: keep(new.get(name), old[name], prefix + name) for name in old if name in new}
        return new if any(f"{each}.".startswith(f"{key}.") for each in stated) else old

    try:
        return Spec.model_validate(keep(asked.to_json(), Spec.model_validate(stored).to_json(), ""))
    except ValidationError:  # what is stated now cannot go with the stored values
        return asked


def overrides_for_repeat(name: str, record: dict[str, Any], asked: Spec, given: Collection[str]) -> dict[str, Any]:
    """The overrides that `asked` makes to a run's stop rules and incidental keys. Any other difference is refused.

    A value that the run once had is no difference, so the first command does not undo a later `resume --set`.
    Only a key of the machine that is among the `given` overrides always holds, since each node may need its own.
    """
    differences = differing_keys(Spec.model_validate(record["spec"]).to_json(), asked.to_json())
    overrides, refused = {}, {}
    for key, (stored, wanted) in differences.items():
        is_incidental = is_changeable(key) and has_trait(key, INCIDENTAL, Spec) and not key.startswith("pipeline.")
        if _once_had(record, key, wanted) and not (is_incidental and key in given):
            continue
        if is_incidental or key.startswith("stop."):
            overrides[key] = wanted
        else:
            refused[key] = f"\n  {key} is {json.dumps(stored):.80} in the run, and {json.dumps(wanted):.80} here"
    if refused:
        lines = list(refused.values())
        if len(lines) > _MAX_SHOWN:
            lines[_MAX_SHOWN:] = [f"\n  and {', '.join(list(refused)[_MAX_SHOWN:])}"]
        cure = f", or change it with `dqnflow resume {name} --set`" if all(map(is_changeable, refused)) else ""
        raise InputError(
            f"Run '{name}' exists with another spec, and is left as it is. Choose another name{cure}.{''.join(lines)}"
            + _about_objects(differences[key] for key in refused)
        )
    return overrides
