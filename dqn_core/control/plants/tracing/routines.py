"""Handing a recording to Numba, as a function that changes a row of floats in place."""

import collections
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

from dqn_core.control.plants.tracing.symbols import OPERATIONS, Symbol, as_number, in_order
from dqn_core.errors import StorageError
from dqn_core.runs.files import cache_folder, write_atomic

_SIGNATURE = "void(CPointer(float64), CPointer(float64), CPointer(int64))"
"""A routine takes a row, the gradient by that row, and a table of integers. Only a solver reads the table."""

_LONGEST_EXPRESSION = 200  # characters. Numba compiles nested expressions faster than one assignment for each
_SHORTEST_LOOP = 4

Function = TypeVar("Function", bound=Callable[..., Any])


def inner(function: Function) -> Function:
    """Compile a function that only compiled code calls. It gets no entry for Python, which halves the time."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(function, error_model="numpy", **options))


def routine(function: Callable[..., None]) -> Any:
    """Compile a routine, through Numba's cache if that works. The code at its `address` lives as long as the result."""
    try:
        return numba.cfunc(_SIGNATURE, cache=True, error_model="numpy")(function)
    except Exception:  # the cache is damaged, or has no place
        return numba.cfunc(_SIGNATURE, error_model="numpy")(function)


@inner
def where(condition: bool, chosen: float, otherwise: float) -> float:
    return chosen if condition else otherwise


@inner
def chain(gradient: float, slope: float) -> float:
    return gradient * slope if abs(slope) < math.inf else 0.0


@inner
def search(table: np.ndarray, value: float) -> float:
    low, high = 0, len(table)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if value < table[middle] else (middle + 1, high)
    return float(low)


@inner
def take(table: np.ndarray, index: float) -> Any:
    return table[int(index) if 0 <= index < len(table) else 0]


def source_of(before: Sequence[Symbol], after: Sequence[Any], width: int) -> str:
    """The Python that turns `before` into `after`. Both are a row of `width` numbers, and then perhaps its gradient."""
    changed = {place: as_number(new) for place, new in enumerate(after) if new is not before[place]}
    loops = _shifts(before, changed, width)
    ordered = in_order(changed.values())
    uses = collections.Counter(id(each) for symbol in ordered for each in symbol.operands)
    uses.update(2 * [id(each) for each in changed.values()])  # a result needs a name, to be stored after every load
    texts: dict[int, str] = {}
    tables: dict[tuple[float, ...], str] = {}
    lines: list[str] = []

    def text_of(value: Any) -> str:
        if isinstance(value, tuple):
            return tables.setdefault(value, f"table{len(tables)}")
        return texts[id(value)] if isinstance(value, Symbol) else f"({value!r})"

    for symbol in ordered:
        if symbol.name == "input":
            text = _cell(symbol.operands[0], width)
        else:
            text = OPERATIONS[symbol.name].source.format(*map(text_of, symbol.operands))
        if uses[id(symbol)] > 1 or len(text) > _LONGEST_EXPRESSION:
            lines.append(f"v{len(lines)} = {text}")
            text = f"v{len(lines) - 1}"
        texts[id(symbol)] = f"({text})"
    lines += loops + [f"{_cell(place, width)} = {text_of(value)}" for place, value in changed.items()]
    head = "".join(f"{name} = np.array({list(table)})\n" for table, name in tables.items())
    return head + "def recorded(row, gradient, table):\n" + "".join(f"    {line}\n" for line in [*lines, "return"])


def _cell(place: int, width: int) -> str:
    return f"row[{place}]" if place < width else f"gradient[{place - width}]"


def _shifts(before: Sequence[Symbol], changed: dict[int, Any], width: int) -> list[str]:
    """Take the values that only move along a delay line out of `changed`, and return loops that move them.

    A row's values move up by one place, and its gradient's down.
    """
    name, offset, side = ("row", 0, -1) if len(before) == width else ("gradient", width, 1)
    moved = [at for at, value in changed.items() if 0 <= at + side < len(before) and value is before[at + side]]
    loops = []
    for _, group in itertools.groupby(enumerate(moved), lambda pair: pair[1] - pair[0]):
        if len(places := [at for _, at in group][::side]) >= _SHORTEST_LOOP:
            span = range(places[0] - offset, places[-1] - offset + side, side)
            loops.append(f"for at in {span}: {name}[at] = {name}[at + {side}]")
            for at in places:
                del changed[at]
    return loops


@functools.lru_cache(256)
def compiled(source: str) -> Any:
    """Compile a routine's source, or load it from the cache."""
    source = f"# {_version()}\n{source}"
    file = "<plant>"
    with suppress(OSError, StorageError, RuntimeError):  # the last, for a user without a home
        path = cache_folder() / "plants" / f"{hashlib.sha256(source.encode()).hexdigest()[:32]}.py"
        if not path.exists():  # Numba keeps compiled code beside the file that a function comes from
            write_atomic(path, source.encode(), durable=False)
        file = str(path)
    scope: dict[str, Any] = globals() | {"inf": math.inf, "nan": math.nan}
    exec(compile(source, file, "exec"), scope)
    return routine(scope["recorded"])


@functools.cache
def _version() -> str:
    """A digest of this file, whose helpers become part of each routine."""
    return hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
