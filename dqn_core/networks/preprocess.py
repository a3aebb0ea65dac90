"""From stacked observations in their stored dtype to the float tensors that a network takes."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from dqn_core.envs.actor import MEMORY
from dqn_core.envs.spaces import MASK, Part, Spaces
from dqn_core.errors import InputError
from dqn_core.networks.memory import PREVIOUS_ACTION, STATES, PreviousAction
from dqn_core.networks.running import RewardScale, RunningStatistics
from dqn_core.replay.log import OBSERVATION
from dqn_core.spec.network import ConvLayer, NetworkSpec

Tensors = dict[str, Tensor]
"""A batch of observations, by the name of each part."""

PID_TERMS = "pid_terms"

_NAMED_STACKS = {"none": [], "mnih2013": [(16, 8, 4), (32, 4, 2)], "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)]}
UNBOUNDED = 1e30  # simulators write the largest float32 for "no bound"


def conv_layers(spec: NetworkSpec) -> list[ConvLayer]:
    if isinstance(spec.conv, list):
        return spec.conv
    if spec.conv == "impala":  # each stage shrinks an image as this layer would
        return [ConvLayer(channels=channels, kernel=3, stride=2, padding=1) for channels in spec.impala.channels]
    layers = _NAMED_STACKS["nature" if spec.conv == "auto" else spec.conv]
    return [ConvLayer(channels=channels, kernel=kernel, stride=stride) for channels, kernel, stride in layers]


def conv_output_side(side: int, layers: list[ConvLayer]) -> int:
    """An image's side after the layers, or 0 if it is too small for them."""
    for layer in layers:
        side = (side + 2 * layer.padding - layer.kernel) // layer.stride + 1
        if side < 1:
            return 0
    return side


class OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, first: np.ndarray, counts: np.ndarray, stack: int) -> None:
        super().__init__()
        first, counts = (np.tile(array.ravel().astype(np.int64), stack) for array in (first, counts))
        self.register_buffer("offsets", torch.from_numpy(counts.cumsum() - counts - first), persistent=False)
        self.is_image = False
        self.shape: tuple[int, ...] = (int(counts.sum()),)

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        columns = values.flatten(1).long() + self.offsets
        return columns.new_zeros((values.shape[0], *self.shape), dtype=dtype).scatter(1, columns, 1.0)


class _Motion(nn.Module):
    """Scales a stack's newest frame, and turns each older one into its change to the next, in one product."""

    weight: Tensor
    bias: Tensor

    def __init__(self, shape: tuple[int, ...], stack: int, spec: NetworkSpec, scale: float) -> None:
        super().__init__()
        channels, height, width = shape
        frames = (torch.eye(stack).roll(1, 0) - torch.eye(stack)) / scale
        frames[:, -1] = torch.eye(stack)[-1] / spec.pixel_scale
        bias = -spec.pixel_offset * frames[:, -1].repeat_interleave(channels // stack)
        pixel = torch.kron(frames, torch.eye(channels // stack))
        pixels = math.gcd(height * width, 4)  # to a row of the product, since narrow ones are slow
        self.register_buffer("weight", torch.block_diag(*[pixel] * pixels), persistent=False)
        self.register_buffer("bias", bias.repeat(pixels), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        last = images.permute(0, 2, 3, 1)
        rows = torch.addmm(self.bias.to(last.dtype), last.reshape(-1, len(self.bias)), self.weight.to(last.dtype))
        return rows.view(last.shape).permute(0, 3, 1, 2)


class Numbers(nn.Module):
    """A Box or MultiBinary part. Images come out as (batch, stack × channels, height, width)."""

    centre: Tensor | None
    radius: Tensor | None

    def __init__(self, part: Part, spec: NetworkSpec, stack: int) -> None:
        super().__init__()
        space, shape = part.space, part.field.shape
        self._channels_last = len(shape) == 3 and _has_channels_last(shape, spec.channels)
        sides = shape[:2] if self._channels_last else shape[-2:]
        layers = conv_layers(spec)
        self.is_image = bool(layers) and len(shape) in (2, 3) and conv_output_side(min(sides), layers) > 0
        self.shape = (stack, *shape) if stack > 1 else shape or (1,)
        if self.is_image:
            self.shape = (stack * math.prod(shape) // math.prod(sides), *sides)
        self.pixels: tuple[float, float] | None = None
        """The offset to subtract, and the factor after it."""
        self._motion = None
        self.statistics: RunningStatistics | None = None
        self.limit: float | None = None
        """The bound to which scaled values are clipped."""
        centre = radius = None
        if isinstance(space, Box) and (space.low == 0).all() and (space.high == 255).all():
            self.pixels = (spec.pixel_offset, 1 / spec.pixel_scale)
            if spec.motion_scale and self.is_image and stack > 1:
                self._motion = _Motion(self.shape, stack, spec, spec.motion_scale)
        elif isinstance(space, Box) and spec.normalize == "running":
            self.statistics, self.limit = RunningStatistics(shape), RunningStatistics.LIMIT
        elif isinstance(space, Box) and spec.normalize:
            low, high = space.low.astype(np.float64), space.high.astype(np.float64)
            bounded = (low > -UNBOUNDED) & (high < UNBOUNDED) & (low < high)
            low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
            centre, radius = (torch.tensor(x / 2, dtype=torch.float32) for x in (high + low, high - low))
        self.register_buffer("centre", centre, persistent=False)
        self.register_buffer("radius", radius, persistent=False)

    def scaling(self) -> tuple[Tensor, Tensor] | None:
        """What `network.normalize` subtracts from each element, and what it then divides by."""
        if self.statistics is not None:
            return self.statistics.scaling()
        return None if self.centre is None or self.radius is None else (self.centre, self.radius)

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        if scaling := self.scaling():
            values = (values.float() - scaling[0]) / scaling[1]
        if self.limit:
            values = values.clamp(-self.limit, self.limit)
        if self.is_image and self._channels_last:
            values = values.permute(0, 2, 3, 1, 4).flatten(3).permute(0, 3, 1, 2)
        elif values.shape[1:] != self.shape:
            values = values.reshape(-1, *self.shape)
        if self.is_image:
            values = values.contiguous(memory_format=image_layout(values.device))
        if self._motion is not None:
            return self._motion.forward(values.to(dtype))
        if self.pixels is None:
            return values.to(dtype)
        offset, factor = self.pixels
        return torch.rsub(values.to(dtype), -offset * factor, alpha=-factor)  # (values − offset) × factor, in one pass


def image_layout(device: torch.device) -> torch.memory_format:
    """The fastest layout of images: channels last, except on MPS, where its gradients are wrong before macOS 15."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def _has_channels_last(shape: tuple[int, ...], choice: str) -> bool:
    if choice != "auto":
        return choice == "last"
    if (shape[0] == shape[1]) != (shape[1] == shape[2]):  # the two equal sides are height and width
        return shape[0] == shape[1]
    return shape[2] < shape[0]


class Preprocess(nn.Module):
    """Scales observations and makes categorical parts one-hot, without weights. Pixels stay uint8 up to here.

    Of a stack of action masks, the newest passes through as bool. It has no entry in `shapes`. Nor have the last
    `pid_terms` numbers of the newest observation, which also pass unscaled, as `PID_TERMS`.
    """

    def __init__(
        self, spaces: Spaces, spec: NetworkSpec, stack: int, return_scale: float | None = None, pid_terms: int = 0
    ) -> None:
        super().__init__()
        self._pid_terms = pid_terms
        self.spaces, self.masked = spaces, spaces.masked
        self.reward_scale = RewardScale(return_scale) if return_scale else None
        parts: dict[str, OneHot | Numbers] = {
            name: OneHot(*part.categories, stack) if part.categories else Numbers(part, spec, stack)
            for name, part in spaces.observation_parts.items()
        }
        self.parts = parts
        self.previous_action = PreviousAction(spaces.action) if spec.recurrent else None
        self.shapes = {name: part.shape for name, part in parts.items()}
        self.images = [name for name, part in parts.items() if part.is_image]
        self.only_pixels = all(isinstance(part, Numbers) and part.is_image and part.pixels for part in parts.values())
        self._parts = nn.ModuleList(parts.values())
        if spec.conv != "auto" and conv_layers(spec) and not self.images and not spec.module:
            raise InputError(
                f"network.conv needs an image that is large enough for its layers, but the observation "
                f"space is {spaces.observation}. Set network.conv to auto."
            )

    def forward(self, observation: Tensors, dtype: torch.dtype = torch.float32) -> Tensors:
        inputs = {name: part(observation[name], dtype) for name, part in self.parts.items()}
        if self._pid_terms:
            inputs[PID_TERMS] = observation[OBSERVATION][:, -1, -self._pid_terms :].contiguous()
        if MEMORY in observation:
            inputs |= self.of_memory(observation[MEMORY])
        return inputs | {MASK: observation[MASK][:, -1] != 0} if self.masked else inputs

    def of_memory(self, memory: Tensor) -> Tensors:
        """Split the `Actor`'s memory into the inputs of recurrent towers. A history from replay has no states."""
        assert self.previous_action
        inputs, states = {PREVIOUS_ACTION: self.previous_action(memory)}, memory[:, self.previous_action.columns :]
        return inputs | {STATES: states.contiguous()} if states.shape[1] else inputs

    @property
    def reward_unit(self) -> float:
        """The simulator's reward that the learner sees as 1. A network's values times this are the simulator's."""
        return 1.0 if self.reward_scale is None else self.reward_scale.unit

    @property
    def statistics(self) -> dict[str, RunningStatistics]:
        """The statistics of `network.normalize: running`, by part."""
        numbers = {name: part for name, part in self.parts.items() if isinstance(part, Numbers)}
        return {name: part.statistics for name, part in numbers.items() if part.statistics is not None}
