"""Dense layers and convolutions, forward and backward, as matrix products that read their operands in place."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dqn_core.capture.native.builder import Builder, Unsupported, memory_of, require_float32
from dqn_core.capture.native.expressions import inputs_of
from dqn_core.capture.native.kernels import GRADIENT_SUM, SUM, Product

_DEPTH = 384  # terms of each sum that are added in one pass
_PACKED = 32_768  # elements of the right matrix that are packed at a time; they stay in the second-level cache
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
    _multiply(builder, *operands, skips_zeros=skips_zeros)


def batched_matmul(builder: Builder, output: Tensor, left: Tensor, right: Tensor) -> None:
    for matrices in zip(output, left, right, strict=True):
        matmul(builder, *matrices)


def _cost(builder: Builder, output: Tensor, left: Tensor, right: Tensor, *, skips_zeros: bool) -> float:
    """Estimate the cycles that a product takes."""
    (rows, depth), columns = left.shape, right.shape[1]
    arithmetic = rows * depth * math.ceil(columns / 8) / 2
    moving = output.numel() * 0.5 * (output.stride(1) != 1 and columns > 1)
    moving += 0 if _is_read_in_place(right, rows) else right.numel() * (0.15 if right.stride(1) == 1 else 0.5)
    if not skips_zeros:
        return arithmetic + moving
    # With AVX-512, the dense tiles are twice as fast, and a row's 64 sums too few to keep the processor busy.
    if builder.wide or memory_of(left) not in builder.rectified or columns % _SPARSE_SIDE or depth < _SPARSE_SIDE / 2:
        return math.inf
    return arithmetic * _SPARSE_SHARE + moving + left.numel() * 0.5 * (left.stride(1) != 1)


def _is_read_in_place(right: Tensor, rows: int) -> bool:
    """Whether packing would cost more than it saves: the matrix is narrow, or only a few tiles read it."""
    return right.stride(-1) == 1 and (right.stride(-2) <= _NARROW or rows <= _FEW_ROWS)


def _multiply(
    builder: Builder, output: Tensor, left: Tensor, right: Tensor, addend: Tensor | None, *, skips_zeros: bool = False
) -> None:
    """Multiply (*rows, *inner) by (*inner, columns) in blocks. The addend is (*rows, columns), like the output."""
    if output.stride(-1) != 1 and output.shape[-1] > 1:
        _multiply(builder, upright := builder.empty(*output.shape), left, right, addend, skips_zeros=skips_zeros)
        builder.copy(output, upright)
    elif skips_zeros:
        multiply_packed(builder, output, builder.contiguous(left), _sparse_blocks(builder, right), addend)
    else:
        in_place = _is_read_in_place(right, math.prod(output.shape[:-1]))
        multiply_packed(builder, output, left, packed_blocks(builder, right, in_place=in_place), addend)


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
    return block.unflatten(-1, (-1, tile.vectors * tile.lanes)).movedim(-2, 0)


def multiply_packed(
    builder: Builder, output: Tensor, left: Tensor, blocks: Iterable[PackedBlock], addend: Tensor | None
) -> None:
    for columns, top, tile, panels in blocks:
        added = output if top else addend
        operands = [output[..., columns], left.narrow(output.ndim - 1, top, panels.shape[1]), panels]
        operands += [] if added is None else [added[..., columns]]
        builder.add(tile if added is None else tile._replace(finish=_PLUS_ADDEND), [x[None] for x in operands])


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


def _require_plain(images: Tensor, dilation: Sequence[int], transposed: bool, _: Any, groups: int) -> None:
    if images.ndim != 4 or set(dilation) != {1} or transposed or groups != 1:
        raise Unsupported("a convolution that is dilated, transposed, grouped or not of images")


def convolution(builder: Builder, output: Tensor, images: Tensor, weight: Tensor, bias: Any, *options: Any) -> None:
    stride, padding, *others = options
    _require_plain(images, *others)
    require_float32(output, images, weight)
    output, patches = _channels_last(output), _patches(_padded(builder, images, padding), weight, stride)
    _multiply(builder, output, patches, weight.permute(2, 3, 1, 0), None if bias is None else bias.expand_as(output))


def convolution_backward(builder: Builder, results: Sequence[Tensor | None], *arguments: Any) -> None:
    gradient, images, weight, _, stride, padding, *others, wanted = arguments
    _require_plain(images, *others)
    require_float32(gradient, images, weight)
    to_images, to_weight, to_bias = (x if is_wanted else None for x, is_wanted in zip(results, wanted, strict=True))
    gradient = builder.contiguous(_channels_last(gradient))
    if to_bias is not None:
        builder.reduce(GRADIENT_SUM, [0, 1, 2], gradient, output=to_bias)
    if to_weight is not None:
        patches = _patches(_padded(builder, images, padding), weight, stride)
        _multiply(builder, to_weight.permute(2, 3, 1, 0), patches.permute(3, 4, 5, 0, 1, 2), gradient, None)
    if to_images is not None:
        in_place = not any(padding) and _channels_last(to_images).is_contiguous()
        total, inside = (_channels_last(to_images),) * 2 if in_place else _framed(builder, images, padding)
        builder.fill(total, 0)
        filters = builder.contiguous(_channels_last(weight)).flatten(2)
        for line, patch_lines in enumerate(_patches(total, weight, stride).flatten(4).unbind(3)):
            _multiply(builder, patch_lines, gradient, filters[:, line], patch_lines)
        if not in_place:
            builder.copy(_channels_last(to_images), inside)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def _framed(builder: Builder, images: Tensor, padding: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return room for the images with their padding, channels last, and the part of it that they take."""
    (batch, channels, height, width), (top, left) = images.shape, (padding[0], padding[-1])
    total = builder.empty(batch, height + 2 * top, width + 2 * left, channels)
    return total, total[:, top : top + height, left : left + width]


def _padded(builder: Builder, images: Tensor, padding: Sequence[int]) -> Tensor:
    if not any(padding):
        return _channels_last(images)
    total, inside = _framed(builder, images, padding)
    builder.fill(total, 0)
    builder.copy(inside, _channels_last(images))
    return total


def _patches(images: Tensor, weight: Tensor, stride: Sequence[int]) -> Tensor:
    """A view shaped (batch, output height, output width, kernel height, kernel width, channels)."""
    return images.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[-1]).movedim(3, 5)
