"""The `network` section of a spec."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dqn_core.spec.section import Section


class ConvLayer(Section):
    channels: PositiveInt
    """Output channels."""
    kernel: PositiveInt
    """Side of the square kernel."""
    stride: PositiveInt = 1
    """Stride, in both directions."""
    padding: NonNegativeInt = 0
    """Zeros added on every side."""


class Impala(Section):
    channels: list[PositiveInt] = Field(default_factory=lambda: [16, 32, 32], min_length=1)
    """The channels of each stage, which is a convolution, a max-pool that halves the image, and two residual blocks."""
    pool: PositiveInt | None = None
    """Max-pool the last stage's output to this many cells a side."""


class Recurrent(Section):
    size: PositiveInt = 64
    """The numbers that each GRU remembers."""


class NetworkSpec(Section):
    conv: Literal["auto", "none", "mnih2013", "nature", "impala"] | list[ConvLayer] = "auto"
    """Convolutions for images. `auto` is `nature` for images of 36×36 or more, and flattens all else."""
    impala: Impala = Impala()
    """The sizes of `conv: impala`, the residual encoder of Espeholt et al. 2018."""
    channels: Literal["auto", "first", "last"] = "auto"
    """Which axis of a three-axis image holds the channels."""
    module: str | None = None
    """Your `nn.Module`, as `module:Class`, in place of the convolutions. `hidden` and the head follow it."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to `module` after the input shape."""
    recurrent: Recurrent | None = None
    """Remember the episode so far, with a GRU over observations and previous actions. `{}` takes the defaults."""
    hidden: list[PositiveInt] = Field(default_factory=lambda: [256, 256])
    """Widths of the dense layers."""
    critic_hidden: list[PositiveInt] | None = Field(None, min_length=1)
    """Widths of each critic's dense layers. Unset, they are `hidden`."""
    activation: Literal["relu", "tanh", "elu", "silu"] = "relu"
    """The activation after every convolution and dense layer."""
    layer_norm: bool = False
    """Normalise each dense layer before its activation."""
    dueling: bool = False
    """Predict a state value and advantages (Wang et al. 2016)."""
    noisy: PositiveFloat | None = None
    """σ₀ of noisy dense layers (Fortunato et al. 2018), such as 0.5. Unset, layers have no noise."""
    init: Literal["default", "normal"] = "default"
    """`default` is torch's; `normal` draws weights from N(0, 0.01²) and sets biases to 0.1."""
    pixel_offset: float = 0.0
    """Subtracted from uint8 observations that range over 0..255."""
    pixel_scale: PositiveFloat = 255.0
    """What uint8 observations are divided by, after `pixel_offset`."""
    motion_scale: PositiveFloat | None = None
    """In a stack of uint8 images, replace each frame but the newest by its change to the next one, divided by
    this. A still background then cancels out, and small moving things are learned sooner."""
    normalize: bool | Literal["running"] = False
    """How to scale a Box that is no uint8 image. `true` maps each element that has finite bounds to −1..1. `running`
    standardises each element by the mean and spread of all observations so far, which become part of the policy."""

    @property
    def of_critic(self) -> Self:
        return self.model_copy(update={"hidden": self.critic_hidden}) if self.critic_hidden else self
