"""A dense layer by the fastest of torch's CPU kernels. Each route gives what `F.linear` gives, up to rounding."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_SMALLEST_PRODUCT = 2_000_000  # multiplications; below it, oneDNN's set-up costs more than it saves
_LARGE_WEIGHT = 200_000  # elements
HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD's processors and so runs at half speed.
MKL_IS_SLOW = (
    HAS_ONEDNN
    and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def _is_eager_fp32_on_cpu(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_cpu and not torch.compiler.is_compiling()


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return MKL_IS_SLOW and _is_eager_fp32_on_cpu(left) and len(left) * right.numel() >= _SMALLEST_PRODUCT


def _is_large(inputs: Tensor, weight: Tensor) -> bool:
    return weight.numel() >= _LARGE_WEIGHT and _is_eager_fp32_on_cpu(inputs) and len(inputs) >= 16


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right`, outside autograd."""
    if _suits_onednn(left, right):
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")
        return outputs
    return left.mm(right)


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        if _is_large(inputs, weight):
            # The libraries repack the right-hand matrix at every call, so the smaller one goes there.
            return _product(weight, inputs.t()).t().contiguous().add_(bias)
        return _product(inputs, weight.t()).add_(bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        inputs, weight = context.saved_tensors
        to_inputs = _product(gradient, weight) if context.needs_input_grad[0] else None
        return to_inputs, _product(gradient.t(), inputs), gradient.sum(0)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `F.linear`, through oneDNN or with a large weight on the left where that is faster."""
    if not (_suits_onednn(inputs, weight) or _is_large(inputs, weight)):
        return F.linear(inputs, weight, bias)
    outputs: Tensor = _Affine.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
    return outputs
