"""The `network`, `agent` and `optimizer` sections of a spec."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from dqn_core.errors import suggest
from dqn_core.spec.kinds import KINDS
from dqn_core.spec.section import Section
from dqn_core.spec.traits import CHANGEABLE, PER_PHASE

Probability = Annotated[float, Field(ge=0, le=1)]


class Ramp(Section):
    """A value that moves with the step count, prefill included."""

    start: NonNegativeFloat = 1.0
    """The value until `after`."""
    end: NonNegativeFloat = 1.0
    """The value from `after + steps` on."""
    steps: PositiveInt = 100_000
    """How long the change takes."""
    after: NonNegativeInt = 0
    """The step at which the change begins."""
    shape: Literal["linear", "exponential"] = "linear"
    """`exponential` multiplies by the same factor at every step."""

    @model_validator(mode="after")
    def _exponential_is_positive(self) -> Self:
        if self.shape == "exponential" and not (self.start and self.end):
            raise ValueError("an exponential change needs start and end above 0")
        return self

    def at(self, step: int) -> float:
        done = min(max((step - self.after) / self.steps, 0.0), 1.0)
        if self.shape == "exponential":
            return float(self.start * (self.end / self.start) ** done)
        return self.start * (1 - done) + self.end * done


class Epsilon(Ramp):
    start: Probability = 1.0
    """The value until `after`."""
    end: Probability = 0.05
    """The value from `after + steps` on."""


class Sigma(Ramp):
    start: NonNegativeFloat = 0.1
    """The value until `after`."""
    end: NonNegativeFloat = 0.1
    """The value from `after + steps` on."""


class Beta(Ramp):
    start: Probability = 0.4
    """The value until `after`."""
    end: Probability = 1.0
    """The value from `after + steps` on."""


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
    """Those of each stage. A stage is a convolution, a max-pool that halves the image, and two residual blocks."""
    pool: PositiveInt | None = None
    """Max-pool the last stage's output to this many cells a side."""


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
    hidden: list[PositiveInt] = Field(default_factory=lambda: [256, 256])
    """Widths of the dense layers."""
    activation: Literal["relu", "tanh", "elu", "silu"] = "relu"
    """After every convolution and dense layer."""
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
    """What those observations are then divided by."""
    motion_scale: PositiveFloat | None = None
    """In a stack of such images, replace each frame but the newest by its change to the next one, divided by
    this. A still background then cancels out, and small moving things are learned sooner."""
    normalize: bool | Literal["running"] = False
    """For every other Box. `true` maps each element that has finite bounds to −1..1. `running` standardises each
    element by the mean and spread of all observations so far, which become part of the policy."""


class Target(Section):
    kind: Literal["none", "hard", "soft"] = "hard"
    """`none` bootstraps from the online network, `hard` from a periodic copy, `soft` from a moving average."""
    period: Annotated[PositiveInt, PER_PHASE] = 1000
    """Steps between hard copies. A copy is made at the next boundary between rounds."""
    tau: Annotated[float, Field(gt=0, le=1), PER_PHASE] = 0.005
    """How far a soft target moves at each update."""


class Noise(Section):
    kind: Literal["gaussian", "ou"] = "gaussian"
    """`ou` is an Ornstein-Uhlenbeck process, restarted with each episode."""
    sigma: Sigma = Sigma()
    """Standard deviation, in half-widths of each action's range."""
    theta: NonNegativeFloat = 0.15
    """How strongly `ou` is pulled back to zero, per unit of time."""
    dt: PositiveFloat = 1.0
    """The time that one step takes, for `ou`."""


class Td3(Section):
    policy_delay: PositiveInt = 2
    """Critic updates per update of the actor and the targets."""
    target_noise: NonNegativeFloat = 0.2
    """Standard deviation of the noise on target actions, in half-widths."""
    target_noise_clip: NonNegativeFloat = 0.5
    """The bound on that noise."""


class Sac(Section):
    initial_temperature: PositiveFloat = 1.0
    """The weight of the policy's entropy beside the rewards."""
    learn_temperature: bool = True
    """Adjust the temperature, at the actor's learning rate, so that the entropy approaches its target."""
    target_entropy: Annotated[float | None, PER_PHASE] = None
    """In nats, for actions scaled to −1..1. Unset, minus the number of an action's elements."""


class Munchausen(Section):
    alpha: Probability = 0.9
    """The weight of the taken action's log-probability, which is added to the reward."""
    tau: PositiveFloat = 0.03
    """The temperature of the softmax policy, in units of reward."""
    bonus_from: Literal["target", "online"] = "target"
    """The network that gives that log-probability. `online` saves a forward pass (Clark et al. 2025)."""


class Iqn(Section):
    samples: Annotated[int, Field(ge=1, le=1024)] = 8
    """Quantile levels drawn for each prediction and each target. Acting averages as many evenly spaced ones."""
    cosines: PositiveInt = 64
    """The size of a level's embedding."""


class AgentSpec(Section):
    kind: Literal[*KINDS] | Annotated[str, Field(pattern=":")] = "dqn"  # type: ignore[valid-type]
    """`dqn` for discrete actions, `ddpg`, `td3` or `sac` for Box actions, or your own class as `module:Class`."""
    options: Annotated[dict[str, Any], PER_PHASE] = Field(default_factory=dict)
    """The settings of your own class."""
    gamma: Annotated[Probability, PER_PHASE] = 0.99
    """Discount per step."""
    n_step: Annotated[int, Field(ge=1, le=1000)] = 1
    """Rewards summed before bootstrapping."""
    double: bool = False
    """The online network picks the next action and the target network values it (van Hasselt et al. 2016)."""
    loss: Literal["huber", "squared", "c51", "quantile", "iqn"] = "huber"
    """`squared` is half the squared error. `c51`, `quantile` (QR-DQN) and `iqn` learn the return's distribution."""
    atoms: Annotated[int, Field(ge=2)] = 51
    """Atoms of `c51`, or quantiles of `quantile`."""
    v_min: float = -10.0
    """The lowest atom of `c51`."""
    v_max: float = 10.0
    """The highest atom of `c51`."""
    iqn: Iqn = Iqn()
    """The settings of the loss `iqn`: implicit quantile networks (Dabney et al. 2018)."""
    munchausen: Munchausen | None = None
    """Munchausen targets (Vieillard et al. 2020), for `dqn`. `{}` takes the defaults."""
    conservative: Annotated[NonNegativeFloat | None, PER_PHASE] = None
    """The weight of conservative Q-learning's penalty (Kumar et al. 2020), such as 1, for `dqn` on recorded data."""
    behavior_cloning: Annotated[NonNegativeFloat | None, PER_PHASE] = None
    """α of TD3+BC (Fujimoto and Gu 2021), such as 2.5, for `ddpg` and `td3` on recorded data. The lower it is, the
    closer the actor stays to the recorded actions. Unset or 0, it clones nothing."""
    clip_rewards: bool = False
    """The learner sees rewards clipped to −1..1. Scores and stored rewards are never clipped."""
    life_loss: bool = False
    """The learner takes a lost Atari life as terminal. The game goes on, and is scored to its end."""
    target: Target = Target()
    """The network that targets bootstrap from. `ddpg`, `td3` and `sac` default to `soft`."""
    epsilon: Annotated[Epsilon, PER_PHASE] = Epsilon()
    """The chance of a random action, for `dqn`."""
    noise: Annotated[Noise, PER_PHASE] = Noise()
    """Exploration noise, for `ddpg` and `td3`."""
    td3: Annotated[Td3, PER_PHASE] = Td3()
    """What `td3` adds to `ddpg`, beside a second critic."""
    sac: Sac = Sac()
    """The temperature of `sac`."""

    @field_validator("kind", mode="before")
    @classmethod
    def _known_kind(cls, value: Any) -> str:
        name = str(value).strip()
        if isinstance(value, str) and ":" in name:
            return name
        if name.lower() not in KINDS:
            raise ValueError(f"{value!r:.60} is not an option.{suggest(name, KINDS)} Name your own as 'module:Class'")
        return name.lower()

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError("v_min must be below v_max")
        if self.double and self.target.kind == "none":
            raise ValueError("double needs a target network, but target.kind is 'none'")
        if self.double and self.munchausen:
            raise ValueError(
                "double picks one next action, but munchausen averages over all of them. "
                "Set agent.munchausen to null, or agent.double to false"
            )
        return self


class OptimizerSpec(Section):
    kind: Literal["adam", "rmsprop"] = "adam"
    """`rmsprop` adds `eps` inside the square root, as the 2013 and 2015 results did, and torch's does not."""
    lr: Annotated[PositiveFloat, CHANGEABLE, PER_PHASE] = 1e-3
    """Learning rate."""
    lr_scale: Annotated[Ramp, CHANGEABLE, PER_PHASE] = Ramp()
    """A factor on the learning rate."""
    eps: PositiveFloat = 1e-8
    """Keeps the step finite where gradients are tiny."""
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """Decay of RMSprop's averages."""
    centered: bool = False
    """RMSprop divides by the gradient's variance, not its mean square."""
    weight_decay: Annotated[NonNegativeFloat, PER_PHASE] = 0.0
    """L2 penalty, added to the gradient."""
    max_grad_norm: Annotated[PositiveFloat | None, PER_PHASE] = None
    """Scale the gradient down to this overall L2 norm."""
