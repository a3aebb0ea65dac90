"""Reading the classes and functions that a script or a notebook has defined."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from dqn_core.own_code.values import SCRIPT, globals_read_by

Definition = type | FunctionType


def source_of(definition: Definition) -> str:
    """The source of a definition, or of a class's methods in a notebook. Python's own prompt keeps none."""
    return _first_source_of(definition, *(function.__code__ for function in _functions(definition)))


@functools.lru_cache(1024)
def _first_source_of(definition: Definition, *_: CodeType) -> str:
    """Read the source once for the same code, since a script may be edited while it runs."""
    with suppress(OSError, TypeError):
        return inspect.getsource(definition)
    sources = []
    for function in _functions(definition):
        with suppress(OSError):
            sources.append(inspect.getsource(function))
    return "".join(sources)


def names_used_by(definition: Definition) -> Iterator[str]:
    """The globals that a definition reads."""
    for function in _functions(definition):
        yield from globals_read_by(function.__code__)


def _functions(definition: Definition) -> Iterator[FunctionType]:
    for member in vars(definition).values() if isinstance(definition, type) else [definition]:
        function: Any = member.fget if isinstance(member, property) else member
        if isinstance(function, staticmethod | classmethod):
            function = function.__func__
        if isinstance(function, FunctionType):
            function = inspect.unwrap(function)
        if isinstance(function, FunctionType) and function.__module__ == SCRIPT:
            yield function
