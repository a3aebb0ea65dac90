"""Layers that compute in their input's dtype, so one set of fp32 weights serves both precisions."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqn_core.networks.linear import linear
from dqn_core.spec.network import NetworkSpec


def build_activation(spec: NetworkSpec, *, in_place: bool = True) -> nn.Module:
    if spec.activation == "relu":
        return nn.ReLU(inplace=in_place)
    return {"tanh": nn.Tanh(), "elu": nn.ELU(), "silu": nn.SiLU()}[spec.activation]


class Conv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        assert self.bias is not None
        return F.conv2d(input, self.weight.to(input.dtype), self.bias.to(input.dtype), self.stride, self.padding)


class Dense(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == self.weight.dtype:
            return linear(input, self.weight, self.bias)
        return F.linear(input, self.weight.to(input.dtype), self.bias.to(input.dtype))


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.float()).to(input.dtype)


class NoisyDense(Dense):
    """Factorised Gaussian noise on the weights (Fortunato et al. 2018). It is zero until `draw_noise`."""

    noise: Tensor

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / math.sqrt(inputs)))
        self.register_buffer("noise", torch.zeros(inputs + outputs), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        dtype = input.dtype
        before, after = self.noise.to(dtype).split([self.in_features, self.out_features])
        # Scaling the input and the output is the same as building the noisy matrix, and far cheaper.
        noisy = linear(input * before, self.weight_sigma.to(dtype), self.bias_sigma.to(dtype))
        mean = linear(input, self.weight.to(dtype), self.bias.to(dtype))
        return torch.addcmul(mean, noisy, after)


def draw_noise(network: nn.Module, seed: int) -> None:
    """Give every noisy layer new noise. It is drawn on the CPU, so it is the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    for layer in network.modules():
        if isinstance(layer, NoisyDense):
            normal = torch.randn(layer.noise.shape, generator=generator)
            # On MPS, a copy that does not block reads its source after that has been freed.
            layer.noise.copy_(normal.sign() * normal.abs().sqrt(), non_blocking=layer.noise.is_cuda)
