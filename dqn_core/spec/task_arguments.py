"""The `checkpoint` of every task that takes a policy, and the arguments and outputs of `simulate`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator

from dqn_core.spec.requirements import MARGIN_UNITS, MARGINS, Requirement
from dqn_core.spec.section import Section
from dqn_core.spec.simulation import Baseline, Feedback, StepResponse, parse, parse_baseline

SCENARIO_FIGURES = ("return_mean", "return_std", "return_min", "return_max", "length_mean", "episodes", "terminated")
STEP_FIGURES = (
    "overshoot_max",
    "undershoot_max",
    "rise_time_max",
    "settling_time_max",
    "peak_time_max",
    "steady_state_error_max",
)
"""The further outputs of a `simulate` stage that has `step_response`, beside the count `step_responses`."""
PASS_FIGURES = ("passed", "pass_rate", "episodes_passed")
"""The figures of a `simulate` stage that has `requirements`."""


def checkpoint_name(value: object) -> str:
    """A checkpoint in its plain spelling, such as `best` for `Best` and `10000` for `10_000`."""
    return str(value).strip().lower().replace("_", "")


class PolicyArguments(Section):
    checkpoint: str = "last"
    """`best`, `last`, or the step of a policy that a save rule kept. A stage's default is in its task's row."""

    @field_validator("checkpoint", mode="before")
    @classmethod
    def _names_a_policy(cls, value: Any) -> str:
        which = checkpoint_name(value)
        if which not in ("best", "last") and not which.isdecimal():
            raise ValueError(f"must be best, last or a step, but is {value!r:.60}")
        return which


class Simulate(PolicyArguments):
    episodes: PositiveInt | None = None
    """Episodes for each controller in each scenario. Unset, `eval.episodes`."""
    max_episode_steps: PositiveInt | None = None
    """Unset, a plant's whole duration, or else `eval.max_episode_steps`."""
    step_response: StepResponse | None = None
    requirements: list[Requirement] = Field(default_factory=list)
    """What must hold in each episode, such as `speed.overshoot < 5`."""
    pass_rate: Annotated[float, Field(gt=0)] = 1.0
    """The share of each scenario's episodes that must meet all requirements."""
    baselines: dict[str, Baseline] = Field(default_factory=dict)
    plot: list[str] = Field(default_factory=list)
    """The signals to plot. Unset, the first ten."""
    format: Literal["csv", "mat"] | None = "csv"
    """The format of the signals' files. With null, none are written."""

    @field_validator("step_response", mode="plain")
    @classmethod
    def _response(cls, given: Any) -> StepResponse | None:
        return None if given is None else parse(StepResponse, given)

    @field_validator("requirements", mode="plain")
    @classmethod
    def _requirements(cls, given: Any) -> list[Requirement]:
        texts = [] if given is None else given if isinstance(given, list) else [given]
        return list(dict.fromkeys(map(Requirement.parse, texts)))

    @field_validator("pass_rate")
    @classmethod
    def _is_a_share(cls, rate: float) -> float:
        if rate > 1:
            raise ValueError(f"is a share of at most 1, such as 0.99 for 99%, but is {rate:g}")
        return rate

    @field_validator("baselines", mode="plain")
    @classmethod
    def _controllers(cls, given: Any, info: ValidationInfo) -> dict[str, Baseline]:
        """Null removes an inherited baseline. By default, a built-in one controls what `step_response` measures."""
        if not isinstance(given, dict | None):
            raise ValueError("must map names to controllers, such as {pid: {kp: 2, ki: 1}, mine: 'my_module:Mine'}")
        response = info.data.get("step_response")
        defaults = {key: getattr(response, key) for key in Feedback.model_fields} if response else {}
        return {name: parse_baseline(name, each, defaults) for name, each in (given or {}).items() if each is not None}


def simulation_outputs(arguments: Mapping[str, Any], scenarios: int) -> list[str] | None:
    """The figures of a `simulate` stage, its baselines and its scenarios. None if a stage supplies the baselines."""
    if not isinstance(baselines := arguments.get("baselines") or {}, dict):
        return None
    figures = [*SCENARIO_FIGURES, *((*STEP_FIGURES, "step_responses") if arguments.get("step_response") else ())]
    figures += PASS_FIGURES if arguments.get("requirements") else ()
    figures += [f"{MARGINS}.{figure}" for figure in MARGIN_UNITS]
    figures += [f"baselines.{name}.{key}" for name in baselines for key in (*figures, "policy_advantage")]
    return [*figures, *(f"scenarios.{number}.{key}" for number in range(scenarios) for key in figures)]
