"""Comparing the values of a module's variables between processes, and pickling them for another."""

import dis
import functools
import hashlib
import io
import marshal
import numbers
import os
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

SCRIPT = "__main__"
OUR_PACKAGES = {"dqnflow", "dqn_tasks", "dqn_core"}

_MAX_DEPTH = 32
_ADDRESSES = range(1 << 40, 1 << 48, 8)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)


def is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def is_own(module: str) -> bool:
    """Whether a loaded module is a file of the user's, and no library's."""
    package, path = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
    return bool(path) and not (
        package in {SCRIPT, *OUR_PACKAGES} or package in sys.stdlib_module_names or is_installed(str(path))
    )


class Description:
    """A digest of a value that is the same in every process, and what was met inside the value on the way.

    The functions and instances of the user's own modules count with all that they hold. A library's function counts by
    its name, and its instance by the numbers and arrays among its attributes, since the rest is bookkeeping.
    """

    def __init__(self, value: object, *, with_paths: bool = True) -> None:
        self.size = 0
        self.has_script_code = False
        self.has_resource = False
        """Whether the value holds what belongs to one process: a random generator, an address, or a thing to close."""
        self.modules: set[str] = set()
        """The modules of the functions and classes that the value holds."""
        self._with_paths = with_paths
        self._hash, self._depth = hashlib.sha256(), 0
        self._met: dict[int, tuple[int, object]] = {}
        self._add(value)
        self.digest = self._hash.hexdigest()

    def _add(self, value: Any) -> None:
        if isinstance(value, str | PurePath):
            self._write("path" if not self._with_paths and os.path.isabs(value) else str(value))
        elif isinstance(value, Enum) or value is None or isinstance(value, bytes | numbers.Number | np.generic | range):
            self._write(value.item() if isinstance(value, np.generic) else value)
        elif type(value) in (list, tuple) and set(map(type, value)) <= {int, float}:
            self._write(value)  # a long table is written far faster in one piece
        elif id(value) in self._met:
            self._add_again(self._met[id(value)][0])
        elif self._depth < _MAX_DEPTH:
            if not isinstance(value, tuple | frozenset | CodeType):  # Python shares equal ones as it likes
                self._met[id(value)] = len(self._met), value
            self._depth += 1
            self._write(type(value).__qualname__)
            for part in self._parts(value):
                self._add(part)
            self._write(...)
            self._depth -= 1

    def _add_again(self, number: int) -> None:
        """Note a value that was met before, as the one of that `number`."""

    def _write(self, value: object) -> None:
        try:
            text = f"{value!r},".encode(errors="backslashreplace")
        except ValueError:  # Python refuses to print an integer of thousands of digits
            text = cloudpickle.dumps(value, protocol=5)
        self.size += len(text)
        self._hash.update(text)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars)
        elif isinstance(value, FunctionType):
            yield from self._parts_of_function(value)
        elif isinstance(value, type):
            self.modules.add(value.__module__)
            yield from (value.__module__, value.__qualname__)
            if value.__module__ == SCRIPT:
                self.has_script_code = True
                yield from (value.__bases__, dict(members_of(value)))
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            yield value.__name__
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, dict | MappingProxyType):
            yield from list(value.items())
        elif isinstance(value, set | frozenset):
            yield from sorted(Description(item).digest for item in value)
        elif isinstance(value, list | tuple | deque | bytearray):
            yield from list(value)
        elif isinstance(value, (*GENERATORS, np.memmap)) or self._is_opaque(type(value)):
            self.has_resource = True
        elif (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
            yield from self._parts_of_table(pandas, value)
        elif hasattr(type(value), "__array__"):
            yield from self._parts_of_array(value)
        else:
            yield from self._parts_of_instance(value)

    def _is_opaque(self, kind: type) -> bool:
        return _is_resource(kind)

    def _parts_of_function(self, function: FunctionType) -> Iterator[Any]:
        self.modules.add(home := str(function.__globals__.get("__name__")))
        if home == SCRIPT or is_own(home):
            yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
            yield list(enclosed_by(function).values())
        else:
            yield from (home, function.__code__.co_qualname, vars(function).get("__wrapped__"))
        if home == SCRIPT:
            self.has_script_code = True
            yield {name: function.__globals__.get(name) for name in globals_read_by(function.__code__)}

    def _parts_of_table(self, pandas: ModuleType, value: Any) -> Iterator[Any]:
        """Yield a pandas table by columns. As one array, dates or text would be gone through cell by cell."""
        for name, column in pandas.DataFrame(value).items():
            try:
                yield from (name, pandas.util.hash_pandas_object(column).to_numpy())
            except TypeError:  # its cells are lists or arrays
                yield from (name, column.tolist())

    def _parts_of_array(self, value: Any) -> Iterator[Any]:
        with suppress(Exception):  # a lazy or sparse array of some library
            array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
            yield from (str(array.dtype), array.shape)
            if array.dtype.hasobject:
                yield array.tolist()
            else:
                self.size += array.nbytes
                self._hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _parts_of_instance(self, value: Any) -> Iterator[Any]:
        kind, attributes = type(value), attributes_of(value)
        self.has_resource |= any(map(is_address, attributes.values()))
        if is_own(kind.__module__) or kind.__module__ == SCRIPT or kind is SimpleNamespace:
            yield from (kind, attributes)
        elif callable(value) and hasattr(value, "__name__"):  # a built-in, or a function that a library has wrapped
            yield from (value.__name__, attributes.get("__wrapped__"))
        elif kind.__module__ in ("array", "datetime", "re") or kind.__name__ == "Namespace":
            yield repr(value)
        elif kind.__module__.partition(".")[0] not in sys.stdlib_module_names:
            yield {name: item for name, item in attributes.items() if is_numeric(item) and name[0] != "_"}
        if hasattr(kind, "state_dict") and hasattr(kind, "forward"):  # a torch module
            yield dict(value.state_dict())


def is_address(value: object) -> bool:
    """Whether the value looks like a pointer that a C library has returned."""
    return type(value) is int and value in _ADDRESSES


def _is_resource(kind: type) -> bool:
    is_generator = kind.__module__.startswith("torch") and kind.__name__ == "Generator"
    return is_generator or kind.__module__.startswith("ctypes") or hasattr(kind, "close") or hasattr(kind, "__del__")


def is_numeric(value: object) -> bool:
    return isinstance(value, numbers.Number) or hasattr(type(value), "__array__")


def enclosed_by(function: FunctionType) -> dict[str, Any]:
    """The variables of a closure."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            values[name] = cell.cell_contents
    return values


def attributes_of(instance: object) -> dict[str, Any]:
    """An instance's attributes, whether it keeps them in a dict or in slots."""
    state: Any = None
    with suppress(Exception):
        state = object.__getstate__(instance)
    parts = state if isinstance(state, tuple) else [state or getattr(instance, "__dict__", None)]
    return {str(name): value for part in parts if isinstance(part, dict) for name, value in part.items()}


def members_of(namespace: type | ModuleType) -> Iterator[tuple[str, Any]]:
    """The members of a class or a module, without those that Python keeps there for itself."""
    for name, value in list(vars(namespace).items()):
        if isinstance(value, FunctionType) or not (name.endswith("__") or name == "_abc_impl"):
            yield name, value


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield a piece of code, and then the code of all functions and classes within it."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from code_objects(inner)


def globals_read_by(code: CodeType) -> Iterator[str]:
    for each in code_objects(code):
        members = {"__name__", "__annotations__"}  # a class's body reads its members and globals alike
        for step in dis.get_instructions(each):
            if step.opname == "STORE_NAME":
                members.add(step.argval)
            elif step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_NAME" and step.argval not in members):
                yield step.argval


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, which by itself would leave out the globals that only the body of a function's class reads."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            (_, slots), scope = reduced[2], value.__globals__
            slots["__globals__"] |= {name: scope[name] for name in globals_read_by(value.__code__) if name in scope}
        return reduced


class Pickler(CodePickler):
    """A pickler that fails where another process could not import what is pickled by name."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented and isinstance(value, type | FunctionType):
            require_importable(value.__module__)
        return reduced


def require_importable(module: str) -> None:
    package = module.partition(".")[0]
    if not any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec")):
        raise ImportError(f"'{module}' cannot be imported")


class _PatchPickler(Pickler):
    """Pickles the user's functions by their code, since a patch may carry the name of the function it replaces."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            home = str(value.__globals__.get("__name__"))
            parts = (value.__defaults__, value.__kwdefaults__, value.__closure__)
            if home == SCRIPT and value.__module__ != SCRIPT:
                return super().reducer_override(_function(value.__code__, value.__globals__, *parts))
            if is_own(home) and value.__globals__ is vars(sys.modules[home]):
                return _function_of_module, (marshal.dumps(value.__code__), sys.modules[home], *parts)
        return super().reducer_override(value)


def _function(
    code: CodeType, scope: dict[str, Any], defaults: Any, keywords: Any, cells: tuple[CellType, ...] | None
) -> FunctionType:
    function = FunctionType(code, scope, None, defaults, cells)
    function.__kwdefaults__ = keywords
    return function


def _function_of_module(code: bytes, module: ModuleType, *parts: Any) -> FunctionType:
    return _function(marshal.loads(code), vars(module), *parts)


def pickled(value: object) -> bytes | None:
    """The pickle of a module's variable, or None if it has none."""
    try:
        _PatchPickler(file := io.BytesIO()).dump(value)
    except Exception:
        return None
    return file.getvalue()
