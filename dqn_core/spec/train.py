"""The `train` and `diagnostics` sections of a spec."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from dqn_core.spec.section import Section
from dqn_core.spec.traits import CHANGEABLE, INCIDENTAL, PER_PHASE


class NearGoal(Section):
    average_return: float
    """The shorter epochs apply while the last `stop.window` training episodes average this much."""
    epoch_steps: PositiveInt
    """While they apply, an epoch also ends at each multiple of this many steps."""


class TrainSpec(Section):
    batch_size: Annotated[PositiveInt, PER_PHASE] = 32
    """Transitions per update."""
    sequence_length: Annotated[int, Field(ge=1, le=1024)] = 32
    """The most transitions in one of a batch's sequences, for `network.recurrent`. It is lowered to a divisor of
    `batch_size`."""
    burn_in: Annotated[int, Field(ge=0, le=1024)] = 32
    """Steps before each sequence that `network.recurrent` reads first, to work out its state."""
    steps_per_update: Annotated[PositiveFloat, PER_PHASE] = 4.0
    """Steps per gradient update, whatever `env.count` is. 0.5 is two updates per step."""
    round_steps: PositiveInt = 32
    """Steps between the actor's refreshes, rounded up to a multiple of `env.count`."""
    overlap: bool = False
    """Collect and sample beside the updates, on a second core. The actor then lags by one round."""
    epoch_steps: Annotated[PositiveInt | None, CHANGEABLE, INCIDENTAL, PER_PHASE] = None
    """Steps per `train_epoch` stage. Unset, a twentieth of the run. No effect on the weights."""
    near_goal: Annotated[NearGoal | None, CHANGEABLE, INCIDENTAL, PER_PHASE] = None
    """Shorter epochs once training goes well, so that `stop.eval_return` is met sooner. No effect on the weights."""
    log_every: Annotated[PositiveInt | None, CHANGEABLE, INCIDENTAL] = None
    """Steps between `train/`, `perf/` and `system/` points. Unset, 1,000, or an epoch if that is shorter."""
    checkpoint_seconds: Annotated[PositiveFloat, CHANGEABLE, INCIDENTAL] = 60.0
    """The longest time between checkpoints. Each epoch, and each stage that training waits for, ends with one too."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], CHANGEABLE] = "auto"
    """`auto` is `bf16` for convolutions on hardware that has it, unless `kernels` are `native`. Weights and outputs
    are always fp32, and `fp32` allows no TF32."""
    threads: Annotated[PositiveInt | None, CHANGEABLE, INCIDENTAL] = None
    """Cores to use. Unset, all that are available."""
    kernels: Annotated[Literal["auto", "native", "cuda_graphs", "torch"], CHANGEABLE, INCIDENTAL] = "auto"
    """What runs the updates. `auto` is `native` where torch would use one CPU thread, and `cuda_graphs` on NVIDIA."""


class DiagnosticsSpec(Section):
    every: PositiveInt | None = None
    """Steps between per-layer diagnostics. Unset, there are none. No effect on the weights."""
