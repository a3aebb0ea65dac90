"""The network of DQN and its variants."""

import math

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from dqn_core.config.spec import Spec
from dqn_core.envs.spaces import Spaces
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.tower import ImplicitQuantileTower, Tower


class QNetwork(PolicyNetwork):
    """For each action: its Q value, or the logits (`c51`) or quantiles (`quantile`, `iqn`) of its return."""

    atoms: Tensor | None
    """The returns that C51's logits stand for."""
    levels: Tensor | None
    """The evenly spaced quantile levels at which IQN acts, so that its policy needs no random numbers."""

    def __init__(self, spec: Spec, spaces: Spaces) -> None:
        super().__init__(spec, spaces)
        assert isinstance(spaces.action, Discrete)
        agent, samples = spec.agent, spec.agent.iqn.samples
        self.actions, self.first_action = int(spaces.action.n), int(spaces.action.start)
        self._dueling = spec.network.dueling
        self._per_action = {"c51": (agent.atoms,), "quantile": (agent.atoms,), "iqn": (samples,)}.get(agent.loss, ())
        self._rows = self.actions + self._dueling
        atoms = torch.linspace(agent.v_min, agent.v_max, agent.atoms) if agent.loss == "c51" else None
        levels = (torch.arange(samples)[None] + 0.5) / samples if agent.loss == "iqn" else None
        self.register_buffer("atoms", atoms, persistent=False)
        self.register_buffer("levels", levels, persistent=False)
        self.q = (
            Tower(self.preprocess, spec.network, self._rows * math.prod(self._per_action))
            if levels is None
            else ImplicitQuantileTower(self.preprocess, spec.network, self._rows, agent.iqn.cosines)
        )

    def forward(self, inputs: Tensors, levels: Tensor | None = None) -> Tensor:
        """Shaped (batch, actions), or (batch, actions, atoms) for a distribution. Only IQN takes `levels`."""
        if self.levels is not None:
            outputs: Tensor = self.q(inputs, self.levels if levels is None else levels)
        elif self._per_action:
            outputs = self.q(inputs).view(-1, self._rows, *self._per_action)
        else:
            outputs = self.q(inputs)
        if not self._dueling:
            return outputs
        value, advantages = outputs.split_with_sizes([1, self.actions], 1)
        return torch.add(advantages, value - advantages.mean(1, keepdim=True))

    def q_values(self, outputs: Tensor) -> Tensor:
        """The expected returns of `outputs`, which are without their axis of atoms if they had one."""
        if self.atoms is not None:
            return torch.sum(outputs.softmax(-1) * self.atoms, -1)
        return outputs.mean(-1) if self._per_action else outputs

    def act(self, inputs: Tensors) -> Tensor:
        best = self.q_values(self(inputs)).argmax(1)
        return best + self.first_action if self.first_action else best

    def value(self, inputs: Tensors) -> Tensor:
        return self.q_values(self(inputs)).amax(1)
