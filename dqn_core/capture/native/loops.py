"""Rendering one kernel as an LLVM function: loops over operands of known shapes and strides."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from dqn_core.capture.native.expressions import Formula, constant, inputs_of
from dqn_core.capture.native.functions import maximum, minimum
from dqn_core.capture.native.ir import Accumulator, Function, Index, Pointer, Vector
from dqn_core.capture.native.kernels import Kind, Map, Product, Reduce, Reduction, Strided

_LANES = 16
_REDUCTION_LANES = 32  # several registers, so that one addition need not wait for the last
_SCATTERED_LANES = 4  # for elements that are loaded one by one
_SQUARE = 8
_COMBINE: dict[str, Formula] = {
    "sum": operator.add,
    "max": maximum,
    "min": minimum,
    "any": lambda left, right: left.differs(0).choose(left, right),
}


@functools.lru_cache(1024)
def render_kernel(kind: Kind, *layouts: Strided) -> str:
    """Return the text of a function that takes a pointer to each operand, the outputs first."""
    function = Function([layout.dtype for layout in layouts])
    if isinstance(kind, Product):
        _product(function, kind, layouts)
    elif isinstance(kind, Reduce):
        _reduce(function, kind, layouts)
    else:
        _elementwise(function, kind, layouts)
    return function.text()


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """Each operand's stride along the axis."""


def _axes(layouts: Sequence[Strided], dims: Sequence[int], order_by: int | None = None) -> list[Axis]:
    """The fewest loops that cover `dims` of the operands, in the order of one operand's memory if that is given."""
    axes = [Axis(layouts[0].shape[dim], tuple(layout.strides[dim] for layout in layouts)) for dim in dims]
    if order_by is not None:
        axes.sort(key=lambda axis: -(axis.strides[order_by] or math.inf))
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        elif axis.size != 1:
            merged.append(axis)
    return merged or [Axis(1, (1,) * len(layouts))]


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


def _elementwise(function: Function, kind: Map, layouts: Sequence[Strided]) -> None:
    """Write an elementwise kernel. A copy that transposes goes through squares that are turned in registers."""
    *outer, inner = _axes(layouts, range(len(layouts[0].shape)), order_by=0)
    is_copy = len(layouts) == 2 and kind.formulas == (inputs_of(layouts[1].dtype)[0].to(layouts[0].dtype),)
    across = next((axis for axis in outer if axis.strides[1] == 1), None) if is_copy else None
    if across and inner.strides[0] == 1 < inner.strides[1] and inner.size % _SQUARE == across.size % _SQUARE == 0:
        squares = [Axis(axis.size // _SQUARE, tuple(_SQUARE * s for s in axis.strides)) for axis in (across, inner)]
        for target, source in _nest(function.pointers, [*(axis for axis in outer if axis is not across), *squares]):
            for number, column in enumerate(_transposed(source, inner.strides[1])):
                target.moved(number, across.strides[0]).store(column)
        return
    for row in _nest(function.pointers, outer):
        for pointers, lanes in _vectors(row, inner, _LANES):
            values = function.compute(kind.formulas, _loaded(pointers, inner, lanes, len(kind.formulas)))
            for pointer, stride, value in zip(pointers, inner.strides, values, strict=False):
                pointer.store(value, stride)


def _transposed(source: Pointer, stride: int) -> Iterator[Vector]:
    """The columns of an 8×8 square. Half rows are loaded side by side, so no shuffle crosses a register's middle."""
    for start in (0, 4):
        halves = [source.moved(row, stride).moved(start).load(4) for row in range(_SQUARE)]
        a, b, c, d = (halves[row].shuffle(range(8), halves[row + 4]) for row in range(4))
        for pairs in ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]):
            upper, lower = a.shuffle(pairs, b), c.shuffle(pairs, d)
            yield upper.shuffle([0, 1, 8, 9, 4, 5, 12, 13], lower)
            yield upper.shuffle([2, 3, 10, 11, 6, 7, 14, 15], lower)


def _reduce(function: Function, kind: Reduce, layouts: Sequence[Strided]) -> None:
    (dtype, shape, _), reduction, combine = layouts[0], kind.reduction, _COMBINE[kind.reduction.name]
    kept = _axes(layouts, [dim for dim in range(len(shape)) if dim not in kind.dims], order_by=1)
    reduced = _axes(layouts, kind.dims, order_by=1)
    inner, terms = reduced[-1], math.prod(axis.size for axis in reduced)
    has_output_per_lane = inner.size < 8 <= kept[-1].size or (kept[-1].size > 1 and kept[-1].strides[1] == 1)
    width = _REDUCTION_LANES if max(inner.strides) <= 1 else _SCATTERED_LANES
    terms_per_lane = terms if has_output_per_lane else terms // min(width, inner.size)
    total_dtype = torch.float64 if dtype == torch.float32 and terms_per_lane > reduction.max_float32_terms else dtype

    def start(lanes: int) -> Accumulator:
        return Accumulator(function.constant(constant(reduction.identity, total_dtype), lanes))

    def add(total: Accumulator, pointers: Sequence[Pointer], axis: Axis, lanes: int) -> None:
        (term,) = function.compute([kind.term], _loaded(pointers, axis, lanes, 1))
        total.set(total.get().apply(combine, term.to(total_dtype)))

    def finish(total: Vector) -> Vector:
        return function.compute([kind.finish], [total.to(dtype)])[0]

    if has_output_per_lane:
        for row in _nest(function.pointers, kept[:-1]):
            for pointers, lanes in _vectors(row, kept[-1], _REDUCTION_LANES):
                total = start(lanes)
                for place in _nest(pointers, reduced):
                    add(total, place, kept[-1], lanes)
                pointers[0].store(finish(total.get()), kept[-1].strides[0])
        return
    for row in _nest(function.pointers, kept):
        totals = {lanes: start(lanes) for lanes in (min(width, inner.size), inner.size % width) if lanes}
        for place in _nest(row, reduced[:-1]):
            for pointers, lanes in _vectors(place, inner, width):
                add(totals[lanes], pointers, inner, lanes)
        whole, *rest = [_fold(reduction, total.get()) for total in totals.values()]
        row[0].store(finish(whole.apply(combine, *rest) if rest else whole))


def _fold(reduction: Reduction, vector: Vector) -> Vector:
    """Combine a vector's lanes into one."""
    if spare := (1 << (vector.lanes - 1).bit_length()) - vector.lanes:
        padding = vector.function.constant(constant(reduction.identity, vector.dtype), vector.lanes)
        vector = vector.shuffle([*range(vector.lanes), *[vector.lanes] * spare], padding)
    while half := vector.lanes // 2:
        vector = vector.shuffle(range(half)).apply(_COMBINE[reduction.name], vector.shuffle(range(half, 2 * half)))
    return vector


def _product(function: Function, tile: Product, layouts: Sequence[Strided]) -> None:
    """Write a matrix product. The output's rows may overlap if it is its own addend: each is read as it is written."""
    by_row = [*function.pointers[:2], *function.pointers[3:]]  # all but the right matrix
    row_dims = len(layouts[0].shape) - 1
    rows = _axes([*layouts[:2], *layouts[3:]], range(row_dims))
    inner = _axes(layouts[1:2], range(row_dims, len(layouts[1].shape)))
    width, depth = tile.vectors * tile.lanes, math.prod(axis.size for axis in inner)
    zero = function.constant(constant(0, torch.float32), tile.lanes)
    steps = [
        Axis(axis.size, (*axis.strides * tile.rows, width * math.prod(later.size for later in inner[number + 1 :])))
        for number, axis in enumerate(inner)
    ]
    for first, height in function.chunks(math.prod(axis.size for axis in rows), tile.rows):
        outputs, lefts, *addends = zip(*(_row(by_row, rows, first, n) for n in range(height)), strict=True)
        for panel in function.loop(layouts[2].shape[0]):
            sums = [[Accumulator(zero) for _ in range(tile.vectors)] for _ in range(height)]
            start = [*lefts, function.pointers[2].moved(panel, depth * width)]
            for *left, right in _nest(start, [Axis(step.size, step.strides[-height - 1 :]) for step in steps]):
                columns = [right.moved(number, tile.lanes).load(tile.lanes) for number in range(tile.vectors)]
                for pointer, row in zip(left, sums, strict=True):
                    factor = pointer.load(tile.lanes, 0)
                    for column, total in zip(columns, row, strict=True):
                        total.set(factor.operate("fma", column, total.get()))
            for row, output, *addend in zip(sums, outputs, *addends, strict=True):
                values = [total.get() for total in row]
                if addend:
                    stride = layouts[3].strides[-1]
                    added = addend[0].moved(panel, width * stride)
                    for number, value in enumerate(values):
                        term = added.moved(number, tile.lanes * stride).load(tile.lanes, stride)
                        values[number] = value.operate("add", term)
                for number, value in enumerate(values):
                    output.moved(panel, width).moved(number, tile.lanes).store(value)


def _row(pointers: list[Pointer], rows: Sequence[Axis], first: Index, number: int) -> list[Pointer]:
    """Move to the start of row `first + number`. A convolution's rows are counted over images, heights and widths."""
    if len(rows) == 1:
        return _moved(_moved(pointers, first, rows[0]), number, rows[0])
    function = pointers[0].function
    index = function.let(f"add i64 {first}, {number}")
    for axis in reversed(rows[1:]):
        pointers = _moved(pointers, function.let(f"urem i64 {index}, {axis.size}"), axis)
        index = function.let(f"udiv i64 {index}, {axis.size}")
    return _moved(pointers, index, rows[0])
