"""Rendering one kernel as an LLVM function: loops over operands of known shapes and strides."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from dqn_core.capture.native.expressions import Formula, constant, inputs_of
from dqn_core.capture.native.functions import maximum, minimum
from dqn_core.capture.native.ir import Accumulator, Function, Pointer, Vector, moved, nest
from dqn_core.capture.native.kernels import Axis, Kind, Map, Product, Reduce, Reduction, Strided, loop_axes
from dqn_core.capture.native.tiles import write_product

_LANES = 16
_REDUCTION_LANES = 32  # several registers, so that one addition need not wait for the last
_SCATTERED_LANES = 4  # for elements that are loaded one by one
_FEW_OPERANDS = 16  # more would not fit the registers at full width
_SQUARE = 8
_COMBINE: dict[str, Formula] = {
    "sum": operator.add,
    "max": maximum,
    "min": minimum,
    "any": lambda left, right: left.differs(0).choose(left, right),
}


class Argument(NamedTuple):
    """An operand as a kernel's function sees it: `offset` elements beyond one of its parameters."""

    parameter: int
    offset: int
    layout: Strided


@functools.lru_cache(1024)
def render_kernel(kind: Kind, *arguments: Argument) -> str:
    """Return the text of a kernel's function. The outputs come first among the arguments."""
    function = Function(1 + max(argument.parameter for argument in arguments))
    pointers = [Pointer(function, layout.dtype, function.parameters[n], offset) for n, offset, layout in arguments]
    layouts = [argument.layout for argument in arguments]
    if isinstance(kind, Product):
        write_product(pointers, kind, layouts)
    elif isinstance(kind, Reduce):
        _reduce(pointers, kind, layouts)
    else:
        _elementwise(pointers, kind, layouts)
    return function.text()


def _vectors(pointers: Sequence[Pointer], axis: Axis, lanes: int) -> Iterator[tuple[list[Pointer], int]]:
    for start, width in pointers[0].function.chunks(axis.size, lanes if max(axis.strides) <= 1 else _SCATTERED_LANES):
        yield moved(pointers, start, axis), width


def _loaded(pointers: Sequence[Pointer], axis: Axis, lanes: int, skip: int) -> list[Vector]:
    return [pointer.load(lanes, stride) for pointer, stride in list(zip(pointers, axis.strides, strict=True))[skip:]]


def _elementwise(operands: Sequence[Pointer], kind: Map, layouts: Sequence[Strided]) -> None:
    *outer, inner = loop_axes(layouts, range(len(layouts[0].shape)), order_by=0)
    is_copy = len(layouts) == 2 and kind.formulas == (inputs_of(layouts[1].dtype)[0].to(layouts[0].dtype),)
    across = next((axis for axis in outer if axis.strides[1] == 1), None) if is_copy else None
    if across and inner.strides[0] == 1 < inner.strides[1] and min(inner.size, across.size) >= _SQUARE:
        for matrices in nest(operands, [axis for axis in outer if axis is not across]):
            _transpose(matrices, across, inner)
        return
    width = _LANES if len(layouts) <= _FEW_OPERANDS else _LANES // 2
    for row in nest(operands, outer):
        for pointers, lanes in _vectors(row, inner, width):
            values = operands[0].function.compute(kind.formulas, _loaded(pointers, inner, lanes, len(kind.formulas)))
            for pointer, stride, value in zip(pointers, inner.strides, values, strict=False):
                pointer.store(value, stride)


def _transpose(matrices: Sequence[Pointer], across: Axis, inner: Axis) -> None:
    """Copy a matrix through squares that are turned in registers. The last square of an axis overlaps its neighbour."""
    for row in _squares(matrices, across):
        for target, source in _squares(row, inner):
            for number, column in enumerate(_transposed(source, inner.strides[1])):
                target.moved(number, across.strides[0]).store(column)


def _squares(pointers: Sequence[Pointer], axis: Axis) -> Iterator[list[Pointer]]:
    function = pointers[0].function
    for start in function.loop(math.ceil(axis.size / _SQUARE), _SQUARE):
        yield moved(pointers, function.minimum(start, axis.size - _SQUARE) if axis.size % _SQUARE else start, axis)


def _transposed(source: Pointer, stride: int) -> Iterator[Vector]:
    """The columns of an 8×8 square. Half rows are loaded side by side, so no shuffle crosses a register's middle."""
    for start in (0, 4):
        halves = [source.moved(row, stride).moved(start).load(4) for row in range(_SQUARE)]
        a, b, c, d = (halves[row].shuffle(range(8), halves[row + 4]) for row in range(4))
        for pairs in ([0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]):
            upper, lower = a.shuffle(pairs, b), c.shuffle(pairs, d)
            yield upper.shuffle([0, 1, 8, 9, 4, 5, 12, 13], lower)
            yield upper.shuffle([2, 3, 10, 11, 6, 7, 14, 15], lower)


def _reduce(operands: Sequence[Pointer], kind: Reduce, layouts: Sequence[Strided]) -> None:
    function = operands[0].function
    (dtype, shape, _), reduction, combine = layouts[0], kind.reduction, _COMBINE[kind.reduction.name]
    kept = loop_axes(layouts, [dim for dim in range(len(shape)) if dim not in kind.dims], order_by=1)
    reduced = loop_axes(layouts, kind.dims, order_by=1)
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
        for row in nest(operands, kept[:-1]):
            for pointers, lanes in _vectors(row, kept[-1], _REDUCTION_LANES):
                total = start(lanes)
                for place in nest(pointers, reduced):
                    add(total, place, kept[-1], lanes)
                pointers[0].store(finish(total.get()), kept[-1].strides[0])
        return
    for row in nest(operands, kept):
        totals = {lanes: start(lanes) for lanes in (min(width, inner.size), inner.size % width) if lanes}
        for place in nest(row, reduced[:-1]):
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
