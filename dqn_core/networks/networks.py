"""Q-networks, actors and critics: an encoder, dense layers, and a head that stays in fp32."""

import copy
from abc import ABC, abstractmethod
from typing import Self

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from dqn_core.algorithms.objectives import build_objective
from dqn_core.config.agent import NetworkSpec
from dqn_core.config.spec import Spec
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.networks.encoders import build_activation, build_encoder
from dqn_core.networks.layers import Conv, Dense, LayerNorm, NoisyDense
from dqn_core.networks.preprocess import Preprocess, Tensors
from dqn_core.seeds import derive_seed


class Tower(nn.Module):
    """Observations, and `extra` further inputs, to `outputs` numbers."""

    def __init__(self, inputs: Preprocess, spec: NetworkSpec, outputs: int, extra: int = 0) -> None:
        super().__init__()
        self.encoder = build_encoder(inputs, spec)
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


def _dense(inputs: int, outputs: int, spec: NetworkSpec) -> Dense:
    return NoisyDense(inputs, outputs, spec.noisy) if spec.noisy else Dense(inputs, outputs)


class Network(nn.Module, ABC):
    """Everything that an agent learns. Its methods take what `self.preprocess` returns."""

    def __init__(self, spec: Spec, spaces: Spaces) -> None:
        super().__init__()
        self.preprocess = Preprocess(spaces, spec.network, spec.env.stack)
        self.objective = build_objective(spec.agent)

    @abstractmethod
    def act(self, inputs: Tensors) -> Tensor:
        """The greedy actions, as the simulator takes them."""

    @abstractmethod
    def value(self, inputs: Tensors) -> Tensor:
        """The return that the network expects from its greedy actions."""

    def frozen_copy(self, dtype: torch.dtype = torch.float32) -> Self:
        """A copy for inference. Weights that compute in `dtype` are stored in it, to save a cast per call."""
        twin = copy.deepcopy(self).requires_grad_(False).eval()
        for tower in twin.modules():
            if isinstance(tower, Tower):
                for layer in tower.modules():
                    if isinstance(layer, Conv | Dense) and layer is not tower.head:
                        layer.to(dtype)
        return twin


class QNetwork(Network):
    def __init__(self, spec: Spec, spaces: Spaces, actions: "Discrete[np.int64]") -> None:
        super().__init__(spec, spaces)
        self.first_action = int(actions.start)
        self._dueling = spec.network.dueling
        self._shape = (int(actions.n) + self._dueling, self.objective.size)
        self.q = Tower(self.preprocess, spec.network, self._shape[0] * self._shape[1])

    def forward(self, inputs: Tensors) -> Tensor:
        """Shaped (batch, actions, objective.size)."""
        return self.by_action(self.q(inputs))

    def by_action(self, head: Tensor) -> Tensor:
        outputs = head.view(-1, *self._shape)
        if self._dueling:
            value, advantages = outputs.split_with_sizes([1, self._shape[0] - 1], 1)
            outputs = advantages + (value - advantages.mean(1, keepdim=True))
        return outputs

    def act(self, inputs: Tensors) -> Tensor:
        return self.best_actions(self(inputs))

    def best_actions(self, outputs: Tensor) -> Tensor:
        best = self.objective.values(outputs).argmax(1)
        return best + self.first_action if self.first_action else best

    def value(self, inputs: Tensors) -> Tensor:
        return self.objective.values(self(inputs)).amax(1)


class ActorCritic(Network):
    """Inside, each action is a flat vector in −1..1, whatever its bounds."""

    centre: Tensor
    radius: Tensor

    def __init__(self, spec: Spec, spaces: Spaces, actions: Box) -> None:
        super().__init__(spec, spaces)
        low, high = (torch.tensor(bound, dtype=torch.float64) for bound in (actions.low, actions.high))
        self.register_buffer("centre", ((high + low) / 2).float(), persistent=False)
        self.register_buffer("radius", ((high - low) / 2).float(), persistent=False)
        self.actor = Tower(self.preprocess, spec.network, low.numel())
        self.critics = nn.ModuleList(
            Tower(self.preprocess, spec.network, 1, low.numel()) for _ in range(2 if spec.agent.kind == "td3" else 1)
        )

    def unit_actions(self, inputs: Tensors) -> Tensor:
        return torch.tanh(self.actor(inputs))

    def to_unit(self, actions: Tensor) -> Tensor:
        unit = torch.where(self.radius > 0, (actions - self.centre) / self.radius, 0.0)
        return unit.reshape(len(actions), -1)

    def act(self, inputs: Tensors) -> Tensor:
        return self.centre + self.radius * self.unit_actions(inputs).view(-1, *self.centre.shape)

    def value(self, inputs: Tensors) -> Tensor:
        return self.objective.values(self.critics[0](inputs, self.unit_actions(inputs)))


def build_network(spec: Spec, spaces: Spaces) -> Network:
    """A new network on the CPU. Its weights depend on `spec.seed` alone."""
    actions, kind = spaces.action, spec.agent.kind
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(spec.seed, "weights"))
        network: Network
        if kind == "dqn" and isinstance(actions, Discrete):
            network = QNetwork(spec, spaces, actions)
        elif kind != "dqn" and isinstance(actions, Box):
            network = ActorCritic(spec, spaces, actions)
        else:
            fitting = "ddpg or td3, as in the preset pendulum-td3" if kind == "dqn" else "dqn, as in cartpole"
            raise InputError(f"agent.kind '{kind}' cannot take the actions {actions}. Use {fitting}.")
        if spec.network.init == "normal":
            for layer in network.modules():
                if isinstance(layer, Conv | Dense) and layer.bias is not None:
                    nn.init.normal_(layer.weight, std=0.01)
                    nn.init.constant_(layer.bias, 0.1)
    return network
