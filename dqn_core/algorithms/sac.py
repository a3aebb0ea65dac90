"""Soft Actor-Critic with a learned temperature (Haarnoja et al. 2018, "Algorithms and Applications")."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dqn_core.algorithms import losses
from dqn_core.algorithms.actor_critic import ActorCriticAlgorithm
from dqn_core.algorithms.base import evaluation_mode
from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.algorithms.protocol import Capabilities, Setup, Transitions, Update
from dqn_core.envs.actions import bounding
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.networks.actor_critic import ActorCritic
from dqn_core.networks.preprocess import Tensors
from dqn_core.spec.kinds import KINDS
from dqn_core.spec.model import Spec

_LOG_STD_BOUNDS = (-20, 2)
_SPREAD_WEIGHT = 0.01  # beside the cloning of the mean, with which the spread shares its layers


class GaussianActorCritic(ActorCritic):
    """The actor gives the mean and spread of a Gaussian, which tanh squashes. Its greedy action is the mean's."""

    only_towers = True

    def __init__(self, spec: Spec, spaces: Spaces) -> None:
        super().__init__(spec, spaces, critics=2, outputs_per_action=2)
        limit, target = self.centre.numel() * math.log(2), spec.agent.sac.target_entropy
        if target is not None and target >= limit:
            raise InputError(f"agent.sac.target_entropy must be below {limit:.3g}, that of uniformly random actions.")
        self.log_temperature = nn.Parameter(torch.tensor([math.log(spec.agent.sac.initial_temperature)]))

    def unit_actions(self, inputs: Tensors) -> Tensor:
        mean, _ = self.actor(inputs).chunk(2, 1)
        return self.on_pid(inputs, torch.tanh(mean))

    def sample(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The unit actions that standard normal `noise` stands for, and their log-densities.

        Around a PID, the densities are those of the correction, whose mean is 0 if the network has no authority.
        """
        mean, log_std = self.actor(inputs).chunk(2, 1)
        if (pid := self.pid) is not None and not pid.reach:
            mean = 0 * mean
        log_std = log_std.clamp(*_LOG_STD_BOUNDS)
        unsquashed = mean + log_std.exp() * noise
        log_gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        # ln(1 − tanh² x), in a form that stays finite where tanh rounds to 1
        log_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
        squashed = torch.tanh(unsquashed)
        return squashed if pid is None else pid.explore(inputs, squashed), (log_gaussian - log_slope).sum(1)


class SAC(ActorCriticAlgorithm[GaussianActorCritic]):
    agent_kind = KINDS["sac"]
    capabilities = Capabilities(
        capture=True, overlap=True, raw_pixels=True, exact_results=True, reused_inputs=True, grouped_updates=True
    )
    reward_bonus = None  # entropy has no lower bound

    @classmethod
    def build_network(cls, setup: Setup) -> GaussianActorCritic:
        return GaussianActorCritic(setup.spec, setup.spaces)

    def __init__(self, network: GaussianActorCritic, setup: Setup) -> None:
        super().__init__(network, setup)
        spec, self._size = self.spec, network.centre.numel()
        self._target_entropy = -self._size if spec.agent.sac.target_entropy is None else spec.agent.sac.target_entropy
        undecayed = (spec.actor_optimizer or spec.optimizer).model_copy(update={"weight_decay": 0.0})
        self.optimizers["temperature"] = Optimizer([network.log_temperature], undecayed)
        if not spec.agent.sac.learn_temperature:  # whatever `init.weights` has brought
            network.log_temperature.detach().fill_(math.log(spec.agent.sac.initial_temperature))
        self._bounded = bounding(self.spaces.action, self.spec.env.count)
        self._sample_actions = self.acting_function(self._sample_from_acting_network)

    @property
    def temperature(self) -> Tensor:
        return self.online.log_temperature.detach().exp()

    # Learning

    def td_target(self, batch: Transitions) -> Tensor:
        """r + γⁿ (min Q_target(s′, a′) − α ln π(a′|s′)), with a′ drawn from the present policy"""
        actions, log_density = self.online.sample(batch.next_inputs, batch.extra["next_noise"])
        soft_value = self.target.q_values(batch.next_inputs, actions).amin(0) - self.temperature * log_density
        return losses.td_target(batch.reward, batch.discount, soft_value)

    def actor_loss(self, batch: Transitions) -> Tensor:
        """α ln π(a|s) − min Q(s, a), with a drawn from the present policy"""
        if weight := self.spec.agent.behavior_cloning:
            return self._cloning_loss(batch, weight)
        actions, log_density = self.online.sample(batch.inputs, batch.extra["noise"])
        self.log_metric("entropy", -log_density)
        return (self.temperature * log_density - self.online.q_values(batch.inputs, actions).amin(0)).mean()

    def _cloning_loss(self, batch: Transitions, weight: float) -> Tensor:
        """TD3+BC's loss for the Gaussian's mean, while its spread is held at that of the target entropy.

        A spread that climbed the critics would reach actions that the data lacks, where their values are fantasy.
        """
        mean, log_std = self.online.actor(batch.inputs).chunk(2, 1)
        actions = self.online.on_pid(batch.inputs, torch.tanh(mean))
        own, logged = (self.online.for_critics(batch.inputs, each) for each in (actions, batch.action))
        target_log_std = self._target_entropy / self._size - math.log(2 * math.pi * math.e) / 2
        cloning = losses.behavior_cloning(self.online.q_values(batch.inputs, actions).amin(0), own, logged, weight)
        return cloning + _SPREAD_WEIGHT * torch.square(log_std - target_log_std).mean()

    def update(self, batch: Transitions, step: int) -> Update:
        self.updates += batch.updates
        for name in ("noise", "next_noise"):
            batch.extra[name] = self._random(torch.randn, batch.action.shape, name, batch.updates)
        return self.run_update(self._learn, batch, step)

    def _learn(self, batch: Transitions) -> Update:
        update = self._update_critics(batch)
        update = update.adding(self._update_actor(batch).metrics).adding({"temperature": self.temperature})
        if self.spec.agent.sac.learn_temperature and not self.spec.agent.behavior_cloning:
            if type(self).actor_loss is SAC.actor_loss:
                entropy = update.metrics["entropy"]
            else:
                with evaluation_mode(self.online):
                    entropy = -self.online.sample(batch.inputs, batch.extra["noise"])[1].detach()
            # ln α (entropy − target): the temperature falls while the policy is more random than its target.
            self._minimize("temperature", (self.online.log_temperature * (entropy.mean() - self._target_entropy)).sum())
        self.move_soft_target()
        return update

    # Acting

    def act(self, inputs: Tensors, step: int, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((self.spec.env.count, self._size), np.float32)
        return self._bounded(self._sample_actions(inputs, noise))

    def _sample_from_acting_network(self, inputs_and_noise: tuple[Tensors, Tensor]) -> Tensor:
        return self.acting_network.from_unit(self.acting_network.sample(*inputs_and_noise)[0])
