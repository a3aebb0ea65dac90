"""The base class of every section of the spec: strict about keys, forgiving about how values are typed."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from dqn_core.errors import suggest

_DIGITS = r"\d+(?:_\d+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}", re.ASCII)
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000", re.ASCII)
_MAX_NUMBER_LENGTH = 100

NUMBER_PATTERN = f"^{_FLOAT.pattern}$"
BACKSLASH_CAUSE = "a backslash in double quotes starts an escape. Put a Windows path in single quotes"
COMMA_HINT = " Write decimals with a point, not a decimal comma, and thousands as 100_000."

Probability = Annotated[float, Field(ge=0, le=1)]
Texts = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
"""A list of strings, for which a single one will do."""


class _Ambiguous(float):
    """A number written like `100.000`, which in much of Europe is a hundred thousand."""


def parse_number(text: str) -> int | float | None:
    """The number that `100_000`, `1e6` or `.5` spell, or None. `010` is ten, unlike in YAML 1.1."""
    if len(text) > _MAX_NUMBER_LENGTH:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if _THOUSANDS.fullmatch(text):
        return _Ambiguous(text)
    return float(text) if _FLOAT.fullmatch(text) else None


def members(annotation: Any) -> Iterator[Any]:
    """The plain types and literals inside a nest of unions, lists and `Annotated`."""
    if get_origin(annotation) is Literal or not get_args(annotation):
        yield annotation
    else:
        for argument in get_args(annotation):
            yield from members(argument)


def model_in(annotation: Any) -> type[BaseModel] | None:
    """The section that a field holds, alone or within a union, a list or a mapping."""
    return next((kind for kind in members(annotation) if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value within nested sections, mappings and lists, with its dotted key."""
    if isinstance(value, Section):
        value = {field.alias or name: getattr(value, name) for name, field in type(value).model_fields.items()}
    if isinstance(value, Mapping | list | tuple):
        for part, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(inner, f"{key}.{part}" if key else str(part))
    else:
        yield key, value


def options(annotation: Any) -> list[str]:
    """The words that a field accepts."""
    return [word for member in members(annotation) if get_origin(member) is Literal for word in get_args(member)]


def reworded(message: str) -> str:
    """Reword one of pydantic's messages as the cause that follows a key."""
    return message.removeprefix("Value error, ").replace("Input should", "must")


def cause_of(problem: ErrorDetails, model: type[BaseModel], key: str) -> str:
    """Word one of pydantic's problems with a `key` of `model` as the cause that follows that key."""
    if problem["type"] == "extra_forbidden":
        return f"unknown key.{suggest(key, model.model_fields)}"
    return "is missing" if problem["type"] == "missing" else reworded(problem["msg"])


def refuse_escapes(path: str | None) -> str | None:
    """Refuse a Windows path whose backslashes YAML has read as escapes."""
    if path and re.search(r"[\x00-\x1f]", path.strip()):
        raise ValueError(f"has a control character: {BACKSLASH_CAUSE}")
    return path


def _coerce(value: Any, annotation: Any) -> Any:
    """Read a number given as text, an option in any case, and a path object, as the field's type."""
    if value is None or type(value) in (int, float, dict):
        return value
    kinds = list(members(annotation))
    if Any in kinds:
        return value
    if isinstance(value, list | tuple):
        return [_coerce(item, annotation) for item in value]
    numeric = int in kinds or float in kinds
    if isinstance(value, bool) and numeric:
        raise ValueError("must be a number, not true or false")
    if isinstance(value, str):
        word = value.strip()
        if word.lower() in options(annotation):
            return word.lower()
        if numeric and (number := parse_number(word)) is not None:
            value = number
    if isinstance(value, _Ambiguous) and int in kinds and float not in kinds:
        raise ValueError(f"{value:.3f} could mean {value:.0f} or {value * 1000:_.0f}. Write one of those")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, serialize_by_alias=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _coerce_value(cls, value: Any, info: ValidationInfo) -> Any:
        return _coerce(value, cls.model_fields[info.field_name or ""].annotation)
