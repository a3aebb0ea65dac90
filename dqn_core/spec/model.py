"""The whole spec. The YAML schema and the reference page derive from this model."""

import copy
import math
from collections.abc import Collection
from operator import attrgetter
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, ValidationError, ValidationInfo, field_validator, model_validator

from dqn_core.errors import InputError
from dqn_core.spec.agent import AgentSpec
from dqn_core.spec.controller import ControllerSpec
from dqn_core.spec.edges import referenced_stages
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.evaluation import EvalSpec, GifSpec
from dqn_core.spec.graph import Graph
from dqn_core.spec.init import InitSpec
from dqn_core.spec.kinds import KINDS, Kind, kind_of, readers_of
from dqn_core.spec.network import NetworkSpec
from dqn_core.spec.optimizer import OptimizerSpec
from dqn_core.spec.pipeline import DEFAULT_PIPELINE, Stage
from dqn_core.spec.reading.merging import merge
from dqn_core.spec.replay import ReplaySpec
from dqn_core.spec.rules import DEFAULT_STEPS, EPISODE_RULES, SaveRules, StopRules, Until
from dqn_core.spec.section import Section, cause_of
from dqn_core.spec.storage import StorageSpec, TrackingSpec
from dqn_core.spec.task_arguments import PolicyArguments
from dqn_core.spec.train import DiagnosticsSpec, TrainSpec
from dqn_core.spec.traits import CHANGEABLE, INCIDENTAL, PER_PHASE, PER_STAGE

_AUTOMATIC_EPOCHS = 20
OF_ONE_STAGE = "of one stage"
"""The validation context of a spec with a stage's `set` applied, where the run's rules were checked already."""
AS_STATED = "as stated"
"""The validation context of a spec that has yet to get its defaults, and so perhaps its algorithm."""


class Spec(Section):
    description: Annotated[str, CHANGEABLE, INCIDENTAL] = ""
    """A line about this spec. It is not inherited through `extends`."""
    seed: Annotated[NonNegativeInt, PER_STAGE] = 0
    """Every random stream derives from it."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), CHANGEABLE, INCIDENTAL] = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes CUDA if it works, but not for a small network."""
    env: EnvSpec = EnvSpec()
    """The simulator."""
    controller: ControllerSpec | None = None
    """PID loops on a plant, to which the network adds a bounded correction."""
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
        if spec.max_steps or self.train.epoch_steps:
            return spec
        return spec.model_copy(update={"train": self.train.model_copy(update={"epoch_steps": self.epoch_steps})})

    @model_validator(mode="after")
    def _plant_knows_its_loops(self) -> Self:
        if not self.controller:
            return self
        return self.model_copy(update={"env": self.controller.attach_to(self.env)})

    @model_validator(mode="after")
    def _sections_agree(self, info: ValidationInfo) -> Self:
        self._check_data()
        if info.context != AS_STATED:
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
        of_network = ("network.dueling", "network.noisy", "network.critic_hidden")
        for key in ("actor_optimizer", "controller", "agent.critics", *of_agent, *of_network):
            if (value := attrgetter(key)(self)) and key not in kind.keys:
                off = "false" if value is True else "null"
                raise ValueError(f"{key} is for {readers_of(key)}, not {name}. Set it to {off}")
        if kind.on_policy:
            self.check_on_policy()
        if kind.simulates:
            self._check_closed_loop()
        if "box" in kind.actions and self.agent.loss not in ("huber", "squared"):
            raise ValueError(f"agent.loss '{self.agent.loss}' is for dqn, not {name}")
        if (
            "discrete" not in kind.actions
            and self.network.module
            and not (self.network.of_critic.hidden or kind.simulates)
        ):
            raise ValueError("network.hidden cannot be empty here: a critic must mix features and actions")

    def check_on_policy(self) -> None:
        """Raise ValueError for a key that makes no sense for an algorithm that learns from the round just collected."""
        own = "learns from its own newest steps alone, never from recorded ones"
        conflicts = {
            "init.offline": (self.init.offline, f"{own}. Leave agent.kind out to learn from a log"),
            "init.replay": (self.init.replay, f"{own}. Set it to null"),
            **{f"pipeline.{name}": (stage.imports, f"{own}. Remove it") for name, stage in self.pipeline.items()},
            "replay.prioritized": (self.replay.prioritized, "learns from every step of a round alike. Set it to null"),
            "replay.hindsight": (self.replay.hindsight, "learns only of the goals that it pursued. Set it to null"),
            "replay.capacity": (
                self.replay.capacity < self.round_steps,
                f"reads whole rounds. Raise it to {self.round_steps:,}",
            ),
            "agent.n_step": (self.agent.n_step > 1, "gets whole rounds of train.round_steps steps. Set it to 1"),
            "train.overlap": (self.train.overlap, "must act with its newest weights, which would lag. Set it to false"),
        }
        for key, (is_set, cause) in conflicts.items():
            if is_set:
                raise ValueError(f"{key} does not suit {self.agent.kind}, which {cause}")

    def _check_closed_loop(self) -> None:
        """Raise ValueError for a key that makes no sense for an algorithm that learns through the plant."""
        conflicts = {
            "env": (not self.env.plant, "needs the equations of an env.plant. Leave agent.kind out"),
            "env.wrappers": (self.env.wrappers, "cannot take a wrapper's derivative. Use sac"),
            "env.log_info": (self.env.log_info, "plays the plant without its info. Set it to []"),
            "device": (self.device not in ("auto", "cpu"), "runs beside the compiled plant. Set it to cpu"),
            "replay.prioritized": (self.replay.prioritized, "stores no steps. Set it to null"),
            "train.overlap": (self.train.overlap, "plays its episodes within each update. Set it to false"),
        }
        for key, (is_set, cause) in conflicts.items():
            if is_set:
                raise ValueError(f"{key} does not suit {self.agent.kind}, which {cause}")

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
        """Check each stage's `with`. Values that other stages supply are checked when they arrive."""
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
            values = section.model_dump()
            merge(values, given, (str(row.section),))
            return section.model_validate(values)
        except ValidationError as error:
            for problem in error.errors():
                if (key := str(problem["loc"][0])) not in late:
                    assert model
                    raise InputError(f"pipeline.{name}.with.{key}: {cause_of(problem, model, key)}") from None
        return None

    @property
    def graph(self) -> Graph:
        """The order and timing of the stages. It is not cached, since a copy of the spec may have other stages."""
        return Graph(self.pipeline)

    @property
    def learns_through_plant(self) -> bool:
        return bool(self.env.plant and (kind := kind_of(self.agent.kind)) and kind.simulates)

    @property
    def simulates(self) -> bool:
        """Whether the algorithm's experience now plays the plant by itself, in place of the loop's environments."""
        return not self.init.offline and self.learns_through_plant

    @property
    def has_weights_to_learn(self) -> bool:
        return not self.controller or self.controller.tune or self.controller.authority > 0

    @property
    def round_steps(self) -> int:
        if self.simulates:
            return self.env.count * self.env.horizon
        return -(-self.train.round_steps // self.env.count) * self.env.count

    @property
    def sequence_length(self) -> int:
        """The transitions in each of a batch's sequences."""
        return next(size for size in range(self.train.sequence_length, 0, -1) if self.train.batch_size % size == 0)

    @property
    def history_length(self) -> int:
        """The observations that a recurrent network reads for each sequence."""
        return self.train.burn_in + self.sequence_length + self.agent.n_step

    @property
    def epoch_steps(self) -> int:
        if self.train.epoch_steps:
            return self.train.epoch_steps
        total = self.max_steps
        return max(total // _AUTOMATIC_EPOCHS, min(total, 1000)) if total else 50_000

    @property
    def max_steps(self) -> int | None:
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
