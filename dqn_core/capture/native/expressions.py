"""Arithmetic on single elements, as a graph that can be compared, inspected and composed."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar
from weakref import WeakValueDictionary

import torch

DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)

Formula = Callable[..., "Expression"]
"""A Python function that builds an expression from those of its inputs."""
Value = TypeVar("Value")

_existing: WeakValueDictionary[object, "Expression"] = WeakValueDictionary()


def _operator(name: str, dtype: torch.dtype | None = None) -> Callable[["Expression", "Term"], "Expression"]:
    return lambda left, right: Expression(name, dtype or left.dtype, left, left.like(right))


class Expression:
    """An operation on other expressions, an `input` whose position is `value`, or a `constant`.

    Equal expressions are one object, so `==` compares whole graphs at once, and a shared part is computed once.
    Python's other operators build larger expressions, in the dtype of their left operand.
    """

    operation: str
    dtype: torch.dtype
    operands: tuple["Expression", ...]
    value: float

    def __new__(cls, operation: str, dtype: torch.dtype, *operands: "Expression", value: float = 0) -> "Expression":
        new = super().__new__(cls)
        new.operation, new.dtype, new.operands, new.value = operation, dtype, operands, value
        return _existing.setdefault((operation, dtype, operands, repr(value)), new)  # repr tells -0.0 from 0.0

    def __repr__(self) -> str:
        return f"{self.operation}({', '.join(map(repr, self.operands or [self.value]))})"

    def like(self, term: "Term") -> "Expression":
        """Convert a number or an expression to this expression's dtype."""
        return term.to(self.dtype) if isinstance(term, Expression) else constant(term, self.dtype)

    def to(self, dtype: torch.dtype) -> "Expression":
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.differs(0)
        if self.dtype.is_floating_point and not dtype.is_floating_point:
            # `convert` leaves NaN and numbers out of range undefined. torch's are x86's: the lowest, then wrapped.
            wide = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
            lowest = torch.iinfo(wide).min
            return (abs(self) < -lowest).choose(Expression("convert", wide, self), lowest).to(dtype)
        return Expression("convert", dtype, self)

    def call(self, operation: str, *others: "Term") -> "Expression":
        """Apply an operation that keeps the dtype, such as `sqrt` or `fma`."""
        return Expression(operation, self.dtype, self, *map(self.like, others))

    def choose(self, if_true: "Term", if_false: "Term") -> "Expression":
        """Select by this condition, as `torch.where` does. At least one of the choices must be an expression."""
        model = if_true if isinstance(if_true, Expression) else if_false
        assert isinstance(model, Expression)
        return Expression("select", model.dtype, self, model.like(if_true), model.like(if_false))

    equals, differs = _operator("eq", torch.bool), _operator("ne", torch.bool)
    __lt__, __le__ = _operator("lt", torch.bool), _operator("le", torch.bool)
    __gt__, __ge__ = _operator("gt", torch.bool), _operator("ge", torch.bool)
    __sub__, __mul__, __truediv__ = _operator("sub"), _operator("mul"), _operator("div")
    __and__, __or__ = _operator("and"), _operator("or")

    def __add__(self, other: "Term") -> "Expression":
        return self.call("or" if self.dtype == torch.bool else "add", other)

    def __rsub__(self, other: float) -> "Expression":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Expression":
        return self.like(other) / self

    def __neg__(self) -> "Expression":
        return self * -1

    def __abs__(self) -> "Expression":
        return self.call("fabs") if self.dtype.is_floating_point else (self < 0).choose(-self, self)

    def __invert__(self) -> "Expression":
        return self.call("xor", -1)


Term = Expression | float


def constant(number: float, dtype: torch.dtype) -> Expression:
    """A number, rounded to `dtype`. An integer that is out of range wraps, as torch's scalars do."""
    return _constant(number, repr(number), dtype)


@functools.lru_cache(1024)
def _constant(number: float, _text: str, dtype: torch.dtype) -> Expression:
    """The text is a part of the cache's key, which would otherwise take -0.0 for 0.0."""
    rounded = torch.tensor(number, dtype=dtype) if dtype.is_floating_point else torch.tensor(number).to(dtype)
    return Expression("constant", dtype, value=rounded.item())


def inputs_of(*dtypes: torch.dtype) -> list[Expression]:
    return [Expression("input", dtype, value=position) for position, dtype in enumerate(dtypes)]


def evaluate(roots: Sequence[Expression], inputs: Sequence[Value], operate: Callable[..., Value]) -> list[Value]:
    """Compute the roots from the inputs, calling `operate(expression, *its operands' values)` once for each part."""
    values: dict[Expression, Value] = {}

    def visit(part: Expression) -> Value:
        if part.operation == "input":
            return inputs[int(part.value)]
        if part not in values:
            values[part] = operate(part, *map(visit, part.operands))
        return values[part]

    return list(map(visit, roots))


def compose(roots: Sequence[Expression], inputs: Sequence[Expression]) -> list[Expression]:
    """Put other expressions, of the same dtypes, in the places of the roots' inputs."""
    return evaluate(roots, inputs, lambda old, *new: Expression(old.operation, old.dtype, *new, value=old.value))


def operation_count(roots: Sequence[Expression]) -> int:
    """The number of distinct operations that the roots take."""
    parts, pending = set(), list(roots)
    while pending:
        if (part := pending.pop()).operands and part not in parts:
            parts.add(part)
            pending += part.operands
    return len(parts)
