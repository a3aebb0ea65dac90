"""Refusing an argument of the Python API that is of the wrong kind, before anything is created."""

import os
from collections.abc import Mapping
from numbers import Real
from typing import Any

from dqn_core.errors import InputError
from dqn_core.text.foreign import described, how_to_name, is_simulator

_PATH = (str, os.PathLike)
_EXPECTED: dict[str, tuple[tuple[type, ...], str]] = {
    "spec": ((*_PATH, Mapping), "a preset's name, the path of a YAML file, or a mapping"),
    "name": ((str,), "a run's name"),
    "policy": (_PATH, "a run's name, or the path of a policy's .safetensors file"),
    "overrides": ((Mapping,), "a mapping with dotted keys, such as {'stop.steps': 100_000}"),
    "home": (_PATH, "the path of a folder"),
    "mirror": (_PATH, "a URL, or the path of a folder"),
    "budget_seconds": ((Real,), "a number of seconds"),
}


def require(function: str, argument: str, value: Any, expected: str | None = None) -> None:
    """`expected` is the row of `_EXPECTED` that holds, if it is not that of the argument's name."""
    types, wanted = _EXPECTED[expected or argument]
    if not isinstance(value, types):
        advice = _advice(argument, value)
        raise InputError(f"dqnflow.{function}: {argument} must be {wanted}, but is {described(value)}.{advice}")


def require_if_given(function: str, **arguments: Any) -> None:
    for argument, value in arguments.items():
        if value is not None:
            require(function, argument, value)


def _advice(argument: str, value: Any) -> str:
    if type(value).__name__ == "RunResult":
        return f" Pass its name, {value.name!r}{', to dqnflow.resume' if argument == 'spec' else ''}."
    if argument == "name" and isinstance(value, Mapping):
        return " Pass a mapping of settings as overrides=."
    if argument == "spec" and hasattr(value, "to_json"):
        return " Pass its to_json()."
    if argument == "spec" or is_simulator(value):
        return how_to_name(value, as_simulator=True)
    return ""
