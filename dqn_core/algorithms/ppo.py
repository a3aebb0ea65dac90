"""Proximal policy optimisation with the clipped objective (Schulman et al. 2017).

Each round is one iteration of the paper's Algorithm 1: run the old policy in `env.count` environments, estimate the
advantages (`prepare`), and climb the objective for some epochs of minibatches (`update`).
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from dqn_core.algorithms.base import BaseAlgorithm
from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.algorithms.protocol import Capabilities, Setup, Transitions, Update
from dqn_core.algorithms.rollout import Minibatches, Rollout, map_pieces
from dqn_core.envs.actions import bounding
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.stochastic_actor_critic import StochasticActorCritic
from dqn_core.networks.tensors import to_array, to_device
from dqn_core.seeds import derive_seed
from dqn_core.spec.kinds import KINDS

_TINY = 1e-8


def generalized_advantages(errors: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """Âₜ = δₜ + γλ Âₜ₊₁ (equation 11), from the TD errors δ. All are shaped (time, environments).

    `decay` is γλ, or 0 where an episode ends. The sum stops with the rollout too, whose last δ bootstraps.
    """
    advantages = errors.copy()
    following = advantages[-1]
    for advantage, factor in zip(advantages[-2::-1], decay[-2::-1], strict=True):
        advantage += factor * following
        following = advantage
    return advantages


def clipped_objective(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """min(r Â, clip(r, 1 − ε, 1 + ε) Â) (equation 7), where r is π(a|s) / π_old(a|s). All are shaped (batch,)."""
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


class Epochs(Rollout):
    """The rollout, `agent.ppo.epochs` times over, in shuffled minibatches."""

    def batches(self) -> Iterable[Transitions]:
        if not self.steps:
            return []
        spec = self.setup.spec
        size, seed = min(spec.train.batch_size, spec.round_steps), derive_seed(spec.seed, "epochs", self.steps.start)
        rollout = self.algorithm.prepare(self.load())
        return Minibatches(rollout, size, spec.agent.ppo.epochs, seed, grouped=self.setup.groups_updates)


class PPO(BaseAlgorithm[StochasticActorCritic]):
    """A minibatch's `extra` holds what the old policy made of it: `log_prob`, `advantage` and `return`."""

    agent_kind = KINDS["ppo"]
    capabilities = Capabilities(
        capture=True, raw_pixels=True, exact_results=True, reused_inputs=True, grouped_updates=True
    )
    experience_class = Epochs

    @classmethod
    def build_network(cls, setup: Setup) -> StochasticActorCritic:
        return StochasticActorCritic(setup.spec, setup.spaces)

    def __init__(self, network: StochasticActorCritic, setup: Setup) -> None:
        super().__init__(network, setup)
        self.optimizers["policy"] = Optimizer(network.parameters(), self.spec.optimizer)
        self._noise = self.acting_network.distribution.noise
        self._bounded = bounding(self.spaces.action, self.spec.env.count)
        self._sample_actions = self.acting_function(self._sample_from_acting_network)
        self._old_estimates, self._grouped = self.captured(self._estimate_with_acting_network), setup.groups_updates

    # Acting

    def act(self, inputs: Tensors, step: int, rng: np.random.Generator) -> np.ndarray:
        return self._bounded(self._sample_actions(inputs, self._noise(self.spec.env.count, rng)))

    def _sample_from_acting_network(self, inputs_and_noise: tuple[Tensors, Tensor]) -> Tensor:
        (inputs, noise), network = inputs_and_noise, self.acting_network
        return network.distribution.sample(network.outputs(inputs), inputs, noise)

    # Estimating advantages

    @torch.no_grad()
    def prepare(self, batch: Transitions) -> Transitions:
        """Add the old policy's estimates to a whole rollout. The network that collected it has not changed since."""
        batch.action = self.acting_network.distribution.encode(batch.action)
        log_prob, value, next_value = map_pieces(self._old_estimates, batch, grouped=self._grouped)
        errors = batch.reward + batch.discount * next_value - value  # equation 12
        decay = self.spec.agent.ppo.gae_lambda * batch.discount * ~batch.extra["ended"]
        _, in_time_order, places = np.unique(batch.replay_steps, return_index=True, return_inverse=True)
        by_time = (to_array(each)[in_time_order].reshape(-1, self.spec.env.count) for each in (errors, decay))
        advantage = to_device(generalized_advantages(*by_time).ravel()[places], self.device)
        batch.next_inputs, batch.extra = {}, {"log_prob": log_prob, "advantage": advantage, "return": value + advantage}
        return batch

    def _estimate_with_acting_network(self, batch: Transitions) -> tuple[Tensor, Tensor, Tensor]:
        log_prob, _, value = self.acting_network.evaluate(batch.inputs, batch.action)
        return log_prob, value, self.acting_network.value(batch.next_inputs)

    # Learning

    def actor_loss(self, batch: Transitions, log_prob: Tensor) -> Tensor:
        """−L_CLIP, with the advantages standardised over the minibatch"""
        advantage, clip = batch.extra["advantage"], self.spec.agent.ppo.clip
        if len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + _TINY)
        log_ratio = log_prob - batch.extra["log_prob"]
        ratio = log_ratio.exp()
        self.log_metric("approx_kl", ratio - 1 - log_ratio)
        self.log_metric("clip_fraction", ((ratio - 1).abs() > clip).float())
        return -batch.mean(clipped_objective(ratio, advantage, clip))

    def value_loss(self, batch: Transitions, value: Tensor) -> Tensor:
        """L_VF, the squared error of the critic"""
        returns, old_errors = batch.extra["return"], batch.extra["advantage"]
        self.log_metric("explained_variance", 1 - old_errors.var(correction=0) / (returns.var(correction=0) + _TINY))
        return batch.mean((value - returns).square())

    def update(self, batch: Transitions, step: int) -> Update:
        self.updates += batch.updates
        return self.run_update(self._learn, batch, step)

    def _learn(self, batch: Transitions) -> Update:
        """Take one step down −L_CLIP + c₁ L_VF − c₂ S (equation 9)."""
        settings = self.spec.agent.ppo
        log_prob, entropies, value = self.online.evaluate(batch.inputs, batch.action)
        value_loss, entropy = self.value_loss(batch, value), batch.mean(entropies)
        loss = self.actor_loss(batch, log_prob) + settings.value_weight * value_loss - settings.entropy_weight * entropy
        return self._minimize("policy", loss, loss=loss, value_loss=value_loss, entropy=entropy)
