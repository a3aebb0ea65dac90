"""The whole spec. The YAML schema and the reference page derive from this model."""

import copy
import math
import re
from collections.abc import Collection
from operator import attrgetter
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dqn_core.errors import InputError, suggest
from dqn_core.spec.agent import AgentSpec, Beta, NetworkSpec, OptimizerSpec, Probability
from dqn_core.spec.edges import referenced_stages
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.graph import Graph
from dqn_core.spec.kinds import KINDS, Kind, readers_of
from dqn_core.spec.pipeline import DEFAULT_PIPELINE, Stage
from dqn_core.spec.reading.merging import merge
from dqn_core.spec.recorded import ColumnNames, DecimalMark, ImportData
from dqn_core.spec.rules import DEFAULT_STEPS, EPISODE_RULES, SaveRules, StopRules, Until
from dqn_core.spec.section import BACKSLASH_CAUSE, Section, reworded
from dqn_core.spec.task_arguments import PolicyArguments
from dqn_core.spec.traits import CHANGEABLE, FIXED, INCIDENTAL, PER_PHASE, PER_STAGE

_AUTOMATIC_EPOCHS = 20
OF_ONE_STAGE = "of one stage"
"""The validation context of a spec with a stage's `set` applied, where the run's rules were checked already."""
S = TypeVar("S", bound=Section)


def _without_escapes(path: str | None) -> str | None:
    if path and re.search(r"[\x00-\x1f]", path.strip()):
        raise ValueError(f"has a control character: {BACKSLASH_CAUSE}")
    return path


class Prioritized(Section):
    alpha: NonNegativeFloat = 0.5
    """Priorities are errors to this power; 0 samples uniformly."""
    beta: Annotated[Beta, PER_PHASE] = Beta()
    """How fully importance weights correct the bias."""


class ReplaySpec(Section):
    capacity: PositiveInt = 100_000
    """The newest steps that are sampled, over all environments."""
    prefill: NonNegativeInt = 1000
    """Random steps before learning starts."""
    cache_mb: Annotated[NonNegativeInt, CHANGEABLE, INCIDENTAL] = 64
    """RAM for the newest rows. Older rows are read from disk. No effect on results."""
    prioritized: Prioritized | None = None
    """Sample in proportion to error (Schaul et al. 2016). `{}` takes the defaults."""


class NearGoal(Section):
    average_return: float
    """It applies while the last `stop.window` training episodes average this much."""
    epoch_steps: PositiveInt
    """An epoch then also ends at each multiple of this many steps."""


class TrainSpec(Section):
    batch_size: Annotated[PositiveInt, PER_PHASE] = 32
    """Transitions per update."""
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


class InitSpec(Section):
    weights: str | None = None
    """Start from these weights: a run's name (its best policy), `NAME:last`, or a `.safetensors` file."""
    replay: str | None = None
    """Start with these transitions in replay: a run's name, a `.csv`, `.tsv`, `.txt`, `.xlsx`, `.npz`, `.mat` or
    `.h5` file, or `minari:DATASET_ID`. They count towards prefill."""
    columns: ColumnNames = Field(default_factory=dict)
    """Which of that file's columns hold `observation`, `action`, `reward`, `episode`, a plant's signal, and so on."""
    decimal: DecimalMark | None = None
    """A CSV's decimal mark. Unset, its numbers show it."""
    offline: Annotated[bool, PER_PHASE] = False
    """Learn from recorded transitions alone. Steps then only count updates, and `env` is only evaluated on."""
    action_space: dict[str, Any] | None = None
    """The declared action space of a file when there is no `env`. Unset, the data's own range."""

    _check_paths = field_validator("weights", "replay")(_without_escapes)

    @property
    def data(self) -> ImportData | None:
        return ImportData(file=self.replay, columns=self.columns, decimal=self.decimal) if self.replay else None


class DiagnosticsSpec(Section):
    every: PositiveInt | None = None
    """Steps between per-layer diagnostics. Unset, there are none. No effect on the weights."""


class TrackingSpec(Section):
    experiment: Annotated[str, Field(min_length=1)] = "dqnflow"
    """The MLflow experiment."""
    log_model: Annotated[bool, CHANGEABLE] = True
    """When the run finishes, log the best policy as an MLflow model."""


class StorageSpec(Section):
    mirror: str | None = None
    """An fsspec URL or a folder to which checkpoints are copied, so that another machine can resume."""
    lease_seconds: Annotated[float, Field(ge=1, le=3600)] = 60.0
    """How long after a machine's last sign of life in the mirror another may take the run over."""
    interval_seconds: Annotated[float, Field(ge=0)] | None = None
    """The least time between uploads; the last checkpoint always goes. By default 0, or 600 on Colab's Drive."""
    sync_seconds: Annotated[float, Field(ge=0)] | None = None
    """For a folder that a program syncs: how late its files may arrive. By default 0, or 1800 on Colab's Drive."""

    def pace(self) -> tuple[float, float]:
        """`interval_seconds` and `sync_seconds`, with their defaults."""
        interval, sync = (600.0, 1800.0) if (self.mirror or "").startswith("/content/drive/") else (0.0, 0.0)
        return (
            interval if self.interval_seconds is None else self.interval_seconds,
            sync if self.sync_seconds is None else self.sync_seconds,
        )

    _check_path = field_validator("mirror")(_without_escapes)

    @field_validator("mirror")
    @classmethod
    def check_mirror(cls, url: str | None) -> Any:
        """A spec is stored with the run, in its policies and in MLflow, so it must hold no secret."""
        if url is None:
            return None
        protocol, is_url, rest = url.strip().partition("://")
        if not protocol or (is_url and not rest.strip("/")):
            raise ValueError("must be a folder or a URL, such as s3://bucket/runs")
        if is_url and "::" in protocol:
            raise ValueError("cannot be a chained URL: a cache would hide what other machines write")
        authority, user = rest.partition("/")[0], rest.rpartition("@")[0]
        if "?" in rest or ":" in user.partition("/")[0] or ("@" in authority and protocol.startswith(("s3", "http"))):
            raise ValueError(
                "cannot hold credentials or a query, since specs are stored and logged. Put them in the "
                "environment, such as AWS_SECRET_ACCESS_KEY, or in fsspec's configuration"
            )
        return url.strip()


class Spec(Section):
    description: Annotated[str, CHANGEABLE, INCIDENTAL] = ""
    """A line about this spec. It is not inherited through `extends`."""
    seed: Annotated[NonNegativeInt, PER_STAGE] = 0
    """Every random stream derives from it."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), CHANGEABLE, INCIDENTAL] = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes CUDA if it works, or else the CPU."""
    env: EnvSpec = EnvSpec()
    """The simulator."""
    network: NetworkSpec = NetworkSpec()
    """The Q-network, or the actor and each critic."""
    agent: AgentSpec = AgentSpec()
    """The algorithm."""
    optimizer: OptimizerSpec = OptimizerSpec()
    """For the Q-network or the critics."""
    actor_optimizer: OptimizerSpec | None = None
    """For the actor of `ddpg`, `td3` and `sac`. Keys that it leaves out are those of `optimizer`."""
    replay: ReplaySpec = ReplaySpec()
    """The store on disk."""
    train: TrainSpec = TrainSpec()
    """The loop."""
    eval: Annotated[EvalSpec, CHANGEABLE, PER_PHASE, PER_STAGE] = EvalSpec()
    """Evaluation, which has its own environments and random streams."""
    gif: Annotated[GifSpec, CHANGEABLE, INCIDENTAL, PER_PHASE, PER_STAGE] = GifSpec()
    """Rendering."""
    stop: Annotated[StopRules, CHANGEABLE] = StopRules()
    """When training ends."""
    save: Annotated[SaveRules, CHANGEABLE, INCIDENTAL] = SaveRules()
    """When to keep a copy of the agent, beside the best and the last."""
    init: InitSpec = InitSpec()
    """What a new run starts from. The source is copied and left untouched."""
    diagnostics: Annotated[DiagnosticsSpec, CHANGEABLE, INCIDENTAL] = DiagnosticsSpec()
    """A closer look at the network while it learns."""
    tracking: Annotated[TrackingSpec, INCIDENTAL] = TrackingSpec()
    """MLflow."""
    storage: Annotated[StorageSpec, CHANGEABLE, INCIDENTAL] = StorageSpec()
    """Copies of the run."""
    pipeline: Annotated[dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], Stage], CHANGEABLE, INCIDENTAL] = Field(
        default_factory=lambda: {name: Stage.model_validate(s) for name, s in DEFAULT_PIPELINE.items()}
    )
    """The stages, by name."""

    @model_validator(mode="before")
    @classmethod
    def _actor_inherits(cls, data: Any) -> Any:
        if isinstance(data, dict) and all(isinstance(data.get(key), dict) for key in ("optimizer", "actor_optimizer")):
            actor = copy.deepcopy(data["optimizer"])
            merge(actor, data["actor_optimizer"], ("actor_optimizer",))
            return {**data, "actor_optimizer": actor}
        return data

    @field_validator("device", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("pipeline")
    @classmethod
    def _runnable(cls, stages: dict[str, Stage]) -> dict[str, Stage]:
        Graph(stages)
        return stages

    @model_validator(mode="after")
    def _phases_set_the_length(self) -> Self:
        """Where `stop.steps` is not stated, its default never cuts a phase short. A last phase with no `until`
        then gets that many steps of its own, unless the default surely leaves it half of them."""
        *earlier, last = self.graph.phases
        lengths = [(until.steps if (until := self.pipeline[name].until) else None) or math.inf for name in earlier]
        has_room = not self.pipeline[last].until and sum(lengths) <= DEFAULT_STEPS / 2
        if "steps" in self.stop.model_fields_set or has_room:
            return self
        ending = self.pipeline[last].model_copy(
            update={"until": self.pipeline[last].until or Until(steps=DEFAULT_STEPS)}
        )
        stop = self.stop.model_copy(update={"steps": None})
        spec = self.model_copy(update={"stop": stop, "pipeline": self.pipeline | {last: ending}})
        if spec.most_steps or self.train.epoch_steps:
            return spec
        return spec.model_copy(update={"train": self.train.model_copy(update={"epoch_steps": self.epoch_steps})})

    @model_validator(mode="after")
    def _sections_agree(self, info: ValidationInfo) -> Self:
        self._check_data()
        self._check_agent()
        if info.context != OF_ONE_STAGE:
            self._check_rules()
            self._check_stage_arguments()
        return self

    def _check_data(self) -> None:
        imports = any(stage.imports for stage in self.pipeline.values())
        if self.init.offline and not self.init.replay and not imports:
            raise ValueError("init.offline needs init.replay or an import_data stage, the transitions to learn from")
        if (self.init.columns or self.init.decimal) and not self.init.replay:
            raise ValueError("init.columns and init.decimal are for init.replay. A stage takes them in its 'with'")
        if not self.env.name and not self.init.offline:
            raise ValueError("env.id is missing: name a simulator, or extend a preset")
        if self.replay.capacity < (least := (self.agent.n_step + 1) * self.env.count):
            raise ValueError(f"replay.capacity must be at least {least}, for this env.count and agent.n_step")

    def _check_agent(self) -> None:
        if kind := KINDS.get(self.agent.kind):
            if self.agent.options:
                raise ValueError(f"agent.options is for your own class, not {self.agent.kind}")
            self.check_keys_for(kind)
        if self.network.conv == "impala" and self.network.module:
            raise ValueError("network.module takes the place of the convolutions, so network.conv cannot be impala")

    def check_keys_for(self, kind: Kind) -> None:
        """Raise ValueError for a key that this built-in algorithm, or a subclass of it, cannot honour."""
        name = self.agent.kind
        of_agent = ("agent.double", "agent.munchausen", "agent.conservative", "agent.behavior_cloning")
        for key in ("actor_optimizer", *of_agent, "network.dueling", "network.noisy"):
            if (value := attrgetter(key)(self)) and key not in kind.keys:
                off = "false" if value is True else "null"
                raise ValueError(f"{key} is for {readers_of(key)}, not {name}. Set it to {off}")
        if "discrete" not in kind.actions and self.agent.loss not in ("huber", "squared"):
            raise ValueError(f"agent.loss '{self.agent.loss}' is for dqn, not {name}")
        if "discrete" not in kind.actions and self.network.module and not self.network.hidden:
            raise ValueError("network.hidden cannot be empty here: a critic must mix features and actions")

    def _check_rules(self) -> None:
        graph = self.graph
        phases = [self.pipeline[name] for name in graph.phases]
        if self.stop.is_empty and not phases[-1].until:
            raise ValueError("stop has no rule, so the run would never end")
        always_offline = self.init.offline and not any(phase.settings for phase in phases)
        for section, rules in (("stop", self.stop), ("save", self.save)):
            if rules.eval_return is not None and not (self.env.name and graph.main_evaluation):
                raise ValueError(f"{section}.eval_return needs a simulator and an evaluate stage")
            for rule in EPISODE_RULES:
                if always_offline and getattr(rules, rule) is not None:
                    raise ValueError(f"{section}.{rule} can never be met: offline training plays no episodes")

    def _check_stage_arguments(self) -> None:
        """Values that other stages supply are checked when they arrive."""
        for name, stage in self.pipeline.items():
            late = {key for key, value in stage.arguments.items() if referenced_stages(value, self.pipeline)}
            try:
                self.arguments_of(name, {key: value for key, value in stage.arguments.items() if key not in late}, late)
            except InputError as error:
                raise ValueError(str(error)) from None

    def arguments_of(self, name: str, given: dict[str, Any], late: Collection[str] = ()) -> Any:
        """A stage's `with` as the model or the section that its task's row names. The keys in `late` may be missing,
        and the result is then None."""
        row = self.pipeline[name].row
        section = getattr(self, row.section) if row.section and not row.arguments else None
        model = type(section) if section else row.arguments
        given = ({"checkpoint": row.checkpoint} if row.checkpoint else {}) | given
        try:
            if section is None:
                return model and model.model_validate(given)
            PolicyArguments(checkpoint=given.pop("checkpoint", "last"))
            return with_arguments(section, given)
        except ValidationError as error:
            for problem in error.errors():
                if (key := str(problem["loc"][0])) not in late:
                    assert model
                    causes = {
                        "extra_forbidden": f"unknown key.{suggest(key, model.model_fields)}",
                        "missing": "is missing",
                    }
                    cause = causes.get(problem["type"], reworded(problem["msg"]))
                    raise InputError(f"pipeline.{name}.with.{key}: {cause}") from None
        return None

    @property
    def graph(self) -> Graph:
        """The order and timing of the stages. It is not cached, since a copy of the spec may have other stages."""
        return Graph(self.pipeline)

    @property
    def round_steps(self) -> int:
        return -(-self.train.round_steps // self.env.count) * self.env.count

    @property
    def epoch_steps(self) -> int:
        if self.train.epoch_steps:
            return self.train.epoch_steps
        total = self.most_steps
        return max(total // _AUTOMATIC_EPOCHS, min(total, 1000)) if total else 50_000

    @property
    def most_steps(self) -> int | None:
        """The step at which the run ends at the latest, if its rules name one."""
        lengths = [(stage.until and stage.until.steps) or 0 for stage in self.pipeline.values() if stage.is_phase]
        prefills = any(stage.prefills for stage in self.pipeline.values())
        planned = sum(lengths) + prefills * self.replay.prefill if all(lengths) else None
        return min(filter(None, (self.stop.steps, planned)), default=None)

    @property
    def log_every(self) -> int:
        return self.train.log_every or min(1000, self.epoch_steps)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def with_arguments(section: S, arguments: dict[str, Any]) -> S:
    """`section`, with the keys that a stage's `with` overrides."""
    values = section.model_dump()
    merge(values, arguments, ("eval" if isinstance(section, EvalSpec) else "gif",))
    return section.model_validate(values)
