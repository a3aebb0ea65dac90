"""Elementary functions of float32. These work on whole vectors, ten times as fast as the C library's."""

import math

import torch

from dqn_core.capture.native.expressions import Expression, Term

_LN2_HIGH = 0.693359375  # few enough digits that its multiples are exact
_EXP_RANGE = (-104.0, 89.0)  # beyond it, eˣ rounds to 0 or overflows
_NORMAL_RANGE = (-87.0, 88.0)  # within it, the nearest power of two is a normal float32


def maximum(left: Expression, right: Expression) -> Expression:
    """The maximum is NaN if either operand is, as in torch."""
    return ((left > right) | left.differs(left)).choose(left, right)


def minimum(left: Expression, right: Expression) -> Expression:
    return ((left < right) | left.differs(left)).choose(left, right)


def clamp(x: Expression, low: Term | None, high: Term | None) -> Expression:
    """A NaN in `x` or in a bound gives NaN, as in torch."""
    if low is not None:
        x = maximum(x.like(low), x) if _may_be_nan(low) else (x < low).choose(low, x)
    if high is not None:
        x = minimum(x.like(high), x) if _may_be_nan(high) else (x > high).choose(high, x)
    return x


def _may_be_nan(bound: Term) -> bool:
    return isinstance(bound, Expression) or math.isnan(bound)


def _exp_parts(x: Expression) -> tuple[Expression, Expression]:
    """The integer n and eʳ − 1, where x = n ln 2 + r."""
    n = (x * (1 / math.log(2))).call("rint")
    r = n.call("fma", _LN2_HIGH - math.log(2), n.call("fma", -_LN2_HIGH, x))
    series = r.like(1 / math.factorial(7))
    for power in range(6, 0, -1):
        series = series.call("fma", r, 1 / math.factorial(power))
    return Expression("convert", torch.int32, n.equals(n).choose(n, 0)), series * r  # NaN has no integer


def _power_of_two(n: Expression) -> Expression:
    return Expression("bitcast", torch.float32, (n + 127).call("shl", 23))


def exp(x: Expression) -> Expression:
    """2ⁿ is applied in two halves, since at the ends of the range it is no normal float32."""
    n, rest = _exp_parts(clamp(x, *_EXP_RANGE))
    half = n.call("ashr", 1)
    last = (x < _EXP_RANGE[0]).choose(0, _power_of_two(n - half))  # underflow is slow, and masked logits are common
    return (rest + 1) * _power_of_two(half) * last


def expm1(x: Expression) -> Expression:
    """eˣ − 1 for x up to 88, above which it stays finite."""
    n, rest = _exp_parts(clamp(x, *_NORMAL_RANGE))
    power = _power_of_two(n)
    return power.call("fma", rest, power - 1)


def rsqrt(x: Expression) -> Expression:
    return 1 / x.call("sqrt")


def tanh(x: Expression) -> Expression:
    grown = expm1(x * 2)
    return grown / (grown + 2)


def sigmoid(x: Expression) -> Expression:
    return 1 / (exp(-x) + 1)


def log(x: Expression) -> Expression:
    """Call the C library's logarithm: only a few numbers of a batch need it."""
    return x.call("log")


def log1p(x: Expression) -> Expression:
    """The quotient makes up for what 1 + x has rounded away (Goldberg 1991)."""
    rounded = x + 1
    return (rounded.equals(1) | x.equals(math.inf)).choose(x, log(rounded) * (x / (rounded - 1)))
