"""Filling defaults into a spec as it was written, so that they never clash with what it states."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from dqn_core.spec.idle_keys import unmet_conditions
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.merging import is_stated

Defaults = Callable[[Spec, Mapping[str, Any]], dict[str, Any]]
"""Gives defaults by dotted key, for a spec that is checked and for the same spec as it was written."""


def filled(written: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Add the defaults to a copy of `written`, except those that its own keys rule out or leave without effect."""
    unset = {key: value for key, value in defaults.items() if not is_stated(written, key)}
    if "agent.kind" in unset:  # it is no matter of taste, so a clash with it is the user's to hear of
        written = _with(written, {"agent.kind": unset.pop("agent.kind")})
    if not (spec := _valid(_with(written, unset))):
        fitting: dict[str, Any] = {}
        for key, value in unset.items():
            if found := _valid(_with(written, fitting | {key: value})):
                spec, fitting[key] = found, value
        unset = fitting
    idle = tuple(f"{key}." for key in unmet_conditions(spec)) if spec else ()
    return _with(written, {key: value for key, value in unset.items() if not f"{key}.".startswith(idle)})


def _with(written: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    data = copy.deepcopy(written)
    for key, value in values.items():
        *path, last = key.split(".")
        section = data
        for part in path:
            section = section.setdefault(part, {})
        section[last] = copy.deepcopy(value)
    return data


def _valid(data: dict[str, Any]) -> Spec | None:
    try:
        return Spec.model_validate(data)
    except ValidationError:
        return None
