"""What every algorithm's network offers, so that it can be saved, evaluated and exported."""

import copy
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor, nn

from dqn_core.envs.spaces import Spaces
from dqn_core.networks.pid import PidLayer
from dqn_core.networks.preprocess import Preprocess, Tensors
from dqn_core.networks.tower import Tower
from dqn_core.spec.model import Spec


class PolicyNetwork(nn.Module, ABC):
    """Everything that an algorithm learns. Its methods take a batch of inputs, as `self.preprocess` returns them."""

    only_towers = False
    """A class sets this if all its layers are in towers and its `act` can be captured. It is not inherited."""

    def __init__(self, spec: Spec, spaces: Spaces) -> None:
        super().__init__()
        terms = len(spec.env.plant.pid_terms) if spec.env.plant else 0
        self.preprocess = Preprocess(spaces, spec.network, spec.env.stack, spec.agent.return_scale, terms)
        self.pid = PidLayer(spec) if terms else None
        """The loops of the spec's `controller`, through which the network's output must pass."""
        self.is_plain = bool(vars(type(self)).get("only_towers")) and not spec.network.module
        """Whether the network can compute in bf16, and act as a captured program."""
        self.memory_size = 0
        """The numbers that the `Actor` keeps between steps for `network.recurrent`."""

    @abstractmethod
    def act(self, inputs: Tensors) -> Tensor:
        """The greedy actions, as the simulator takes them."""

    @abstractmethod
    def value(self, inputs: Tensors) -> Tensor:
        """The return that the network expects from its greedy actions, shaped (batch,)."""

    def acting_towers(self) -> list[Tower]:
        """The towers that `act` uses, whose recurrent states are therefore kept between steps."""
        return [module for module in self.modules() if isinstance(module, Tower)]

    def lay_out_memory(self) -> int:
        """Give each acting tower's GRU its place in the `Actor`'s memory, and return the size of their states."""
        assert self.preprocess.previous_action
        size = 0
        for tower in self.acting_towers():
            if tower.gru:
                tower.state_columns = slice(size, size := size + tower.gru.hidden_size)
        self.memory_size = self.preprocess.previous_action.columns + size
        return size

    def recurrent_states(self, inputs: Tensors) -> Tensor:
        """The states of the acting towers' GRUs after these inputs, side by side."""
        towers = [tower for tower in self.acting_towers() if tower.gru]
        return torch.cat([tower.next_state(inputs, tower.encoder(inputs)) for tower in towers], 1)

    def frozen_copy(self, dtype: torch.dtype = torch.float32) -> Self:
        """A copy for inference. Weights that compute in `dtype` are stored in it, to save a cast per call."""
        twin = copy.deepcopy(self).requires_grad_(False).eval()
        for module in twin.modules():
            if isinstance(module, Tower):
                module.store_in(dtype)
        return twin
