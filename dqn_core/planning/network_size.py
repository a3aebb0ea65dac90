"""How large a network and its activations are, found without allocating much."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dqn_core.algorithms.build import build_network
from dqn_core.envs.spaces import Spaces
from dqn_core.networks.actor_critic import ActorCritic
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.stochastic_actor_critic import StochasticActorCritic
from dqn_core.networks.tensors import count_weights, observation_to_device
from dqn_core.networks.tower import Tower
from dqn_core.spec.model import Spec

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_MAX_REAL_ELEMENTS = 1 << 24
_VALUES_PER_GRU_UNIT = 8  # its input's three projections, its state, and four for the gradient
_SAMPLES = 2  # users' modules often squeeze a batch of one away


class _Sketching(TorchFunctionMode):
    """Once many elements have been asked for, new tensors get a shape but no memory.

    `torch.device("meta")` does so from the first, but arithmetic on such tensors imports the compiler, which takes
    seconds, and users' code may need their values.
    """

    elements = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            shape = kwargs["size"] if "size" in kwargs else args[0] if isinstance(args[0], tuple | list) else args
            self.elements += math.prod(shape)
            if self.elements > _MAX_REAL_ELEMENTS:
                return torch.empty(shape, dtype=kwargs.get("dtype"), device="meta")
        return func(*args, **kwargs)


def count_weights_unbuilt(spec: Spec, spaces: Spaces) -> int:
    """Count a network's weights without allocating them. If the sketch fails, count those asked for by then."""
    sketch = _Sketching()
    with sketch, suppress(Exception):  # the real build reports what is a real fault
        return count_weights(build_network(spec, spaces))
    return sketch.elements


def count_activations(network: PolicyNetwork, spaces: Spaces, stack: int, history: float = 0) -> int:
    """How many numbers the network's layers put out for one observation, and for its `history` of that many more."""
    observation = {
        name: np.full((_SAMPLES, stack, *part.field.shape), (part.categories or [1])[0], part.field.dtype)
        for name, part in spaces.parts.items()
    }
    inputs = network.preprocess(observation_to_device(observation, torch.device("cpu")))
    towers = [tower for tower in network.modules() if isinstance(tower, Tower)]
    encoding = {layer for tower in towers for layer in tower.encoder.modules()}
    sizes = [_SAMPLES * history * _VALUES_PER_GRU_UNIT * tower.gru.hidden_size for tower in towers if tower.gru]

    def note(layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor) and not any(output is argument for argument in arguments):  # else in place
            sizes.append(output.numel() * (1 + history * (layer in encoding)))

    layers = (layer for layer in network.modules() if not any(True for _ in layer.children()))
    hooks = [layer.register_forward_hook(note) for layer in layers if not isinstance(layer, torch.jit.ScriptModule)]
    network.eval()
    with torch.no_grad():
        if isinstance(network, ActorCritic):  # its `value` asks only one of the critics
            network.q_values(inputs, network.unit_actions(inputs))
        elif isinstance(network, StochasticActorCritic):
            network(inputs)
        else:
            network.value(inputs)
    network.train()
    for hook in hooks:
        hook.remove()
    return int(sum(sizes)) // _SAMPLES
