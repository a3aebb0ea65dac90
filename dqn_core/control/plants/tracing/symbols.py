"""Numbers whose arithmetic is recorded, and the operations that a recording is made of."""

import math
import numbers
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import numpy as np


class Untraceable(BaseException):
    """Code did what a recording cannot hold. An `except Exception` in that code must not swallow this."""


KEEPS_STATE = "it keeps a value from one call to the next"


def refuse_change(*arguments: Any, **options: Any) -> NoReturn:
    raise Untraceable(KEEPS_STATE)


class Operation(NamedTuple):
    source: str
    """The Python that Numba compiles, with a place for each operand."""
    evaluate: Callable[..., Any]
    slopes: Callable[..., Sequence[Any]] | None = None
    """From the result and the operands, the derivative by each operand. None for a result that has no slope."""
    conditions: int = 0
    """How many of the first operands are true or false."""
    is_condition: bool = False


decide: ContextVar[Callable[["Symbol"], bool]] = ContextVar("decide")
"""What answers an `if` on a symbol, while a function's branches are being followed."""
raising: ContextVar[list[Any]] = ContextVar("raising")
"""The conditions under which Python raises an error on the path so far. A `max` or an `if` may drop a NaN."""


def _method(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Symbol", *others: Any) -> Any:
        if not all(isinstance(other, Symbol | int | float | np.number | np.bool_) for other in others):
            return NotImplemented
        if name.startswith("logical") and not all(map(_is_true_or_false, (self, *others))):
            raise Untraceable("it works on the bits of a number that changes. Use % and //")
        return apply(name, *others, self) if reflected else apply(name, self, *others)

    return method


class Symbol:
    """The result of an operation on other symbols and constants, or an input if the operation is `input`."""

    __slots__ = ("__weakref__", "name", "operands")
    shape, ndim, size = (), 0, 1

    def __init__(self, name: str, operands: tuple[Any, ...]) -> None:
        self.name, self.operands = name, operands

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", reflected=True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", reflected=True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", reflected=True)
    __mod__, __rmod__ = _method("remainder"), _method("remainder", reflected=True)
    __pow__, __rpow__ = _method("power"), _method("power", reflected=True)
    __and__, __rand__ = _method("logical_and"), _method("logical_and", reflected=True)
    __or__, __ror__ = _method("logical_or"), _method("logical_or", reflected=True)
    __lt__, __gt__ = _method("less"), _method("less", reflected=True)
    __le__, __ge__ = _method("less_equal"), _method("less_equal", reflected=True)
    __eq__, __ne__ = _method("equal"), _method("not_equal")
    __neg__, __abs__, __invert__ = _method("negative"), _method("absolute"), _method("logical_not")
    __floor__, __ceil__, __trunc__ = _method("floor"), _method("ceil"), _method("trunc")

    def __pos__(self) -> "Symbol":
        return self

    item = conjugate = copy = __copy__ = __pos__

    def __deepcopy__(self, memo: Any) -> "Symbol":
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __round__(self, digits: int | None = None) -> Any:
        if not digits:
            return apply("rint", self)
        scaled = self * 10.0**digits
        return apply("where", abs(scaled) < 2.0**53, apply("rint", scaled) / 10.0**digits, self)

    def __bool__(self) -> bool:
        return decide.get()(_as_condition(self))

    def __format__(self, style: str) -> str:
        return "?"  # for the message of an error

    def __float__(self) -> NoReturn:
        raise Untraceable("this needs an ordinary number, and gets one that changes")

    def __index__(self) -> NoReturn:
        raise Untraceable("an index or a count depends on a number that changes")

    def __hash__(self) -> NoReturn:
        raise Untraceable("a key depends on a number that changes")

    __int__ = __index__


numbers.Real.register(Symbol)


def _function(name: str, slope: Callable[[Any, Any], Any]) -> Operation:
    return Operation(f"math.{name}({{}})", getattr(math, name), lambda result, a: [slope(result, a)])


def _rounding(name: str) -> Operation:
    """Rounding passes a derivative straight through."""
    return Operation(f"np.{name}({{}})", getattr(np, name), lambda _, a: [1.0])


def _comparison(sign: str, evaluate: Callable[..., Any]) -> Operation:
    return Operation(f"{{}} {sign} {{}}", evaluate, is_condition=True)


def _slope_of_term(term: Any) -> float:
    """1, or 0 for the whole turns that are taken off an angle to wrap it, which would otherwise lose its slope."""
    factor = 1.0
    while _is_one_of(term, "multiply", "divide"):
        a, b = term.operands
        if isinstance(b, float):
            term, factor = a, factor * b if term.name == "multiply" else factor / (b or math.inf)
        elif isinstance(a, float) and term.name == "multiply":
            term, factor = b, factor * a
        else:
            break
    is_whole = _is_one_of(term, *_ROUNDINGS, "floor_divide")
    return 0.0 if is_whole and any(math.isclose(abs(factor), turn, rel_tol=1e-4) for turn in TURNS) else 1.0


def _slopes_of_difference(result: Any, a: Any, b: Any) -> list[float]:
    """The slopes of `a - b`. Those of a wrap, `a - L * round(a / L)`, and of a rounding, `a - a % L`, would cancel."""
    factors = b.operands if _is_one_of(b, "multiply") else (b, 1.0)
    is_wrap = _counts_periods(a, *factors) or _counts_periods(a, *factors[::-1])
    is_rounding = _is_one_of(b, "remainder", "fmod") and b.operands[0] is a
    return [_slope_of_term(a), 0.0 if is_wrap or is_rounding else -_slope_of_term(b)]


def _counts_periods(value: Any, count: Any, period: Any) -> bool:
    """Whether `count` is `value / period` as a whole number, with any offsets."""
    if _is_one_of(count, "floor_divide"):
        ratios = [count]
    else:
        ratios = _terms(count.operands[0]) if _is_one_of(count, *_ROUNDINGS) else []
    quotients = [each.operands if _is_one_of(each, "divide", "floor_divide") else (each, 1.0) for each in ratios]
    return any(
        _is_same(below, period) and _is_same(term, value) for above, below in quotients for term in _terms(above)
    )


def _terms(value: Any) -> list[Any]:
    """A value, and what it adds up if it is a sum or a difference."""
    return (
        [value, *value.operands[: 2 if value.name == "add" else 1]] if _is_one_of(value, "add", "subtract") else [value]
    )


def _is_one_of(value: Any, *names: str) -> bool:
    return isinstance(value, Symbol) and value.name in names


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, float) and isinstance(b, float) and a == b)


TURNS = (math.tau, 360.0)
_ROUNDINGS = ("floor", "ceil", "trunc", "rint")

OPERATIONS = {
    "add": Operation("{} + {}", operator.add, lambda _, a, b: [_slope_of_term(a), _slope_of_term(b)]),
    "subtract": Operation("{} - {}", operator.sub, _slopes_of_difference),
    "multiply": Operation("{} * {}", operator.mul, lambda _, a, b: [b, a]),
    "divide": Operation("{} / {}", np.divide, lambda result, a, b: [apply("divide", 1.0, b), -result / b]),
    "remainder": Operation("{} % {}", np.remainder, lambda result, a, b: [1.0, (result - a) / b]),
    "fmod": Operation("np.fmod({}, {})", np.fmod, lambda result, a, b: [1.0, (result - a) / b]),
    "power": Operation("{} ** {}", np.power, lambda y, a, b: [b * apply("power", a, b - 1), y * apply("log", a)]),
    "negative": Operation("-{}", operator.neg, lambda _, a: [-1.0]),
    "absolute": Operation("abs({})", abs, lambda _, a: [apply("sign", a)]),
    "sign": Operation("np.sign({})", np.sign),
    "copysign": Operation("math.copysign({}, {})", math.copysign, lambda y, a, b: [apply("sign", y * a), 0.0]),
    "arctan2": Operation("math.atan2({}, {})", math.atan2, lambda _, a, b: [b / (a * a + b * b), -a / (a * a + b * b)]),
    "sqrt": Operation("math.sqrt({})", np.sqrt, lambda result, a: [0.5 / result]),
    "exp": Operation("math.exp({})", np.exp, lambda result, a: [result]),
    "log": Operation("math.log({})", np.log, lambda _, a: [1 / a]),
    "expm1": _function("expm1", lambda result, a: result + 1),
    "log1p": _function("log1p", lambda _, a: 1 / (1 + a)),
    "log10": _function("log10", lambda _, a: 1 / math.log(10) / a),
    "log2": _function("log2", lambda _, a: 1 / math.log(2) / a),
    "sin": _function("sin", lambda _, a: apply("cos", a)),
    "cos": _function("cos", lambda _, a: -apply("sin", a)),
    "tan": _function("tan", lambda result, a: 1 + result * result),
    "sinh": _function("sinh", lambda _, a: apply("cosh", a)),
    "cosh": _function("cosh", lambda _, a: apply("sinh", a)),
    "tanh": _function("tanh", lambda result, a: 1 - result * result),
    "arcsin": _function("asin", lambda _, a: (1 - a * a) ** -0.5),
    "arccos": _function("acos", lambda _, a: -((1 - a * a) ** -0.5)),
    "arctan": _function("atan", lambda _, a: 1 / (1 + a * a)),
    "arcsinh": _function("asinh", lambda _, a: (a * a + 1) ** -0.5),
    "arccosh": _function("acosh", lambda _, a: (a * a - 1) ** -0.5),
    "arctanh": _function("atanh", lambda _, a: 1 / (1 - a * a)),
    "erf": _function("erf", lambda _, a: 2 / math.sqrt(math.pi) * apply("exp", -a * a)),
    "erfc": _function("erfc", lambda _, a: -2 / math.sqrt(math.pi) * apply("exp", -a * a)),
    **{name: _rounding(name) for name in _ROUNDINGS},
    "floor_divide": Operation("{} // {}", np.floor_divide, lambda y, a, b: [apply("divide", 1.0, b), -y / b]),
    "less": _comparison("<", operator.lt),
    "less_equal": _comparison("<=", operator.le),
    "equal": _comparison("==", operator.eq),
    "not_equal": _comparison("!=", operator.ne),
    "logical_and": Operation("{} & {}", operator.and_, conditions=2, is_condition=True),
    "logical_or": Operation("{} | {}", operator.or_, conditions=2, is_condition=True),
    "logical_not": Operation("not {}", operator.not_, conditions=1, is_condition=True),
    "where": Operation("where({}, {}, {})", lambda condition, a, b: a if condition else b, conditions=1),
    "chain": Operation("chain({}, {})", lambda gradient, slope: gradient * slope if math.isfinite(slope) else 0.0),
    "search": Operation("search({}, {})", lambda table, value: np.searchsorted(table, value, "right")),
    "take": Operation("take({}, {})", lambda table, index: table[min(max(int(index), 0), len(table) - 1)]),
}
"""The operations by name, which is NumPy's where it has one. A table, as `search` and `take` have, is a tuple."""

_recorded: weakref.WeakValueDictionary[tuple[Any, ...], Symbol] = weakref.WeakValueDictionary()


def apply(name: str, *operands: Any) -> Any:
    """Record an operation, or work it out if no operand is a symbol. Equal operations give the same symbol."""
    operation = OPERATIONS[name]
    operands = tuple(
        _as_condition(each) if place < operation.conditions else as_number(each) for place, each in enumerate(operands)
    )
    if not any(isinstance(each, Symbol) for each in operands):
        with np.errstate(all="ignore"):
            return (bool if operation.is_condition else float)(operation.evaluate(*operands))
    if (simpler := _simplified(name, *operands)) is not None:
        return simpler
    key = (name, *(id(each) if isinstance(each, Symbol) else (each,) for each in operands))
    return _recorded.setdefault(key, Symbol(name, operands))


def _simplified(name: str, a: Any, b: Any = None, c: Any = None) -> Any:
    """The result where a constant makes the operation needless, as the zeros of a matrix do. Otherwise None."""
    match name, a, b:
        case ("add", float(0), other) | ("add" | "subtract", other, float(0)):
            return other
        case ("multiply", float(1), other) | ("multiply" | "divide" | "power" | "chain", other, float(1)):
            return other
        case ("multiply", float(0), _) | ("multiply" | "chain", _, float(0)):
            return 0.0
        case ("power", _, float(2)):
            return a * a
        case ("chain", _, float()):
            return a * b if math.isfinite(b) else 0.0
        case ("logical_and", bool(known), other) | ("logical_and", other, bool(known)):
            return known and other
        case ("logical_or", bool(known), other) | ("logical_or", other, bool(known)):
            return known or other
        case ("less", float(math.inf), _):
            return False
        case ("less", _, float()) if b == -math.inf:
            return False
        case ("where", bool(), _):
            return b if a else c
        case ("where", _, _) if _is_same(b, c):
            return b
    return None


def _is_condition(value: Symbol) -> bool:
    return value.name != "input" and OPERATIONS[value.name].is_condition


def _is_true_or_false(value: Any) -> bool:
    """Whether a value can only be 1 or 0, or NaN where it is not defined, so that `&` and `|` are logical on it."""
    if _is_one_of(value, "where"):
        return all(map(_is_true_or_false, value.operands[1:]))
    return _is_condition(value) if isinstance(value, Symbol) else value in (0, 1) or math.isnan(value)


def _as_condition(value: Any) -> Any:
    if not isinstance(value, Symbol):
        return bool(value)
    return value if _is_condition(value) else apply("not_equal", value, 0.0)


def as_number(value: Any) -> Any:
    """A constant as a float, and a condition as 1 or 0."""
    if isinstance(value, Symbol):
        return apply("where", value, 1.0, 0.0) if _is_condition(value) else value
    return value if isinstance(value, tuple) else float(value)


def inputs(count: int) -> list[Any]:
    return [Symbol("input", (index,)) for index in range(count)]


def in_order(results: Iterable[Any]) -> list[Symbol]:
    """Every symbol that the results depend on, each after its operands."""
    ordered: dict[int, Symbol] = {}
    waiting = [each for each in results if isinstance(each, Symbol)][::-1]
    while waiting:
        symbol = waiting[-1]
        if missing := [each for each in symbol.operands if isinstance(each, Symbol) and id(each) not in ordered]:
            waiting += missing[::-1]
        else:
            ordered.setdefault(id(waiting.pop()), symbol)
    return list(ordered.values())


def pulled_back(results: Sequence[Any], gradients: Sequence[Any], variables: Sequence[Symbol]) -> list[Any]:
    """The gradients by `variables`, from those by `results`. A slope that is not finite counts as 0.

    So neither the square root of 0 nor an undefined value on a branch that was not taken makes a NaN.
    """
    ordered, moving = in_order(results), {id(each) for each in variables}
    for symbol in ordered:
        if any(id(each) in moving for each in symbol.operands):
            moving.add(id(symbol))
    sums: dict[int, Any] = {}

    def add(value: Any, gradient: Any) -> None:
        if id(value) in moving:
            sums[id(value)] = sums.get(id(value), 0.0) + gradient

    for result, gradient in zip(results, gradients, strict=True):
        add(result, gradient)
    for symbol in reversed(ordered):
        if symbol.name == "input" or not isinstance(gradient := sums.get(id(symbol)), Symbol):
            continue
        if symbol.name == "where":
            condition, chosen, otherwise = symbol.operands
            add(chosen, apply("where", condition, gradient, 0.0))
            add(otherwise, apply("where", condition, 0.0, gradient))
        elif slopes := OPERATIONS[symbol.name].slopes:
            for operand, slope in zip(symbol.operands, slopes(symbol, *symbol.operands), strict=True):
                add(operand, apply("chain", gradient, slope))
    return [sums.get(id(each), 0.0) for each in variables]
