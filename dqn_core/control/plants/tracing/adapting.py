"""Copies of the user's functions that run on symbols. The originals, and all that they can reach, stay as they are."""

import abc
import builtins
import dis
import functools
import itertools
import numbers
import sys
from collections.abc import Callable
from enum import Enum
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from dqn_core.control.plants.tracing.libraries import BUILTINS, LibraryCall, with_room_for_symbols
from dqn_core.control.plants.tracing.symbols import KEEPS_STATE, Untraceable, refuse_change
from dqn_core.own_code.values import code_objects, is_installed

_PURE_PACKAGES = {"math", "numpy", "scipy", "builtins", "operator", "_operator", "itertools", "functools", "_functools"}
_PURE_PACKAGES |= {"copy", "collections", "dataclasses", "bisect", "_bisect"}
_RANDOM_MODULES = ("numpy.random", "scipy.stats")
_CONSTANTS = (numbers.Number, str, bytes, Enum, range, slice, frozenset, type(None), np.generic, np.dtype, np.poly1d)
_INDEX_HELPERS = (type(np.r_), type(np.c_), type(np.s_))
_IMPURE_BUILTINS = ("open", "input", "breakpoint", "globals")
_CHANGING_METHODS = (
    *("__setitem__", "__delitem__", "__setattr__", "__iadd__", "__imul__", "__ior__", "append", "extend", "insert"),
    *("pop", "popitem", "remove", "clear", "sort", "reverse", "update", "setdefault"),
)


class _Refused:
    """An object that may have a state or an effect, such as a random generator. Any use of it ends the recording."""

    _name: str

    def __init__(self, name: str) -> None:
        vars(self).update(_name=name)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise Untraceable(f"it uses {self._name}")

    __call__ = __getattr__ = __setattr__ = __getitem__ = __iter__ = __next__ = __bool__ = _refuse


class _AdaptedAttributes:
    """The attributes of a module or a function, each of which is adapted when it is read."""

    def __init__(self, original: Any, adapt: Callable[[Any], Any], **others: Any) -> None:
        vars(self).update(_original=original, _adapt=adapt, **others)

    def __getattr__(self, name: str) -> Any:
        return self._adapt(getattr(self._original, name))

    __setattr__ = refuse_change


class _AdaptedFunction(_AdaptedAttributes):
    """A function's copy, in `_copy`. It can keep nothing in an attribute, as MATLAB's `persistent` is often written."""

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._copy(*arguments, **options)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


class _FrozenClass(abc.ABCMeta):
    """The type of a class's copy, whose attributes cannot be set."""

    def __setattr__(cls, name: str, value: Any) -> None:
        if not _is_pythons_own(name):
            refuse_change()
        super().__setattr__(name, value)


class Adapter:
    """Copies a function with its helpers and constants. In the copy, libraries take symbols and nothing can change."""

    def __init__(self, function: Any, wrap: Callable[[FunctionType], Any]) -> None:
        """`wrap` is applied to the copy of each function."""
        self._wrap = wrap
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._builtins = vars(builtins) | BUILTINS | {"__import__": lambda *each: self.adapt(__import__(*each))}
        self._builtins |= {name: _Refused(name) for name in _IMPURE_BUILTINS}
        self.files: set[str] = set()
        """The files of the functions that were copied."""

    def adapt(self, value: Any) -> Any:
        if isinstance(value, _CONSTANTS + _INDEX_HELPERS):
            return value
        if id(value) not in self._copies:
            self._keep(value, value)  # what refers to itself finds the original
            self._keep(value, self._copy(value))
        return self._copies[id(value)][1]

    def _keep(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)] = value, copy
        return copy

    def _is_users(self, value: Any) -> bool:
        module = str(value.__module__)
        package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None)
        is_library = package in sys.stdlib_module_names or (is_installed(str(file)) and package != self._package)
        return not is_library and package not in _PURE_PACKAGES

    def _copy(self, value: Any) -> Any:
        adapt = self.adapt
        if isinstance(value, ModuleType):
            return _AdaptedAttributes(value, adapt)
        if isinstance(value, FunctionType) and self._is_users(value):
            return self._copy_function(value)
        if isinstance(value, functools.partial):
            return functools.partial(adapt(value.func), *adapt(value.args), **adapt(value.keywords))
        if isinstance(value, np.vectorize):
            return np.vectorize(adapt(value.pyfunc), value.otypes, excluded=value.excluded, signature=value.signature)
        if isinstance(value, MethodType) and self._is_users(value.__func__):
            return MethodType(adapt(value.__func__), adapt(value.__self__))
        if isinstance(value, staticmethod | classmethod):
            return type(value)(adapt(value.__func__))
        if isinstance(value, property | functools.cached_property):
            return property(adapt(value.fget if isinstance(value, property) else value.func))
        if isinstance(value, type):
            return self._copy_class(value)
        if isinstance(value, np.ndarray):
            array = with_room_for_symbols(value.copy())
            array.flags.writeable = False
            return array
        if isinstance(value, tuple):
            return tuple.__new__(adapt(type(value)), map(adapt, value))
        if isinstance(value, list):
            return _frozen(list)(map(adapt, value))
        if type(value) is dict:
            return _frozen(dict)({key: adapt(each) for key, each in value.items()})
        if isinstance(value, set):
            return frozenset(value)
        if isinstance(value, SimpleNamespace) or self._is_users(type(value)):
            return self._copy_instance(value)
        if type(value).__module__.startswith(("numba.", "functools")) and hasattr(value, "__wrapped__"):
            return adapt(value.__wrapped__)
        module = getattr(value, "__module__", None) or ("numpy" if isinstance(value, np.ufunc) else "")
        is_pure = module.partition(".")[0] in _PURE_PACKAGES and not module.startswith(_RANDOM_MODULES)
        if is_pure and callable(value) and hasattr(value, "__name__"):
            return BUILTINS.get(value.__name__, value) if module == "builtins" else LibraryCall(value)
        return _Refused(getattr(value, "__qualname__", type(value).__name__))

    def _copy_function(self, function: FunctionType) -> Any:
        code, scope = function.__code__, {"__builtins__": self._builtins}
        self.files.add(code.co_filename)
        closure = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, scope, function.__name__, None, closure)
        wrapped = self._keep(function, _AdaptedFunction(function, self.adapt, _copy=self._wrap(copy)))
        for inner in code_objects(code):
            if found := _first_obstacle(inner, code.co_freevars):
                return functools.partial(_refuse, *found)
            names = {*inner.co_names, "__name__", "__package__"} & function.__globals__.keys()
            scope |= {name: self.adapt(function.__globals__[name]) for name in names}
        for cell, original in zip(closure, function.__closure__ or (), strict=True):
            cell.cell_contents = self.adapt(original.cell_contents)
        copy.__defaults__ = self.adapt(function.__defaults__)
        copy.__kwdefaults__ = self.adapt(function.__kwdefaults__)
        return wrapped

    def _copy_class(self, kind: type) -> Any:
        if kind in (float, int, np.float64, np.float32, np.dtype, np.finfo):
            return BUILTINS.get(kind.__name__, LibraryCall(kind))
        if not self._is_users(kind) or issubclass(kind, Enum | BaseException):
            is_pure = kind.__module__.partition(".")[0] in {*_PURE_PACKAGES, "types"} or issubclass(kind, Exception)
            is_pure = (is_pure and not kind.__module__.startswith(_RANDOM_MODULES)) or issubclass(kind, Enum)
            return kind if is_pure else _Refused(kind.__qualname__)
        bases = tuple(self.adapt(base) if self._is_users(base) else base for base in kind.__bases__)
        slots = ("__slots__", "__dict__", "__weakref__", *vars(kind).get("__slots__", ()))
        members = {name: each for name, each in vars(kind).items() if name not in slots}
        metaclass = _FrozenClass if issubclass(_FrozenClass, type(kind)) else type
        copy = self._keep(kind, metaclass(kind.__name__, bases, members))
        for name, member in members.items():
            if isinstance(member, FunctionType | staticmethod | classmethod | property):
                if not isinstance(member, FunctionType) or self._is_users(member):
                    type.__setattr__(copy, name, member if name == "__new__" else self.adapt(member))
            elif not _is_pythons_own(name) and name not in getattr(kind, "_fields", ()):
                type.__setattr__(copy, name, self.adapt(member))
        return copy

    def _copy_instance(self, value: Any) -> Any:
        kind = _frozen(self.adapt(type(value)))
        copy = self._keep(value, kind.__new__(kind))
        slots = (name for each in type(value).__mro__ for name in vars(each).get("__slots__", ()))
        attributes = getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}
        vars(copy).update({name: self.adapt(each) for name, each in attributes.items()})
        return copy


def _is_pythons_own(attribute: str) -> bool:
    return attribute.startswith(("__", "_abc_"))


def _frozen(kind: type) -> Any:
    changing = _CHANGING_METHODS if kind in (list, dict) else ("__setattr__",)
    return type(kind.__name__, (kind,), dict.fromkeys(changing, refuse_change))


def _first_obstacle(code: CodeType, outer_names: tuple[str, ...]) -> tuple[str, tuple[str, int | None]] | None:
    """What a run on symbols would not notice, and its file and line."""
    for each, following in itertools.pairwise(dis.get_instructions(code)):
        place = code.co_filename, following.positions and following.positions.lineno
        if following.opname == "STORE_GLOBAL" or (
            following.opname == "STORE_DEREF" and following.argval in outer_names
        ):
            return KEEPS_STATE, place
        if each.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START":
            return "it catches errors, which compiled code does not raise. Test with an if", place
    return None


def _refuse(cause: str, place: tuple[str, int | None], *arguments: Any, **options: Any) -> NoReturn:
    raise Untraceable(cause, place)
