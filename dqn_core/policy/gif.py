"""Recording an episode as a GIF, a frame at a time, so that its length costs no memory."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gymnasium as gym
import numpy as np
from PIL import GifImagePlugin, Image, ImageChops

from dqn_core.envs.simulator import blaming_simulator
from dqn_core.envs.spaces import Env, as_array
from dqn_core.errors import InputError
from dqn_core.policy.evaluation import Transition, play, step_limit
from dqn_core.policy.policy import Policy
from dqn_core.runs.files import atomic_file
from dqn_core.spec.evaluation import EvalSpec, GifSpec

logger = logging.getLogger(__name__)

_SMALLEST_SIDE = 256  # a frame that fits in it twice or more is enlarged, by a whole factor that keeps it sharp


class CannotRender(InputError):
    """The simulator draws no RGB frames."""


@dataclass(frozen=True)
class RecordedGif:
    path: Path
    frames: int
    steps: int
    score: float
    cut: bool


class GifWriter:
    """Writes a GIF a frame at a time, where Pillow's own `save_all` would hold every frame until the end."""

    def __init__(self, file: BinaryIO, options: GifSpec) -> None:
        self.frames = 0
        self._file = file
        self._options = options
        self._previous: Image.Image | None = None

    def add(self, frame: np.ndarray) -> None:
        frame = as_array(frame)
        if frame.dtype.kind == "f" and frame.max() <= 1:
            frame = frame * 255
        image = Image.fromarray(frame.astype(np.uint8, copy=False)).convert("RGB")
        image.thumbnail((self._options.max_side,) * 2, Image.Resampling.BOX)
        if (factor := min(_SMALLEST_SIDE, self._options.max_side) // max(image.size)) > 1:
            image = image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
        box = (0, 0, *image.size)
        if self._previous is not None:
            box = ImageChops.difference(image, self._previous).getbbox() or (0, 0, 1, 1)
        changed = image.crop(box).quantize()
        if self._previous is None:
            self._file.writelines(GifImagePlugin.getheader(changed.copy(), info={"loop": 0})[0])
        duration = round(1000 / self._options.fps)
        self._file.writelines(GifImagePlugin.getdata(changed, box[:2], duration=duration, include_color_table=True))
        self._previous = image
        self.frames += 1

    def finish(self) -> None:
        self._file.write(b";")


class _KeepFrame(gym.Wrapper[Any, Any, Any, Any]):
    """Draws after every `stride` steps and at an episode's end, before the automatic reset wipes the scene."""

    def __init__(self, env: Env, name: str | None, stride: int, frames: list[Any]) -> None:
        super().__init__(env)
        self._name, self._stride, self._frames = name, stride, frames
        self._steps = 0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if self._steps % self._stride == 0 or result[2] or result[3]:
            with blaming_simulator(self._name, "render"):
                self._frames.append(self.env.render())
        self._steps += 1
        return result


def record_gif(
    policy: Policy,
    path: Path,
    options: GifSpec,
    playing: EvalSpec,
    seed: int,
    watch: Callable[[Transition], None] = lambda _: None,
) -> RecordedGif:
    name, frames = policy.spec.env.name, list[Any]()
    if not policy.env_factory.can_render():
        raise CannotRender(f"'{name}' cannot render: 'rgb_array' is not among its render modes.")

    def make_env() -> Env:
        env = policy.env_factory(render=True, max_episode_steps=step_limit(policy.spec.env, playing))
        return _KeepFrame(env, name, options.stride, frames)

    one_episode = playing.model_copy(update={"episodes": 1, "steps": None})
    number, score, steps, cut = 0, 0.0, 0, False
    transitions = play(policy, make_env, one_episode, seed, count=1, workers=None)
    with atomic_file(path) as file, closing(transitions):
        writer = GifWriter(file, options)
        for transition in transitions:
            watch(transition)
            if transition.episode != number:  # the simulator was restarted
                number, score, steps, writer = transition.episode, 0.0, 0, GifWriter(file, options)
                file.truncate(file.seek(0))
            score, steps = score + transition.result.reward, steps + 1
            if frames and (frame := frames.pop()) is not None:
                writer.add(frame)
            if not writer.frames:
                raise CannotRender(f"'{name}' cannot render: its render method returns nothing.")
            if cut := writer.frames >= options.max_frames and transition.result.last_observation is None:
                logger.warning("The GIF is cut after %s frames, at gif.max_frames.", f"{writer.frames:,}")
                break
        writer.finish()
    return RecordedGif(path, writer.frames, steps, score, cut)
