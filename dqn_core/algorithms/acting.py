"""Acting without a call into torch: the inputs and the actions stay at fixed addresses, and native kernels fill them.

For a small network, making tensors takes ten times as long as the arithmetic.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dqn_core.algorithms.protocol import Setup
from dqn_core.capture.capture import Captured
from dqn_core.envs.actor import Actor
from dqn_core.networks.preprocess import Preprocess, Tensors
from dqn_core.networks.tensors import to_array, to_device


class ReusedInputs(Tensors):
    """A network's inputs whose tensors are overwritten at each step."""


class InputReader:
    """Gives the network's inputs for what `actor` holds at the time."""

    def __init__(self, actor: Actor, preprocess: Preprocess, setup: Setup) -> None:
        self._actor, self._preprocess, self._setup = actor, preprocess, setup
        self._reused: ReusedInputs | None = None
        self._refresh: Callable[[], None] | None = None
        if setup.kernels == "native" and setup.capabilities.reused_inputs and not preprocess.images:
            stacks = {name: torch.from_numpy(values) for name, values in actor.stacks().items()}
            inputs, addresses = self._forward(stacks), {each.data_ptr() for each in stacks.values()}
            if all(each.data_ptr() in addresses for each in inputs.values()):  # they are views of the actor's arrays
                self._reused = ReusedInputs(inputs)
            elif bound := Captured(self._forward, "native").bound(stacks):
                self._reused, self._refresh = ReusedInputs(bound.result), bound.run

    def read(self) -> Tensors:
        """The inputs of all environments."""
        if self._refresh:
            self._refresh()
        return self._reused or self._setup.inputs(self._preprocess, self._actor.stacks())

    def read_some(self, indices: list[int]) -> tuple[Tensors, list[int] | slice]:
        """Inputs that include those of these environments, and their rows in them."""
        if self._reused:
            return self.read(), indices
        return self._setup.inputs(self._preprocess, self._actor.stacks(indices)), slice(None)

    def _forward(self, stacks: Tensors) -> Tensors:
        in_float32 = {name: each.float() if each.dtype == torch.float64 else each for name, each in stacks.items()}
        return self._preprocess.forward(in_float32, self._setup.dtype)


class ActingFunction:
    """Turns a function of `inputs`, or of `(inputs, noise)`, into one that takes the noise and returns the actions as
    arrays. A later call may overwrite its result."""

    def __init__(self, function: Callable[[Any], Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._inputs: Tensors | None = None
        self._bound: tuple[Callable[[], None], np.ndarray | None, np.ndarray] | None = None
        """The call that is bound to `_inputs`, with the arrays of its noise and its result."""

    def __call__(self, inputs: Tensors, noise: np.ndarray | None = None) -> np.ndarray:
        if inputs is not self._inputs and isinstance(inputs, ReusedInputs):
            self._bind(inputs, noise)
        if inputs is self._inputs and self._bound:
            run, own_noise, actions = self._bound
            if own_noise is not None:
                own_noise[...] = noise
            run()
            return actions
        argument = inputs if noise is None else (inputs, to_device(noise, self._device))
        with torch.inference_mode():
            return to_array(self._function(argument))

    def _bind(self, inputs: Tensors, noise: np.ndarray | None) -> None:
        self._inputs, self._bound = inputs, None
        own_noise = None if noise is None else noise.astype(np.float32)
        argument = inputs if own_noise is None else (inputs, torch.from_numpy(own_noise))
        if isinstance(self._function, Captured) and (bound := self._function.bound(argument)):
            self._bound = bound.run, own_noise, bound.result.numpy()
