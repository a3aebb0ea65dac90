"""Variances, layer norm and batch norm, forward and backward."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dqn_core.capture.native.builder import Builder, Unsupported, require_float32
from dqn_core.capture.native.expressions import Expression, Formula
from dqn_core.capture.native.functions import rsqrt
from dqn_core.capture.native.kernels import SUM


def _squared_distance(x: Expression, mean: Expression) -> Expression:
    return (x - mean) * (x - mean)


def variance(finish: Formula, builder: Builder, result: Tensor, x: Tensor, dims: Any, correction: Any, _: bool) -> None:
    """Lower `var`, or `std` if `finish` is a square root. Like torch's, they work in float64."""
    count = x.numel() // result.numel()
    freedom = max(0, count - (1 if correction is None else correction))
    mean, total = (builder.empty(result.numel(), dtype=torch.float64) for _ in range(2))
    mean = builder.reduce(SUM, dims, x, finish=lambda total: total / count, output=mean)
    builder.reduce(SUM, dims, x, mean, formula=lambda x, mean: _squared_distance(mean, x), output=total)
    builder.map(result, lambda total: finish(total / freedom), total.view(result.shape))


def layer_norm(builder: Builder, results: Sequence[Tensor], x: Tensor, shape: Sequence[int], *arguments: Any) -> None:
    gain, bias, eps = arguments
    if len(shape) != 1 or gain is None or bias is None:
        raise Unsupported("a LayerNorm of several axes, or without weights")
    require_float32(x)
    (result, mean, scale), (n,) = results, shape
    builder.reduce(SUM, [-1], x, finish=lambda total: total / n, output=mean)
    builder.reduce(SUM, [-1], x, mean, formula=_squared_distance, finish=lambda s: rsqrt(s / n + eps), output=scale)
    builder.map(result, lambda x, mean, scale, gain, bias: (x - mean) * scale * gain + bias, x, mean, scale, gain, bias)


def layer_norm_backward(builder: Builder, results: Sequence[Tensor | None], *arguments: Any) -> None:
    gradient, x, shape, mean, scale, gain, *_ = arguments
    require_float32(x)
    to_x, to_gain, to_bias = results
    normal = builder.map(builder.empty(*x.shape), lambda x, mean, scale: (x - mean) * scale, x, mean, scale)
    if to_gain is not None:
        builder.reduce(SUM, range(x.ndim - 1), gradient, normal, formula=operator.mul, output=to_gain)
    if to_bias is not None:
        builder.reduce(SUM, range(x.ndim - 1), gradient, output=to_bias)
    if to_x is not None:
        builder.map(to_x, operator.mul, gradient, gain)
        shift = builder.reduce(SUM, [-1], to_x, finish=lambda total: total / shape[0])
        slope = builder.reduce(SUM, [-1], to_x, normal, formula=operator.mul, finish=lambda total: total / shape[0])
        builder.map(to_x, lambda g, n, shift, slope, s: (g - shift - n * slope) * s, to_x, normal, shift, slope, scale)


def _channels(x: Tensor) -> tuple[list[int], int, Callable[..., Tensor]]:
    """The axes that a batch norm reduces, their number of elements, and a function that lines a row up with axis 1."""
    dims = [0, *range(2, x.ndim)]

    def per_channel(row: Tensor | None, default: float = 0.0) -> Tensor:
        return torch.tensor(default) if row is None else row.view(-1, *[1] * (x.ndim - 2))

    return dims, math.prod(x.shape[dim] for dim in dims), per_channel


def _inverse_deviation(builder: Builder, output: Tensor, variance: Tensor, eps: float) -> Tensor:
    return builder.map(output, lambda variance: rsqrt(variance + eps), variance)


def batch_norm(builder: Builder, results: Sequence[Tensor], x: Tensor, *arguments: Any) -> None:
    """Normalise by the running statistics, or in training mode by the batch's, which the running ones then follow."""
    gain, bias, running_mean, running_variance, is_training, momentum, eps = arguments
    require_float32(x)
    (result, mean, scale), (dims, count, per_channel) = results, _channels(x)
    if is_training:
        builder.reduce(SUM, dims, x, finish=lambda total: total / count, output=mean)
        variance = builder.reduce(
            SUM, dims, x, per_channel(mean), formula=_squared_distance, finish=lambda total: total / count
        ).view(-1)
        _inverse_deviation(builder, scale, variance, eps)
        if running_mean is not None:
            builder.map(running_mean, lambda old, new: new * momentum + old * (1 - momentum), running_mean, mean)
        if running_variance is not None:
            share = momentum * count / (count - 1)  # the running variance is the unbiased one
            builder.map(
                running_variance, lambda old, new: new * share + old * (1 - momentum), running_variance, variance
            )
    else:
        mean, scale = running_mean, _inverse_deviation(builder, builder.empty(x.shape[1]), running_variance, eps)
    rows = per_channel(mean), per_channel(scale), per_channel(gain, 1.0), per_channel(bias)
    builder.map(result, lambda x, mean, scale, gain, bias: (x - mean) * scale * gain + bias, x, *rows)


def batch_norm_backward(builder: Builder, results: Sequence[Tensor | None], *arguments: Any) -> None:
    gradient, x, gain, running_mean, running_variance, mean, scale, is_training, eps, _ = arguments
    require_float32(x)
    (to_x, to_gain, to_bias), (dims, count, per_channel) = results, _channels(x)
    if not is_training:
        mean, scale = running_mean, _inverse_deviation(builder, builder.empty(x.shape[1]), running_variance, eps)
    mean, scale, gain = per_channel(mean), per_channel(scale), per_channel(gain, 1.0)
    normal = builder.map(builder.empty(*x.shape), lambda x, mean, scale: (x - mean) * scale, x, mean, scale)
    slope = builder.reduce(SUM, dims, gradient, normal, formula=operator.mul, output=to_gain)
    shift = builder.reduce(SUM, dims, gradient, output=to_bias)
    if to_x is not None:
        if is_training:
            inputs = gradient, normal, shift, slope
            gradient = builder.map(to_x, lambda g, n, shift, slope: g - (shift + n * slope) * (1 / count), *inputs)
        builder.map(to_x, lambda gradient, scale, gain: gradient * scale * gain, gradient, scale, gain)
