"""Matrix products, in blocks that stay in the caches."""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dqn_core.capture.native.builder import Builder, memory_of, require_float32
from dqn_core.capture.native.expressions import inputs_of
from dqn_core.capture.native.kernels import SUM, Product

_DEPTH = 384  # terms of each sum that are added in one pass
_PACKED = 32_768  # elements of the right matrix that are packed at a time; they stay in the second-level cache
_CACHED = 131_072  # elements that the second-level cache holds
_THIN = 4  # with no more rows or columns than this, dot products are faster than packing
_NARROW = 64  # elements from one row of a right matrix to the next
_FEW_ROWS = 18
_SPARSE_SIDE = 64  # the width and the depth of a panel, for a product that skips zeros
_SPARSE_COLUMNS = 4096
_SPARSE_SHARE = 0.65  # of a dense product's time, when a little over half of the factors are 0
_PLUS_ADDEND = operator.add(*inputs_of(torch.float32, torch.float32))


class PackedBlock(NamedTuple):
    """A block of a product's right matrix, laid out as its kernel reads it."""

    columns: slice
    top: int
    tile: Product
    panels: Tensor


def matmul(builder: Builder, output: Tensor, left: Tensor, right: Tensor, addend: Tensor | None = None) -> None:
    """Compute `left @ right + addend` as it stands or transposed, whichever moves less memory."""
    require_float32(output, left, right)
    (rows, depth), columns = left.shape, right.shape[1]
    addend = None if addend is None else addend.expand_as(output)
    if min(rows, columns) <= _THIN and depth >= 32 and left.stride(1) == right.stride(0) == 1:
        builder.reduce(SUM, [2], left[:, None], right.t()[None], formula=operator.mul, output=output)
        if addend is not None:
            builder.map(output, operator.add, output, addend)
        return
    transposed = output.t(), right.t(), left.t(), None if addend is None else addend.t()
    routes = [(operands, skips) for operands in ((output, left, right, addend), transposed) for skips in (False, True)]
    operands, skips_zeros = min(routes, key=lambda route: _cost(builder, *route[0][:3], skips_zeros=route[1]))
    multiply(builder, *operands, skips_zeros=skips_zeros)


def batched_matmul(builder: Builder, output: Tensor, left: Tensor, right: Tensor) -> None:
    for matrices in zip(output, left, right, strict=True):
        matmul(builder, *matrices)


def _cost(builder: Builder, output: Tensor, left: Tensor, right: Tensor, *, skips_zeros: bool) -> float:
    """Estimate the cycles that a product takes."""
    (rows, depth), columns = left.shape, right.shape[1]
    arithmetic = rows * depth * math.ceil(columns / 8) / 2
    packing = (0.15 if right.stride(1) == 1 else 0.5) + 0.5 * (right.numel() > _CACHED)
    moving = output.numel() * 0.5 * (output.stride(1) != 1 and columns > 1)
    moving += 0 if _is_read_in_place(right, rows) else right.numel() * packing
    if not skips_zeros:
        return arithmetic + moving
    # With AVX-512, the dense tiles are twice as fast, and a row's 64 sums too few to keep the processor busy.
    if builder.wide or memory_of(left) not in builder.rectified or columns % _SPARSE_SIDE or depth < _SPARSE_SIDE / 2:
        return math.inf
    return arithmetic * _SPARSE_SHARE + moving + left.numel() * 0.5 * (left.stride(1) != 1)


def _is_read_in_place(right: Tensor, rows: int) -> bool:
    """Whether packing would cost more than it saves: the matrix is narrow, or only a few tiles read it."""
    return right.stride(-1) == 1 and (right.stride(-2) <= _NARROW or rows <= _FEW_ROWS)


def multiply(
    builder: Builder, output: Tensor, left: Tensor, right: Tensor, addend: Tensor | None, *, skips_zeros: bool = False
) -> None:
    """Multiply (*rows, *inner) by (*inner, columns) in blocks. The addend is (*rows, columns), like the output."""
    if output.stride(-1) != 1 and output.shape[-1] > 1:
        multiply(builder, upright := builder.empty(*output.shape), left, right, addend, skips_zeros=skips_zeros)
        builder.copy(output, upright)
    elif skips_zeros:
        multiply_packed(builder, output, builder.contiguous(left), _sparse_blocks(builder, right), addend)
    else:
        in_place = _is_read_in_place(right, math.prod(output.shape[:-1]))
        multiply_packed(builder, output, left, packed_blocks(builder, right, in_place=in_place), addend)


def multiply_batch(builder: Builder, output: Tensor, left: Tensor, right: Tensor, addend: Tensor | None = None) -> None:
    """Multiply small matrices in place, one pair after another. All but the left ones have contiguous rows."""
    for start, stop, tile in _column_blocks(right.shape[2], 1, builder.wide):
        operands = [output[..., start:stop], left, _panels(right[..., start:stop], tile).movedim(0, 1)]
        _add_product(builder, tile, operands if addend is None else [*operands, addend[..., start:stop]])


def _add_product(builder: Builder, tile: Product, operands: list[Tensor]) -> None:
    builder.add(tile._replace(finish=_PLUS_ADDEND) if len(operands) > 3 else tile, operands)


def packed_blocks(builder: Builder, right: Tensor, *, in_place: bool = False) -> Iterator[PackedBlock]:
    """Pack each block as it is asked for, so that it is still in the cache when it is used."""
    below = math.prod(right.shape[1:-1])
    passes = math.ceil(len(right) / max(1, _DEPTH // below))
    height = math.ceil(len(right) / passes)
    for start, stop, tile in _column_blocks(right.shape[-1], height * below, builder.wide):
        for top in range(0, len(right), height):
            panels = _panels(right[top : top + height, ..., start:stop], tile)
            yield PackedBlock(slice(start, stop), top, tile, panels if in_place else builder.contiguous(panels))


def _sparse_blocks(builder: Builder, right: Tensor) -> Iterator[PackedBlock]:
    tile = Product(1, _SPARSE_SIDE // 8, 8, skips_zeros=True)
    # A panel must fit the first-level cache, where rows that lie a multiple of 512 bytes apart crowd each other out.
    in_place = right.stride(1) == 1 and right.stride(0) % (2 * _SPARSE_SIDE)
    for start in range(0, right.shape[1], _SPARSE_COLUMNS):
        columns = slice(start, start + _SPARSE_COLUMNS)
        for top in range(0, len(right), _SPARSE_SIDE):
            panels = _panels(right[top : top + _SPARSE_SIDE, columns], tile)
            yield PackedBlock(columns, top, tile, panels if in_place else builder.contiguous(panels))


def _panels(block: Tensor, tile: Product) -> Tensor:
    return torch.unflatten(block, -1, (-1, tile.vectors * tile.lanes)).movedim(-2, 0)


def multiply_packed(
    builder: Builder, output: Tensor, left: Tensor, blocks: Iterable[PackedBlock], addend: Tensor | None
) -> None:
    for columns, top, tile, panels in blocks:
        added = output if top else addend
        operands = [output[..., columns], left.narrow(output.ndim - 1, top, panels.shape[1]), panels]
        operands += [] if added is None else [added[..., columns]]
        _add_product(builder, tile, [operand[None] for operand in operands])


def _column_blocks(columns: int, depth: int, wide: bool) -> list[tuple[int, int, Product]]:
    lanes, registers = (16, 24) if wide else (8, 12)
    width = min(4 if wide else 2, max(1, columns // lanes)) * lanes
    whole, step = columns - columns % width, max(1, _PACKED // (depth * width)) * width
    blocks = [(start, min(start + step, whole), width // lanes, lanes) for start in range(0, whole, step)]
    if vectors := (columns - whole) // lanes:
        blocks.append((whole, whole + vectors * lanes, vectors, lanes))
    if rest := columns % lanes:
        blocks.append((columns - rest, columns, 1, rest))
    return [(start, stop, Product(min(8, registers // count), count, size)) for start, stop, count, size in blocks]
