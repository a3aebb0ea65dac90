"""An encoder, dense layers and a head, as the spec's `network` section describes them."""

import math

import torch
from torch import Tensor, nn

from dqn_core.errors import InputError
from dqn_core.networks.encoders import build_encoder
from dqn_core.networks.layers import Conv, Dense, LayerNorm, NoisyDense, build_activation
from dqn_core.networks.preprocess import Preprocess, Tensors
from dqn_core.spec.network import NetworkSpec


class Tower(nn.Module):
    """From observations, and `extra` further inputs such as a critic's actions, to `outputs` numbers in fp32."""

    def __init__(self, preprocess: Preprocess, spec: NetworkSpec, outputs: int, extra: int = 0) -> None:
        super().__init__()
        self.encoder = build_encoder(preprocess, spec)
        self.hidden = nn.Sequential()
        width = self.encoder.width + extra
        for size in spec.hidden:
            self.hidden.append(_dense(width, size, spec))
            if spec.layer_norm:
                self.hidden.append(LayerNorm(size))
            self.hidden.append(build_activation(spec))
            width = size
        self.head = _dense(width, outputs, spec)

    def forward(self, inputs: Tensors, extra: Tensor | None = None) -> Tensor:
        features = self.encoder(inputs)
        if extra is not None:
            features = torch.cat([features, extra.to(features.dtype)], 1)
        # bf16 keeps under three digits, and the gaps between actions' values are often smaller.
        outputs: Tensor = self.head(self.hidden(features).float())
        return outputs

    def store_in(self, dtype: torch.dtype) -> None:
        """Cast the weights that compute in their input's dtype."""
        for layer in self.modules():
            if isinstance(layer, Conv | Dense) and layer is not self.head:
                layer.to(dtype)


class ImplicitQuantileTower(nn.Module):
    """A tower whose features are multiplied by an embedding of a quantile level (IQN; Dabney et al. 2018).

    The features are those of the encoder. Vectors have no encoder, so theirs are those of the first dense layer.
    """

    frequencies: Tensor

    def __init__(self, preprocess: Preprocess, spec: NetworkSpec, outputs: int, cosines: int) -> None:
        super().__init__()
        has_encoder = bool(preprocess.images or spec.module)
        if not has_encoder and not spec.hidden:
            raise InputError("agent.loss 'iqn' needs features to scale: give network.hidden at least one layer.")
        self.tower = Tower(preprocess, spec, outputs)
        self._layers_before = 0 if has_encoder else len(self.tower.hidden) // len(spec.hidden)
        self.embedding = Dense(cosines, self.tower.encoder.width if has_encoder else spec.hidden[0])
        self.register_buffer("frequencies", math.pi * torch.arange(cosines), persistent=False)

    def forward(self, inputs: Tensors, levels: Tensor) -> Tensor:
        """The quantiles, shaped (batch, outputs, samples), at `levels`, shaped (batch or 1, samples)."""
        layers, features = list(self.tower.hidden), self.tower.encoder(inputs)
        for layer in layers[: self._layers_before]:
            features = layer(features)
        cosines = torch.cos(levels.reshape(-1, 1) * self.frequencies).to(features.dtype)
        embedded = self.embedding(cosines).relu().unflatten(0, levels.shape)  # (batch or 1, samples, width)
        features = (features[:, None] * embedded).flatten(0, 1)
        for layer in layers[self._layers_before :]:
            features = layer(features)
        outputs: Tensor = self.tower.head(features.float())
        return outputs.view(-1, levels.shape[1], outputs.shape[1]).transpose(1, 2)


def _dense(inputs: int, outputs: int, spec: NetworkSpec) -> Dense:
    return NoisyDense(inputs, outputs, spec.noisy) if spec.noisy else Dense(inputs, outputs)
