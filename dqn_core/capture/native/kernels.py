"""A program as data: a list of kernels, which run in order. They hold no tensor, no function and no text.

A pass (`passes.py`) is a function from one such list to another.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from dqn_core.capture.native.expressions import Expression, inputs_of


class Buffer(NamedTuple):
    number: int
    nbytes: int
    is_temporary: bool
    """False for an argument, a result, or a tensor that the function refers to."""


class Strided(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Operand(NamedTuple):
    """A view of a buffer. Its offset and strides count elements, as torch's do."""

    buffer: Buffer
    offset: int
    layout: Strided


class Map(NamedTuple):
    """An elementwise kernel: for each output, a formula of the inputs' elements. All operands have one shape."""

    formulas: tuple[Expression, ...]


class Reduction(NamedTuple):
    name: Literal["sum", "max", "min", "any"]
    identity: float
    max_float32_terms: float = math.inf
    """The most terms that a lane combines in float32. Rounding errors grow with them, so more are kept in float64."""


SUM = Reduction("sum", 0.0, 512)
GRADIENT_SUM = Reduction("sum", 0.0, 65_536)
"""The sum for a gradient's norm and a filter's bias, which are long and frequent, and which torch adds in float32."""
MAX = Reduction("max", -math.inf)
MIN = Reduction("min", math.inf)
ANY = Reduction("any", 0)
"""One of the terms that are not 0, or else 0."""


class Reduce(NamedTuple):
    """`finish` of the reduction of `term`. All operands have one shape; the output has a stride of 0 along `dims`."""

    reduction: Reduction
    dims: tuple[int, ...]
    term: Expression
    finish: Expression


class Product(NamedTuple):
    """A batch of matrix products, of which a tile of `rows` by `vectors` of `lanes` elements stays in registers.

    The output is shaped (batch, *rows, columns). The inputs are the left matrices (batch, *rows, *inner), the right
    ones in panels (batch, panels, *inner, a tile's width), and any others that `finish` takes, shaped like the output.
    """

    rows: int
    vectors: int
    lanes: int
    skips_zeros: bool = False
    """Whether each row takes only its factors that are not 0. It has at most 64, side by side, and a tile has 1 row."""
    finish: Expression = inputs_of(torch.float32)[0]
    """An element of the output, from that of the product and those of the other inputs."""


Kind = Map | Reduce | Product


class IndexCheck(NamedTuple):
    """The shape and the axis that a kernel checks indices for. An output other than 0 is an index out of range."""

    shape: tuple[int, ...]
    dim: int


class Kernel(NamedTuple):
    kind: Kind
    outputs: tuple[Operand, ...]
    inputs: tuple[Operand, ...]
    check: IndexCheck | None = None
    """A failed check ends the program, so no later write to a buffer that is not temporary may move ahead of it."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.outputs + self.inputs


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """Each operand's stride along the axis."""


def loop_axes(layouts: Sequence[Strided], dims: Sequence[int], order_by: int | None = None) -> list[Axis]:
    """The fewest loops that cover `dims` of the operands, in the order of one operand's memory if that is given."""
    shape, strides = layouts[0].shape, list(zip(*(layout.strides for layout in layouts), strict=False))
    axes = [Axis(shape[dim], strides[dim]) for dim in dims if shape[dim] != 1]
    if order_by is not None:
        axes.sort(key=lambda axis: -(axis.strides[order_by] or math.inf))
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple([stride * axis.size for stride in axis.strides]):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        else:
            merged.append(axis)
    return merged or [Axis(1, (1,) * len(layouts))]
