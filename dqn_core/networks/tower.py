"""An encoder, dense layers and a head, as the spec's `network` section describes them."""

import math

import torch
from torch import Tensor, nn

from dqn_core.errors import InputError
from dqn_core.networks.encoders import build_encoder
from dqn_core.networks.layers import Conv, Dense, LayerNorm, NoisyDense, build_activation
from dqn_core.networks.memory import GRU, HISTORY, PREVIOUS_ACTION, SELECTION, STATES
from dqn_core.networks.preprocess import Preprocess, Tensors
from dqn_core.spec.network import NetworkSpec


class Tower(nn.Module):
    """From observations, and `extra` further inputs such as a critic's actions, to `outputs` numbers in fp32.

    With `network.recurrent` it has a GRU of its own, whose state the dense layers see beside the encoder's features.
    """

    def __init__(self, preprocess: Preprocess, spec: NetworkSpec, outputs: int, extra: int = 0) -> None:
        super().__init__()
        self.encoder = build_encoder(preprocess, spec)
        self.width, self.gru = self.encoder.width, None
        self.state_columns: slice | None = None
        """Where the GRU's state lies among those that the `Actor` keeps, if it is one of them."""
        if spec.recurrent and preprocess.previous_action:
            self.gru = GRU(self.width + preprocess.previous_action.width, spec.recurrent.size)
            self.width += spec.recurrent.size
        self.hidden = nn.Sequential()
        width = self.width + extra
        for size in spec.hidden:
            self.hidden.append(_dense(width, size, spec))
            if spec.layer_norm:
                self.hidden.append(LayerNorm(size))
            self.hidden.append(build_activation(spec))
            width = size
        self.head = _dense(width, outputs, spec)

    def forward(self, inputs: Tensors, extra: Tensor | None = None) -> Tensor:
        features = self.dense_inputs(inputs)
        if extra is not None:
            features = torch.cat([features, extra.to(features.dtype)], 1)
        # bf16 keeps under three digits, and the gaps between actions' values are often smaller.
        outputs: Tensor = self.head(self.hidden(features).float())
        return outputs

    def dense_inputs(self, inputs: Tensors) -> Tensor:
        """What the dense layers take, shaped (batch, `width`)."""
        features: Tensor = self.encoder(inputs)
        if self.gru is None:
            return features
        if SELECTION not in inputs:
            return torch.cat([features, self.next_state(inputs, features).to(features.dtype)], 1)
        history = {key.removeprefix(HISTORY): inputs[key].flatten(0, 1) for key in inputs if key.startswith(HISTORY)}
        steps = torch.cat([self.encoder(history).float(), history[PREVIOUS_ACTION]], 1)
        return torch.cat([features, self.gru.unroll(steps, inputs[SELECTION]).to(features.dtype)], 1)

    def next_state(self, inputs: Tensors, features: Tensor) -> Tensor:
        """The GRU's state after one observation, which counts as an episode's first unless the `Actor` gave it."""
        assert self.gru
        if STATES in inputs and self.state_columns:
            previous, state = inputs[PREVIOUS_ACTION], inputs[STATES][:, self.state_columns]
        elif torch.is_grad_enabled() and self.gru.weight_hh.requires_grad:
            raise ValueError("with network.recurrent, a tower needs all of a batch's inputs, which hold their history")
        else:
            widths = (self.gru.input_size - self.encoder.width, self.gru.hidden_size)
            previous, state = (features.new_zeros(features.shape[0], width, dtype=torch.float32) for width in widths)
        new_state: Tensor = self.gru(torch.cat([features.float(), previous], 1), state)
        return new_state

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
        self.embedding = Dense(cosines, self.tower.width if has_encoder else spec.hidden[0])
        self.register_buffer("frequencies", math.pi * torch.arange(cosines), persistent=False)

    def forward(self, inputs: Tensors, levels: Tensor) -> Tensor:
        """The quantiles, shaped (batch, outputs, samples), at `levels`, shaped (batch or 1, samples)."""
        layers, features = list(self.tower.hidden), self.tower.dense_inputs(inputs)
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
