"""Functions and classes that Python passes in place of `module:name`.

One that an import would find is named as it would be in a file. Any other is named by a digest of its code and of the
values that it reads, and stays in this process. A run stores that name alone, so it needs no pickle, and it knows the
same object when it is given it again.
"""

import dis
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from dqn_core.errors import InputError
from dqn_core.own_code.references import OBJECT
from dqn_core.own_code.values import (
    SCRIPT,
    Description,
    attributes_of,
    enclosed_by,
    globals_read_by,
    is_address,
    is_numeric,
    is_own,
    members_of,
    require_importable,
)

_APPENDERS = ("append", "appendleft", "extend")
_MAX_SEARCHED_ITEMS = 100  # a script's larger dict or list is data, and no spec
_MAX_SEARCHED_DEPTH = 8
_MAX_LIBRARY_DEPTH = 4


def importable_name(value: Any) -> str | None:
    """The `module:name` under which any process would find a function or a class, if it has one."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or module == SCRIPT:
        return None
    if getattr(sys.modules.get(module), name, None) is value:
        with suppress(ImportError):
            require_importable(module)
            return f"{module}:{name}"
    return None


class _ObjectDescription(Description):
    """A `Description` that leaves out the variables in `state`, and looks further, since two objects with one digest
    would stand for each other: into closures, local classes, simulators, and the private data of a library's objects.
    """

    def __init__(self, value: object, state: Iterable[str] = ()) -> None:
        self._state = set(state)
        self.changed_names: set[str] = set()
        """The counters and logs that the code keeps. They are no settings of the user's."""
        super().__init__(value)

    def _settings(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in variables.items() if name not in self._state}

    def _add_again(self, number: int) -> None:
        self._write((..., number))

    def _is_opaque(self, kind: type) -> bool:
        return super()._is_opaque(kind) and not (_is_users(kind) or hasattr(kind, "unwrapped"))

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, CodeType):
            self.changed_names.update(_names_changed_by(value))
        if isinstance(value, type) and (value.__module__ == SCRIPT or "<locals>" in value.__qualname__):
            self.modules.add(value.__module__)
            yield from (value.__name__, value.__bases__, self._settings(dict(members_of(value))))
        else:
            yield from super()._parts(value)

    def _parts_of_function(self, function: FunctionType) -> Iterator[Any]:
        code, scope = function.__code__, function.__globals__
        self.modules.add(home := str(scope.get("__name__")))
        if home == SCRIPT or is_own(home) or "<" in code.co_qualname:
            yield from (code, function.__defaults__, function.__kwdefaults__, self._settings(enclosed_by(function)))
        if home == SCRIPT:
            yield self._settings({name: scope.get(name) for name in globals_read_by(code)})
        else:
            yield from (home, code.co_qualname)

    def _parts_of_instance(self, value: Any) -> Iterator[Any]:
        kind, attributes = type(value), self._settings(attributes_of(value))
        if super()._is_opaque(kind):
            attributes = {name: item for name, item in attributes.items() if not is_address(item)}
        if _is_users(kind):
            yield from (kind, attributes)
        else:
            yield from super()._parts_of_instance(value)
            if kind.__module__ == "operator":
                yield value.__reduce__()[1]
            elif (package := _package_of(kind)) not in sys.stdlib_module_names:
                yield {name: item for name, item in attributes.items() if isinstance(item, str) and name[0] != "_"}
                if not (callable(value) and "__wrapped__" in attributes):  # a compiler's wrapper holds its caches
                    yield from _data_in(attributes, package)


def _is_users(kind: type) -> bool:
    return kind.__module__ == SCRIPT or is_own(kind.__module__)


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _data_in(value: Any, package: str, depth: int = _MAX_LIBRARY_DEPTH) -> Iterator[Any]:
    """Yield the numbers, arrays and user's code within an object of a library, such as a spline's coefficients."""
    if isinstance(value, FunctionType):
        if (home := str(value.__globals__.get("__name__"))) == SCRIPT or is_own(home):
            yield value
    elif is_numeric(value) or _is_users(type(value)):
        if not is_address(value):
            yield value
    elif depth and isinstance(value, dict | list | tuple):
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from _data_in(item, package, depth - 1)
    elif depth and _package_of(type(value)) == package:
        yield type(value).__qualname__
        yield from _data_in(attributes_of(value), package, depth)


def _names_changed_by(code: CodeType) -> Iterator[str]:
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        is_stored = step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        is_shared = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
        is_appended_to = following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval in _APPENDERS
        if is_stored or (is_shared and is_appended_to):
            yield step.argval


def _describe(value: object) -> Description:
    first = _ObjectDescription(value)
    return _ObjectDescription(value, first.changed_names) if first.changed_names else first


def _title(value: Any) -> str:
    while isinstance(value, functools.partial):
        value = value.func
    return re.sub(r"\W", "", str(getattr(value, "__name__", type(value).__name__)), flags=re.ASCII)[:40]


def _reference(value: Any, digest: str) -> str:
    return f"{OBJECT}:{_title(value)}_{digest[:8]}"


@dataclass
class GivenObject:
    value: Any
    digest: str
    modules: frozenset[str]
    """The modules of the functions and classes that it holds."""
    last_digest: str | None
    """Its digest when dqnflow last used it, since what a run does to it is no change of the user's. None for a copy
    from another process, which no user can change."""

    @classmethod
    def of(cls, value: Any) -> "GivenObject":
        found = _describe(value)
        return cls(value, found.digest, frozenset(found.modules), found.digest)


class GivenObjects:
    """The objects that this process was given, by their references. `OBJECTS` is the only instance."""

    def __init__(self) -> None:
        self._known: dict[str, GivenObject] = {}
        self._in_use: set[str] | None = None

    def name(self, value: Any) -> str:
        """Return the text by which a spec refers to a function, a class or any other callable."""
        if reference := importable_name(value):
            return reference
        given = GivenObject.of(value)
        earlier = (each for each in self._known.values() if each.value is value and each.last_digest == given.digest)
        given = next(earlier, given)
        self._known[reference := _reference(value, given.digest)] = given
        self._note_use(reference)
        return reference

    def replace(self, reference: str, value: Any) -> None:
        """Let other code stand for `reference`. A run that goes on with it records the change."""
        self._known[reference] = GivenObject.of(value)

    def adopt(self, copies: Mapping[str, GivenObject]) -> None:
        """Take in the objects of another process."""
        for reference, given in copies.items():
            self._known[reference] = GivenObject(given.value, given.digest, given.modules, None)

    def find(self, reference: str) -> GivenObject:
        """The object that `reference` was made of. If this process was not given it, the script may define it."""
        if self._in_use and reference in self._in_use:
            return self._known[reference]
        given = self._known.get(reference)
        if not given or (given.last_digest and _describe(given.value).digest not in (given.digest, given.last_digest)):
            title = reference.partition(":")[2].rpartition("_")[0]
            namesakes = [each for each in _callables_in(vars(sys.modules[SCRIPT]).values()) if _title(each) == title]
            if not any(self.name(each) == reference for each in namesakes):
                raise InputError(_why_not_found(reference, title, is_changed=bool(given or namesakes)))
        self._note_use(reference)
        return self._known[reference]

    def _note_use(self, reference: str) -> None:
        if self._in_use is not None:
            self._in_use.add(reference)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Check each object only once within this block, and accept what the block does to it."""
        if self._in_use is not None:
            yield
            return
        self._in_use = used = set[str]()
        try:
            yield
        finally:
            self._in_use = None
            for given in (self._known[reference] for reference in used):
                given.last_digest = given.last_digest and _describe(given.value).digest


def _callables_in(values: Iterable[Any], depth: int = _MAX_SEARCHED_DEPTH) -> Iterator[Any]:
    """Yield a script's functions and classes, also from within its specs."""
    for value in list(values):
        if callable(value):
            yield value
        elif type(value) in (dict, list, tuple) and depth and len(value) <= _MAX_SEARCHED_ITEMS:
            yield from _callables_in(value.values() if isinstance(value, dict) else value, depth - 1)


def _why_not_found(reference: str, title: str, *, is_changed: bool) -> str:
    made = f"The run was made from the Python object '{title}'"
    if not is_changed:
        return (
            f"{made}, and stores no code. Go on from Python: define it again as it was, and unless it is a global of "
            "the script or the notebook, pass it to dqnflow.provide first."
        )
    return (
        f"{made}, and the one here has other code, or reads other values, or is compiled by another version of Python. "
        f"Define it as it was. To go on with the new one, call dqnflow.provide(NEW, replacing='{reference}') first."
    )


OBJECTS = GivenObjects()
