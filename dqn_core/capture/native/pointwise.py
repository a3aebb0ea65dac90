"""torch's elementwise operations, as formulas. Each takes the arguments of its operation's schema, in order."""

import operator
from typing import Any

from dqn_core.capture.native.builder import Unsupported
from dqn_core.capture.native.expressions import Expression, Formula, Term
from dqn_core.capture.native.functions import clamp, exp, expm1, log, log1p, maximum, minimum, rsqrt, sigmoid, tanh


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


_POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    0.5: lambda x: x.call("sqrt"),
    -0.5: rsqrt,
}


def _power(x: Expression, exponent: float) -> Expression:
    if not isinstance(x, Expression) or isinstance(exponent, Expression) or exponent not in _POWERS:
        raise Unsupported(f"a power other than {', '.join(map(str, _POWERS))}")
    return _POWERS[exponent](x)


def _lerp(x: Expression, end: Expression, weight: Term) -> Expression:
    """Start from the nearer end, as torch does, so that a weight of 1 gives `end` exactly."""
    weight = x.like(weight)
    is_near = abs(weight) < 0.5
    return (end - x).call("fma", is_near.choose(weight, weight - 1), is_near.choose(x, end))


def _xlogy(x: Expression, y: Term) -> Expression:
    y = x.like(y)
    return (x.equals(0) & y.equals(y)).choose(0, x * log(y))


def _divide(x: Expression, y: Term, rounding: str | None = None) -> Expression:
    if rounding:
        raise Unsupported("a rounded division")
    return x / y


def _huber(x: Expression, target: Expression, reduction: int, delta: float) -> Expression:
    error = abs(x - target)
    return (error < delta).choose(error * error * 0.5, (error - delta / 2) * delta)


def _elu_backward(dy: Expression, alpha: float, scale: float, slope: float, is_y: bool, x: Expression) -> Expression:
    below = (x + alpha * scale if is_y else exp(x * slope) * (alpha * scale)) * slope
    return dy * (x > 0).choose(scale, below)


def _silu_backward(gradient: Expression, x: Expression) -> Expression:
    gate = sigmoid(x)
    return gradient * gate * (x * (1 - gate) + 1)


FLOAT_FORMULAS: dict[str, Formula] = {
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "sqrt": lambda x: x.call("sqrt"),
    "rsqrt": rsqrt,
    "exp": exp,
    "log": log,
    "xlogy": _xlogy,
    "cos": lambda x: x.call("cos"),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "tanh": tanh,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "elu": lambda x, alpha, scale, slope: (x > 0).choose(x * scale, expm1(x * slope) * (alpha * scale)),
    "elu_backward": _elu_backward,
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": _silu_backward,
    "softplus": lambda x, beta, limit: (x * beta > limit).choose(x, log1p(exp(x * beta)) / beta),
    "softplus_backward": lambda gradient, x, beta, limit: (x * beta > limit).choose(1, sigmoid(x * beta)) * gradient,
    "lerp": _lerp,
    "addcdiv": lambda x, y, z, value: x + _scaled(y, value) / z,
}
"""The formulas that are lowered only for float32."""

FORMULAS: dict[str, Formula] = FLOAT_FORMULAS | {
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: x.like(y) - _scaled(x, alpha),
    "mul": operator.mul,
    "addcmul": lambda x, y, z, value: x + _scaled(y, value) * z,
    "neg": operator.neg,
    "abs": abs,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0),
    "sgn": lambda x: (x > 0).to(x.dtype) - (x < 0),
    "pow": _power,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": clamp,
    "clamp_min": lambda x, low: clamp(x, low, None),
    "relu": lambda x: clamp(x, 0, None),
    "threshold_backward": lambda gradient, x, limit: (x <= limit).choose(0, gradient),
    "where": lambda condition, x, y: condition.differs(0).choose(x, y),
    "masked_fill": lambda x, condition, value: condition.differs(0).choose(value, x),
    "bitwise_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "logical_and": lambda x, y: x.differs(0) & y.differs(0),
    "logical_not": lambda x: x.equals(0),
}

COMPARISONS: dict[str, Formula] = {
    "eq": Expression.equals,
    "ne": Expression.differs,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}

LOSSES: dict[str, Formula] = {
    "mse_loss": lambda x, target, reduction: (x - target) * (x - target),
    "mse_loss_backward": lambda gradient, x, target, reduction: (x - target) * 2 * gradient,
    "huber_loss": _huber,
    "huber_loss_backward": lambda gradient, x, target, reduction, delta: clamp(x - target, -delta, delta) * gradient,
}
"""The losses of each element, before their reduction."""
