"""What the built-in algorithms share: copies of the network that act and bootstrap, optimisers, and their state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dqn_core.algorithms.acting import ActingFunction
from dqn_core.algorithms.frozen_values import GuardedCapture
from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.algorithms.protocol import Setup, Transitions, Update
from dqn_core.capture.capture import Argument, Captured, Result
from dqn_core.envs.spaces import MASK
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.tensors import copy_tensors, load_weights, to_array, weights_of
from dqn_core.seeds import derive_seed
from dqn_core.spec.metric_names import joined_metrics

Network = TypeVar("Network", bound=PolicyNetwork)


@contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Keep passes that train none of a network's weights from dropping units or moving a BatchNorm's statistics."""
    training = [module for module in network.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


class BaseAlgorithm(ABC, Generic[Network]):
    """An `Algorithm` that lacks only `build_network`, `act` and `update`."""

    reward_bonus: tuple[float, float] | None = (0.0, 0.0)
    """The least and the most that the target adds to a reward, for the warning about runaway Q values."""

    capture = False
    """Short for `Capabilities(capture=True)`, except that subclasses inherit it, and it covers a `network.module`."""

    def __init__(self, network: Network, setup: Setup) -> None:
        self.spec, self.spaces, self.options, self.device = setup.spec, setup.spaces, setup.options, setup.device
        self.online = network
        self.acting_network = network.frozen_copy(setup.dtype)
        """A copy of `online` that stands still during a round, so acting can run beside the updates."""
        kind = self.spec.agent.target.kind
        # Small steps of a moving average would be rounded away in bf16.
        target_dtype = setup.dtype if kind == "hard" else torch.float32
        self.target = network if kind == "none" else network.frozen_copy(target_dtype)
        self.optimizers: dict[str, Any] = {}
        """The optimisers by name. Each is saved by its `state_dict`."""
        self.updates = 0
        self._prefill = setup.prefill
        self._online_tensors, self._acting_tensors, self._target_tensors = (
            list(copy.state_dict().values()) for copy in (self.online, self.acting_network, self.target)
        )
        self._kernels = setup.kernels if setup.capabilities.capture else None
        self._guard_period = setup.guard_period
        self._programs: dict[object, Callable[[Transitions], tuple[Update, list[list[Tensor]]]]] = {}
        self.captured_functions: list[Captured[Any, Any]] = []
        """The functions that `captured` has returned."""
        self._logged: dict[str, Tensor] = {}
        if self.spec.network.recurrent:
            self._recurrent_states = self.captured(self.acting_network.recurrent_states)

    @classmethod
    @abstractmethod
    def build_network(cls, setup: Setup) -> Network: ...

    @abstractmethod
    def act(self, inputs: Tensors, step: int, rng: np.random.Generator) -> np.ndarray: ...

    @abstractmethod
    def update(self, batch: Transitions, step: int) -> Update: ...

    @torch.no_grad()
    def value(self, inputs: Tensors, step: int) -> np.ndarray:
        return to_array(self.acting_network.value(inputs))

    @torch.inference_mode()
    def recurrent_states(self, inputs: Tensors) -> np.ndarray:
        return to_array(self._recurrent_states(inputs))

    def end_episode(self, index: int) -> None:
        pass

    def begin_round(self, step: int) -> None:
        copy_tensors(self._acting_tensors, self._online_tensors)
        target = self.spec.agent.target
        if target.kind == "hard" and step % target.period < self.spec.round_steps:
            copy_tensors(self._target_tensors, self._online_tensors)

    def prepare(self, batch: Transitions) -> Transitions:
        return batch

    def metrics(self, step: int) -> Mapping[str, float]:
        return {}

    def state(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "target": None if self.target is self.online else weights_of(self.target),
            # Without overlap, it is a copy of the online network whenever a checkpoint is taken.
            "acting_network": weights_of(self.acting_network) if self.spec.train.overlap else None,
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        for network, weights in ((self.target, state["target"]), (self.acting_network, state["acting_network"])):
            if weights is not None:
                load_weights(network, weights)
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])

    def action_mask(self, inputs: Tensors) -> np.ndarray | None:
        """The legal actions of each input, as `epsilon_greedy` takes them. None without `env.action_mask`."""
        return to_array(inputs[MASK]) if self.spaces.masked else None

    def move_soft_target(self) -> None:
        """If `agent.target.kind` is `soft`, move the target network towards the online one by `tau`."""
        if self.spec.agent.target.kind == "soft":
            for target, online in zip(self._target_tensors, self._online_tensors, strict=True):
                if target.is_floating_point():
                    target.lerp_(online, self.spec.agent.target.tau)
                else:
                    target.copy_(online)

    def log_metric(self, name: str, values: Tensor) -> None:
        """From within an update: log the mean of `values` as `train/NAME`."""
        self._logged[name] = values

    def take_logged(self) -> dict[str, Tensor]:
        logged, self._logged = self._logged, {}
        return logged

    def captured(self, function: Callable[[Argument], Result]) -> Callable[[Argument], Result]:
        """Return `function`, which takes one argument, as a captured program if this class allows it."""
        if not (kernels := self._kernels):
            return function
        period = self._guard_period
        captured = GuardedCapture(function, kernels, self, period) if period else Captured(function, kernels)
        self.captured_functions.append(captured)
        return captured

    def acting_function(self, function: Callable[[Any], Tensor]) -> ActingFunction:
        """Capture a function of `inputs` or `(inputs, noise)` for `act`, which calls it with the noise as an array."""
        return ActingFunction(self.captured(function), self.device)

    def run_update(self, learn: Callable[[Transitions], Update], batch: Transitions, step: int) -> Update:
        """Set the learning rates, and run the method `learn` as one captured program.

        For a group of batches, each of the result's tensors has a first axis for the updates.
        """
        optimizers = [optimizer for optimizer in self.optimizers.values() if isinstance(optimizer, Optimizer)]
        for optimizer in optimizers:
            optimizer.schedule(step)
        watched = [optimizer for optimizer in optimizers if optimizer.is_watched]
        if (key := (learn, bool(watched))) not in self._programs:
            self._programs[key] = self.captured(partial(self._reporting, learn, watched))
        program = self._programs[key]
        update: Update
        if batch.updates > 1:
            assert isinstance(program, Captured)
            update, gradients = program.each(replace(batch, updates=1), batch.updates)
        else:
            update, gradients = program(batch)
        for optimizer, found in zip(watched, gradients, strict=True):
            optimizer.note_gradients(found)
        return update

    def _reporting(
        self, learn: Callable[[Transitions], Update], watched: list[Optimizer], batch: Transitions
    ) -> tuple[Update, list[list[Tensor]]]:
        update = learn(batch) or Update()
        return update.adding(self.take_logged()), [optimizer.gradients for optimizer in watched]

    def _minimize(self, optimizer: str, loss: Tensor, priorities: Tensor | None = None, /, **metrics: Tensor) -> Update:
        """Take one step of the optimiser of that name, and report `metrics` with those that were logged."""
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError("a loss must return a tensor of one number, such as batch.mean(losses)")
        self.optimizers[optimizer].minimize(loss)
        metrics = {name: torch.as_tensor(x).detach() for name, x in joined_metrics(metrics, self.take_logged()).items()}
        return Update(priorities, metrics)

    def _random(self, draw: Callable[..., Tensor], shape: tuple[int, ...], purpose: str, updates: int = 1) -> Tensor:
        """Random numbers for the last `updates` updates that were counted, which share the first axis of `shape`.

        They are drawn on the CPU, so they are the same on every device.
        """
        values, generator, seed = torch.empty(shape), torch.Generator(), self.spec.seed
        for number, rows in enumerate(values.chunk(updates), self.updates - updates + 1):
            draw(rows.shape, generator=generator.manual_seed(derive_seed(seed, purpose, number)), out=rows)
        # On MPS, a copy that does not block reads its source after that has been freed.
        return values.to(self.device, non_blocking=self.device.type == "cuda")
