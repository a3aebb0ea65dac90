"""The `with` of the built-in tasks that have no section of the spec, and the outputs of all."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator

from dqn_core.spec.pipeline import Stage
from dqn_core.spec.recorded import ImportData
from dqn_core.spec.section import Section
from dqn_core.spec.simulation import Baseline, Feedback, StepResponse, parse, parse_baseline


class OfPolicy(Section):
    checkpoint: str = "best"
    """`best`, `last`, or the step of a policy that a save rule kept."""

    @field_validator("checkpoint", mode="before")
    @classmethod
    def _names_a_policy(cls, value: Any) -> str:
        which = str(value).strip().lower().replace("_", "")
        if which not in ("best", "last") and not which.isdecimal():
            raise ValueError(f"must be best, last or a step, but is {value!r:.60}")
        return which


class Simulate(OfPolicy):
    episodes: PositiveInt | None = None
    """For each controller in each scenario. Unset, `eval.episodes`."""
    max_episode_steps: PositiveInt | None = None
    """Unset, a plant's whole duration, or else `eval.max_episode_steps`."""
    step_response: StepResponse | None = None
    baselines: dict[str, Baseline] = Field(default_factory=dict)
    plot: list[str] = Field(default_factory=list)
    """The signals to plot. Unset, the first ten."""
    format: Literal["csv", "mat"] | None = "csv"
    """That of the signals' files. With null, there are none."""

    @field_validator("step_response", mode="plain")
    @classmethod
    def _response(cls, given: Any) -> StepResponse | None:
        return None if given is None else parse(StepResponse, given)

    @field_validator("baselines", mode="plain")
    @classmethod
    def _controllers(cls, given: Any, info: ValidationInfo) -> dict[str, Baseline]:
        """Null removes an inherited one. A built-in one controls what `step_response` measures, unless it says."""
        if not isinstance(given, dict | None):
            raise ValueError("must map names to controllers, such as {pid: {kp: 2, ki: 1}, mine: 'my_module:Mine'}")
        response = info.data.get("step_response")
        defaults = {key: getattr(response, key) for key in Feedback.model_fields} if response else {}
        return {name: parse_baseline(name, each, defaults) for name, each in (given or {}).items() if each is not None}


class OfShipping(OfPolicy):
    checkpoint: str = "best"
    """`best`, `last`, or a saved step. Unset, the policy that the stage's gates tested, or else the best."""


class Export(OfShipping):
    format: Literal["pt2", "onnx", "c"] = "pt2"


class Register(OfShipping):
    name: str | None = None
    """That of the registered model. Unset, the run's."""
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


TASK_ARGUMENTS: dict[str, type[Section]] = {
    "import_data": ImportData,
    "simulate": Simulate,
    "export": Export,
    "register": Register,
}

_SCORES = ("return_mean", "return_std", "return_min", "return_max", "length_mean")
STEP_FIGURES = (
    "overshoot_max",
    "undershoot_max",
    "rise_time_max",
    "settling_time_max",
    "peak_time_max",
    "steady_state_error_max",
)
"""Outputs of a `simulate` stage that has `step_response`, as is `step_responses`, their number."""
_FIGURES = (*_SCORES, "episodes", "terminated")
TASK_OUTPUTS = {
    "prefill": ("steps",),
    "import_data": ("transitions",),
    "train_epoch": ("first_step", "last_step", "steps", "episodes", "average_return"),
    "evaluate": (*_SCORES, "avg_max_q", "step"),
    "simulate": (*_FIGURES, "baselines", "scenarios", "file", "step", "weights_sha256"),
    "render_gif": ("file", "return", "step"),
    "report": ("file",),
    "export": ("file", "step", "weights_sha256"),
    "register": ("name", "version", "uri", "step", "weights_sha256"),
}


def output_keys(stage: Stage, log_info: Sequence[str] = ()) -> Sequence[str]:
    """The dotted keys of a stage's outputs, or none if they cannot be known before it runs."""
    keys, baselines = TASK_OUTPUTS.get(stage.task, ()), stage.arguments.get("baselines") or {}
    if not stage.simulates:
        return [*keys, *log_info] if stage.task == "evaluate" else keys
    if not isinstance(baselines, dict):
        return ()
    figures = [*_FIGURES, *((*STEP_FIGURES, "step_responses") if stage.arguments.get("step_response") else ())]
    figures += [f"baselines.{name}.{key}" for name in baselines for key in (*figures, "policy_advantage")]
    return [*keys, *figures, *(f"scenarios.{n}.{key}" for n in range(len(stage.combinations)) for key in figures)]
