"""TD3 (Fujimoto et al. 2018): DDPG with a second critic, noise on the target's actions, and a slower actor."""

import torch
from torch import Tensor

from dqn_core.algorithms import losses
from dqn_core.algorithms.ddpg import DDPG
from dqn_core.algorithms.protocol import Capabilities, Setup, Transitions, Update
from dqn_core.networks.actor_critic import ActorCritic
from dqn_core.spec.kinds import KINDS


class TD3(DDPG):
    agent_kind = KINDS["td3"]
    capabilities = Capabilities(capture=True, overlap=True, raw_pixels=True, exact_results=True, reused_inputs=True)

    @classmethod
    def build_network(cls, setup: Setup) -> ActorCritic:
        return ActorCritic(setup.spec, setup.spaces, critics=2)

    def td_target(self, batch: Transitions) -> Tensor:
        """r + γⁿ min Q_target(s′, μ_target(s′) + clipped noise)"""
        td3 = self.spec.agent.td3
        noise = (batch.extra["noise"] * td3.target_noise).clamp(-td3.target_noise_clip, td3.target_noise_clip)
        actions = (self.target.unit_actions(batch.next_inputs) + self.target.spread * noise).clamp(-1, 1)
        return losses.td_target(batch.reward, batch.discount, self.target.q_values(batch.next_inputs, actions).amin(0))

    def update(self, batch: Transitions, step: int) -> Update:
        self.updates += 1
        batch.extra["noise"] = self._random(torch.randn, batch.action.shape, "target noise")
        is_actors_turn = self.updates % self.spec.agent.td3.policy_delay == 0
        return self.run_update(self._learn if is_actors_turn else self._update_critics, batch, step)
