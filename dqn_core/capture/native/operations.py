"""Lowering torch's operations to kernels. Each function takes the builder, the result, and the schema's arguments."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from dqn_core.capture.native import convolutions, indexing, normalization, products, recurrence
from dqn_core.capture.native.builder import Builder, Unsupported, memory_of, require_float32
from dqn_core.capture.native.expressions import Expression, Formula
from dqn_core.capture.native.functions import exp, expm1, log, rsqrt
from dqn_core.capture.native.kernels import GRADIENT_SUM, MAX, MIN, SUM, Reduction
from dqn_core.capture.native.pointwise import COMPARISONS, FLOAT_FORMULAS, FORMULAS, LOSSES

_NO_REDUCTION, _MEAN = 0, 1


def lower(builder: Builder, name: str, result: Any, arguments: list[Any]) -> None:
    """Add the kernels of one of the `LOWERED` operations. One that works in place has its first argument as result."""
    if name in _OPERATIONS:
        _OPERATIONS[name](builder, result, *arguments)
    elif name.startswith("_foreach_"):
        if name in ("_foreach_addcmul", "_foreach_addcdiv") and isinstance(arguments[3], Tensor):
            raise Unsupported(f"{name} with its factors in a tensor")
        for number, output in enumerate(result):
            each = [value[number] if isinstance(value, list | tuple) else value for value in arguments]
            lower(builder, name.removeprefix("_foreach_"), output, each)
    elif name in COMPARISONS:
        _pointwise(builder, result, COMPARISONS[name], torch.result_type(*arguments), arguments)
    elif name in FORMULAS:
        # In place, torch too computes in the type of the widest operand.
        operands = [value for value in arguments if isinstance(value, Tensor) and result is arguments[0]]
        dtype = reduce(torch.promote_types, (torch.result_type(result, x) for x in operands), result.dtype)
        if name in FLOAT_FORMULAS and dtype != torch.float32:
            raise Unsupported(f"{name} of {dtype}")
        _pointwise(builder, result, FORMULAS[name], dtype, arguments)
        if name in ("relu", "threshold_backward"):
            builder.rectified.add(memory_of(result))
    else:
        _loss(builder, name, result, arguments)


def _pointwise(builder: Builder, result: Tensor, formula: Formula, dtype: torch.dtype, arguments: list[Any]) -> None:
    def of_elements(*elements: Expression) -> Expression:
        loaded = iter(elements)
        return formula(*(next(loaded).to(dtype) if isinstance(value, Tensor) else value for value in arguments))

    builder.map(result, of_elements, *(value for value in arguments if isinstance(value, Tensor)))


def _loss(builder: Builder, name: str, result: Tensor, arguments: list[Any]) -> None:
    is_backward = name.endswith("backward")
    shape = torch.broadcast_tensors(*arguments[: 2 + is_backward])[0].shape
    reduction = arguments[2 + is_backward]
    each = result if is_backward or reduction == _NO_REDUCTION else builder.empty(*shape, dtype=result.dtype)
    _pointwise(builder, each, LOSSES[name], result.dtype, arguments)
    if each is not result:
        builder.reduce(SUM, None, each, output=result)
    if reduction == _MEAN:
        builder.map(result, lambda x: x / shape.numel(), result)


def _axes(dims: Any) -> Any:
    """The axes of a reduction, or None for its overload without axes, which has a dtype in their place."""
    return None if isinstance(dims, torch.dtype) else dims


def _sum(builder: Builder, result: Tensor, x: Tensor, dims: Any = None, *_: Any) -> None:
    builder.reduce(SUM, _axes(dims), x, output=result)


def _mean(builder: Builder, result: Tensor, x: Tensor, dims: Any = None, *_: Any) -> None:
    builder.reduce(SUM, _axes(dims), x, finish=lambda total: total / (x.numel() // result.numel()), output=result)


def _norm(how: Reduction, builder: Builder, result: Tensor, x: Tensor, order: float, dims: Any = None, *_: Any) -> None:
    if order != 2:
        raise Unsupported("a norm other than the Euclidean")
    require_float32(result, x)
    if x.numel() == result.numel():  # the square of one number may overflow, and torch does not take it
        builder.map(result, abs, x.view(result.shape))
    else:
        builder.reduce(how, _axes(dims), x, formula=lambda x: x * x, finish=lambda x: x.call("sqrt"), output=result)


def _cat(builder: Builder, result: Tensor, parts: Sequence[Tensor], dim: int) -> None:
    for place, part in zip(result.split([part.shape[dim] for part in parts], dim), parts, strict=True):
        builder.copy(place, part)


def _slice_backward(builder: Builder, result: Tensor, gradient: Tensor, _: Any, *where: int) -> None:
    builder.copy(torch.ops.aten.slice(builder.fill(result, 0), *where), gradient)


def _select_backward(builder: Builder, result: Tensor, gradient: Tensor, _: Any, dim: int, index: int) -> None:
    builder.copy(builder.fill(result, 0).select(dim, index), gradient)


def _log_of_rest(builder: Builder, x: Tensor, largest: Tensor, dims: Sequence[int]) -> Tensor:
    """Compute ln Σ exp(x − largest)."""
    return builder.reduce(SUM, dims, x, largest, formula=lambda x, largest: exp(x - largest), finish=log)


def _logsumexp(builder: Builder, result: Tensor, x: Tensor, dims: Sequence[int], keepdim: bool) -> None:
    largest = builder.reduce(MAX, dims, x, finish=lambda x: abs(x).equals(math.inf).choose(0, x))
    builder.map(result.view(largest.shape), operator.add, largest, _log_of_rest(builder, x, largest, dims))


def _log_softmax(builder: Builder, result: Tensor, x: Tensor, dim: int, _: bool) -> None:
    largest = builder.reduce(MAX, [dim], x)
    rest = _log_of_rest(builder, x, largest, [dim])
    builder.map(result, lambda x, largest, rest: x - largest - rest, x, largest, rest)


def _log_softmax_backward(builder: Builder, result: Tensor, gradient: Tensor, y: Tensor, dim: int, _: Any) -> None:
    total = builder.reduce(SUM, [dim], gradient)
    builder.map(result, lambda gradient, y, total: gradient - exp(y) * total, gradient, y, total)


def _softmax(builder: Builder, result: Tensor, x: Tensor, dim: int, _: bool) -> None:
    builder.map(result, lambda x, largest: exp(x - largest), x, builder.reduce(MAX, [dim], x))
    builder.map(result, operator.mul, result, builder.reduce(SUM, [dim], result, finish=lambda total: 1 / total))


def _softmax_backward(builder: Builder, result: Tensor, gradient: Tensor, y: Tensor, dim: int, _: Any) -> None:
    total = builder.reduce(SUM, [dim], gradient, y, formula=operator.mul)
    builder.map(result, lambda gradient, y, total: y * (gradient - total), gradient, y, total)


def _addmm(builder: Builder, result: Tensor, addend: Tensor, left: Tensor, right: Tensor, *factors: float) -> None:
    if factors != (1, 1) or result is addend:
        raise Unsupported("an addmm with factors, or in place")
    products.matmul(builder, result, left, right, addend)


def _linear(builder: Builder, result: Tensor, x: Tensor, weight: Tensor, bias: Any, activation: str, *_: Any) -> None:
    if activation != "none":
        raise Unsupported("a product that is fused with an activation")
    products.matmul(builder, result, x, weight.t(), bias)


def _adam(builder: Builder, _: Any, *arguments: Any) -> None:
    *tensors, _, counts, rate, beta1, beta2, decay, eps, amsgrad, maximize, divisor, overflowed = arguments
    if amsgrad or maximize or overflowed is not None or not isinstance(rate, Tensor):
        raise Unsupported("this variant of Adam")
    factor = torch.ones(()) if divisor is None else builder.map(builder.empty(), lambda x: 1 / x, divisor)

    def corrections(count: Expression, rate: Expression) -> list[Expression]:
        first, second = (-expm1(count * math.log(beta)) for beta in (beta1, beta2))
        return [count.like(rate) / first, rsqrt(second)]

    def step(*elements: Expression) -> list[Expression]:
        weight, gradient, mean, square, factor, size, correction = elements
        gradient = weight.call("fma", decay, gradient * factor) if decay else gradient * factor
        mean = (gradient - mean).call("fma", 1 - beta1, mean)
        square = (gradient * (1 - beta2)).call("fma", gradient, square * beta2)
        return [weight - size * mean / square.call("sqrt").call("fma", correction, eps), mean, square]

    for weight, gradient, mean, square, count in zip(*tensors, counts, strict=True):
        builder.map_several(scalars := [builder.empty(), builder.empty()], corrections, count, rate)
        builder.map_several([weight, mean, square], step, weight, gradient, mean, square, factor, *scalars)
        builder.map(gradient, operator.mul, gradient, factor)  # left out later, unless the gradient is read


_OPERATIONS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), lambda *_: None),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda builder, result, *_: builder.fill(result, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda builder, result, *_: builder.fill(result, 1)),
    **dict.fromkeys(
        ("arange", "scalar_tensor", "full", "full_like"),
        lambda builder, result, *_: builder.copy(result, result.clone()),
    ),
    **dict.fromkeys(("clone", "_to_copy"), lambda builder, result, x, *_: builder.copy(result, x)),
    "copy": lambda builder, result, _, source, *__: builder.copy(result, source),
    "cat": _cat,
    "stack": lambda builder, result, parts, dim: _cat(builder, result, [part.unsqueeze(dim) for part in parts], dim),
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    "gather": indexing.gather,
    "scatter_add": indexing.scatter_add,
    "sum": _sum,
    "mean": _mean,
    "amax": lambda builder, result, x, dims, _: builder.reduce(MAX, dims, x, output=result),
    "amin": lambda builder, result, x, dims, _: builder.reduce(MIN, dims, x, output=result),
    "argmax": indexing.argmax,
    "norm": partial(_norm, GRADIENT_SUM),
    "linalg_vector_norm": partial(_norm, SUM),
    "logsumexp": _logsumexp,
    "_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "native_layer_norm": normalization.layer_norm,
    "native_layer_norm_backward": normalization.layer_norm_backward,
    "native_batch_norm": normalization.batch_norm,
    "native_batch_norm_backward": normalization.batch_norm_backward,
    "var": partial(normalization.variance, lambda x: x),
    "std": partial(normalization.variance, lambda x: x.call("sqrt")),
    "mm": products.matmul,
    "bmm": products.batched_matmul,
    "addmm": _addmm,
    "_linear_pointwise": _linear,
    "convolution": convolutions.convolution,
    "convolution_backward": convolutions.convolution_backward,
    "gru_sequence": recurrence.gru_sequence,
    "gru_sequence_backward": recurrence.gru_sequence_backward,
    "_fused_adam": _adam,
}

LOWERED = frozenset({*_OPERATIONS, *COMPARISONS, *FORMULAS, *LOSSES})
"""The names of all operations that have a native kernel, without `_foreach_` or a final underscore."""
