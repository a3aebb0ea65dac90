"""The kernels: loops over tensors of known shapes and strides. Each function returns the text of one."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dqn_core.capture.native.ir import Function, Index, Pointer, Variable, Vector

Formula = Callable[..., Vector]

_LANES = 16
_REDUCTION_LANES = 32  # several registers, so that one addition need not wait for the last
_SCATTERED_LANES = 4  # for elements that are loaded one by one
_SQUARE = 8


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each operand."""


class Reduction(NamedTuple):
    first: float
    combine: Callable[[Vector, Vector], Vector]
    most_in_float32: float = math.inf
    """The most terms that a lane combines in float32. Rounding errors grow with them, so more are kept in float64."""


def axes_of(tensors: Sequence[Tensor], dims: Sequence[int] | None = None, order_by: int | None = None) -> list[Axis]:
    """The fewest loops that cover `dims` of tensors of one shape, in the order of one operand's memory if given."""
    dims = range(tensors[0].ndim) if dims is None else dims
    axes = [Axis(tensors[0].shape[dim], tuple(tensor.stride(dim) for tensor in tensors)) for dim in dims]
    if order_by is not None:
        axes.sort(key=lambda axis: -(axis.strides[order_by] or math.inf))
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        elif axis.size != 1:
            merged.append(axis)
    return merged or [Axis(1, (1,) * len(tensors))]


def _moved(pointers: Sequence[Pointer], index: Index, axis: Axis) -> list[Pointer]:
    return [pointer.moved(index, stride) for pointer, stride in zip(pointers, axis.strides, strict=True)]


def _nest(pointers: Sequence[Pointer], axes: Sequence[Axis]) -> Iterator[Sequence[Pointer]]:
    if not axes:
        yield pointers
        return
    for index in pointers[0].function.loop(axes[0].size):
        yield from _nest(_moved(pointers, index, axes[0]), axes[1:])


def _vectors(pointers: Sequence[Pointer], axis: Axis, lanes: int) -> Iterator[tuple[list[Pointer], int]]:
    for start, width in pointers[0].function.chunks(axis.size, lanes if max(axis.strides) <= 1 else _SCATTERED_LANES):
        yield _moved(pointers, start, axis), width


def _loaded(pointers: Sequence[Pointer], axis: Axis, lanes: int, skip: int) -> list[Vector]:
    return [pointer.load(lanes, stride) for pointer, stride in list(zip(pointers, axis.strides, strict=True))[skip:]]


def elementwise(formula: Callable[..., Sequence[Vector]], tensors: Sequence[Tensor], outputs: int) -> str:
    """The first tensors are the outputs."""
    function = Function([tensor.dtype for tensor in tensors])
    *outer, inner = axes_of(tensors, order_by=0)
    for row in _nest(function.pointers, outer):
        for pointers, lanes in _vectors(row, inner, _LANES):
            for pointer, stride, value in zip(
                pointers, inner.strides, formula(*_loaded(pointers, inner, lanes, outputs)), strict=False
            ):
                pointer.store(value, stride)
    return function.text()


@functools.lru_cache(256)
def copy(dtypes: tuple[torch.dtype, torch.dtype], *axes: Axis) -> str:
    """To the first operand, from the second. A transposition goes through squares that are turned in registers."""
    function, (*outer, inner) = Function(dtypes), axes
    across = next((axis for axis in outer if axis.strides[1] == 1), None)
    if not across or inner.strides[0] != 1 or inner.strides[1] <= 1 or inner.size % _SQUARE or across.size % _SQUARE:
        for row in _nest(function.pointers, outer):
            for (target, source), lanes in _vectors(row, inner, _LANES):
                target.store(source.load(lanes, inner.strides[1]), inner.strides[0])
        return function.text()
    squares = [Axis(axis.size // _SQUARE, tuple(_SQUARE * s for s in axis.strides)) for axis in (across, inner)]
    for target, source in _nest(function.pointers, [*(axis for axis in outer if axis is not across), *squares]):
        for number, column in enumerate(_transposed(source, inner.strides[1])):
            target.moved(number, across.strides[0]).store(column)
    return function.text()


def _transposed(source: Pointer, stride: int) -> Iterator[Vector]:
    """The columns of an 8×8 square. Half rows are loaded side by side, so no shuffle crosses a register's middle."""
    for start in (0, 4):
        halves = [source.moved(row, stride).moved(start).load(4) for row in range(_SQUARE)]
        a, b, c, d = (halves[row].shuffle(range(8), halves[row + 4]) for row in range(4))
        for pairs in ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]):
            upper, lower = a.shuffle(pairs, b), c.shuffle(pairs, d)
            yield upper.shuffle([0, 1, 8, 9, 4, 5, 12, 13], lower)
            yield upper.shuffle([2, 3, 10, 11, 6, 7, 14, 15], lower)


def reduce(
    reduction: Reduction, formula: Formula, finish: Formula, tensors: Sequence[Tensor], dims: Sequence[int]
) -> str:
    """The first tensor is the output, with a stride of 0 along `dims`."""
    function, dtype = Function([tensor.dtype for tensor in tensors]), tensors[0].dtype
    kept = axes_of(tensors, [dim for dim in range(tensors[0].ndim) if dim not in dims], order_by=1)
    reduced = axes_of(tensors, dims, order_by=1)
    inner, terms = reduced[-1], math.prod(axis.size for axis in reduced)
    has_output_per_lane = inner.size < 8 <= kept[-1].size or (kept[-1].size > 1 and kept[-1].strides[1] == 1)
    width = _REDUCTION_LANES if max(inner.strides) <= 1 else _SCATTERED_LANES
    terms_per_lane = terms if has_output_per_lane else terms // min(width, inner.size)
    total_dtype = torch.float64 if dtype == torch.float32 and terms_per_lane > reduction.most_in_float32 else dtype

    def start(lanes: int) -> Variable:
        return Variable(function.constant(reduction.first, total_dtype, lanes))

    def add(total: Variable, pointers: Sequence[Pointer], axis: Axis, lanes: int) -> None:
        term = formula(*_loaded(pointers, axis, lanes, 1)).to(dtype)
        total.set(reduction.combine(total.get(), term.to(total_dtype)))

    if has_output_per_lane:
        for row in _nest(function.pointers, kept[:-1]):
            for pointers, lanes in _vectors(row, kept[-1], _REDUCTION_LANES):
                total = start(lanes)
                for place in _nest(pointers, reduced):
                    add(total, place, kept[-1], lanes)
                pointers[0].store(finish(total.get().to(dtype)), kept[-1].strides[0])
        return function.text()
    for row in _nest(function.pointers, kept):
        totals = {lanes: start(lanes) for lanes in (min(width, inner.size), inner.size % width) if lanes}
        for place in _nest(row, reduced[:-1]):
            for pointers, lanes in _vectors(place, inner, width):
                add(totals[lanes], pointers, inner, lanes)
        folded = [_fold(reduction, total.get()) for total in totals.values()]
        row[0].store(finish(functools.reduce(reduction.combine, folded).to(dtype)))
    return function.text()


def _fold(reduction: Reduction, vector: Vector) -> Vector:
    """Combine a vector's lanes into one."""
    if spare := (1 << (vector.lanes - 1).bit_length()) - vector.lanes:
        vector = vector.shuffle([*range(vector.lanes), *[vector.lanes] * spare], vector.like(reduction.first))
    while half := vector.lanes // 2:
        vector = reduction.combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


class Tile(NamedTuple):
    """The part of a matrix product that stays in registers."""

    rows: int
    vectors: int
    lanes: int


@functools.lru_cache(256)
def product(tile: Tile, rows: tuple[Axis, ...], inner: tuple[Axis, ...], panels: int, addend_stride: int | None) -> str:
    """Takes the output, the left matrix, the addend, and the right matrix in panels of a tile's width.

    `rows` has strides for the first three, and `inner` for the left matrix alone. Rows of the output may overlap
    if it is its own addend: each is read just before it is written.
    """
    function = Function([torch.float32] * 4)
    width, depth = tile.vectors * tile.lanes, math.prod(axis.size for axis in inner)
    steps = [
        Axis(axis.size, (*axis.strides * tile.rows, width * math.prod(later.size for later in inner[number + 1 :])))
        for number, axis in enumerate(inner)
    ]
    for first, height in function.chunks(math.prod(axis.size for axis in rows), tile.rows):
        outputs, lefts, addends = zip(*(_row(function, rows, first, n) for n in range(height)), strict=True)
        for panel in function.loop(panels):
            zero = function.constant(0, torch.float32, tile.lanes)
            sums = [[Variable(zero) for _ in range(tile.vectors)] for _ in range(height)]
            start = [*lefts, function.pointers[3].moved(panel, depth * width)]
            for *left, right in _nest(start, [Axis(step.size, step.strides[-height - 1 :]) for step in steps]):
                columns = [right.moved(number, tile.lanes).load(tile.lanes) for number in range(tile.vectors)]
                for pointer, row in zip(left, sums, strict=True):
                    factor = pointer.load(tile.lanes, 0)
                    for column, total in zip(columns, row, strict=True):
                        total.set(factor.call("fma", column, total.get()))
            for output, addend, row in zip(outputs, addends, sums, strict=True):
                values = [total.get() for total in row]
                if (stride := addend_stride) is not None:
                    addend = addend.moved(panel, width * stride)
                    for number in range(tile.vectors):
                        values[number] += addend.moved(number, tile.lanes * stride).load(tile.lanes, stride)
                for number, value in enumerate(values):
                    output.moved(panel, width).moved(number, tile.lanes).store(value)
    return function.text()


def _row(function: Function, rows: Sequence[Axis], first: Index, number: int) -> list[Pointer]:
    """Where row `first + number` starts. A convolution's rows are counted over images, heights and widths."""
    if len(rows) == 1:
        return _moved(_moved(function.pointers[:3], first, rows[0]), number, rows[0])
    pointers, index = function.pointers[:3], function.let(f"add i64 {first}, {number}")
    for axis in reversed(rows[1:]):
        pointers = _moved(pointers, function.let(f"urem i64 {index}, {axis.size}"), axis)
        index = function.let(f"udiv i64 {index}, {axis.size}")
    return _moved(pointers, index, rows[0])
