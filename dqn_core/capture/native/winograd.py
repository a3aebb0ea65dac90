"""Convolutions with fewer multiplications, by Winograd's minimal filtering (Lavin and Gray 2016).

A square of outputs is Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A, for the filter g and a square d of the image. Summed over channels,
each element of the bracket is a matrix product. A strided convolution is one of stride 1 over blocks of pixels, so the
8×8 filter of stride 4 has 2×2 taps. Images and their gradients are shaped (batch, height, width, channels) here.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dqn_core.capture.native.builder import Builder
from dqn_core.capture.native.expressions import Expression
from dqn_core.capture.native.products import multiply_batch

_POINTS = (0, 1, -1, 0.5)  # and infinity. With one more, results would lose a digit
_SQUARES_AT_ONCE = 48  # of the images, so that their transforms stay in the cache
_TRANSFORM_CYCLES = 0.4  # for an element
_MAX_SHARE = 0.85  # of a direct convolution's time

Matrix = tuple[tuple[float, ...], ...]


class Tiling(NamedTuple):
    """A convolution's outputs as `down` by `across` squares of `side` pixels, from `taps` blocks along each axis."""

    side: int
    taps: int
    stride: int
    down: int
    across: int

    @property
    def span(self) -> int:
        """The side of a square of the image, in blocks."""
        return self.side + self.taps - 1

    @property
    def output_size(self) -> tuple[int, int]:
        return self.down * self.side, self.across * self.side

    @property
    def image_size(self) -> tuple[int, int]:
        height, width = self.output_size
        return (height + self.taps - 1) * self.stride, (width + self.taps - 1) * self.stride


def best_tiling(output: Tensor, weight: Tensor, stride: Sequence[int], *, wide: bool) -> Tiling | None:
    """The quickest tiling, or None if a direct convolution is about as quick."""
    (batch, height, width, filters), (_, channels, *sides) = output.shape, weight.shape
    taps, rest = divmod(sides[0], stride[0])
    if rest or taps not in (2, 3) or sides[0] != sides[1] or stride[0] != stride[-1]:
        return None
    if filters % 8 or channels * stride[0] % 8:
        return None
    depth = channels * stride[0] ** 2
    product = depth * filters / (32 if wide else 16)

    def cycles(tiling: Tiling) -> float:
        per_square = product + (depth + filters) * _TRANSFORM_CYCLES
        return tiling.span**2 * (batch * tiling.down * tiling.across * per_square + depth * filters)

    sizes = range(2, len(_POINTS) + 3 - taps)
    best = min((Tiling(n, taps, stride[0], math.ceil(height / n), math.ceil(width / n)) for n in sizes), key=cycles)
    return best if cycles(best) <= _MAX_SHARE * batch * height * width * taps**2 * product else None


def convolve(builder: Builder, tiling: Tiling, output: Tensor, images: Tensor, weight: Tensor, bias: Tensor) -> None:
    """Compute `output` from `images`, whose sizes are the tiling's."""
    of_output, of_filter, of_image = _matrices(tiling.side, tiling.taps)
    taps = _squares(builder.contiguous(weight.permute(2, 3, 1, 0)).flatten(2)[None], tiling.taps, 1, tiling.stride)
    filters = _transformed(builder, of_filter, taps).unflatten(1, (-1, len(weight)))
    for part in _parts(tiling, len(images)):
        squares = _transformed(builder, of_image, _squares(images[part], tiling.span, tiling.side, tiling.stride))
        sums = _product(builder, squares.unflatten(1, (-1, filters.shape[1])), filters)
        results = _squares(output[part], tiling.side, tiling.side)
        builder.map_several(results, partial(_biased, _transposed(of_output)), bias, *_shaped(sums, results))


def convolve_backward(
    builder: Builder, tiling: Tiling, results: Sequence[Tensor | None], gradient: Tensor, images: Tensor, weight: Tensor
) -> None:
    """Add the images' gradient to the first of `results`, and write the weight's to the second. Either may be None."""
    (to_images, to_weight), count = results, len(weight)
    of_output, of_filter, of_image = _matrices(tiling.side, tiling.taps)
    image_squares = partial(_squares, span=tiling.span, step=tiling.side, block=tiling.stride)
    taps = partial(_squares, span=tiling.taps, step=1, block=tiling.stride)
    filters = _transformed(builder, of_filter, taps(weight.permute(0, 2, 3, 1))).unflatten(1, (count, -1))
    to_filters = builder.empty(*filters.shape)
    for part in _parts(tiling, len(images)):
        to_sums = _transformed(builder, of_output, _squares(gradient[part], tiling.side, tiling.side))
        to_sums = to_sums.unflatten(1, (-1, count))
        if to_weight is not None:
            squares = _transformed(builder, of_image, image_squares(images[part])).unflatten(1, (-1, filters.shape[2]))
            multiply_batch(builder, to_filters, to_sums.mT, squares, to_filters if part.start else None)
        if to_images is not None:
            totals = image_squares(to_images[part])  # neighbouring squares overlap, and are added one after another
            to_squares = _shaped(_product(builder, to_sums, filters), totals)
            builder.map_several(totals, partial(_added, _transposed(of_image)), *totals, *to_squares)
    if to_weight is not None:
        to_taps = taps(to_weight.permute(0, 2, 3, 1))
        builder.map_several(to_taps, partial(_transform, _transposed(of_filter)), *_shaped(to_filters, to_taps))


def _parts(tiling: Tiling, batch: int) -> Iterator[slice]:
    count = math.ceil(_SQUARES_AT_ONCE / (tiling.down * tiling.across))
    sizes = [size for size in range(count, 2 * count) if batch % size == 0]  # equal parts share their code
    size = sizes[0] if sizes else count
    return (slice(start, start + size) for start in range(0, batch, size))


def _squares(images: Tensor, span: int, step: int, block: int = 1) -> list[Tensor]:
    """For each place in a square of `span` blocks, a view of that block in all squares, which lie `step` apart."""
    blocks = images.unflatten(2, (-1, block)).unflatten(1, (-1, block)).transpose(2, 3)
    squares = blocks.unfold(1, span, step).unfold(2, span, step)
    return [place for row in squares.unbind(-2) for place in row.unbind(-1)]


def _planes(builder: Builder, count: int, size: int) -> Tensor:
    """Room for `count` rows of `size` elements. They begin in different sets of the cache, to be used side by side."""
    return builder.empty(count, (math.ceil(size / 16) | 1) * 16)[:, :size]


def _shaped(planes: Tensor, models: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return planes.view(len(planes), *models[0].shape).unbind()


def _transformed(builder: Builder, matrix: Matrix, places: Sequence[Tensor]) -> Tensor:
    planes = _planes(builder, len(matrix) ** 2, places[0].numel())
    builder.map_several(list(_shaped(planes, places)), partial(_transform, matrix), *places)
    return planes


def _product(builder: Builder, left: Tensor, right: Tensor) -> Tensor:
    shape = left.shape[1], right.shape[2]
    output = _planes(builder, len(left), math.prod(shape)).view(-1, *shape)
    multiply_batch(builder, output, left, right)
    return output


@cache
def _matrices(side: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    """A, G and Bᵀ. The first two evaluate polynomials at the points, and Bᵀ holds those that interpolate there."""
    points = _POINTS[: side + taps - 2]
    others = [[other for other in points if other != point] for point in points]
    of_output, of_filter = (np.vstack([np.vander(points, n, increasing=True), np.eye(n)[-1]]) for n in (side, taps))
    of_filter[:-1] /= [[np.polyval(np.poly(roots), point)] for point, roots in zip(points, others, strict=True)]
    of_image = np.array([*([*np.poly(roots)[::-1], 0] for roots in others), np.poly(points)[::-1]])
    return _as_matrix(of_output), _as_matrix(of_filter), _as_matrix(of_image)


def _as_matrix(array: np.ndarray) -> Matrix:
    return tuple(map(tuple, array.tolist()))


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


@cache
def _transform(matrix: Matrix, *square: Expression) -> list[Expression]:
    """M x Mᵀ, for a square x that is given row by row."""
    side = len(matrix[0])
    columns = [[_dot(row, square[column::side]) for column in range(side)] for row in matrix]
    return [_dot(row, mixed) for mixed in columns for row in matrix]


def _biased(matrix: Matrix, bias: Expression, *square: Expression) -> list[Expression]:
    return [value + bias for value in _transform(matrix, *square)]


def _added(matrix: Matrix, *terms: Expression) -> list[Expression]:
    totals, square = terms[: len(matrix) ** 2], terms[len(matrix) ** 2 :]
    return [total + value for total, value in zip(totals, _transform(matrix, *square), strict=True)]


def _dot(factors: Sequence[float], values: Sequence[Expression]) -> Expression:
    (factor, total), *rest = sorted((x for x in zip(factors, values, strict=True) if x[0]), key=lambda x: x[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in rest:
        total = total + value if factor == 1 else total - value if factor == -1 else value.call("fma", factor, total)
    return total
