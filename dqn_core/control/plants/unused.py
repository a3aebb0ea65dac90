"""Finding parameters that nothing reads, over which training or a trial would vary nothing."""

import dis
import functools
import inspect
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from dqn_core.control.plants.fmu import fmu_parameters, read_fmu
from dqn_core.control.plants.fmu_variables import Variables
from dqn_core.errors import InputError, suggest
from dqn_core.spec.plant import Plant

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def refuse_unused_parameters(plant: Plant, names: Collection[str]) -> None:
    """`names` are parameters that no function reads. The spec or an FMU must then use each."""
    unused = [name for name in plant.parameters if name in names and name not in plant.named_parameters]
    if unused and plant.fmu:
        variables = Variables(read_fmu(plant).description)
        for name in (name for name in unused if name not in fmu_parameters(plant, variables)):
            problem = f"{plant.name} has no scalar parameter '{name}'.{variables.hint(name, variables.is_settable)}"
            if name in plant.signal_names:
                problem = f"'{name}' is a signal. Give a start value under env.plant.states."
            raise InputError(f"env.plant.parameters: {problem}{' No function reads it.' * bool(plant.references)}")
    elif unused:
        why = "Varying it would change nothing."
        if plant.state_space:
            why = "The matrices of a file are fixed; to vary them, write the plant as an ode."
        hint = suggest(unused[0], plant.named_parameters) if plant.state_space else ""
        raise InputError(f"env.plant.parameters: nothing uses '{unused[0]}'. {why}{hint}")


def names_in_code(functions: Iterable[Any]) -> set[str]:
    """The attributes and strings that these functions name, and the user's code that they reach, on any branch."""
    names: set[str] = set()
    reached = {id(each): each for each in functions}
    roots, size = set(reached), None
    while size != (size := (len(names), len(reached))):
        for key, value in list(reached.items()):
            if isinstance(value, FunctionType) and (key in roots or not _is_library(value)):
                names.update(_names_in(value.__code__))
            reached |= {id(part): part for part in _parts_of(value, names, key in roots)}
    return names


def _is_library(value: Any) -> bool:
    file = value.__code__.co_filename if isinstance(value, FunctionType) else getattr(value, "__file__", None)
    return not isinstance(file, str) or file.startswith(_LIBRARIES)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _names_in(code: CodeType) -> Iterator[str]:
    for instruction in (each for inner in _codes_in(code) for each in dis.get_instructions(inner)):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"):
            values = instruction.argval if isinstance(instruction.argval, tuple | frozenset) else [instruction.argval]
            yield from (value for value in values if isinstance(value, str))


def _parts_of(value: Any, names: set[str], is_root: bool) -> list[Any]:
    """What a call of `value`, or a use of one of its members in `names`, may run."""
    if isinstance(value, FunctionType):
        used = [name for code in _codes_in(value.__code__) for name in code.co_names]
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
