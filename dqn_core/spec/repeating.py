"""Whether a spec is that of an existing run, when the command that started the run is repeated."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from dqn_core.errors import InputError
from dqn_core.spec.changes import change_spec, differing_keys, is_changeable
from dqn_core.spec.model import Spec
from dqn_core.spec.traits import INCIDENTAL, has_trait

_MOST_SHOWN = 12


def _once_had(record: dict[str, Any], key: str, value: object) -> bool:
    history = [record["resolved"], *(change["keys"] for change in record["changes"])]
    return any(key in keys and keys[key][0] == value for keys in history)


def without_earlier_values(record: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the overrides that would only undo a later change to the run."""
    spec = Spec.model_validate(record["spec"])

    def is_news(key: str) -> bool:
        try:
            differences = change_spec(spec, {key: overrides[key]})[1]
        except InputError:  # the resume says why, unless it is right together with the others
            return True
        return not differences or not all(_once_had(record, each, new) for each, (_, new) in differences.items())

    return {key: value for key, value in overrides.items() if is_news(key)}


def overrides_for_repeat(name: str, record: dict[str, Any], asked: Spec, given: Collection[str]) -> dict[str, Any]:
    """What `asked` changes in the run: when it stops, and where and how it is kept. Anything else is refused.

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
        if len(lines) > _MOST_SHOWN:
            lines[_MOST_SHOWN:] = [f"\n  and {', '.join(list(refused)[_MOST_SHOWN:])}"]
        cure = f", or change it with `dqnflow resume {name} --set`" if all(map(is_changeable, refused)) else ""
        raise InputError(
            f"Run '{name}' exists with another spec, and is left as it is. Choose another name{cure}.{''.join(lines)}"
        )
    return overrides
