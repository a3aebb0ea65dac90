"""The `env` section of a spec."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from dqn_core.cores import available_cores
from dqn_core.spec.metric_names import check_metric_name, is_built_in_metric
from dqn_core.spec.plant import Plant
from dqn_core.spec.section import Section, Texts
from dqn_core.spec.traits import CHANGEABLE, INCIDENTAL, PER_PHASE, PER_STAGE

HUGE_BOUND = 1e9
"""The size from which a bound is no real limit. No actuator reaches it in SI units, and float32 has steps of 64."""
_LONGEST_HORIZON = 2_000


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def auto_workers(cores: int) -> int:
    """The workers that `auto` stands for. The other half of the cores is for the updates and for reading replay."""
    return min(cores // 2, 16)


class Crop(Section):
    offset: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)
    """Row and column of the top left corner, in the simulator's frame."""
    size: tuple[PositiveInt, PositiveInt]
    """Height and width of the part that is kept."""


class Pixels(Section):
    size: tuple[PositiveInt, PositiveInt] = (84, 84)
    """Height and width after resizing by area."""
    grayscale: bool = True
    """Turn RGB to grey."""
    crop: Crop | None = None
    """Cut this part out before resizing."""


class Atari(Section):
    frame_skip: PositiveInt | None = None
    """Frames per step. Unset, it is 4, or what an old `Deterministic` id implied."""
    max_pool: bool = True
    """Take the maximum of a step's last two frames, because sprites flicker."""
    noop_max: NonNegativeInt = 30
    """Start each game with 1 to this many idle frames; 0 for none."""
    fire: bool = False
    """Press FIRE when a game starts and after a lost life, in games that have the button."""
    sticky: Annotated[float, Field(ge=0, le=1)] | None = None
    """Chance that a frame repeats the previous action. Unset, the id decides: 0.25 for v0 and v5, 0 for v4."""
    max_frames: PositiveInt = 108_000
    """Truncate a game after this many frames."""


class Wrapper(Section):
    name: str
    """A `gymnasium.Wrapper` subclass, as `module:Class`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to the wrapper after the environment."""


class Functions(Section):
    reset: str
    """`module:function`, called as `reset(rng, **env.kwargs)`. It returns `(observation, state)`."""
    step: str
    """`module:function`, called as `step(action, state)`. It returns `(observation, reward, done, state)`."""
    render: str | None = None
    """`module:function`, called as `render(state)`. It returns an RGB uint8 image."""
    observation_space: dict[str, Any]
    """A declared space, such as `{type: box, low: -1, high: 1, shape: [4]}`."""
    action_space: dict[str, Any]
    """A declared space, such as `{type: discrete, n: 2}`."""


class EnvSpec(Section):
    id: Annotated[str | None, PER_PHASE, PER_STAGE] = None
    """A Gymnasium id, or `module:Id-v0` to import the module that registers it."""
    make: Annotated[str | None, PER_PHASE, PER_STAGE] = None
    """`module:function` or a class, which is called with `kwargs` and returns an environment. It takes the place of
    `id`."""
    functions: Annotated[Functions | None, PER_PHASE, PER_STAGE] = None
    """A simulator made of plain functions. It takes the place of `id`."""
    plant: Annotated[Plant | None, PER_PHASE, PER_STAGE] = None
    """A simulator made from a plant's model. It takes the place of `id`."""
    registration: Annotated[str | None, PER_PHASE, PER_STAGE] = Field(None, alias="register")
    """`module:function`, called before `id` is looked up, for a package that registers its ids only then."""
    vector: Annotated[bool, PER_PHASE, PER_STAGE] = False
    """Take the id's `VectorEnv` where it has a single environment too."""
    kwargs: Annotated[dict[str, Any], PER_PHASE, PER_STAGE] = Field(default_factory=dict)
    """Passed to the simulator. `{$tuple: [64, 40]}` is a tuple."""
    count: Annotated[int, Field(ge=1, le=1024), PER_STAGE] = 1
    """Environments acted on in one batch. `auto` is 16, 32 or 64, by the cores of the machine that creates the run."""
    workers: Annotated[NonNegativeInt, CHANGEABLE, INCIDENTAL, PER_STAGE] = 0
    """Processes that step the environments; 0 steps them in the training process, and `auto` is half the cores, up
    to 16. No effect on results."""
    max_episode_steps: Annotated[PositiveInt | None, PER_PHASE, PER_STAGE] = None
    """Truncate episodes after this many steps, in place of the id's own limit."""
    stack: Annotated[int, Field(ge=1, le=64)] = 1
    """How many of the latest observations the network sees."""
    wrappers: Annotated[list[Wrapper], PER_PHASE, PER_STAGE] = Field(default_factory=list)
    """Applied in order, before `pixels`. A bare `module:Class` will do."""
    leave_out: Texts = Field(default_factory=list)
    """Parts of a Dict observation that the agent does without, such as `mission` or `sensors.label`."""
    action_mask: bool = False
    """Take only the legal actions, from `info["action_mask"]`, a part of that name, or `action_masks()`."""
    log_info: Annotated[Texts, CHANGEABLE, INCIDENTAL] = Field(default_factory=list)
    """Keys of `info` whose last value in an episode is logged as `episode/KEY`, and its mean as `eval/KEY`."""
    timeout_seconds: Annotated[PositiveFloat | None, CHANGEABLE, INCIDENTAL, PER_STAGE] = None
    """A step or a reset that takes longer is an error. The simulator then runs in a worker, which can be killed."""
    on_error: Annotated[Literal["fail", "restart"], CHANGEABLE, INCIDENTAL, PER_STAGE] = "fail"
    """`restart` cuts the episode of a simulator that has failed, builds it anew, and goes on."""
    pixels: Pixels | None = None
    """Crop, resize and grey the frames of an image simulator."""
    atari: Annotated[Atari, PER_PHASE, PER_STAGE] = Atari()
    """How Atari games are played. Other simulators ignore it."""

    @model_validator(mode="before")
    @classmethod
    def _resolve_auto(cls, data: Any) -> Any:
        """Replace `auto` by numbers for this machine, which the run then stores."""
        if not isinstance(data, dict):
            return data
        workers = auto_workers(available_cores())
        if is_auto(data.get("count")):
            data = data | {"count": 16 if workers <= 4 else 32 if workers <= 8 else 64}
        if is_auto(data.get("workers")):
            count = data.get("count", 1)
            data = data | {"workers": min(workers, int(count)) if isinstance(count, int | float) and count >= 1 else 0}
        return data

    @field_validator("wrappers", mode="before")
    @classmethod
    def _bare_names(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return [{"name": item} if isinstance(item, str) else item for item in value]

    @field_validator("log_info")
    @classmethod
    def _can_name_metrics(cls, keys: list[str]) -> list[str]:
        for key in keys:
            check_metric_name(key)
            if key == "step" or is_built_in_metric(f"episode/{key}") or is_built_in_metric(f"eval/{key}"):
                raise ValueError(f"'{key}' is the name of a built-in metric. Report it under another key")
        return list(dict.fromkeys(keys))

    @model_validator(mode="after")
    def _workers_have_work(self) -> Self:
        if self.workers > self.count:
            raise ValueError(f"workers ({self.workers}) cannot exceed count ({self.count})")
        return self

    @property
    def name(self) -> str | None:
        """What to call the simulator, or None if the spec has none."""
        return self.plant.name if self.plant else self.functions.step if self.functions else self.make or self.id

    @property
    def episode_steps(self) -> int:
        """The length of a plant's episode that does not fail."""
        assert self.plant
        return min(self.plant.steps, self.max_episode_steps or self.plant.steps)

    @property
    def horizon(self) -> int:
        """How many steps of a plant a gradient goes back through: an episode, or an equal part of a long one."""
        return math.ceil(self.episode_steps / math.ceil(self.episode_steps / _LONGEST_HORIZON))

    @property
    def references(self) -> list[str]:
        """The `module:name` of all code that the simulator is built from."""
        functions = (self.functions.reset, self.functions.step, self.functions.render) if self.functions else ()
        simulator = self.plant.references if self.plant else functions or [self.make or self.id]
        names = (self.registration, *simulator, *(wrapper.name for wrapper in self.wrappers))
        return [name for name in names if name and ":" in name]
