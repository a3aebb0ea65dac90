"""Turning pydantic's errors into messages with a file, a line, a cause and a suggestion."""

import re
from collections.abc import Mapping
from types import NoneType
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from dqn_core.errors import suggest
from dqn_core.spec.kinds import KINDS
from dqn_core.spec.ramps import Ramp
from dqn_core.spec.reading.key_hints import annotation_at, fields_of, key_hint
from dqn_core.spec.reading.yaml_text import Document, KeyPath
from dqn_core.spec.section import COMMA_HINT, cause_of, members, model_in, options, reworded
from dqn_core.text.foreign import described, how_to_name
from dqn_core.text.safe_text import printable

OVERRIDE = "override "
"""How the place of an overridden value begins. The override's key follows."""
_MAX_PROBLEMS = 20
_COMMA_NUMBER = re.compile(r"[-+]?[\d.]+(,[\d.]+)+([eE][-+]?\d+)?")


def explain(error: ValidationError, document: Document, source: str) -> str:
    problems: dict[KeyPath, ErrorDetails] = {}
    for problem in error.errors():
        # A union reports once per branch, and names the branch in the path.
        path = tuple(part for part in problem["loc"] if not re.search(r"\[.*\]$", str(part)))
        problems.setdefault(path, problem)
    outer = {path[:length] for path in problems for length in range(1, len(path))}
    innermost = [path for path in problems if path not in outer]
    lines = []
    for path in innermost[:_MAX_PROBLEMS]:
        cause = _with_full_stop(_cause(path, problems[path], _built_in_kind(document.data)))
        about = (*path, *re.split(r"[ :]", cause)[0].split("."))  # a section's check begins with the key at fault
        lines += _line(_place(about, document.places, source), path, cause).split("\n")
    if len(innermost) > _MAX_PROBLEMS:
        lines.append(f"And {len(innermost) - _MAX_PROBLEMS:,} more.")
    return "\n".join(dict.fromkeys(lines))  # rl-zoo's files repeat their settings for each simulator


def explain_section(error: ValidationError, model: type[BaseModel], key: str) -> str:
    """Explain why a model other than the spec's has refused the mapping under `key`."""
    problem = error.errors()[0]
    path = (key, *map(str, problem["loc"]))
    return f"{'.'.join(path)}: {_with_full_stop(cause_of(problem, model, path[-1]))}"


def explain_key(path: KeyPath, cause: str, places: Mapping[KeyPath, str], source: str) -> str:
    """Word a problem that is found before the model sees the spec."""
    return _line(_place(path, places, source), path, cause)


def _with_full_stop(cause: str) -> str:
    return cause if cause[-1] in ".?" else f"{cause}."


def _line(place: str, path: KeyPath, cause: str) -> str:
    """A message that names the key once, also if the place is an override, which is known by its key."""
    key, overridden = ".".join(map(str, path)), place.removeprefix(OVERRIDE)
    if overridden != place:
        if key and (f"{overridden}.".startswith(f"{key}.") or key.startswith(f"{overridden}.")):
            place, key = OVERRIDE + key, ""
        elif not key and cause.startswith((f"{overridden}:", f"{overridden} ")):
            return OVERRIDE + cause
    return f"{printable(f'{place}: {key}' if key else place)}: {cause}"


def _built_in_kind(data: Mapping[str, Any]) -> str | None:
    """The built-in algorithm of a spec that has not been checked. Another library's file does not say."""
    agent = data.get("agent")
    if not isinstance(agent, Mapping):
        return "dqn" if "env" in data else None
    kind = str(agent.get("kind", "dqn")).strip().lower()
    return kind if kind in KINDS else None


def _place(path: KeyPath, places: Mapping[KeyPath, str], source: str) -> str:
    return next((places[path[:length]] for length in range(len(path), 0, -1) if path[:length] in places), source)


def _cause(path: KeyPath, problem: ErrorDetails, algorithm: str | None) -> str:
    value, kind = problem["input"], problem["type"]
    if kind == "extra_forbidden":
        return f"unknown key.{key_hint(path, value, algorithm)}"
    if kind == "missing":
        return "is missing"
    takes_code = kind in ("string_type", "model_type", "dict_type") or path == ("agent", "kind")
    if takes_code and (advice := how_to_name(value, as_simulator=path in (("env",), ("env", "id")))):
        return f"cannot be {described(value)}.{advice}"
    if kind == "value_error":
        return reworded(problem["msg"])
    shown = f"{value!r:.60}" if value is not None else "empty"
    if kind == "literal_error":
        return f"{shown} is not an option.{suggest(str(value), options(annotation_at(path)))}"
    if kind in ("model_type", "dict_type"):
        return f"must be a mapping of keys to values, but is {shown}.{_mapping_hint(path, value)}"
    if path == ("device",):
        return f"{shown} is not a device. Choose from: auto, cpu, cuda, cuda:N, mps"
    return f"{reworded(problem['msg'])}, but is {shown}.{_value_hint(path, kind, value)}"


def _mapping_hint(path: KeyPath, value: Any) -> str:
    if type(value) in (NoneType, int, float) and issubclass(model_in(annotation_at(path)) or object, Ramp):
        return " To hold it constant, give start and end the same value."
    if value is None:
        return " If it is to set nothing, remove the line."
    if value is True:
        return " To take its defaults, write {}."
    if value is False and (path[:-1] == ("pipeline",) or NoneType in members(annotation_at(path))):
        return " To turn it off, write null."
    if path == ("env",) and isinstance(value, str):
        return f" Write env: {{id: {printable(value):.60}}}."
    keys = list(fields_of(annotation_at(path)))
    return f" Its keys are: {', '.join(keys)}." if keys else ""


def _value_hint(path: KeyPath, kind: str, value: Any) -> str:
    if isinstance(value, Mapping) and path and (scale := f"{path[-1]}_scale") in fields_of(annotation_at(path[:-1])):
        return f" To change it as the run goes on, use {scale}, which multiplies it."
    if kind in ("list_type", "tuple_type"):
        return " Write a list in brackets, with commas between its items."
    if kind == "string_type" and isinstance(value, int | float):
        return " Put it in quotes."
    return COMMA_HINT if isinstance(value, str) and _COMMA_NUMBER.fullmatch(value.strip()) else ""
