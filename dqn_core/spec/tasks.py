"""The table of built-in tasks. All that the rest of the code knows of a task stands in its row.

A new task is a file in `dqn_tasks` and a row of `TASKS`. Rows name their functions as `module:name`, so that a spec
is checked without importing torch.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from dqn_core.spec.fit import FIT_OUTPUTS, FitArguments, outputs_by_parameter
from dqn_core.spec.init import ImportData
from dqn_core.spec.metric_names import EVALUATION_FIGURES
from dqn_core.spec.section import Section
from dqn_core.spec.task_arguments import SCENARIO_FIGURES, PolicyArguments, Simulate, simulation_outputs


@dataclass(frozen=True)
class TaskRow:
    function: str
    """The function that does the work and returns a `Result`. It takes a `Call`, and before that the `Session` if
    its `process` is `training`. A phase's function is a generator instead, as `train_epoch` shows."""
    outputs: tuple[str, ...]
    """The keys that `when`, `${STAGE.KEY}` and a sweep's score may read."""
    more_outputs: Callable[[Mapping[str, Any], int], Sequence[str] | None] = lambda arguments, combinations: ()
    """Further keys, from a stage's `with` and its number of combinations. None if only running the stage can tell."""
    role: Literal["trains", "imports", "fits", "plays", "ships", "reports", "user"] = "reports"
    """`trains` and `imports` fill replay, so they cannot be retried. `plays` runs a simulator, and takes `set` and
    `for_each`. `ships` hands out the policy that its gates tested. `fits` sets parameters of the plant."""
    arguments: type[Section] | None = None
    """The model of `with`. A task that takes a policy needs a `PolicyArguments`."""
    section: Literal["eval", "gif"] | None = None
    """The section of the spec that `with` overrides. Without `arguments`, `with` takes that section's keys."""
    process: Literal["own", "training"] = "own"
    """A task in a process of its own runs beside training, which waits for the others."""
    checkpoint: Literal["last", "best"] | None = None
    """The policy that the task takes unless `with` names another. None if it takes no policy."""
    timing: Literal["any", "start", "once", "phase"] = "any"
    """`any` follows `at`, `every` and `needs`. `once` is at the start, or before the phase that needs the stage."""
    on_failure: Literal["stop", "continue"] = "stop"
    logs_metrics: bool = False
    """Whether the task puts its figures in `Result.metrics` as `STAGE/KEY`. Outputs alone are not logged."""
    evaluates: bool = False
    """Whether a stage of this task can be the main evaluation. Its outputs then include `env.log_info`."""
    sets_alias: bool = False
    """Whether the task sets an alias in MLflow's registry, which is taken back if its gate later fails."""
    check: str | None = None
    """A function of the spec, the stage's name and the spaces, which raises `InputError` before the run exists."""
    merge: str | None = None
    """A function that makes one `Result` of the combinations of `for_each`. Without it, the outputs are a list."""


ExportFormat = Literal["pt2", "onnx", "c", "fmu", "m"]


class Export(PolicyArguments):
    format: ExportFormat | Annotated[list[ExportFormat], Field(min_length=1)] = "pt2"
    """One format, or a list of them."""

    @property
    def formats(self) -> list[ExportFormat]:
        return [self.format] if isinstance(self.format, str) else list(dict.fromkeys(self.format))


class Register(PolicyArguments):
    name: str | None = None
    """The name of the registered model. Unset, the run's."""
    alias: str = "champion"

    @field_validator("name")
    @classmethod
    def _fits_a_uri(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"\w[\w .=+-]{0,254}", name):
            raise ValueError("must be letters, digits, spaces and _ . = + -")
        return name

    @field_validator("alias")
    @classmethod
    def _is_allowed(cls, alias: str) -> str:
        if not re.fullmatch(r"(?!latest$|v\d+$)[\w-]{1,255}", alias, re.ASCII | re.IGNORECASE):
            raise ValueError("must be letters, digits, _ and -, and MLflow reserves 'latest' and names like 'v1'")
        return alias


TASKS = {
    "prefill": TaskRow("dqn_tasks.prefill:prefill", ("steps",), role="trains", process="training", timing="start"),
    "import_data": TaskRow(
        "dqn_tasks.import_data:import_data", ("transitions",),
        role="imports", arguments=ImportData, process="training", timing="once",
    ),
    "fit": TaskRow(
        "dqn_tasks.fit:fit", (*FIT_OUTPUTS, "file"),
        more_outputs=outputs_by_parameter, role="fits", arguments=FitArguments, timing="start", logs_metrics=True,
    ),
    "train_epoch": TaskRow(
        "dqn_tasks.train_epoch:train_epoch", ("first_step", "last_step", "steps", "episodes", "average_return"),
        role="trains", process="training", timing="phase",
    ),
    "evaluate": TaskRow(
        "dqn_tasks.evaluate:evaluate", (*EVALUATION_FIGURES, "success_rate", "step"),
        role="plays", section="eval", checkpoint="last", logs_metrics=True, evaluates=True,
    ),
    "simulate": TaskRow(
        "dqn_tasks.simulate:simulate", (*SCENARIO_FIGURES, "baselines", "scenarios", "file", "step", "weights_sha256"),
        more_outputs=simulation_outputs, role="plays", arguments=Simulate, section="eval", checkpoint="best",
        logs_metrics=True, check="dqn_tasks.simulate:check_first_scenario", merge="dqn_tasks.simulate:merge_scenarios",
    ),
    "render_gif": TaskRow(
        "dqn_tasks.render_gif:render_gif", ("file", "return", "step"),
        role="plays", section="gif", checkpoint="last", on_failure="continue",
    ),
    "report": TaskRow("dqn_tasks.report:report", ("file",), process="training", on_failure="continue"),
    "export": TaskRow(
        "dqn_tasks.export:export", ("file", "files", "step", "weights_sha256"),
        role="ships", arguments=Export, checkpoint="best", check="dqn_tasks.export:check_format",
    ),
    "register": TaskRow(
        "dqn_tasks.register:register", ("name", "version", "uri", "step", "weights_sha256"),
        role="ships", arguments=Register, checkpoint="best", sets_alias=True,
    ),
}  # fmt: skip

USER_TASK = TaskRow("dqn_tasks.user_stage:user_stage", (), role="user")
"""The row of every `module:function`. Such a stage has a process of its own only with `background` or `for_each`."""


def task_row(task: object) -> TaskRow:
    """The row for a stage's `task` as it was typed. Anything that names no built-in task counts as a user's."""
    return TASKS.get(str(task).lower(), USER_TASK)
