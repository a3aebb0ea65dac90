"""DQN (Mnih et al. 2013, 2015). Double, dueling, noisy, distributional and Munchausen variants are its options."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dqn_core.algorithms import losses
from dqn_core.algorithms.base import BaseAlgorithm, evaluation_mode
from dqn_core.algorithms.exploration import epsilon_greedy
from dqn_core.algorithms.objectives import build_objective
from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.algorithms.protocol import Capabilities, Setup, Transitions, Update, of_actions
from dqn_core.networks.layers import draw_noise
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.q_network import QNetwork
from dqn_core.seeds import derive_seed
from dqn_core.spec.agent import Munchausen
from dqn_core.spec.kinds import KINDS


class DQN(BaseAlgorithm[QNetwork]):
    """Deep Q-learning. `q` is shaped (batch, actions), with a further axis of atoms for a distributional loss."""

    agent_kind = KINDS["dqn"]
    capabilities = Capabilities(
        capture=True,
        overlap=True,
        raw_pixels=True,
        exact_results=True,
        early_targets=True,
        reused_inputs=True,
        grouped_updates=True,
    )

    @classmethod
    def build_network(cls, setup: Setup) -> QNetwork:
        return QNetwork(setup.spec, setup.spaces)

    def __init__(self, network: QNetwork, setup: Setup) -> None:
        super().__init__(network, setup)
        self.optimizers["q"] = Optimizer(network.parameters(), self.spec.optimizer)
        self._objective = build_objective(self.spec.agent.loss, network.atoms)
        self._greedy = self.acting_function(self.acting_network.act)
        self._target_q = self.captured(self.target)
        munchausen = self.spec.agent.munchausen
        self._has_online_bonus = munchausen is not None and munchausen.bonus_from == "online"
        targets_use_online = self.spec.agent.double or self._has_online_bonus
        self._has_early_targets = setup.capabilities.early_targets and not targets_use_online
        if munchausen:
            self.reward_bonus = (-munchausen.alpha, munchausen.tau * math.log(network.actions))

    # Learning

    def td_target(self, batch: Transitions) -> Tensor:
        """r + γⁿ Q_target(s′, a′), where a′ is the best legal action by the target network, or the online one."""
        next_q = self.next_q(batch)
        if self.spec.agent.munchausen:
            return self._munchausen_target(batch, next_q, self.spec.agent.munchausen)
        chooser = self.online(batch.next_inputs) if self.spec.agent.double else next_q
        best = self.online.masked(self.online.q_values(chooser), batch.next_inputs).argmax(1)
        return self._objective.target(batch.reward, batch.discount, of_actions(next_q, best))

    def _munchausen_target(self, batch: Transitions, next_q: Tensor, options: Munchausen) -> Tensor:
        """r + α clip(τ ln π(a|s)) + γⁿ Σ π(a′|s′) (Q_target(s′, a′) − τ ln π(a′|s′)) (Vieillard et al. 2020)."""
        network = self.online if self._has_online_bonus else self.target
        q = batch.extra["q"] if "q" in batch.extra else network(batch.inputs)
        log_policy = self.target.masked(self.target.q_values(q) / options.tau, batch.inputs).log_softmax(1)
        next_logits = self.target.masked(self.target.q_values(next_q) / options.tau, batch.next_inputs)
        next_log_policy = next_logits.log_softmax(1)
        reward = losses.munchausen_reward(
            batch.reward, batch.discount, batch.taken(log_policy), next_log_policy, options.alpha, options.tau
        )
        return self._objective.target(reward, batch.discount, self._objective.expectation(next_q, next_log_policy))

    def loss(self, batch: Transitions, q: Tensor, target: Tensor) -> Tensor:
        errors = self._objective.loss(batch.taken(q), target, batch.extra.get("levels"))
        if weight := self.spec.agent.conservative:
            values = self.online.q_values(q)
            errors = errors + weight * losses.conservative(
                self.online.masked(values, batch.inputs), batch.taken(values)
            )
        return batch.mean(errors)

    def update(self, batch: Transitions, step: int) -> Update:
        self.updates += batch.updates
        if self.spec.network.noisy:
            draw_noise(self.target, derive_seed(self.spec.seed, "target noise", self.updates))
            draw_noise(self.online, derive_seed(self.spec.seed, "online noise", self.updates))
        if self.spec.agent.loss == "iqn":
            shape = (len(batch.reward), self.spec.agent.iqn.samples)
            for name in ("levels", "next_levels"):
                batch.extra[name] = self._random(torch.rand, shape, name, batch.updates)
        return self.run_update(self._learn, batch, step)

    def _learn(self, batch: Transitions) -> Update:
        q = None
        if self._has_online_bonus:
            q = self.online(batch.inputs, batch.extra.get("levels"))
            batch = replace(batch, extra=batch.extra | {"q": q.detach()})
        with torch.no_grad(), evaluation_mode(self.online):
            target = self.td_target(batch) if batch.target is None else batch.target
        if q is None:
            q = self.online(batch.inputs, batch.extra.get("levels"))
        taken = batch.taken(q.detach())
        losses.require_same_shape(taken, target)
        loss, errors = self.loss(batch, q, target), self._objective.errors(taken, target)
        update = self._minimize("q", loss, errors, loss=loss, q_mean=self.online.q_values(taken), td_error=errors)
        self.move_soft_target()
        return update

    def next_q(self, batch: Transitions) -> Tensor:
        """The target network's outputs for the next observations."""
        if "next_q" in batch.extra:
            return batch.extra["next_q"]
        next_q: Tensor = self.target(batch.next_inputs, batch.extra.get("next_levels"))
        return next_q

    @torch.no_grad()
    def prepare(self, batch: Transitions) -> Transitions:
        agent = self.spec.agent
        batch.action = self.online.index_of(batch.action)
        # Between hard copies the target network stands still, so one forward pass serves many updates.
        if agent.target.kind == "hard" and not self.spec.network.noisy and agent.loss != "iqn":
            batch.extra["next_q"] = self._target_q(batch.next_inputs)
            if agent.munchausen and not self._has_online_bonus:
                batch.extra["q"] = self._target_q(batch.inputs)
            if self._has_early_targets:
                batch.target, batch.next_inputs, batch.extra = self.td_target(batch), {}, {}
        return batch

    # Acting

    def act(self, inputs: Tensors, step: int, rng: np.random.Generator) -> np.ndarray:
        def greedy() -> np.ndarray:
            self._draw_acting_noise(step)
            return self._greedy(inputs).copy()

        epsilon, mask = self.spec.agent.epsilon.at(step), self.action_mask(inputs)
        return epsilon_greedy(greedy, self.spaces.action, self.spec.env.count, epsilon, rng, mask)

    def value(self, inputs: Tensors, step: int) -> np.ndarray:
        self._draw_acting_noise(step)
        return super().value(inputs, step)

    def metrics(self, step: int) -> Mapping[str, float]:
        return {"epsilon": 1.0 if step < self._prefill else self.spec.agent.epsilon.at(step)}

    def _draw_acting_noise(self, step: int) -> None:
        if self.spec.network.noisy:
            draw_noise(self.acting_network, derive_seed(self.spec.seed, "actor noise", step))
