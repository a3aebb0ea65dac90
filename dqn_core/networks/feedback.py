"""The network of `bptt`: a linear feedback law with a tower beside it, in the units of the plant's own signals."""

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from dqn_core.control.plants.conditioning import conditioning_of
from dqn_core.envs.spaces import Spaces
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.memory import HISTORY
from dqn_core.networks.preprocess import Tensors
from dqn_core.networks.tower import Tower
from dqn_core.replay.log import OBSERVATION
from dqn_core.spec.model import Spec

_GAIN, _LARGEST_GAIN = 4.0, 0.1  # in an input's useful sizes, and as a share of its range
_RESOLUTION = 2e-7  # of a float32. A signal that varies by less than this share of its size is a constant
_LEAST_CHANGE = 0.005  # in spreads of its signal


class FeedbackNetwork(PolicyNetwork):
    """A controller with no critic. It starts out holding the inputs at their initial values, or as the PID alone.

    Its features are the newest observation and the changes between the frames of the stack, each scaled to a spread
    of 1. Frames that follow each other are nearly equal, so their differences would be slow to learn.
    """

    only_towers = True
    centre: Tensor
    spreads: Tensor
    """The standard deviations of each signal and of its change in a sample, shaped (2, signals). 0 is a constant."""
    divisor: Tensor
    mixing: Tensor
    """From the stack, less `centre` and over `divisor`, to the features."""
    sizes: Tensor
    """How far each input is usefully moved. They are 0 until training has found them."""
    gain: Tensor
    """What an output of 1 adds to each input. With a PID, it is in units of the network's authority."""
    maturity: Tensor
    """How far the warm-up has come, from 0. From 1 on, training takes whole episodes."""
    rest: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, spec: Spec, spaces: Spaces) -> None:
        unscaled = spec.network.model_copy(update={"normalize": False})
        super().__init__(spec.model_copy(update={"network": unscaled}), spaces)
        assert isinstance(spaces.action, Box)
        assert spec.env.plant
        self.stack, (signals,), (actions,) = spec.env.stack, spaces.fields[OBSERVATION].shape, spaces.action.shape
        width = self.stack * signals
        self.tower = Tower(self.preprocess, spec.network, actions)
        self.linear = nn.Linear(width, actions, bias=False)
        for tensor in (*self.tower.head.parameters(), self.linear.weight):
            nn.init.zeros_(tensor)
        shapes = {"centre": (signals,), "spreads": (2, signals), "mixing": (width, width)}
        for name, shape in (shapes | {"sizes": (actions,), "gain": (actions,)}).items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("divisor", torch.ones(signals))
        self.register_buffer("maturity", torch.zeros(1))
        initial = [limits.initial for limits in conditioning_of(spec.env.plant).inputs]
        self.register_buffer("rest", torch.tensor(initial, dtype=torch.float32))
        self.register_buffer("low", torch.tensor(spaces.action.low), persistent=False)
        self.register_buffer("high", torch.tensor(spaces.action.high), persistent=False)

    def features(self, stacks: Tensor) -> Tensor:
        """The features of observations, in the same shape: (..., stack, signals), without that axis for one frame."""
        scaled = ((stacks - self.centre) / self.divisor).reshape(-1, self.mixing.shape[0])
        return (scaled @ self.mixing).view(stacks.shape)

    def _with_features(self, inputs: Tensors) -> Tensors:
        keys = (OBSERVATION, HISTORY + OBSERVATION)
        return inputs | {key: self.features(inputs[key]) for key in keys if key in inputs}

    def demand(self, inputs: Tensors) -> Tensor:
        """The actions before the inputs' limits."""
        inputs = self._with_features(inputs)
        outputs: Tensor = self.gain * (self.tower(inputs) + self.linear(inputs[OBSERVATION].flatten(1)))
        if self.pid is None:
            return self.rest + outputs
        return (self.high + self.low) / 2 + (self.high - self.low) / 2 * self.pid.forward(inputs, torch.tanh(outputs))

    def limited(self, demand: Tensor) -> Tensor:
        """Clip actions to the inputs' limits. At a limit itself the gradient still passes."""
        return torch.where(demand < self.low, self.low, torch.where(demand > self.high, self.high, demand))

    def act(self, inputs: Tensors) -> Tensor:
        return self.limited(self.demand(inputs))

    def value(self, inputs: Tensors) -> Tensor:
        """Not a number, since the network predicts no return."""
        return self.demand(inputs)[:, 0] * torch.nan

    def recurrent_states(self, inputs: Tensors) -> Tensor:
        return super().recurrent_states(self._with_features(inputs))

    def scale_actions(self, sizes: np.ndarray) -> None:
        """Take the useful size of each input, or 0 where that is not known, and set the outputs' gain by it."""
        ranges, found = self.high - self.low, torch.tensor(sizes, dtype=torch.float32)
        self.sizes.copy_(torch.where(found > 0, found, _LARGEST_GAIN * ranges))
        gain = torch.minimum(_GAIN * self.sizes, _LARGEST_GAIN * ranges)
        self.gain.copy_(gain if self.pid is None else (gain / (self.pid.reach * ranges / 2)).clamp(max=1))

    def scale_features(self, stacks: np.ndarray, rate: float) -> None:
        """Move the scales towards those of these observations. A signal that first varies gets its own at once."""
        frames = stacks.reshape(len(stacks), self.stack, -1).astype(np.float64)
        newest, centre, old = frames[:, -1], self.centre.numpy(), self.spreads.numpy().astype(np.float64)
        mean, seen = newest.mean(0), np.stack([newest.std(0), (newest - frames[:, max(self.stack - 2, 0)]).std(0)])
        seen[seen <= _RESOLUTION * np.abs(mean)] = 0
        spreads = np.where(old == 0, seen, np.where(seen == 0, old, old ** (1 - rate) * seen**rate))
        divisor = np.where(spreads[0] > 0, spreads[0], 1.0)
        changes = np.where(spreads[1] > 0, divisor / np.maximum(spreads[1], _LEAST_CHANGE * divisor), 0.0)
        # Each column takes a frame from the next, and the last one takes the newest alone.
        differences = np.eye(self.stack, k=-1) - np.diag(np.arange(self.stack) < self.stack - 1)
        mixing = np.kron(differences, np.diag(changes))
        mixing[-len(mean) :, -len(mean) :] = np.diag(spreads[0] > 0)
        centre = np.where(old[0] == 0, mean, centre + rate * (mean - centre))
        for buffer, values in zip(
            (self.centre, self.spreads, self.divisor, self.mixing), (centre, spreads, divisor, mixing), strict=True
        ):
            buffer.copy_(torch.from_numpy(values))
