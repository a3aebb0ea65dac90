"""A list of kernel calls on tensors. The tensors only stand for places in memory: their values are not used."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dqn_core.capture.native import loops
from dqn_core.capture.native.functions import maximum, minimum
from dqn_core.capture.native.ir import TYPES, Vector
from dqn_core.capture.native.loops import Formula, Reduction

SUM = Reduction(0.0, Vector.__add__, 512)
GRADIENT_SUM = Reduction(0.0, Vector.__add__, 65_536)
"""For two long sums of every update, which torch also adds in float32: a gradient's norm, and a filter's bias."""
MAX = Reduction(-math.inf, maximum)
MIN = Reduction(math.inf, minimum)
_ANY_BUT_ZERO = Reduction(0, lambda left, right: left.differs(0).choose(left, right))


class Unsupported(Exception):
    """There is no kernel for an operation, or for its arguments."""


class Call(NamedTuple):
    kernel: str
    tensors: list[Tensor]
    outputs: int
    """How many of the first tensors the kernel writes."""
    fail: Callable[[int], object] | None = None
    """Set for a check. If the kernel's one output is not 0, the program ends, and this raises the error for it."""


def memory_of(tensor: Tensor) -> int:
    """The same for all views of a tensor, as long as one of them lives."""
    return int(tensor.untyped_storage()._cdata)


def _same(value: Vector) -> Vector:
    return value


class Builder:
    def __init__(self, wide: bool) -> None:
        self.wide = wide
        """Whether the processor has AVX-512's registers."""
        self.calls: list[Call] = []
        self.temporaries: dict[int, Tensor] = {}
        """By their memory."""

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.temporary(torch.empty(shape, dtype=dtype))

    def temporary(self, tensor: Tensor) -> Tensor:
        self.temporaries[memory_of(tensor)] = tensor
        return tensor

    def call(self, kernel: str, tensors: Sequence[Tensor], outputs: int = 1) -> None:
        self.calls.append(Call(kernel, [tensor.detach() for tensor in tensors], outputs))

    def map(self, output: Tensor, formula: Formula, *inputs: Tensor) -> Tensor:
        """`inputs` are broadcast to the output's shape."""
        self.map_several([output], lambda *values: [formula(*values)], *inputs)
        return output

    def map_several(self, outputs: list[Tensor], formula: Callable[..., Sequence[Vector]], *inputs: Tensor) -> None:
        tensors = _checked([*outputs, *(tensor.expand(outputs[0].shape) for tensor in inputs)])
        self.call(loops.elementwise(formula, tensors, len(outputs)), tensors, len(outputs))

    def copy(self, output: Tensor, source: Tensor) -> Tensor:
        tensors = _checked([output, source.expand(output.shape)])
        self.call(loops.copy((output.dtype, source.dtype), *loops.axes_of(tensors, order_by=0)), tensors)
        return output

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else self.copy(self.empty(*tensor.shape, dtype=tensor.dtype), tensor)

    def fill(self, output: Tensor, value: float) -> Tensor:
        return self.copy(output, torch.tensor(value, dtype=output.dtype))

    def reduce(
        self,
        reduction: Reduction,
        dims: Sequence[int] | None,
        *inputs: Tensor,
        formula: Formula = _same,
        finish: Formula = _same,
        output: Tensor | None = None,
    ) -> Tensor:
        """`finish` of the reduction of `formula`. No `dims` are all, and the result has them with a size of 1."""
        inputs = torch.broadcast_tensors(*inputs) if len(inputs) > 1 else inputs
        shape = inputs[0].shape
        dims = [dim % len(shape) for dim in dims] if dims and shape else range(len(shape))
        kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
        if output is None:
            require_float32(inputs[0])
        output = self.empty(*kept) if output is None else output.view(kept)
        if output.dtype != torch.float32 and not math.isfinite(reduction.first):
            raise Unsupported(f"the extremes of {output.dtype}")
        tensors = _checked([output.expand(shape), *inputs])
        self.call(loops.reduce(reduction, formula, finish, tensors, dims), tensors)
        return output

    def check(self, fail: Callable[[int], object], fault: Formula, tensor: Tensor) -> None:
        """End the program here unless `fault` is 0 for every element. `fail` is then called with one that is not."""
        self.reduce(_ANY_BUT_ZERO, None, tensor, formula=fault, output=torch.zeros((), dtype=torch.int64))
        self.calls[-1] = self.calls[-1]._replace(fail=fail)


def require_float32(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != torch.float32 or not tensor.numel():
            raise Unsupported(f"this operation on {tensor.dtype}, shaped {tuple(tensor.shape)}")


def _checked(tensors: list[Tensor]) -> list[Tensor]:
    for tensor in tensors:
        if tensor.dtype not in TYPES or not tensor.numel():
            raise Unsupported(f"a tensor of {tensor.dtype}, shaped {tuple(tensor.shape)}")
    return tensors
