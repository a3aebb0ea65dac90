"""One stage of a spec's `pipeline`. `graph.py` has the rules that the stages must keep together."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from dqn_core.errors import suggest
from dqn_core.spec.edges import Condition
from dqn_core.spec.reading.merging import flatten
from dqn_core.spec.rules import Until
from dqn_core.spec.section import Section, Texts
from dqn_core.spec.task_arguments import Simulate, checkpoint_name
from dqn_core.spec.tasks import TASKS, TaskRow, task_row

_MAX_COMBINATIONS = 256
_TIMEOUT_SECONDS = 300.0

DEFAULT_PIPELINE: dict[str, dict[str, Any]] = {
    "prefill": {"task": "prefill", "at": "start"},
    "train": {"task": "train_epoch", "needs": ["prefill"]},
    "evaluate": {"task": "evaluate", "needs": ["train"]},
    "gif": {"task": "render_gif", "needs": ["train"], "at": "end"},
    "report": {"task": "report", "needs": ["evaluate", "gif"], "at": "end"},
}


def _in_backticks(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


class Stage(Section):
    task: str = Field(description=f"{_in_backticks(TASKS)}, or your own `module:function`.")
    needs: Texts = Field(default_factory=list)
    """Stages that run first. A stage that is due brings these with it."""
    at: Literal["start", "end"] | None = None
    """Run once, before or after training."""
    every: PositiveInt | None = None
    """Run at each multiple of this many steps. With neither `at` nor `every`, a stage follows its needs."""
    arguments: dict[str, Any] = Field(default_factory=dict, alias="with")
    """The task's arguments, in which `${STAGE.KEY}` stands for another stage's output."""
    settings: dict[str, Any] = Field(default_factory=dict, alias="set")
    """Dotted keys of the spec that hold for this stage alone."""
    until: Until | None = None
    """When a `train_epoch` stage ends: the keys of `stop`, counted from the phase's start."""
    when: Texts = Field(default_factory=list)
    """Conditions such as `trial.return_mean > 5`. Unless all hold, this stage and all that need it are skipped."""
    for_each: dict[str, list[Any]] = Field(default_factory=dict)
    """Dotted keys and their values. The stage runs once for each combination, side by side."""
    background: bool = False
    """Run your own function beside training, in a process of its own."""
    timeout_seconds: PositiveFloat | None = None
    """Fail an attempt whose process makes no progress for this long. Unset, 300 for built-in tasks, and none for
    your own."""
    retries: Annotated[int, Field(ge=0, le=100)] = 0
    """Further attempts after a failure."""
    retry_seconds: NonNegativeFloat = 1.0
    """The wait between attempts."""
    on_failure: Literal["stop", "continue"] | None = Field(
        default=None,
        description="Whether a failure ends the run. Unset, it does, except for "
        f"{_in_backticks(name for name, row in TASKS.items() if row.on_failure == 'continue')}.",
    )

    @field_validator("when")
    @classmethod
    def _parse_conditions(cls, texts: list[str]) -> list[str]:
        return [Condition.parse(text).text for text in texts]

    @field_validator("for_each", mode="before")
    @classmethod
    def _dotted(cls, grid: Any) -> Any:
        return flatten(grid) if isinstance(grid, dict) else grid  # `--set` nests its keys

    @field_validator("for_each")
    @classmethod
    def _within_the_limit(cls, grid: dict[str, list[Any]]) -> dict[str, list[Any]]:
        if not 0 < (count := math.prod(map(len, grid.values()))) <= _MAX_COMBINATIONS:
            raise ValueError(f"makes {count:,} combinations, but must make from 1 to {_MAX_COMBINATIONS}")
        return grid

    @field_validator("task")
    @classmethod
    def _known_task(cls, task: str) -> str:
        if ":" in task:
            return task
        if task.lower() not in TASKS:
            hint = suggest(task, TASKS)
            raise ValueError(f"unknown task '{task}'.{hint} Name your own as 'module:function'")
        return task.lower()

    @model_validator(mode="after")
    def _fits_its_task(self) -> Self:
        if self.at and self.every:
            raise ValueError("give 'at' or 'every', not both; set the other to null")
        if self.is_phase and (self.at or self.every):
            raise ValueError(f"{self.task} takes neither 'at' nor 'every'; train.epoch_steps sets its length")
        if self.row.timing == "start" and (self.every or self.at == "end"):
            raise ValueError(f"{self.task} can only run at the start")
        if self.row.timing == "once" and (self.every or self.at == "end"):
            raise ValueError(f"{self.task} runs once: at the start, or before the phase that needs it")
        if self.fills_replay and (self.retries or self.on_failure == "continue"):
            raise ValueError(f"{self.task} cannot be retried or passed over; resume the run instead")
        if self.until and self.until.is_empty:
            raise ValueError("until has no rule")
        plays = self.is_users or self.plays
        for key, is_given, is_allowed in (
            ("with", self.arguments, self.is_users or self.row.arguments or self.row.section),
            ("set", self.settings, plays or self.is_phase),
            ("until", self.until, self.is_phase),
            ("for_each", self.for_each, plays),
            ("background", self.background, self.is_users or self.has_process),
        ):
            if is_given and not is_allowed:
                raise ValueError(f"{self.task} takes no '{key}'")
        section = self.row.section
        for key in self.arguments:
            if f"{section}.{key}" in flatten(self.settings) | self.for_each:
                raise ValueError(f"'with' has {key}, which would override {section}.{key}. Give it once")
        if self.timeout_seconds and not self.has_process:
            raise ValueError("timeout_seconds needs a stage with a process of its own; for yours, set background")
        return self

    @property
    def row(self) -> TaskRow:
        return task_row(self.task)

    @property
    def is_users(self) -> bool:
        """Whether the task is a user's `module:function`."""
        return self.row.role == "user"

    @property
    def is_phase(self) -> bool:
        return self.row.timing == "phase"

    @property
    def trains(self) -> bool:
        return self.row.role == "trains"

    @property
    def prefills(self) -> bool:
        return self.trains and not self.is_phase

    @property
    def imports(self) -> bool:
        return self.row.role == "imports"

    @property
    def fits(self) -> bool:
        return self.row.role == "fits"

    @property
    def fills_replay(self) -> bool:
        return self.trains or self.imports

    @property
    def ships(self) -> bool:
        return self.row.role == "ships"

    @property
    def plays(self) -> bool:
        return self.row.role == "plays"

    @property
    def simulates(self) -> bool:
        """Whether the stage plays scenarios against baseline controllers."""
        return self.row.arguments is Simulate

    @property
    def has_requirements(self) -> bool:
        return self.simulates and bool(self.arguments.get("requirements"))

    @property
    def takes_a_policy(self) -> bool:
        """Whether the task is built in and reads a policy."""
        return self.row.checkpoint is not None

    @property
    def has_process(self) -> bool:
        """Whether the stage runs in a process of its own."""
        return (self.background or bool(self.for_each)) if self.is_users else self.row.process == "own"

    @property
    def is_foreground(self) -> bool:
        """Whether training waits for the stage."""
        return not (self.background if self.is_users else self.has_process)

    @property
    def checkpoint(self) -> str | None:
        """The kept policy that a built-in task takes, or None if it simply takes the present one. A task that ships
        takes the best only where no test says otherwise."""
        default = None if self.row.checkpoint == "last" else self.row.checkpoint
        found = self.arguments.get("checkpoint", default) if self.takes_a_policy else None
        return None if found is None else checkpoint_name(found)

    @property
    def timeout(self) -> float | None:
        return self.timeout_seconds or (None if self.is_users else _TIMEOUT_SECONDS)

    @property
    def conditions(self) -> list[Condition]:
        return list(map(Condition.parse, self.when))

    @property
    def combinations(self) -> list[dict[str, Any]]:
        """Every combination of `for_each`, the last key changing fastest. Without `for_each`, one that is empty."""
        return [dict(zip(self.for_each, values, strict=True)) for values in itertools.product(*self.for_each.values())]

    @property
    def optional(self) -> bool:
        """Whether the run goes on when this stage fails."""
        return (self.on_failure or self.row.on_failure) == "continue"

    def output_keys(self, log_info: Sequence[str]) -> list[str]:
        """The dotted keys of the stage's outputs. The list is empty if they cannot be known before it runs."""
        more = self.row.more_outputs(self.arguments, len(self.combinations))
        return [] if more is None else [*self.row.outputs, *more, *(log_info if self.row.evaluates else ())]

    def logs(self, figure: str, log_info: Sequence[str]) -> bool:
        """Whether the metric `STAGE/figure` belongs to the task. All names under a `simulate` stage's do."""
        return self.simulates or (self.row.logs_metrics and figure != "step" and figure in self.output_keys(log_info))
