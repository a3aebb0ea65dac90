"""DDPG (Lillicrap et al. 2016), and TD3 (Fujimoto et al. 2018), which adds a second critic, noise on the
target's actions, and a slower actor."""

import torch
from torch import Tensor

from dqn_core.algorithms.agent import Agent, Minibatch, Update
from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.config.spec import Spec
from dqn_core.networks.networks import ActorCritic
from dqn_core.seeds import derive_seed


class DDPG(Agent[ActorCritic]):
    def __init__(self, spec: Spec, network: ActorCritic, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(spec, network, device, dtype)
        self.optimizers = {
            "critics": Optimizer(self.online.critics.parameters(), spec.optimizer),
            "actor": Optimizer(self.online.actor.parameters(), spec.actor_optimizer or spec.optimizer),
        }
        self._td3 = spec.agent.td3 if spec.agent.kind == "td3" else None
        self._loss = self._compiled(self._critic_loss)

    def _look_ahead(self, batch: Minibatch) -> None:
        batch.action = self.actor.to_unit(batch.action.float())

    def _update(self, batch: Minibatch, step: int) -> Update:
        update: Update = self._loss(batch, self._td_target(batch))
        self.optimizers["critics"].minimize(update.loss, step)
        if self._td3 is None or self.updates % self._td3.policy_delay == 0:
            self.optimizers["actor"].minimize(-self.online.value(batch.inputs).mean(), step)
            self._move_soft_target()
        return update

    @torch.no_grad()
    def _td_target(self, batch: Minibatch) -> Tensor:
        actions = self.target.unit_actions(batch.next_inputs)
        if td3 := self._td3:
            generator = torch.Generator().manual_seed(derive_seed(self.spec.seed, "target noise", self.updates))
            noise = torch.randn(actions.shape, generator=generator) * td3.target_noise
            noise = noise.clamp(-td3.target_noise_clip, td3.target_noise_clip)
            actions = (actions + noise.to(self.device, non_blocking=True)).clamp(-1, 1)
        values = torch.stack([critic(batch.next_inputs, actions) for critic in self.target.critics]).amin(0)
        return self.target.objective.target(batch.reward, batch.discount, values)

    def _critic_loss(self, batch: Minibatch, target: Tensor) -> Update:
        outputs = [critic(batch.inputs, batch.action) for critic in self.online.critics]
        losses = torch.stack([self.online.objective.loss(output, target) for output in outputs]).sum(0)
        return Update(batch.mean(losses), outputs[0], target)
