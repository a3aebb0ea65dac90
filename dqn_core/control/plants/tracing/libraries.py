"""What stands in for the functions of `math`, NumPy and Python itself when they are given symbols."""

import builtins
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from dqn_core.control.plants.arithmetic import clip, interpolate, maximum, minimum, where
from dqn_core.control.plants.tracing.symbols import OPERATIONS, Symbol, Untraceable, apply, as_number, raising

Function = Callable[..., Any]

_WITH_A_DOMAIN = (
    *(math.sqrt, math.pow, math.log, math.log2, math.log10, math.log1p),
    *(math.asin, math.acos, math.acosh, math.atanh),
)


class LibraryCall:
    """A library's function. It is called as it is on constants, and its arrays come back able to hold symbols."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.dtype = np.dtype(int if function is int else object)
        """What NumPy makes of this as an array's type, as in `x.astype(float)`."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not _has_symbols([arguments, list(options.values())]):
            return self._on_constants(arguments, options)
        if np.dtype(_plain(options.pop("dtype", None))).kind not in "fO":
            raise Untraceable("an array's type is not float")
        function = _STAND_INS.get(self.function) or _BY_NAME.get(getattr(self.function, "__name__", ""))
        result = (function or self.function)(*arguments, **options)
        if self.function in _WITH_A_DOMAIN:
            raising.get().append(_is_nan(result))
        return result

    def _on_constants(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Call the function on copies of floats, and take over what it writes into them, as `np.fill_diagonal` does."""
        plain, plain_options = _plain(arguments), {key: _plain(value) for key, value in options.items()}
        result = self.function(*plain, **plain_options)
        for given, copy in zip((*arguments, *options.values()), (*plain, *plain_options.values()), strict=True):
            if isinstance(given, np.ndarray) and given is not copy and _plain(given).tobytes() != copy.tobytes():
                given[...] = copy
        return with_room_for_symbols(result)


class BuiltinCall(LibraryCall):
    """A function of Python's own, whose stand-in takes constants too, since it may be given a generator."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return _STAND_INS[self.function](*arguments, **options)


def with_room_for_symbols(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(with_room_for_symbols, value))
    return value.astype(object) if isinstance(value, np.ndarray) and value.dtype.kind == "f" else value


def _has_symbols(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and _has_symbols(value.tolist())
    return any(map(_has_symbols, value)) if isinstance(value, list | tuple) else isinstance(value, Symbol)


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.astype(float)
    return value.function if isinstance(value, LibraryCall) else value


def _each(function: Function, count: int) -> Function:
    """A function of numbers, for each element of arrays too."""
    return np.frompyfunc(function, count, 1)


def _array(values: Any, dtype: Any = None, **options: Any) -> np.ndarray:
    array = np.array(values, object, **options)
    return array if array.ndim else array[()]


def _number(value: Any) -> Any:
    return as_number(value.item() if isinstance(value, np.ndarray) else value)


def _extreme(choose: Function, builtin: Function) -> Function:
    def extreme(*values: Any, **options: Any) -> Any:
        each = list(values[0] if len(values) == 1 else values)
        return functools.reduce(choose, each) if _has_symbols(each) and not options else builtin(each, **options)

    return extreme


def _is_nan(value: Any) -> Any:
    return value != value


def _keeping_nan(choose: Function) -> Function:
    """NumPy's choice between two numbers, which is NaN if either is. Python's own looks only at the first."""
    return lambda a, b: where(_is_nan(b), b, choose(a, b))


def _dropping_nan(choose: Function) -> Function:
    return lambda a, b: where(_is_nan(a), b, choose(a, b))


def _reduction(choose: Function) -> Function:
    return lambda values, axis=None: np.frompyfunc(choose, 2, 1).reduce(np.array(values, object), axis)


def _clip(values: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low = next((each for each in (a_min, min) if each is not None), -math.inf)
    high = next((each for each in (a_max, max) if each is not None), math.inf)
    return _each(clip, 3)(values, low, high)


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    def at(value: Any) -> Any:
        found = interpolate(value, tuple(xp), tuple(fp))
        found = found if left is None else where(value < xp[0], left, found)
        return found if right is None else where(value > xp[-1], right, found)

    return _each(at, 1)(x)


def _norm(values: Any, ord: Any = None, axis: int | None = None) -> Any:
    sizes = np.abs(np.array(values, object))
    if ord is None or (ord == 2 and sizes.ndim == 1):
        return _BY_NAME["sqrt"](np.sum(sizes * sizes, axis))
    if sizes.ndim == 1 and ord in (1, math.inf):
        return np.sum(sizes) if ord == 1 else functools.reduce(maximum, sizes)
    raise Untraceable("this norm is not known")


def _eliminated(matrix: Any, right: Any) -> tuple[np.ndarray, Any]:
    """Solve `matrix @ x = right` by Gaussian elimination with pivoting. Return x and the matrix's determinant."""
    size, determinant = len(matrix), 1.0
    rows = np.column_stack([np.array(matrix, object), np.array(right, object)])
    for at in range(size):
        for other in range(at + 1, size):
            swap, choose = abs(rows[other, at]) > abs(rows[at, at]), _each(where, 3)
            rows[[at, other]] = choose(swap, rows[[other, at]], rows[[at, other]])
            determinant = where(swap, -determinant, determinant)
        determinant = determinant * rows[at, at]
        rows[at] = rows[at] / rows[at, at]
        for other in (*range(at), *range(at + 1, size)):
            rows[other] = rows[other] - rows[other, at] * rows[at]
    return rows[:, size:].reshape(np.shape(right)), determinant


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = _each(where, 3)(condition, choice, default)
    return default


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    return abs(a - b) <= maximum(rel_tol * maximum(abs(a), abs(b)), abs_tol)


def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(np.float64(0) if isinstance(value, Symbol) else value, _plain(kinds))


def _print(*values: Any, **options: Any) -> None:
    raise Untraceable("it prints")


def _is_finite(value: Any) -> Any:
    return abs(value) < math.inf


_SCALAR: dict[str, tuple[int, Function]] = {
    **{
        name: (operation.source.count("{}"), functools.partial(apply, name))
        for name, operation in OPERATIONS.items()
        if name not in ("chain", "search", "take")
    },
    "maximum": (2, _keeping_nan(maximum)),
    "minimum": (2, _keeping_nan(minimum)),
    "fmax": (2, _dropping_nan(maximum)),
    "fmin": (2, _dropping_nan(minimum)),
    "nan_to_num": (1, lambda a: where(_is_nan(a), 0.0, clip(a, -sys.float_info.max, sys.float_info.max))),
    "greater": (2, lambda a, b: a > b),
    "greater_equal": (2, lambda a, b: a >= b),
    "hypot": (2, lambda a, b: apply("sqrt", a * a + b * b)),
    "cbrt": (1, lambda a: apply("copysign", abs(a) ** (1 / 3), a)),
    "exp2": (1, lambda a: 2.0**a),
    "degrees": (1, lambda a: a * (180 / math.pi)),
    "radians": (1, lambda a: a * (math.pi / 180)),
    "heaviside": (2, lambda a, at_zero: where(a == 0, at_zero, a > 0)),
    "expit": (1, lambda a: 0.5 + 0.5 * apply("tanh", a / 2)),
    "isfinite": (1, _is_finite),
    "isinf": (1, lambda a: abs(a) == math.inf),
    "isnan": (1, _is_nan),
}
_ALIASES = {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "fabs": "absolute",
    "pow": "power",
    "float_power": "power",
    "fix": "trunc",
    "rad2deg": "degrees",
    "deg2rad": "radians",
}
_BY_NAME = {name: _each(function, count) for name, (count, function) in _SCALAR.items()}
_BY_NAME |= {alias: _BY_NAME[name] for alias, name in _ALIASES.items()}
"""The functions that work on each element, by the name that `math`, NumPy and SciPy have for them."""

_STAND_INS: dict[Any, Function] = {
    builtins.max: _extreme(maximum, max),
    builtins.min: _extreme(minimum, min),
    builtins.float: _number,
    builtins.int: lambda value: apply("trunc", value) if isinstance(value, Symbol) else int(value),
    builtins.isinstance: _isinstance,
    builtins.print: _print,
    math.log: lambda a, base=None: apply("log", a) / (1.0 if base is None else apply("log", base)),
    math.hypot: lambda *values: _norm(values),
    math.remainder: lambda a, b: a - b * round(a / b),
    math.fsum: sum,
    math.isclose: _is_close,
    np.float64: _array,
    np.float32: _array,
    np.array: _array,
    np.asarray: lambda values, dtype=None: np.asarray(values, object),
    np.full: lambda shape, value: np.full(shape, value, object),
    **dict.fromkeys((np.max, np.amax), _reduction(_keeping_nan(maximum))),
    **dict.fromkeys((np.min, np.amin), _reduction(_keeping_nan(minimum))),
    np.any: _reduction(functools.partial(apply, "logical_or")),
    np.all: _reduction(functools.partial(apply, "logical_and")),
    np.round: lambda values, decimals=0: _each(round, 2)(values, decimals),
    np.around: lambda values, decimals=0: _each(round, 2)(values, decimals),
    np.clip: _clip,
    np.interp: _interp,
    np.select: _select,
    np.linalg.norm: _norm,
    np.linalg.solve: lambda matrix, right: _eliminated(matrix, right)[0],
    np.linalg.inv: lambda matrix: _eliminated(matrix, np.eye(len(matrix)))[0],
    np.linalg.det: lambda matrix: _eliminated(matrix, np.zeros(len(matrix)))[1],
}

BUILTINS = {each.__name__: BuiltinCall(each) for each in (max, min, float, int, isinstance, print)}
