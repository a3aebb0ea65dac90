"""Shrinking a simulator's frames to what the network sees."""

from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from dqn_core.errors import InputError
from dqn_core.spec.env import Pixels

cv2.setNumThreads(0)  # frames are too small to share out, and the cores have other work


def is_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3)


def shrink(frame: np.ndarray, options: Pixels) -> np.ndarray:
    """Crop, grey and resize one uint8 frame. The result is (height, width) or (height, width, 3)."""
    if is_channels_first(frame.shape):
        frame = np.ascontiguousarray(frame.transpose(1, 2, 0))
    if options.crop:
        (top, left), (height, width) = options.crop.offset, options.crop.size
        frame = frame[top : top + height, left : left + width]
    if options.grayscale and frame.shape[2:] == (3,):
        frame = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
    return cv2.resize(frame, options.size[::-1], interpolation=cv2.INTER_AREA)


class PixelObservation(gym.ObservationWrapper[np.ndarray, Any, np.ndarray]):
    def __init__(self, env: gym.Env[Any, Any], options: Pixels) -> None:
        super().__init__(env)
        space = env.observation_space
        shape = tuple(space.shape or ())
        sides = shape[1:] + shape[:1] if is_channels_first(shape) else shape
        if space.dtype != np.uint8 or len(sides) < 2 or sides[2:] not in ((), (1,), (3,)):
            raise InputError(
                f"env.pixels needs grey or RGB uint8 images, but the observation space is {space}. "
                "Set env.pixels to null and network.conv to auto, or start from a preset for vectors, such as cartpole."
            )
        if options.crop and (np.add(options.crop.offset, options.crop.size) > sides[:2]).any():
            raise InputError(f"env.pixels.crop reaches outside the {sides[0]}×{sides[1]} frame.")
        self._options = options
        self._shape = shape
        self.observation_space = gym.spaces.Box(0, 255, shrink(np.zeros(shape, np.uint8), options).shape, np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        frame = np.asarray(observation)
        # Resizing would hide a frame of the wrong size from every later check.
        if frame.shape != self._shape:
            raise ValueError(f"its frame has shape {frame.shape}, but its space declares {self._shape}")
        return shrink(frame, self._options)
