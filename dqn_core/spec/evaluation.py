"""The `eval` and `gif` sections of a spec, which say how a policy is played outside training."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from dqn_core.spec.section import Probability, Section
from dqn_core.spec.traits import FIXED


class EvalSpec(Section):
    episodes: PositiveInt = 10
    """Episodes per evaluation."""
    steps: PositiveInt | None = None
    """Play for this many steps instead, and score the episodes that end. If none does, the unfinished one counts."""
    epsilon: Probability = 0.0
    """The chance of a random action."""
    max_episode_steps: PositiveInt = 100_000
    """Truncate an episode here, so that evaluation always ends. The default gives way to a longer
    `env.max_episode_steps` or plant's `duration`."""
    q_states: Annotated[NonNegativeInt, FIXED] = 256
    """States drawn once, after prefill, for `eval/avg_max_q`."""


class GifSpec(Section):
    max_frames: PositiveInt = 3000
    """The GIF is cut after this many frames, with a notice."""
    stride: PositiveInt = 1
    """Steps per frame of the GIF."""
    fps: Annotated[float, Field(gt=0, le=50)] = 25.0
    """Frames per second."""
    max_side: PositiveInt = 400
    """Larger frames are scaled down to this many pixels."""
