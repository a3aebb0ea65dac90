"""`env.pixels` as torch modules, so that an exported graph takes the simulator's own frames."""

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from dqn_core.envs.pixels import is_channels_first
from dqn_core.spec.env import Pixels

_GREY_WEIGHTS, _GREY_BITS = (9798, 19235, 3735), 15  # OpenCV's fixed-point luma


class _AreaResize(nn.Module):
    """Resizes one axis. torch's own `area` mode averages whole pixels, where OpenCV weighs their shares."""

    sources: Tensor
    weights: Tensor

    def __init__(self, axis: int, before: int, after: int, *, enlarging: bool) -> None:
        super().__init__()
        self._axis = axis
        # OpenCV is asked for its weights, a pixel at a time. It has others if either axis is enlarged.
        units = (np.eye(1, before, index, np.float32) for index in range(before))
        shares = np.stack([cv2.resize(u, (after, 1 + enlarging), interpolation=cv2.INTER_AREA)[0] for u in units])
        sources = np.argsort(shares == 0, axis=0, kind="stable")[: np.count_nonzero(shares, axis=0).max()]
        weights = np.take_along_axis(shares, sources, 0).reshape(len(sources), after, *[1] * (-1 - axis))
        self.register_buffer("sources", torch.tensor(sources))
        self.register_buffer("weights", torch.tensor(weights))

    def forward(self, frames: Tensor) -> Tensor:
        total = frames.index_select(self._axis, self.sources[0]) * self.weights[0]
        for tap in range(1, len(self.sources)):
            total = total + frames.index_select(self._axis, self.sources[tap]) * self.weights[tap]
        return total


class Shrink(nn.Module):
    """`dqn_core.envs.pixels.shrink` in torch, for (batch, stack, *shape). The two agree to within one grey level."""

    def __init__(self, shape: tuple[int, ...], options: Pixels) -> None:
        super().__init__()
        self._options = options
        self._channels_first = is_channels_first(shape)
        height, width = options.crop.size if options.crop else shape[1:] if self._channels_first else shape[:2]
        enlarging = options.size[0] > height or options.size[1] > width
        self._halves = (height, width) == (2 * options.size[0], 2 * options.size[1])
        self.columns = _AreaResize(-2, width, options.size[1], enlarging=enlarging)
        self.rows = _AreaResize(-3, height, options.size[0], enlarging=enlarging)

    def forward(self, frames: Tensor) -> Tensor:
        if frames.ndim == 4:
            frames = frames.unsqueeze(-1)
        elif self._channels_first:
            frames = frames.movedim(2, -1)
        if crop := self._options.crop:
            frames = frames.narrow(2, crop.offset[0], crop.size[0]).narrow(3, crop.offset[1], crop.size[1])
        if self._options.grayscale and frames.shape[-1] == 3:
            red, green, blue = (plane * w for plane, w in zip(frames.int().split(1, -1), _GREY_WEIGHTS, strict=True))
            frames = (red + green + blue + (1 << _GREY_BITS - 1)) // (1 << _GREY_BITS)
        resized: Tensor = self.rows(self.columns(frames.float()))
        # OpenCV rounds ties to even, except in its fast path for halving.
        return ((resized + 0.5).floor() if self._halves else resized.round()).to(torch.uint8).squeeze(-1)
