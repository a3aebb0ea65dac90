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


def input_reader(actor: Actor, preprocess: Preprocess, setup: Setup) -> Callable[[], Tensors]:
    """Return a function that gives the network's inputs for all that `actor` holds at the time."""
    if setup.kernels == "native" and setup.capabilities.reused_inputs and not preprocess.images:

        def forward(stacks: Tensors) -> Tensors:
            in_float32 = {name: each.float() if each.dtype == torch.float64 else each for name, each in stacks.items()}
            return preprocess.forward(in_float32, setup.dtype)

        stacks = {name: torch.from_numpy(values) for name, values in actor.stacks().items()}
        views, addresses = ReusedInputs(forward(stacks)), {each.data_ptr() for each in stacks.values()}
        if all(each.data_ptr() in addresses for each in views.values()):  # there is nothing to compute
            return lambda: views
        if bound := Captured(forward, "native").bound(stacks):
            refresh, inputs = bound.run, ReusedInputs(bound.result)

            def read() -> Tensors:
                refresh()
                return inputs

            return read
    return lambda: setup.inputs(preprocess, actor.stacks())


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
