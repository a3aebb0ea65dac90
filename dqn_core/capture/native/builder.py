"""Describing kernels by means of tensors. The tensors only stand for places in memory: their values are not used."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dqn_core.capture.native.expressions import DTYPES, Expression, Formula, inputs_of
from dqn_core.capture.native.kernels import Buffer, IndexCheck, Kernel, Kind, Map, Operand, Reduce, Reduction, Strided


class Unsupported(Exception):
    """There is no kernel for an operation, or for its arguments."""


def memory_of(tensor: Tensor) -> int:
    """A number that all views of a tensor share, as long as one of them lives."""
    return int(tensor.untyped_storage()._cdata)


class Builder:
    """Collects a program's kernels. A method that adds a kernel with one output returns that output."""

    def __init__(self, wide: bool) -> None:
        self.wide = wide
        """Whether the processor has AVX-512's registers."""
        self.temporaries: dict[int, Tensor] = {}
        """The tensors that the program makes, by their `memory_of`."""
        self.rectified: set[int] = set()
        """The `memory_of` each result of a ReLU or of its gradient. About half of their elements are 0, or more."""
        self._steps: list[tuple[Kind, list[Tensor], int, IndexCheck | None]] = []

    def describe(self, passed: Sequence[Tensor]) -> tuple[list[Kernel], list[Tensor]]:
        """Return the kernels, and a tensor for each buffer that is not temporary, in the order of their numbers.

        `passed` are the arguments and the results, whose buffers come first.
        """
        used = {memory_of(tensor): tensor for _, tensors, *_ in self._steps for tensor in tensors}
        lasting = {memory_of(tensor): tensor for tensor in passed}
        lasting |= {memory: tensor for memory, tensor in used.items() if memory not in self.temporaries}
        buffers = {
            memory: Buffer(number, tensor.untyped_storage().nbytes(), memory not in lasting)
            for number, (memory, tensor) in enumerate((lasting | used).items())
        }
        kernels = []
        for kind, tensors, outputs, check in self._steps:
            operands = tuple(
                Operand(buffers[memory_of(x)], int(x.storage_offset()), Strided(x.dtype, tuple(x.shape), x.stride()))
                for x in tensors
            )
            kernels.append(Kernel(kind, operands[:outputs], operands[outputs:], check))
        return kernels, list(lasting.values())

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.temporary(torch.empty(shape, dtype=dtype))

    def temporary(self, tensor: Tensor) -> Tensor:
        self.temporaries[memory_of(tensor)] = tensor
        return tensor

    def add(self, kind: Kind, tensors: Sequence[Tensor], outputs: int = 1, check: IndexCheck | None = None) -> None:
        """Add a kernel that writes the first `outputs` of the tensors, and reads the rest."""
        for tensor in tensors:
            if tensor.dtype not in DTYPES or not tensor.numel():
                raise Unsupported(f"a tensor of {tensor.dtype}, shaped {tuple(tensor.shape)}")
        self._steps.append((kind, [tensor.detach() for tensor in tensors], outputs, check))

    def map(self, output: Tensor, formula: Formula, *inputs: Tensor) -> Tensor:
        """Compute each element of `output` from the `inputs`, which are broadcast to its shape."""
        self.map_several([output], lambda *values: [formula(*values)], *inputs)
        return output

    def map_several(self, outputs: list[Tensor], formula: Callable[..., Sequence[Expression]], *inputs: Tensor) -> None:
        values = formula(*inputs_of(*(tensor.dtype for tensor in inputs)))
        kind = Map(tuple(value.to(output.dtype) for value, output in zip(values, outputs, strict=True)))
        self.add(kind, [*outputs, *(tensor.expand(outputs[0].shape) for tensor in inputs)], len(outputs))

    def copy(self, output: Tensor, source: Tensor) -> Tensor:
        return self.map(output, lambda x: x, source)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else self.copy(self.empty(*tensor.shape, dtype=tensor.dtype), tensor)

    def fill(self, output: Tensor, value: float) -> Tensor:
        return self.copy(output, torch.tensor(value, dtype=output.dtype))

    def reduce(
        self,
        reduction: Reduction,
        dims: Sequence[int] | None,
        *inputs: Tensor,
        formula: Formula = lambda x: x,
        finish: Formula = lambda x: x,
        output: Tensor | None = None,
        check: IndexCheck | None = None,
    ) -> Tensor:
        """Compute `finish` of the reduction of `formula` over `dims`, or over all. They stay, with a size of 1."""
        inputs = torch.broadcast_tensors(*inputs) if len(inputs) > 1 else inputs
        shape = inputs[0].shape
        dims = [dim % len(shape) for dim in dims] if dims and shape else range(len(shape))
        kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
        if output is None:
            require_float32(inputs[0])
        output = self.empty(*kept) if output is None else output.view(kept)
        if output.dtype != torch.float32 and not math.isfinite(reduction.identity):
            raise Unsupported(f"the extremes of {output.dtype}")
        term = formula(*inputs_of(*(tensor.dtype for tensor in inputs))).to(output.dtype)
        kind = Reduce(reduction, tuple(dims), term, finish(*inputs_of(output.dtype)).to(output.dtype))
        self.add(kind, [output.expand(shape), *inputs], check=check)
        return output


def require_float32(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != torch.float32 or not tensor.numel():
            raise Unsupported(f"this operation on {tensor.dtype}, shaped {tuple(tensor.shape)}")
