"""The networks of algorithms for continuous actions."""

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from dqn_core.envs.spaces import Spaces
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.tower import Tower
from dqn_core.spec.model import Spec


class ActorCritic(PolicyNetwork):
    """An actor and its critics. They exchange unit actions: flat vectors in −1..1, whatever the bounds."""

    only_towers = True
    centre: Tensor
    radius: Tensor

    def __init__(self, spec: Spec, spaces: Spaces, *, critics: int = 1, outputs_per_action: int = 1) -> None:
        super().__init__(spec, spaces)
        assert isinstance(spaces.action, Box)
        low, high = (torch.tensor(bound, dtype=torch.float64) for bound in (spaces.action.low, spaces.action.high))
        self.register_buffer("centre", ((high + low) / 2).float(), persistent=False)
        self.register_buffer("radius", ((high - low) / 2).float(), persistent=False)
        self.actor = Tower(self.preprocess, spec.network, outputs_per_action * low.numel())
        count, of_critic = spec.agent.critics or critics, spec.network.of_critic
        self.critics = nn.ModuleList(Tower(self.preprocess, of_critic, 1, low.numel()) for _ in range(count))
        if self.pid is not None:  # training begins with the PID alone
            for tensor in self.actor.head.parameters():
                nn.init.zeros_(tensor)
        self.spread = 1.0 if self.pid is None else self.pid.spread
        """The scale of exploration, in unit actions."""

    def actor_parameters(self) -> list[nn.Parameter]:
        return [*self.actor.parameters(), *(() if self.pid is None else self.pid.parameters())]

    def acting_towers(self) -> list[Tower]:
        return [self.actor] if type(self).act is ActorCritic.act else super().acting_towers()

    def unit_actions(self, inputs: Tensors) -> Tensor:
        return self.on_pid(inputs, torch.tanh(self.actor(inputs)))

    def on_pid(self, inputs: Tensors, outputs: Tensor) -> Tensor:
        """The unit actions for the actor's outputs in −1..1, which are the outputs themselves without `controller`."""
        return outputs if self.pid is None else self.pid.forward(inputs, outputs)

    def for_critics(self, inputs: Tensors, unit_actions: Tensor) -> Tensor:
        """Actions as the critics take them. Around a PID, only a small part of their range is ever tried."""
        return unit_actions if self.pid is None else self.pid.departure(inputs, unit_actions)

    def q_values(self, inputs: Tensors, unit_actions: Tensor) -> Tensor:
        """Each critic's value of the actions, shaped (critics, batch)."""
        actions = self.for_critics(inputs, unit_actions)
        return torch.stack([critic(inputs, actions) for critic in self.critics]).squeeze(2)

    def to_unit(self, actions: Tensor) -> Tensor:
        unit = torch.where(self.radius > 0, (actions - self.centre) / self.radius, 0.0)
        return unit.reshape(len(actions), -1)

    def from_unit(self, unit_actions: Tensor) -> Tensor:
        return self.centre + self.radius * unit_actions.view(-1, *self.centre.shape)

    def act(self, inputs: Tensors) -> Tensor:
        return self.from_unit(self.unit_actions(inputs))

    def value(self, inputs: Tensors) -> Tensor:
        values: Tensor = self.critics[0](inputs, self.for_critics(inputs, self.unit_actions(inputs)))
        return values.squeeze(1)
