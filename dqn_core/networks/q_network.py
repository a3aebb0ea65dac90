"""The network of DQN and its variants."""

import math

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from dqn_core.envs.actions import combinations
from dqn_core.envs.masks import flags_of
from dqn_core.envs.spaces import MASK, MAX_COMBINATIONS, Spaces, action_elements, one_line
from dqn_core.errors import InputError
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.tower import ImplicitQuantileTower, Tower
from dqn_core.spec.model import Spec

_FORBIDDEN = -1e37  # −∞ would turn into NaN where a probability of 0 multiplies it


class QNetwork(PolicyNetwork):
    """Predicts for each action its Q value, or the logits (`c51`) or quantiles (`quantile`, `iqn`) of its return."""

    only_towers = True
    atoms: Tensor | None
    """The returns that C51's logits stand for."""
    levels: Tensor | None
    """The evenly spaced quantile levels at which IQN acts, so that its policy needs no random numbers."""
    choices: Tensor | None
    """The action that each output stands for, unless the outputs simply count through a Discrete space."""
    flags: Tensor | None
    """The flags of the mask that each choice needs, shaped (choices, elements)."""
    unlogged: Tensor | None
    """For each output, whether the data of a wholly offline run lacks its action."""
    _origin: Tensor
    _strides: Tensor | None

    def __init__(self, spec: Spec, spaces: Spaces) -> None:
        super().__init__(spec, spaces)
        if not isinstance(spaces.action, Discrete) and spaces.outputs > MAX_COMBINATIONS:
            raise InputError(
                f"The actions {one_line(spaces.action)} have over {MAX_COMBINATIONS:,} combinations, the limit, since "
                "each is an output of the Q-network. Set agent.kind to ppo, which chooses each element on its own."
            )
        agent, samples = spec.agent, spec.agent.iqn.samples
        first, counts = action_elements(spaces.action)
        choices = None
        strides, unlogged = [math.prod(counts[index + 1 :]) for index in range(len(counts))], None
        if spaces.logged_outputs:
            choices = np.reshape(spaces.logged_outputs, (-1, *spaces.action_field.shape))
        elif not isinstance(spaces.action, Discrete):
            choices = combinations(spaces.action)
        if spaces.logged and not spaces.logged_outputs:
            unlogged = np.ones(spaces.outputs, bool)
            unlogged[(np.array(spaces.logged, np.int64) - first) @ np.array(strides)] = False
        self.actions, self.first_action = spaces.outputs, first[0] if choices is None else 0
        for name, values in {
            "choices": choices,
            "flags": None if choices is None else flags_of(choices, spaces.action),
            "unlogged": unlogged,
            "_origin": first,
            "_strides": None if spaces.logged_outputs else strides,
        }.items():
            self.register_buffer(name, None if values is None else torch.tensor(values), persistent=False)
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
        """Return (batch, actions) outputs, or (batch, actions, atoms) for a distribution. Only IQN takes `levels`."""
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

    def masked(self, values: Tensor, inputs: Tensors) -> Tensor:
        """Lower the `values` (batch, actions) of illegal and unlogged actions until no max or softmax sees them.

        Where no logged action is legal, the legal ones stay.
        """
        if not self.preprocess.masked:
            return values if self.unlogged is None else values.masked_fill(self.unlogged, _FORBIDDEN)
        legal = inputs[MASK] if self.flags is None else inputs[MASK][:, self.flags].all(2)
        if self.unlogged is not None:
            none_logged = (~legal | self.unlogged).all(1, keepdim=True)
            legal = legal & (none_logged | ~self.unlogged)
        return values.masked_fill(~legal, _FORBIDDEN)

    def index_of(self, actions: Tensor) -> Tensor:
        """The outputs that stand for actions as the simulator takes them."""
        if self.choices is None:
            return actions.long() - self.first_action
        if self._strides is None:
            matches = actions.reshape(len(actions), 1, -1) == self.choices.reshape(self.actions, -1)
            return matches.all(2).byte().argmax(1)
        return ((actions.long().flatten(1) - self._origin) * self._strides).sum(1)

    def act(self, inputs: Tensors) -> Tensor:
        best = self.masked(self.q_values(self(inputs)), inputs).argmax(1)
        if self.choices is not None:
            return self.choices[best]
        return best + self.first_action if self.first_action else best

    def value(self, inputs: Tensors) -> Tensor:
        return self.masked(self.q_values(self(inputs)), inputs).amax(1)
