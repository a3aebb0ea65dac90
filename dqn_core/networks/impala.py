"""The residual encoder of IMPALA (Espeholt et al. 2018), with the adaptive pooling of BTR (Clark et al. 2025)."""

import math

import torch
from torch import Tensor, nn

from dqn_core.networks.layers import Conv, build_activation
from dqn_core.spec.network import NetworkSpec


class Residual(nn.Module):
    def __init__(self, channels: int, spec: NetworkSpec) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            build_activation(spec, in_place=False),  # the sum needs the input as it was
            Conv(channels, channels, 3, padding=1),
            build_activation(spec),
            Conv(channels, channels, 3, padding=1),
        )

    def forward(self, images: Tensor) -> Tensor:
        change: Tensor = self.branch(images)
        return images + change


class AdaptiveMaxPool(nn.Module):
    """`nn.AdaptiveMaxPool2d`, one axis at a time. On CUDA, torch's own sums gradients in no fixed order."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self._side = side

    def forward(self, images: Tensor) -> Tensor:
        for axis in (2, 3):
            size, side = images.shape[axis], self._side
            windows = ((index * size // side, math.ceil((index + 1) * size / side)) for index in range(side))
            images = torch.stack([images.narrow(axis, start, end - start).amax(axis) for start, end in windows], axis)
        return images


def build_impala(channels: int, spec: NetworkSpec) -> nn.Sequential:
    stack = nn.Sequential()
    for width in spec.impala.channels:
        stack.append(Conv(channels, width, 3, padding=1)).append(nn.MaxPool2d(3, stride=2, padding=1))
        stack.append(Residual(width, spec)).append(Residual(width, spec))
        channels = width
    stack.append(build_activation(spec))
    return stack.append(AdaptiveMaxPool(spec.impala.pool)) if spec.impala.pool else stack
