"""The first part of every network: from preprocessed observations to one row of features each."""

import math

import torch
from torch import Tensor, nn

from dqn_core.errors import InputError
from dqn_core.networks.impala import build_impala
from dqn_core.networks.layers import Conv, build_activation
from dqn_core.networks.preprocess import Preprocess, Tensors, conv_layers, conv_output_side
from dqn_core.own_code.references import resolve
from dqn_core.spec.network import NetworkSpec
from dqn_core.spec.reading.merging import with_tuples


def _build_convs(channels: int, spec: NetworkSpec) -> nn.Sequential:
    stack = nn.Sequential()
    for layer in conv_layers(spec):
        stack.append(Conv(channels, layer.channels, layer.kernel, layer.stride, layer.padding))
        stack.append(build_activation(spec))
        channels = layer.channels
    return stack


class Encoder(nn.Module):
    """Convolutions on each image, and every other part flattened beside them."""

    def __init__(self, inputs: Preprocess, spec: NetworkSpec) -> None:
        super().__init__()
        self._images, self._parts = inputs.images, inputs.parts
        self._others = [name for name in inputs.shapes if name not in inputs.images]
        self.width = sum(math.prod(inputs.shapes[name]) for name in self._others)
        self.convs = nn.ModuleList()
        layers = conv_layers(spec)
        for name in self._images:
            channels, *sides = inputs.shapes[name]
            stack = build_impala(channels, spec) if spec.conv == "impala" else _build_convs(channels, spec)
            self.convs.append(stack.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
            pool = spec.impala.pool if spec.conv == "impala" else None
            if pool and pool > max(conv_output_side(side, layers) for side in sides):
                raise InputError(f"network.impala.pool is {pool}, but the last stage's output is smaller than that.")
            self.width += layers[-1].channels * math.prod(pool or conv_output_side(side, layers) for side in sides)

    def forward(self, inputs: Tensors) -> Tensor:
        # Flattening channels last is free, because that is how the activations lie in memory.
        rows = [
            convs(self._scaled(name, inputs[name])).permute(0, 2, 3, 1).flatten(1)
            for name, convs in zip(self._images, self.convs, strict=True)
        ]
        rows += [inputs[name].flatten(1) for name in self._others]
        return torch.cat(rows, 1) if len(rows) > 1 else rows[0]

    def _scaled(self, name: str, images: Tensor) -> Tensor:
        """Scale images that arrive as bytes, as those of an algorithm with `raw_pixels` do."""
        return self._parts[name].forward(images, torch.float32) if images.dtype == torch.uint8 else images


class UserEncoder(nn.Module):
    """The user's own module. It gets one shape and tensor, or a dict of each if there are several parts."""

    def __init__(self, inputs: Preprocess, reference: str, spec: NetworkSpec) -> None:
        super().__init__()
        build = resolve(reference, "network.module", nn.Module)
        self._shapes = shapes = inputs.shapes
        try:
            self.module = build(
                next(iter(shapes.values())) if len(shapes) == 1 else dict(shapes), **with_tuples(spec.kwargs)
            )
            with torch.no_grad():
                features = self.eval()({name: torch.zeros(2, *shape) for name, shape in shapes.items()})
            self.train()
        except Exception as error:
            raise InputError(
                f"network.module: '{reference}' failed on inputs shaped {shapes}: {type(error).__name__}: {error}"
            ) from error
        self.width = features.shape[1]

    def forward(self, inputs: Tensors) -> Tensor:
        # Users' code calls `view`, which channels-last tensors refuse.
        plain = {name: inputs[name].contiguous() for name in self._shapes}
        first = next(iter(plain.values()))
        argument = first if len(plain) == 1 else plain
        if first.dtype == torch.float32:
            features: Tensor = self.module(argument)
        else:
            with torch.autocast(first.device.type, first.dtype):
                features = self.module(argument)
        return features.reshape(first.shape[0], -1).to(first.dtype)


def build_encoder(inputs: Preprocess, spec: NetworkSpec) -> Encoder | UserEncoder:
    return UserEncoder(inputs, spec.module, spec) if spec.module else Encoder(inputs, spec)
