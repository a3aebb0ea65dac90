"""Finding parameters that nothing reads, over which training or a trial would vary nothing."""

import dis
import functools
import inspect
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from dqn_core.control.plants.fmu import read_fmu
from dqn_core.control.plants.parameters import Named, Parameters
from dqn_core.errors import InputError, suggest
from dqn_core.own_code.references import resolve
from dqn_core.own_code.values import code_objects
from dqn_core.spec.plant import Plant

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def refuse_unused_parameters(plant: Plant, names: Collection[str]) -> None:
    """Refuse any of `names`, the parameters that no function reads, that neither the spec nor an FMU uses."""
    unused = [name for name in plant.parameters if name in names and name not in plant.named_parameters]
    if unused and plant.fmu:
        variables = read_fmu(plant).variables
        for name in (name for name in unused if name not in variables.parameters_of(plant)):
            problem = f"{plant.name} has no scalar parameter '{name}'.{variables.hint(name, variables.is_settable)}"
            if name in plant.signal_names:
                problem = f"'{name}' is a signal. Give a start value under env.plant.states."
            raise InputError(f"env.plant.parameters: {problem}{' No function reads it.' if plant.references else ''}")
    elif unused:
        why = "Varying it would change nothing."
        if "state_space" in plant.files:
            why = "The matrices of a file are fixed; to vary them, write them in the spec."
            why += suggest(unused[0], plant.named_parameters)
        raise InputError(f"env.plant.parameters: nothing uses '{unused[0]}'. {why}")


def names_read_by_functions(plant: Plant, signals: dict[str, float]) -> set[str]:
    """The names that a plant's functions spell out, and those that they ask for in one call, as by `p[f"k{n}"]`."""
    functions = {reference: resolve(reference, "env.plant") for reference in plant.references}
    read = _names_in_code(functions.values()) - {*plant.signal_names, *plant.changes}

    class NotingReads(Named):
        def __getattribute__(self, name: str) -> Any:
            read.update(plant.parameters if name == "__dict__" else [name])
            return super().__getattribute__(name)

    p = NotingReads(**Parameters(plant.parameters).values)
    signals = dict.fromkeys([*plant.signal_names, *plant.changes], 0.0) | signals
    x, u = ([signals[name] for name in names] for names in (plant.states, [*plant.inputs, *plant.disturbances]))
    for reference, function in functions.items():
        arguments = (0.0, np.array(x), np.array(u)) if reference in (plant.ode, plant.output) else (Named(**signals),)
        with suppress(Exception):
            function(*arguments, p)
    return read


def _names_in_code(functions: Iterable[Any]) -> set[str]:
    """The attributes and strings that these functions name, and the user's code that they reach, on any branch."""
    names: set[str] = set()
    reached = {id(each): each for each in functions}
    roots, size = set(reached), None
    while size != (size := (len(names), len(reached))):
        for key, value in list(reached.items()):
            if isinstance(value, FunctionType) and (key in roots or not _is_library(value)):
                names.update(_names_in(value.__code__))
            reached |= {id(part): part for part in _reachable_from(value, names, key in roots)}
    return names


def _is_library(value: Any) -> bool:
    file = value.__code__.co_filename if isinstance(value, FunctionType) else getattr(value, "__file__", None)
    return not isinstance(file, str) or file.startswith(_LIBRARIES)


def _names_in(code: CodeType) -> Iterator[str]:
    for instruction in (each for inner in code_objects(code) for each in dis.get_instructions(inner)):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"):
            values = instruction.argval if isinstance(instruction.argval, tuple | frozenset) else [instruction.argval]
            yield from (value for value in values if isinstance(value, str))


def _reachable_from(value: Any, names: set[str], is_root: bool) -> list[Any]:
    """What a call of `value`, or a use of one of its members in `names`, may run."""
    if isinstance(value, FunctionType):
        used = [name for code in code_objects(value.__code__) for name in code.co_names]
        scope = value.__globals__ if is_root or not _is_library(value) else {}
        parts = [*(scope.get(name) for name in used), *(value.__defaults__ or ())]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a cell may be empty
                parts.append(cell.cell_contents)
        return parts
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, dict | list | tuple):
        return [each for each in (value.values() if isinstance(value, dict) else value) if callable(each)]
    if inspect.ismodule(value) and _is_library(value):
        return []
    return [inspect.getattr_static(value, name, None) for name in (*names, "__call__", "__init__", "__wrapped__")]
