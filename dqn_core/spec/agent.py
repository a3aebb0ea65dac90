"""The `agent` section of a spec."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from dqn_core.errors import suggest
from dqn_core.spec.kinds import KINDS
from dqn_core.spec.ramps import Epsilon, Share, Sigma
from dqn_core.spec.section import Probability, Section
from dqn_core.spec.traits import PER_PHASE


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
    """The bound on `target_noise`'s draws, in half-widths."""


class Sac(Section):
    initial_temperature: PositiveFloat = 1.0
    """The weight of the policy's entropy beside the rewards."""
    learn_temperature: bool = True
    """Adjust the temperature, at the actor's learning rate, so that the entropy approaches its target."""
    target_entropy: Annotated[float | None, PER_PHASE] = None
    """The entropy to aim for, in nats, for actions scaled to −1..1. Unset, minus the number of an action's elements."""


class Ppo(Section):
    epochs: Annotated[int, Field(ge=1, le=1000), PER_PHASE] = 10
    """Passes over each rollout, in minibatches of `train.batch_size`."""
    clip: Annotated[PositiveFloat, PER_PHASE] = 0.2
    """The objective gains nothing from changing an action's probability by more than this share."""
    gae_lambda: Annotated[Probability, PER_PHASE] = 0.95
    """λ of generalised advantage estimation. At 0 advantages rest on the critic, and at 1 on the rewards alone."""
    entropy_weight: Annotated[NonNegativeFloat, PER_PHASE] = 0.0
    """The weight of the policy's entropy in the objective, which keeps it exploring."""
    value_weight: Annotated[NonNegativeFloat, PER_PHASE] = 0.5
    """The weight of the critic's squared error in the objective."""
    initial_std: PositiveFloat = 1.0
    """For a Box: the first standard deviation of the Gaussian, before tanh squashes it into the bounds."""


class Munchausen(Section):
    alpha: Probability = 0.9
    """The weight of the taken action's log-probability, which is added to the reward."""
    tau: PositiveFloat = 0.03
    """The temperature of the softmax policy, in units of reward."""
    bonus_from: Literal["target", "online"] = "target"
    """The network that gives the bonus's log-probability. `online` saves a forward pass (Clark et al. 2025)."""


class Iqn(Section):
    samples: Annotated[int, Field(ge=1, le=1024)] = 8
    """Quantile levels drawn for each prediction and each target. Acting averages as many evenly spaced ones."""
    cosines: PositiveInt = 64
    """The size of a level's embedding."""


class AgentSpec(Section):
    kind: Literal[*KINDS] | Annotated[str, Field(pattern=":")] = "dqn"  # type: ignore[valid-type]
    """`dqn` for discrete actions, `ddpg`, `td3` or `sac` for Box actions, `ppo` for both, `bptt` for a plant, or
    your own class as `module:Class`. Unset, it is `bptt` for a plant with a gradient, and else `dqn` or `sac`."""
    options: Annotated[dict[str, Any], PER_PHASE] = Field(default_factory=dict)
    """The settings of your own class."""
    gamma: Annotated[Probability, PER_PHASE] = 0.99
    """Discount per step."""
    n_step: Annotated[int, Field(ge=1, le=1000)] = 1
    """Rewards summed before bootstrapping."""
    n_step_scale: Annotated[Share, PER_PHASE] = Share()
    """Multiplies `n_step`, which is then rounded and at least 1. Long sums learn sooner, and short ones owe less to
    the older policies in replay (Schwarzer et al. 2023)."""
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
    """α of TD3+BC (Fujimoto and Gu 2021), for `ddpg`, `td3` and `sac` on recorded data. The lower it is, the closer
    the actor stays to the recorded actions. With null or 0, it clones nothing."""
    cautious_online: bool = True
    """Whether `conservative` and `behavior_cloning` also hold in online phases. It is false where they are defaults."""
    critics: Annotated[int, Field(ge=1, le=32)] | None = None
    """How many critics learn side by side. Targets take the lowest one's value. Unset, 1 for `ddpg`, and 2 for `td3`
    and `sac`."""
    clip_rewards: bool = False
    """The learner sees rewards clipped to −1..1. Scores and stored rewards are never clipped."""
    return_scale: PositiveFloat | None = None
    """The learner sees rewards scaled so that the discounted returns so far have this standard deviation. With null,
    it sees them as they are. Scores, stored rewards and logged Q values are always the simulator's own."""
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
    ppo: Ppo = Ppo()
    """The settings of `ppo`. Its rollout is `train.round_steps`."""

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
    def _check_keys_agree(self) -> Self:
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

    @property
    def n_step_varies(self) -> bool:
        return self.n_step > 1 and self.n_step_scale.start != self.n_step_scale.end

    def n_step_at(self, step: int) -> int:
        return max(1, round(self.n_step * self.n_step_scale.at(step)))
