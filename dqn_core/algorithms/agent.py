"""What all agents share: an online network, the copies that act and bootstrap, and their state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.config.spec import Spec
from dqn_core.envs.spaces import Observation
from dqn_core.networks.layers import draw_noise
from dqn_core.networks.networks import Network
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.tensors import load_weights, observation_to_device, to_array, to_device, weights_of
from dqn_core.replay import Batch
from dqn_core.seeds import derive_seed

N = TypeVar("N", bound=Network)


@dataclass
class Minibatch:
    """Transitions on the device, preprocessed."""

    inputs: Tensors
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_inputs: Tensors
    weight: Tensor | None = None
    """Importance weights, if replay is prioritised."""
    next_outputs: Tensor | None = None
    """The target network's outputs, where they could be worked out ahead of the update."""
    target: Tensor | None = None
    """The whole TD target, likewise."""

    def split(self, size: int) -> list["Minibatch"]:
        count = len(self.reward) // size

        def pieces(value: Tensors | Tensor | None) -> Any:
            if isinstance(value, dict) and value:
                return [dict(zip(value, row, strict=True)) for row in zip(*map(pieces, value.values()), strict=True)]
            return value.split(size) if isinstance(value, Tensor) else [value] * count

        return [Minibatch(*fields) for fields in zip(*map(pieces, vars(self).values()), strict=True)]

    def mean(self, losses: Tensor) -> Tensor:
        return (losses if self.weight is None else losses.flatten() * self.weight).mean()


class Update(NamedTuple):
    """What one update saw, detached and still on the device."""

    loss: Tensor
    outputs: Tensor
    target: Tensor


class Agent(ABC, Generic[N]):
    """`act`, `value` and `prepare` read only frozen copies, so they can run while `update` does."""

    def __init__(self, spec: Spec, network: N, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec
        self.device = device
        self.dtype = dtype
        self.updates = 0
        self.online = network.to(device)
        self.actor = self.online.frozen_copy(dtype)
        kind = spec.agent.target.kind
        # Small steps of a moving average would be rounded away in bf16.
        self.target = self.online.frozen_copy(dtype if kind == "hard" else torch.float32) if kind != "none" else network
        self.optimizers: dict[str, Optimizer] = {}
        self._online_tensors, self._actor_tensors, self._target_tensors = (
            list(copy.state_dict().values()) for copy in (self.online, self.actor, self.target)
        )

    @abstractmethod
    def _look_ahead(self, batch: Minibatch) -> None:
        """Do the part of the updates on `batch` that does not depend on the online network."""

    @abstractmethod
    def _update(self, batch: Minibatch, step: int) -> Update: ...

    def _greedy(self, inputs: Tensors) -> Tensor:
        return self.actor.act(inputs)

    def update(self, batch: Minibatch, step: int) -> Update:
        """One gradient step. It never waits for the device."""
        if self.spec.train.compile:
            torch.compiler.cudagraph_mark_step_begin()
        self.updates += 1
        update = self._update(batch, step)
        # A CUDA graph writes its next results over these.
        return Update(*(tensor.detach().clone() if self.spec.train.compile else tensor.detach() for tensor in update))

    @torch.no_grad()
    def prepare(self, batch: Batch, weight: np.ndarray | None = None) -> list[Minibatch]:
        """Cut one or several batches' worth of transitions into minibatches."""
        device = self.device
        whole = Minibatch(
            self._inputs(batch.observation),
            to_device(batch.action, device),
            to_device(batch.reward, device),
            to_device(batch.discount, device),
            self._inputs(batch.next_observation),
            None if weight is None else to_device(weight, device),
        )
        self._look_ahead(whole)
        return whole.split(self.spec.train.batch_size)

    @torch.inference_mode()
    def act(self, observation: Observation, step: int) -> np.ndarray:
        if self.spec.network.noisy:
            draw_noise(self.actor, derive_seed(self.spec.seed, "actor noise", step))
        return to_array(self._greedy(self._inputs(observation)))

    @torch.no_grad()
    def value(self, observation: Observation, step: int) -> np.ndarray:
        if self.spec.network.noisy:
            draw_noise(self.actor, derive_seed(self.spec.seed, "actor noise", step))
        return to_array(self.actor.value(self._inputs(observation)))

    def refresh_actor(self) -> None:
        torch._foreach_copy_(self._actor_tensors, self._online_tensors)

    def copy_to_target(self) -> None:
        torch._foreach_copy_(self._target_tensors, self._online_tensors)

    def state(self, *, with_actor: bool) -> dict[str, Any]:
        """All but the online weights, which a checkpoint keeps in a file of their own."""
        return {
            "updates": self.updates,
            "target": None if self.target is self.online else weights_of(self.target),
            "actor": weights_of(self.actor) if with_actor else None,
            "optimizers": {
                name: {key: list(map(to_array, tensors)) for key, tensors in optimizer.state().items()}
                for name, optimizer in self.optimizers.items()
            },
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        for network, weights in ((self.target, state["target"]), (self.actor, state["actor"])):
            if weights is not None:
                load_weights(network, weights)
        for name, optimizer in self.optimizers.items():
            for key, tensors in optimizer.state().items():
                for tensor, array in zip(tensors, state["optimizers"][name][key], strict=True):
                    tensor.copy_(torch.tensor(array))

    def _inputs(self, observation: Observation) -> Tensors:
        inputs: Tensors = self.actor.preprocess(observation_to_device(observation, self.device), self.dtype)
        return inputs

    def _move_soft_target(self) -> None:
        if self.spec.agent.target.kind == "soft":
            for target, online in zip(self._target_tensors, self._online_tensors, strict=True):
                if target.is_floating_point():
                    target.lerp_(online, self.spec.agent.target.tau)
                else:
                    target.copy_(online)

    def _compiled(self, function: Callable[[Minibatch, Tensor], Any]) -> Callable[[Minibatch, Tensor], Any]:
        if not self.spec.train.compile:
            return function
        return torch.compile(function, mode="reduce-overhead" if self.device.type == "cuda" else None)
