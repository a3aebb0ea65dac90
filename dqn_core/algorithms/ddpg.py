"""DDPG (Lillicrap et al. 2016): a deterministic actor that climbs one critic, and explores with added noise."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from torch import Tensor

from dqn_core.algorithms import losses
from dqn_core.algorithms.actor_critic import ActorCriticAlgorithm
from dqn_core.algorithms.exploration import ActionNoise
from dqn_core.algorithms.protocol import Capabilities, Setup, Transitions, Update
from dqn_core.networks.actor_critic import ActorCritic
from dqn_core.networks.preprocess import Tensors
from dqn_core.spec.kinds import KINDS


class DDPG(ActorCriticAlgorithm[ActorCritic]):
    agent_kind = KINDS["ddpg"]
    capabilities = Capabilities(
        capture=True, overlap=True, raw_pixels=True, exact_results=True, reused_inputs=True, grouped_updates=True
    )

    @classmethod
    def build_network(cls, setup: Setup) -> ActorCritic:
        return ActorCritic(setup.spec, setup.spaces)

    def __init__(self, network: ActorCritic, setup: Setup) -> None:
        super().__init__(network, setup)
        assert isinstance(self.spaces.action, Box)
        self._noise = ActionNoise(self.spec.agent.noise, self.spaces.action, self.spec.env.count, network.spread)
        self._greedy = self.acting_function(self.acting_network.act)

    # Learning

    def td_target(self, batch: Transitions) -> Tensor:
        """r + γⁿ Q_target(s′, μ_target(s′)), by the lowest critic if there are several"""
        next_q = self.target.q_values(batch.next_inputs, self.target.unit_actions(batch.next_inputs))
        return losses.td_target(batch.reward, batch.discount, next_q.amin(0))

    def actor_loss(self, batch: Transitions) -> Tensor:
        """−Q(s, μ(s)), or with `behavior_cloning`, −α Q(s, μ(s)) / mean |Q| + (μ(s) − a)² (Fujimoto and Gu 2021)"""
        if not (alpha := self.spec.agent.behavior_cloning):
            return -self.online.value(batch.inputs).mean()
        actions = self.online.for_critics(batch.inputs, self.online.unit_actions(batch.inputs))
        logged = self.online.for_critics(batch.inputs, batch.action)
        return losses.behavior_cloning(self.online.critics[0](batch.inputs, actions), actions, logged, alpha)

    def update(self, batch: Transitions, step: int) -> Update:
        self.updates += batch.updates
        return self.run_update(self._learn, batch, step)

    def _learn(self, batch: Transitions) -> Update:
        update = self._update_critics(batch).adding(self._update_actor(batch).metrics)
        self.move_soft_target()
        return update

    # Acting

    def act(self, inputs: Tensors, step: int, rng: np.random.Generator) -> np.ndarray:
        return self._noise.add_to(self._greedy(inputs), step, rng)

    def end_episode(self, index: int) -> None:
        self._noise.reset(index)

    def metrics(self, step: int) -> Mapping[str, float]:
        return {"noise_sigma": self.spec.agent.noise.sigma.at(step)}

    def state(self) -> dict[str, Any]:
        return {**super().state(), "noise": self._noise.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self._noise.load_state(state["noise"])
