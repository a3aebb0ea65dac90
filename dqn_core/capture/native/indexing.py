"""Operations that take or give positions along an axis."""

import math

import torch
from torch import Tensor

from dqn_core.capture.native.builder import Builder, Unsupported
from dqn_core.capture.native.expressions import Expression
from dqn_core.capture.native.kernels import ANY, MAX, MIN, SUM, IndexCheck

_EXACT_POSITIONS = 2**24  # in float32


def _positions(like: Tensor, dim: int, dtype: torch.dtype = torch.int64) -> Tensor:
    """The positions 0, 1, 2 and so on along `dim`, shaped to broadcast with `like`."""
    return torch.arange(like.shape[dim], dtype=dtype).view(-1, *[1] * (like.ndim - 1 - dim % like.ndim))


def argmax(builder: Builder, result: Tensor, x: Tensor, dim: int | None, keepdim: bool) -> None:
    """Find the position of the first largest element, or of the first NaN."""
    if dim is None or x.shape[dim] > _EXACT_POSITIONS:
        raise Unsupported("an argmax of all axes, or of a very long one")

    def position(x: Expression, largest: Expression, here: Expression) -> Expression:
        return (x.equals(largest) | x.differs(x)).choose(here, math.inf)

    inputs = (x, builder.reduce(MAX, [dim], x), _positions(x, dim, torch.float32))
    first = builder.reduce(MIN, [dim], *inputs, formula=position)
    builder.copy(result.view(first.shape), first)


def _only_at(x: Expression, index: Expression, here: Expression) -> Expression:
    return index.equals(here).choose(x, 0)


def _check_index(builder: Builder, x: Tensor, dim: int, index: Tensor) -> None:
    """Add a kernel that ends the program at an index out of range, and refuse several indices to a row.

    Our kernels compare each position with the index, which is quick for short rows, but allows only one to a row.
    """
    if index.shape != x.narrow(dim, 0, 1).shape:
        raise Unsupported("several indices to a row")

    def if_outside(index: Expression) -> Expression:
        return ((index < 0) | (index >= x.shape[dim])).choose(index, 0)

    found, check = torch.zeros((), dtype=torch.int64), IndexCheck(tuple(x.shape), dim)
    builder.reduce(ANY, None, index, formula=if_outside, output=found, check=check)


def gather(builder: Builder, result: Tensor, x: Tensor, dim: int, index: Tensor, sparse: bool) -> None:
    _check_index(builder, x, dim, index)
    builder.reduce(SUM, [dim], x, index, _positions(x, dim), formula=_only_at, output=result)


def scatter_add(builder: Builder, result: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    _check_index(builder, x, dim, index)
    source = source[tuple(map(slice, index.shape))]  # torch ignores the rest
    builder.map(result, lambda x, *others: x + _only_at(*others), x, source, index, _positions(x, dim))
