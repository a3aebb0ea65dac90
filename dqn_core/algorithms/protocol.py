"""What the training loop asks of an algorithm, and what passes between the two."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from dqn_core.capture.capture import Kernels
from dqn_core.envs.spaces import Observation, Spaces
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.preprocess import Preprocess, Tensors
from dqn_core.networks.tensors import observation_to_device, to_device
from dqn_core.replay import Batch
from dqn_core.spec.kinds import KINDS
from dqn_core.spec.metric_names import joined_metrics
from dqn_core.spec.model import Spec
from dqn_core.spec.section import Section

CPU = torch.device("cpu")


class Options(Section):
    """The base of an algorithm's `Options`: a pydantic model of `agent.options`, which refuses unknown keys."""


@dataclass(frozen=True)
class Setup:
    """What an algorithm is built for."""

    spec: Spec
    spaces: Spaces
    options: Any
    """`agent.options`: an instance of the class's `Options`, or a dict if it has none."""
    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    """That of the network's inputs."""
    prefill: int = 0
    """The step up to which the loop takes random actions, without asking the algorithm."""
    kernels: Kernels | None = "torch"
    """What captured functions run on. With None, nothing is captured."""

    def inputs(self, preprocess: Preprocess, observation: Observation) -> Tensors:
        """Stacks of observations, as the network takes them."""
        return preprocess.forward(observation_to_device(observation, self.device), self.dtype)

    def _replay_inputs(self, preprocess: Preprocess, observation: Observation) -> Tensors:
        """Pixels stay bytes where our own compiled update can scale them. As floats, they outgrow the cache."""
        is_ours = self.spec.agent.kind in KINDS and not self.spec.network.module
        if is_ours and self.kernels == "native" and preprocess.only_pixels and not preprocess.masked:
            return observation_to_device(observation, self.device)
        return self.inputs(preprocess, observation)


@dataclass
class Transitions:
    """A batch from replay, preprocessed and on the device. Every tensor has one row for each transition."""

    inputs: Tensors
    action: Tensor
    reward: Tensor
    """The discounted sum of `agent.n_step` rewards."""
    discount: Tensor
    """γⁿ, or 0 where the episode terminated."""
    next_inputs: Tensors
    weight: Tensor | None
    """Importance weights, if replay is prioritised."""
    replay_steps: np.ndarray
    """The transitions' step numbers in replay."""
    extra: Tensors = field(default_factory=dict)
    """Whatever the algorithm adds."""

    @classmethod
    def of(
        cls, batch: Batch, steps: np.ndarray, weight: np.ndarray | None, preprocess: Preprocess, setup: Setup
    ) -> Self:
        return cls(
            setup._replay_inputs(preprocess, batch.observation),
            to_device(batch.action, setup.device),
            to_device(batch.reward, setup.device),
            to_device(batch.discount, setup.device),
            setup._replay_inputs(preprocess, batch.next_observation),
            None if weight is None else to_device(weight, setup.device),
            steps,
        )

    def taken(self, outputs: Tensor) -> Tensor:
        """Of a Q-network's outputs, those of the actions that were taken."""
        return of_actions(outputs, self.action)

    def mean(self, losses: Tensor) -> Tensor:
        """The mean of one loss for each transition, weighted as prioritised replay requires."""
        return (losses if self.weight is None else losses.flatten() * self.weight).mean()

    def split(self, size: int) -> list["Transitions"]:
        count = len(self.reward) // size

        def pieces(value: Any) -> Any:
            if isinstance(value, dict):
                columns = {name: pieces(column) for name, column in value.items()}
                return [{name: column[index] for name, column in columns.items()} for index in range(count)]
            if isinstance(value, np.ndarray):
                return value.reshape(count, size)
            return [None] * count if value is None else value.split(size)

        return [Transitions(*fields) for fields in zip(*map(pieces, vars(self).values()), strict=True)]


def of_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """From (batch, actions, ...) to (batch, ...)."""
    index = actions.view(-1, *[1] * (outputs.ndim - 1))
    return outputs.gather(1, index if outputs.ndim == 2 else index.expand(-1, 1, outputs.shape[2])).squeeze(1)


class Update(NamedTuple):
    """What one update reports. Tensors stay on the device, so that a GPU is not waited for."""

    priorities: Tensor | None = None
    """Each transition's error, for prioritised replay."""
    metrics: Mapping[str, Tensor] = {}
    """Each is averaged, over its elements and over updates, and logged as `train/NAME`."""

    def adding(self, metrics: Mapping[str, Tensor]) -> "Update":
        return Update(self.priorities, joined_metrics(self.metrics, metrics))


class Algorithm(Protocol):
    """Training goes in rounds. With `train.overlap`, a round's updates run beside its acting and preparing, which
    must then read nothing that `update` writes."""

    def act(self, inputs: Tensors, step: int, rng: np.random.Generator) -> np.ndarray:
        """An action for each training environment, exploration included."""

    def value(self, inputs: Tensors, step: int) -> np.ndarray:
        """The expected return of each observation, for `episode/q0`."""

    def end_episode(self, index: int) -> None:
        """The episode in this environment has ended."""

    def begin_round(self, step: int) -> None:
        """Refresh the copies that act and bootstrap. No other method runs meanwhile."""

    def prepare(self, batch: Transitions) -> Transitions:
        """Do work for several of the next round's updates at once. A resume repeats it, so it changes no state."""

    def update(self, batch: Transitions, step: int) -> Update:
        """Learn from one batch."""

    def metrics(self, step: int) -> Mapping[str, float]:
        """Present values, such as ε, which are logged as `train/NAME`."""

    def state(self) -> dict[str, Any]:
        """All that a resume needs, apart from the network's weights."""

    def load_state(self, state: dict[str, Any]) -> None: ...


class AlgorithmClass(Protocol):
    """What `agent.kind` names."""

    def build_network(self, setup: Setup) -> PolicyNetwork:
        """A class method: the module that is saved, evaluated and exported. It is built on the CPU."""

    def __call__(self, network: Any, setup: Setup) -> Algorithm:
        """`network` is on the device by now, with the weights to go on from. Updates change it in place."""
