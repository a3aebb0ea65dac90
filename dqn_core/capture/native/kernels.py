"""A program as data: a list of kernels, which run in order. They hold no tensor, no function and no text.

A pass, such as `without_unused`, is a function from one such list to another.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from dqn_core.capture.native.expressions import Expression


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
    """A matrix product, of which a tile of `rows` by `vectors` of `lanes` elements stays in registers.

    The output is shaped (*rows, columns). The inputs are the left matrix (*rows, *inner), the right one in contiguous
    panels (panels, *inner, a tile's width), and perhaps an addend that is shaped like the output.
    """

    rows: int
    vectors: int
    lanes: int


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


def without_unused(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Leave out the kernels that write only to temporaries that nothing reads."""
    read: set[Buffer] = set()
    needed = []
    for kernel in reversed(kernels):
        if any(output.buffer in read or not output.buffer.is_temporary for output in kernel.outputs):
            read.update(operand.buffer for operand in kernel.inputs)
            needed.append(kernel)
    return needed[::-1]
