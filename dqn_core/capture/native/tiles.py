"""Rendering a matrix product: loops over tiles of the output, whose sums stay in registers."""

import math
from collections.abc import Sequence

import torch

from dqn_core.capture.native.expressions import constant
from dqn_core.capture.native.ir import Accumulator, Index, Pointer, moved, nest
from dqn_core.capture.native.kernels import Axis, Product, Strided, loop_axes


def write_product(operands: Sequence[Pointer], tile: Product, layouts: Sequence[Strided]) -> None:
    """Write a `Product`. The output's rows may overlap if it is its own addend: each is read as it is written."""
    matrices = [Strided(dtype, shape[1:], strides[1:]) for dtype, shape, strides in layouts]
    for pointers in nest(operands, loop_axes(layouts, [0])):
        (_sparse if tile.skips_zeros else _dense)(pointers, tile, matrices)


def _dense(operands: Sequence[Pointer], tile: Product, layouts: Sequence[Strided]) -> None:
    function, (output, left, right, *others) = operands[0].function, layouts
    row_dims = len(output.shape) - 1
    rows = loop_axes([left, output, *others], range(row_dims))
    sides = [
        Strided(left.dtype, left.shape[row_dims:], each) for each in (left.strides[row_dims:], right.strides[1:-1])
    ]
    inner = loop_axes(sides, range(len(sides[0].shape)))
    by_row = [operands[1], operands[0], *operands[3:]]
    for first, height in function.chunks(math.prod(axis.size for axis in rows), tile.rows):
        starts = [_row(by_row, rows, first, number) for number in range(height)]
        steps = [Axis(size, (*[of_left] * height, of_right)) for size, (of_left, of_right) in inner]
        for panel in function.loop(right.shape[0]):
            sums = [_zeros(operands[0], tile) for _ in range(height)]
            corner = [*(start[0] for start in starts), operands[2].moved(panel, right.strides[0])]
            for *factors, terms in nest(corner, steps):
                _accumulate(tile, sums, factors, terms)
            for row, start in zip(sums, starts, strict=True):
                _finish(tile, row, panel, start[1:], [output, *others])


def _sparse(operands: Sequence[Pointer], tile: Product, layouts: Sequence[Strided]) -> None:
    """Go through the rows for each panel, which so stays in the first-level cache.

    A row's factors are looked at one row early, or the processor would wait for them at the start of each.
    """
    function, (output, left, right, *others) = operands[0].function, layouts
    (height, depth), (rows,) = left.shape, loop_axes([left, output, *others], [0])
    for panel in function.loop(right.shape[0]):
        upcoming, terms = Accumulator(operands[1].nonzero_bits(depth)), operands[2].moved(panel, right.strides[0])
        for row in function.loop(height):
            factors, *starts = moved([operands[1], operands[0], *operands[3:]], row, rows)
            bits, following = upcoming.get(), function.minimum(function.let(f"add i64 {row}, 1"), height - 1)
            upcoming.set(operands[1].moved(following, left.strides[0]).nonzero_bits(depth))
            sums = _zeros(operands[0], tile)
            for index in function.set_bits(bits):
                _accumulate(tile, [sums], [factors.moved(index)], terms.moved(index, right.strides[1]).pinned())
            _finish(tile, sums, panel, starts, [output, *others])


def _zeros(output: Pointer, tile: Product) -> list[Accumulator]:
    zero = output.function.constant(constant(0, torch.float32), tile.lanes)
    return [Accumulator(zero) for _ in range(tile.vectors)]


def _accumulate(tile: Product, sums: list[list[Accumulator]], factors: Sequence[Pointer], terms: Pointer) -> None:
    """Add a row of the right matrix to each row of sums, times that row's factor."""
    columns = [terms.moved(number, tile.lanes).load(tile.lanes) for number in range(tile.vectors)]
    for pointer, row in zip(factors, sums, strict=True):
        factor = pointer.load(tile.lanes, 0)
        for column, total in zip(columns, row, strict=True):
            total.set(factor.operate("fma", column, total.get()))


def _finish(
    tile: Product, sums: list[Accumulator], panel: Index, starts: Sequence[Pointer], layouts: Sequence[Strided]
) -> None:
    """Store one row of a tile. `starts` and `layouts` are those of the output, and of the other inputs of `finish`."""
    strides = [1, *(layout.strides[-1] for layout in layouts[1:])]
    corner = moved(starts, panel, Axis(1, tuple(stride * tile.vectors * tile.lanes for stride in strides)))
    for number, total in enumerate(sums):
        output, *others = moved(corner, number * tile.lanes, Axis(1, tuple(strides)))
        loaded = [pointer.load(tile.lanes, stride) for pointer, stride in zip(others, strides[1:], strict=True)]
        output.store(output.function.compute([tile.finish], [total.get(), *loaded])[0])


def _row(pointers: list[Pointer], rows: Sequence[Axis], first: Index, number: int) -> list[Pointer]:
    """Move to the start of row `first + number`. A convolution's rows are counted over images, heights and widths."""
    if len(rows) == 1:
        return moved(moved(pointers, first, rows[0]), number, rows[0])
    function = pointers[0].function
    index = function.let(f"add i64 {first}, {number}")
    for axis in reversed(rows[1:]):
        pointers = moved(pointers, function.let(f"urem i64 {index}, {axis.size}"), axis)
        index = function.let(f"udiv i64 {index}, {axis.size}")
    return moved(pointers, index, rows[0])
