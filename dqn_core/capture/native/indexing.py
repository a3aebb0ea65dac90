"""Operations that take or give positions along an axis."""

import math

import torch
from torch import Tensor

from dqn_core.capture.native.builder import MAX, MIN, SUM, Builder, Unsupported
from dqn_core.capture.native.ir import Vector

_EXACT_POSITIONS = 2**24  # in float32


def _positions(like: Tensor, dim: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """0, 1, 2 and so on along `dim`."""
    return torch.arange(like.shape[dim], dtype=dtype).view(-1, *[1] * (like.ndim - 1 - dim % like.ndim))


def argmax(builder: Builder, result: Tensor, x: Tensor, dim: int | None, keepdim: bool) -> None:
    """The first of the largest, or the first NaN."""
    if dim is None or x.shape[dim] > _EXACT_POSITIONS:
        raise Unsupported("an argmax of all axes, or of a very long one")

    def position(x: Vector, largest: Vector, here: Vector) -> Vector:
        return (x.equals(largest) | x.differs(x)).choose(here, math.inf)

    inputs = (x, builder.reduce(MAX, [dim], x), _positions(x, dim, torch.float32))
    first = builder.reduce(MIN, [dim], *inputs, formula=position)
    builder.copy(result.view(first.shape), first)


def _only_at(x: Vector, index: Vector, here: Vector) -> Vector:
    return index.equals(here).choose(x, 0)


def _check_index(builder: Builder, x: Tensor, dim: int, index: Tensor) -> None:
    """Each position is compared with the index, which is quick for a row of actions, but allows only one to a row."""
    if index.shape != x.narrow(dim, 0, 1).shape:
        raise Unsupported("several indices to a row")
    shape, index_shape = x.shape, index.shape

    def fail(outside: int) -> None:
        torch.zeros(()).expand(shape).gather(dim, torch.full(index_shape, outside))  # it raises torch's own error

    builder.check(fail, lambda index: ((index < 0) | (index >= shape[dim])).choose(index, 0), index)


def gather(builder: Builder, result: Tensor, x: Tensor, dim: int, index: Tensor, sparse: bool) -> None:
    _check_index(builder, x, dim, index)
    builder.reduce(SUM, [dim], x, index, _positions(x, dim), formula=_only_at, output=result)


def scatter_add(builder: Builder, result: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    _check_index(builder, x, dim, index)
    source = source[tuple(map(slice, index.shape))]  # torch ignores the rest
    builder.map(result, lambda x, *others: x + _only_at(*others), x, source, index, _positions(x, dim))
