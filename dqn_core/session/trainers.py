"""Building a run's trainer, and building it anew when a phase or an import changes what it was built from."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from dqn_core.algorithms.build import build_algorithm, make_setup
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.goal_trial import try_goals
from dqn_core.envs.goals import GoalRules
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.spaces import Spaces
from dqn_core.networks.base import PolicyNetwork
from dqn_core.replay import ReplayLog
from dqn_core.seeds import derive_seed
from dqn_core.spec.model import Spec
from dqn_core.training.clock import Clock
from dqn_core.training.machine import Machine
from dqn_core.training.trainer import Trainer

logger = logging.getLogger(__name__)

_STUCK_SECONDS = 2.0  # a stop waits this long for a step, which a resume then repeats


class Trainers:
    """The owner of the present trainer and its environments. The network, the replay and the clock outlast both."""

    def __init__(
        self,
        network: PolicyNetwork,
        spaces: Spaces,
        log: ReplayLog,
        machine: Machine,
        clock: Clock,
        on_silence: Callable[[str | None], None],
        simulator_restarts: int,
    ) -> None:
        """`on_silence` is told when a simulator does not answer, and None when it has."""
        self._on_silence, self._earlier_restarts = on_silence, simulator_restarts
        self._network, self._spaces, self._log, self._machine, self._clock = network, spaces, log, machine, clock
        self._trainer: Trainer | None = None
        self._goal_rules: GoalRules | None = None
        self.environments: EnvPool | None = None

    def build(self, spec: Spec, prefill: int, restarts: int) -> Trainer:
        """Build a trainer that has yet to be started. Environments that are open are kept."""
        machine, device = self._machine, torch.device(self._machine.device)
        setup = make_setup(spec, self._spaces)
        setup = replace(setup, device=device, dtype=machine.dtype, prefill=prefill, kernels=machine.kernels)
        if spec.replay.hindsight and not self.environments:  # another copy might disturb those that are open
            self._goal_rules = try_goals(EnvFactory(spec.env))
        setup = replace(setup, goal_rules=self._goal_rules)
        algorithm = build_algorithm(self._network, setup)
        seed = derive_seed(spec.seed, "restart", restarts) if restarts else spec.seed
        if not (spec.init.offline or spec.simulates or self.environments):
            seeds = [derive_seed(seed, "env", index) for index in range(spec.env.count)]
            self.environments = EnvPool(EnvFactory(spec.env), seeds, spec.env.workers, on_silence=self._on_silence)
        # Two threads on MPS abort the process.
        parallel = spec.train.overlap and machine.cores > 1 and device.type != "mps"
        if parallel and not setup.capabilities.overlap:
            logger.info("'%s' acts or updates with code of its own, so the two take turns.", spec.agent.kind)
            parallel = False
        parts = (algorithm, self._network, setup, self.environments, self._log, self._clock)
        self._trainer = Trainer(*parts, seed=seed, parallel=parallel)
        return self._trainer

    def is_stuck(self) -> bool:
        return bool(self.environments and self.environments.watch.seconds > _STUCK_SECONDS)

    @property
    def simulator_restarts(self) -> int:
        """How often `env.on_error: restart` has restarted a simulator, over the entire run."""
        return self._earlier_restarts + (self.environments.restarts if self.environments else 0)

    def retire(self, *, with_environments: bool) -> dict[str, Any]:
        """Close the trainer, and return the state from which the next one starts."""
        assert self._trainer
        self._trainer.finish_updates()
        if with_environments and self._trainer.collector:
            self._trainer.collector.cut_episodes()
        state = self._trainer.state()
        self._trainer.close()
        if with_environments:
            self.close()
        collector = None if with_environments else state["collector"]
        return state | {"collector": collector and collector | {"envs": None}}

    def close(self) -> None:
        if self._trainer:
            self._trainer.close()
        if self.environments:
            self._earlier_restarts = self.simulator_restarts
            environments, self.environments = self.environments, None
            environments.close()
