"""Passes over a program's kernels. They save work, and change no bit of any result."""

import math
from collections.abc import Sequence

import torch

from dqn_core.capture.native.expressions import Expression, compose, operation_count
from dqn_core.capture.native.kernels import Axis, Buffer, Kernel, Map, Operand, Product, Strided, loop_axes

_FULL_VECTOR = 16  # elements
_MAX_OPERANDS = 16  # of a fused kernel, since each address takes a register
_MAX_FUSED_OPERATIONS = 200  # every fusion rebuilds the formulas, so an endless chain would take quadratic time
_MAX_FINISH_OPERATIONS = 6  # a product's `finish` is written out for every register of its tile
_SUMS = Operand(Buffer(-1, 0, True), 0, Strided(torch.float32, (), ()))
"""A stand-in for the first input of a product's `finish`, which lies in registers."""


def optimize(kernels: Sequence[Kernel]) -> list[Kernel]:
    return without_unused(fused(without_unused(kernels)))


def without_unused(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Leave out the kernels, and the outputs of maps, that write only to temporaries that nothing reads."""
    read: set[Buffer] = set()
    needed = []
    for kernel in reversed(kernels):
        kept = [n for n, (buffer, *_) in enumerate(kernel.outputs) if buffer in read or not buffer.is_temporary]
        if not kept:
            continue
        if isinstance(kernel.kind, Map) and len(kept) < len(kernel.outputs):
            formulas = tuple(kernel.kind.formulas[n] for n in kept)
            kernel = Kernel(Map(formulas), tuple(kernel.outputs[n] for n in kept), kernel.inputs)
        read.update(operand.buffer for operand in kernel.inputs)
        needed.append(kernel)
    return needed[::-1]


def fused(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Move each map into the last kernel that it must follow, if that is a map or a product whose output it reads."""
    last_use = {operand.buffer: number for number, kernel in enumerate(kernels) for operand in kernel.operands}
    done: list[Kernel] = []
    written: dict[Buffer, int] = {}
    used: dict[Buffer, int] = {}
    checked = -1
    for number, kernel in enumerate(kernels):
        place = max(
            *(written.get(buffer, -1) for buffer, *_ in kernel.inputs),
            *(max(used.get(buffer, -1), -1 if buffer.is_temporary else checked) for buffer, *_ in kernel.outputs),
        )
        ending = {buffer for buffer, *_ in kernel.inputs if buffer.is_temporary and last_use[buffer] == number}
        if place >= 0 and (joined := _joined(done[place], kernel, {x for x in ending if used.get(x) == place})):
            done[place] = joined
        else:
            place = len(done)
            done.append(kernel)
        written |= {buffer: place for buffer, *_ in kernel.outputs}
        used |= {buffer: max(place, used.get(buffer, -1)) for buffer, *_ in kernel.operands}
        checked = place if kernel.check else checked
    return done


def _joined(first: Kernel, second: Kernel, unread: set[Buffer]) -> Kernel | None:
    """One kernel that does the work of two, or None. No other kernel after `first` uses the `unread` buffers."""
    if not isinstance(second.kind, Map) or not isinstance(first.kind, Map | Product):
        return None
    if len(first.operands) + len(second.operands) > 2 * _MAX_OPERANDS:
        return None
    links = [(made, taken) for made in first.outputs for taken in second.inputs if made[:2] == taken[:2]]
    if not links:
        return None
    made, taken = links[0]
    if viewed := _viewed_as(second, taken, made.layout):
        second = viewed
    elif isinstance(first.kind, Map) and (viewed := _viewed_as(first, made, taken.layout)):
        first = viewed
    else:
        return None
    if isinstance(first.kind, Product):
        return _finishing(first, first.kind, second, unread)
    if _collide(first.outputs, second.operands) or _collide(second.outputs, first.inputs):
        return None
    values, inputs = _composed(dict(zip(first.outputs, _formulas(first), strict=True)), first.inputs, second)
    joined = Kernel(Map(tuple(values.values())), tuple(values), inputs)
    is_small = len(joined.operands) <= _MAX_OPERANDS and operation_count(_formulas(joined)) <= _MAX_FUSED_OPERATIONS
    return joined if is_small and _lanes(joined) >= max(_lanes(first), _lanes(second)) else None


def _finishing(product: Kernel, tile: Product, second: Kernel, unread: set[Buffer]) -> Kernel | None:
    """The product, with the map `second` applied to its sums before they are stored."""
    (made,), (result, *more), sides = product.outputs, second.outputs, product.inputs[:2]
    if more or (result != made and made.buffer not in unread) or any(x.buffer == result.buffer for x in sides):
        return None
    if _collide([made, result], [*second.operands, *product.inputs[2:]]):
        return None
    if result.layout.strides[-1] != 1 or any(operand.layout.strides[-1] > 1 for operand in second.inputs):
        return None
    values, inputs = _composed({made: tile.finish}, (_SUMS, *product.inputs[2:]), second)
    if operation_count([values[result]]) > _MAX_FINISH_OPERATIONS:
        return None
    return Kernel(tile._replace(finish=values[result]), (result,), (*sides, *inputs[1:]))


def _formulas(kernel: Kernel) -> tuple[Expression, ...]:
    assert isinstance(kernel.kind, Map)
    return kernel.kind.formulas


def _composed(
    values: dict[Operand, Expression], inputs: Sequence[Operand], second: Kernel
) -> tuple[dict[Operand, Expression], tuple[Operand, ...]]:
    """Extend the formulas of a kernel's outputs, and its inputs, by those of a map that follows it."""
    joint = [*inputs, *dict.fromkeys(x for x in second.inputs if x not in values and x not in inputs)]
    terms = [values.get(x) or Expression("input", x.layout.dtype, value=joint.index(x)) for x in second.inputs]
    return values | dict(zip(second.outputs, compose(_formulas(second), terms), strict=True)), tuple(joint)


def _viewed_as(kernel: Kernel, operand: Operand, layout: Strided) -> Kernel | None:
    """The same map over another shape, in which one of its operands has `layout`. None if there is no such map."""
    if operand.layout.dtype != layout.dtype or math.prod(operand.layout.shape) != math.prod(layout.shape):
        return None
    layouts, link = [each.layout for each in kernel.operands], kernel.operands.index(operand)
    axes, reach = loop_axes(layouts, range(len(operand.layout.shape)), order_by=link), 0
    columns = [(0,) * len(layouts) for _ in layout.shape]
    for stride, dim in sorted((stride, dim) for dim, stride in enumerate(layout.strides) if layout.shape[dim] > 1):
        (size, strides), taken = axes.pop(), layout.shape[dim]
        if strides[link] != stride or size % taken or stride <= reach:  # the last, if elements share a place
            return None
        columns[dim], reach = strides, reach + stride * (taken - 1)
        if size > taken:
            axes.append(Axis(size // taken, tuple(each * taken for each in strides)))
    operands = tuple(
        Operand(buffer, offset, Strided(own.dtype, layout.shape, _strides(columns, number, layout)))
        for number, (buffer, offset, own) in enumerate(kernel.operands)
    )
    return Kernel(kernel.kind, operands[: len(kernel.outputs)], operands[len(kernel.outputs) :])


def _strides(columns: list[tuple[int, ...]], number: int, model: Strided) -> tuple[int, ...]:
    """One operand's strides. Those of axes of one element mean nothing, and are the model's, so that views compare."""
    return tuple(
        column[number] if size > 1 else stride
        for column, size, stride in zip(columns, model.shape, model.strides, strict=True)
    )


def _collide(writes: Sequence[Operand], others: Sequence[Operand]) -> bool:
    """Whether one step of a loop may write an element that another step uses."""
    pairs = [(_span(x), _span(y)) for x in writes for y in others if x.buffer == y.buffer and x != y]
    return any(start < other_end and other_start < end for (start, end), (other_start, other_end) in pairs)


def _span(operand: Operand) -> tuple[int, int]:
    """The first byte of an operand, and the one after its last."""
    _, offset, (dtype, shape, strides) = operand
    last = offset + sum(stride * (size - 1) for size, stride in zip(shape, strides, strict=True))
    return offset * dtype.itemsize, (last + 1) * dtype.itemsize


def _lanes(kernel: Kernel) -> int:
    """The elements that a map loads at once. Fusion must not give a map the narrower loop of its neighbour."""
    layouts = [operand.layout for operand in kernel.operands]
    size, strides = loop_axes(layouts, range(len(layouts[0].shape)), order_by=0)[-1]
    return min(size, _FULL_VECTOR) if max(strides) <= 1 else 1
