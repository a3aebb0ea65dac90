"""DQN (Mnih et al. 2013, 2015). Double, dueling, noisy and distributional variants are its options."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dqn_core.algorithms.agent import Agent, Minibatch, Update
from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.config.spec import Spec
from dqn_core.networks.kernels.capture import Captured
from dqn_core.networks.layers import draw_noise
from dqn_core.networks.networks import QNetwork
from dqn_core.networks.preprocess import Tensors
from dqn_core.seeds import derive_seed


class DQN(Agent[QNetwork]):
    def __init__(self, spec: Spec, network: QNetwork, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(spec, network, device, dtype)
        self.optimizers = {"q": Optimizer(self.online.parameters(), spec.optimizer)}
        self._loss = self._compiled(self._td_loss)
        capture: Any = (lambda function: function) if spec.train.compile or spec.network.module else Captured
        self._act: Callable[[Tensors], Tensor] = capture(self.actor.act)
        self._target_q = capture(self.target)
        self._step: Callable[[Minibatch], tuple[Update, tuple[Tensor, ...]]] = capture(self._gradients)

    def _greedy(self, inputs: Tensors) -> Tensor:
        return self._act(inputs)

    def _look_ahead(self, batch: Minibatch) -> None:
        batch.action = batch.action.long() - self.online.first_action
        # Between hard copies the target network stands still, so one forward pass serves many updates.
        if self.spec.agent.target.kind == "hard" and not self.spec.network.noisy:
            batch.next_outputs = self._target_q(batch.next_inputs)
            if not self.spec.agent.double:
                batch.target = self._td_target(batch)
                batch.next_inputs, batch.next_outputs = {}, None

    def _update(self, batch: Minibatch, step: int) -> Update:
        if self.spec.network.noisy:
            draw_noise(self.target, derive_seed(self.spec.seed, "target noise", self.updates))
            draw_noise(self.online, derive_seed(self.spec.seed, "online noise", self.updates))
        update, gradients = self._step(batch)
        self.optimizers["q"].descend(gradients, step)
        self._move_soft_target()
        return update

    @torch.no_grad()
    def _td_target(self, batch: Minibatch) -> Tensor:
        objective = self.target.objective
        next_outputs = self.target(batch.next_inputs) if batch.next_outputs is None else batch.next_outputs
        chooser = self.online(batch.next_inputs) if self.spec.agent.double else next_outputs
        best = objective.values(chooser).argmax(1)
        return objective.target(batch.reward, batch.discount, _of_actions(next_outputs, best))

    def _td_loss(self, batch: Minibatch, target: Tensor) -> Update:
        outputs = _of_actions(self.online(batch.inputs), batch.action)
        return Update(batch.mean(self.online.objective.loss(outputs, target)), outputs, target)

    def _gradients(self, batch: Minibatch) -> tuple[Update, tuple[Tensor, ...]]:
        update = self._loss(batch, self._td_target(batch) if batch.target is None else batch.target)
        parameters = self.optimizers["q"].parameters
        return update, torch.autograd.grad(update.loss, parameters, allow_unused=True, materialize_grads=True)


def _of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    return outputs.gather(1, actions.view(-1, 1, 1).expand(-1, 1, outputs.shape[2])).squeeze(1)
