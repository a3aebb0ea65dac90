"""The network of PPO: a stochastic actor, and a critic of states."""

from gymnasium.spaces import Box
from torch import Tensor

from dqn_core.envs.spaces import Spaces
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.distributions import Categoricals, ClippedGaussian, SquashedGaussian
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.tower import Tower
from dqn_core.spec.model import Spec

_ACTOR_GAIN = 0.01  # so that the first policy is nearly the same in every state (Andrychowicz et al. 2021)


class StochasticActorCritic(PolicyNetwork):
    """The actor's outputs are the parameters of `distribution`, and the critic's is the value of a state.

    An encoder costs much, so with one there is no `critic` unless `network.critic_hidden` asks for it. The value is
    then the actor's last output.
    """

    only_towers = True

    def __init__(self, spec: Spec, spaces: Spaces) -> None:
        super().__init__(spec, spaces)
        action, network = spaces.action, spec.network
        self.distribution: Categoricals | SquashedGaussian
        if not isinstance(action, Box):
            self.distribution = Categoricals(action)
        elif self.pid is None:
            self.distribution = SquashedGaussian(action, spec.agent.ppo.initial_std)
        else:
            self.distribution = ClippedGaussian(action, spec.agent.ppo.initial_std * self.pid.spread)
        is_shared = bool(self.preprocess.images or network.module) and not network.critic_hidden
        self.actor = Tower(self.preprocess, network, self.distribution.outputs + is_shared)
        self.critic = None if is_shared else Tower(self.preprocess, network.of_critic, 1)
        for weights in self.actor.head.parameters():
            weights.detach()[: self.distribution.outputs] *= _ACTOR_GAIN

    def acting_towers(self) -> list[Tower]:
        return [self.actor] if type(self).act is StochasticActorCritic.act else super().acting_towers()

    def forward(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """The actor's outputs, and the critic's values shaped (batch,)."""
        if self.critic:
            return self._on_pid(inputs, self.actor(inputs)), self.critic(inputs).squeeze(1)
        outputs, values = self.actor(inputs).split_with_sizes([self.distribution.outputs, 1], 1)
        return self._on_pid(inputs, outputs), values.squeeze(1)

    def outputs(self, inputs: Tensors) -> Tensor:
        outputs: Tensor = self.actor(inputs)
        return self._on_pid(inputs, outputs[:, : self.distribution.outputs])

    def _on_pid(self, inputs: Tensors, outputs: Tensor) -> Tensor:
        return outputs if self.pid is None else self.pid.unlimited(inputs, outputs.tanh())

    def evaluate(self, inputs: Tensors, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probabilities of actions that `distribution` has encoded, the entropies and the critic's values."""
        outputs, values = self(inputs)
        return *self.distribution.evaluate(outputs, inputs, actions), values

    def act(self, inputs: Tensors) -> Tensor:
        return self.distribution.greedy(self.outputs(inputs), inputs)

    def value(self, inputs: Tensors) -> Tensor:
        values: Tensor = (self.critic or self.actor)(inputs)
        return values[:, -1]
