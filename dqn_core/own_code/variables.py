"""A loaded module's variables: which of them other processes get, and which the run's record holds.

| A variable that is | Other processes | The record |
|---|---|---|
| set, patched or computed | get its value | has it |
| a counter or a cache that the module keeps | get the value that it had before the run | leaves it out |
| a generator, an engine, a handle, a scratch folder, or a flag such as `_started` | make their own | leaves it out |
"""

import inspect
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from dqn_core.errors import RunError
from dqn_core.own_code.source import Source
from dqn_core.own_code.values import Description, attributes_of, is_address, is_own, members_of, pickled

_MAX_BYTES = 32 << 20  # a larger value that was computed on import is compared, but not copied


class Item(NamedTuple):
    key: Any


Place = tuple[str | Item, ...]
"""The attributes and items that lead from a module to a variable."""


class ModuleVariable(NamedTuple):
    digest: str
    """The digest by which another process tells whether its own value differs."""
    pickle: bytes | None
    record: str | None
    """The digest for the run's record, which does not depend on where files lie."""
    is_set: bool
    """Whether the source shows that an import alone would have given another value."""
    modules: frozenset[str] = frozenset()


def name_of(place: Place) -> str:
    return "".join(f"[{step.key!r}]" if isinstance(step, Item) else f".{step}" for step in place)[1:]


def variables_of(module: ModuleType, source: Source) -> Iterator[tuple[Place, Any]]:
    """Yield a module's globals, its classes' members and its functions' defaults, but no library's names."""
    package = module.__name__.partition(".")[0]
    imports = [
        each
        for each in source.imports
        if each.name and each.module in sys.modules and not (is_own(each.module) or each.module.startswith(package))
    ]
    for name, value in members_of(module):
        origins = (
            vars(sys.modules[each.module]).get(name if each.name == "*" else str(each.name), module)
            for each in imports
            if (each.alias or each.name) in (name, "*")
        )
        is_import = isinstance(value, ModuleType) and not (source.literal(name) or source.is_definition(name))
        if not is_import and not any(origin is value for origin in origins):
            yield from _variables_in((name,), value, module, source)


def _variables_in(place: Place, value: Any, module: ModuleType, source: Source) -> Iterator[tuple[Place, Any]]:
    name = name_of(place)
    if isinstance(value, type) and (value.__module__, value.__qualname__) == (module.__name__, name):
        for member, item in () if issubclass(value, Enum) else members_of(value):
            is_generated = f"{name}.{member}" not in source.statements and not _may_be_set(member, item)
            # A named tuple, or a dataclass with slots, puts a descriptor in the place of a field's default.
            is_field = inspect.isdatadescriptor(item) and not isinstance(item, property)
            if not is_generated and not (is_field and source.literal(f"{name}.{member}")):
                yield from _variables_in((*place, member), item, module, source)
    elif is_defined_in(module, name, value):
        defaults = ("__defaults__", "__kwdefaults__")
        yield from (((*place, key), getattr(value, key)) for key in defaults if getattr(value, key))
    else:
        yield place, value


def _may_be_set(name: str, value: object) -> bool:
    """Whether a member that its class's source lacks may be the user's work, and not a decorator's or a metaclass's."""
    if isinstance(value, FunctionType | property | staticmethod | classmethod):
        return not name.startswith("_") or Description(value).has_script_code
    return not name.startswith("_") and not hasattr(type(value), "__get__")


def is_defined_in(module: ModuleType, name: str, value: object) -> bool:
    """Whether the value is the function that a `def` of this name in the module has made."""
    return isinstance(value, FunctionType) and value.__globals__ is vars(module) and value.__code__.co_qualname == name


def read_variable(
    place: Place, value: Any, found: Description, source: Source, *, is_process_local: bool
) -> dict[Place, ModuleVariable]:
    """Decide what to keep of one variable, whose value `found` describes, by the table at the top of this file.

    `is_process_local` says that the source makes the variable from a scratch folder, a port or a process id.
    """
    name = name_of(place)
    is_state = place[-1] in source.state
    literal = source.literal(name)
    if literal and Description(literal[0]).digest == found.digest:
        return {place: ModuleVariable(found.digest, pickled(value), None, False)}
    is_handle = isinstance(value, int) and (place[-1] in source.handles or (is_address(value) and not literal))
    if is_handle or (isinstance(value, bool) and source.is_guard(str(place[-1]))):
        return {}
    is_set = not is_state and bool(literal or found.has_script_code or source.is_plain_function(name))
    if is_process_local and not is_set and not found.has_resource:
        members = members_in(value)
        holds_text = any(isinstance(item, str | PurePath) for item in members.values())
        if holds_text or isinstance(value, str | PurePath | int):
            return {
                (*place, step): ModuleVariable(Description(item).digest, data, None, False)
                for step, item in members.items()
                if not isinstance(item, str | PurePath) and (data := pickled(item))
            }
    is_too_large = found.size > _MAX_BYTES and not is_set
    data = None if is_too_large else pickled(value)
    if not is_set and (found.has_resource or (data is None and not is_too_large)):
        return dict(_numbers_in(place, value))
    if is_too_large and (is_state or source.is_volatile(name)):
        return {}
    is_code = (callable(value) or hasattr(type(value), "__get__")) and not (is_set or source.is_assigned(name))
    is_code |= place[-1] in ("__defaults__", "__kwdefaults__")
    is_recorded = not (is_state or is_code or source.is_volatile(name))
    record = Description(value, with_paths=is_set).digest if is_recorded else None
    return {place: ModuleVariable(found.digest, data, record, is_set, frozenset(found.modules))}


def members_in(value: Any) -> dict[Any, Any]:
    """The items of a dict that have text keys, or the attributes of a namespace or of an instance of the user's."""
    if isinstance(value, dict):
        return {Item(key): item for key, item in value.items() if isinstance(key, str)}
    return attributes_of(value) if is_own(type(value).__module__) or type(value).__module__ == "types" else {}


def _numbers_in(place: Place, value: Any) -> Iterator[tuple[Place, ModuleVariable]]:
    """Yield the real numbers that an engine holds. The engine stays in its process, but they may be settings."""
    for step, item in members_in(value).items():
        if isinstance(item, float | np.floating) or (type(item) is np.ndarray and item.nbytes < _MAX_BYTES):
            yield (*place, step), ModuleVariable(Description(item).digest, pickled(item), None, False)


def set_variables(module: ModuleType, variables: dict[Place, ModuleVariable]) -> None:
    """Give a module that this process has imported the values that it has in the training process."""
    for place, variable in variables.items():
        if (holder := holder_of(module, place)) is None:
            continue  # an engine that this process has yet to build
        with suppress(AttributeError, LookupError):
            if Description(value_at(holder, place[-1])).digest == variable.digest:
                continue
        if variable.pickle is None:
            raise RunError(
                f"{module.__name__}.{name_of(place)} differs from what importing '{module.__name__}' gives, and cannot "
                "be sent to another process. Have the simulator load it from a file that env.kwargs names."
            )
        set_member(holder, place[-1], pickle.loads(variable.pickle))


def holder_of(module: ModuleType, place: Place) -> Any:
    """The object that holds the variable at `place`, or None. The way there leads through no other module."""
    holder: Any = module
    with suppress(AttributeError, LookupError, TypeError):
        for step in place[:-1]:
            if isinstance(holder := value_at(holder, step), ModuleType):
                return None
        return holder
    return None


def set_member(holder: Any, step: str | Item, value: object) -> None:
    if isinstance(step, Item):
        holder[step.key] = value
    else:
        (setattr if isinstance(holder, type) else object.__setattr__)(holder, step, value)  # a dataclass may be frozen


def value_at(holder: Any, step: str | Item) -> Any:
    if isinstance(step, Item):
        return holder[step.key]
    return vars(holder)[step] if isinstance(holder, type | ModuleType) else getattr(holder, step)
