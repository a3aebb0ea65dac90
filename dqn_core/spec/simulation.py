"""The parts of a `simulate` stage's `with`: the step response to measure, and the baseline controllers."""

import re
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationError, model_validator

from dqn_core.spec.controller import Gains, LoopsByInput, LoopSpec
from dqn_core.spec.section import Section, cause_of, reworded

POLICY = "policy"
"""What the trained agent is called beside the baselines."""

S = TypeVar("S", bound=Section)


class StepResponse(Section):
    signal: str
    """The signal that responds."""
    reference: float | str
    """The signal that it should follow, or a constant."""
    start: float | None = None
    """Measure from this time on."""
    end: float | None = None
    """Measure up to this time, such as that of a disturbance."""
    settling_threshold: Annotated[float, Field(gt=0, lt=1)] = 0.02
    """The half width of the settling band, as a part of the step."""
    rise_limits: tuple[float, float] = (0.1, 0.9)
    """The parts of the step between which the rise time is taken."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if not 0 <= self.rise_limits[0] < self.rise_limits[1] <= 1:
            raise ValueError("rise_limits must rise within 0 to 1, as in [0.1, 0.9]")
        if self.start is not None and self.end is not None and self.start >= self.end:
            raise ValueError("start must be before end")
        return self


class Feedback(Section):
    signal: str | None = None
    """The measured signal to control. Unset, that of `step_response`."""
    reference: float | str | None = None
    """The signal that it should follow, or a constant. Unset, that of `step_response`."""


class Pid(Gains):
    """One loop with its gains here, or several in `loops`. Loops without gains are tuned."""

    loops: LoopsByInput | None = None
    """As `controller.pid`. Unset and without gains, inputs are paired with the plant's errors."""
    limits: tuple[float, float] | None = None
    """The least and the greatest output of a single input. The actuator's own limits hold in any case."""

    @model_validator(mode="after")
    def _is_one_form(self) -> Self:
        if self.loops and (self.has_gains or self.tf is not None):
            raise ValueError("with loops, each loop has its own gains")
        if not self.has_gains and self.model_fields_set & {"kp", "ki", "kd", "tf"}:
            raise ValueError("a PID needs its gains, such as {kp: 2, ki: 0.5}. To have them tuned, give none")
        if self.limits and self.limits[0] >= self.limits[1]:
            raise ValueError("limits must be the least output and then the greatest")
        return self


class Lqr(Feedback):
    weights: dict[str, NonNegativeFloat] | None = None
    """The weights of the squares of states, outputs, errors and inputs, by name. Unset, those of the plant's reward."""
    tracking: Literal["integral", "feedforward"] = "integral"
    """`integral` also removes the error that an unknown load leaves."""
    integral_time: PositiveFloat | None = None
    """The time constant with which `integral` learns the load. Unset, that of the loop's slowest pole."""
    sensor_noise: dict[str, PositiveFloat] = Field(default_factory=dict)
    """By output, the standard deviation that the Kalman filter assumes. Unset, it trusts the sensors."""


class OwnController(Section):
    kind: str
    """`module:name` of a class or a function."""
    options: dict[str, Any]


Baseline = Pid | Lqr | OwnController
_BUILT_IN: dict[str, type[Pid | Lqr]] = {"pid": Pid, "lqr": Lqr}


def parse(model: type[S], given: Any) -> S:
    """Validate `given`, or raise a ValueError that names the key at fault."""
    if not isinstance(given, dict):
        raise ValueError(f"must be a mapping with keys from: {', '.join(model.model_fields)}")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        path = [part for part in problem["loc"] if isinstance(part, str) and not part.startswith("[")]
        path, model_at_fault = (path, LoopSpec) if path[:1] == ["loops"] else (path[:1], model)
        cause = cause_of(problem, model_at_fault, path[-1]) if path else reworded(problem["msg"])
        raise ValueError(f"{'.'.join(path)}: {cause}" if path else cause) from None


def parse_baseline(name: str, given: Any, defaults: dict[str, Any]) -> Baseline:
    """Read a baseline from a kind, or from a mapping of `kind` and options. Without a kind, the name is the kind.
    `defaults` are for the built-in kinds."""
    if name == POLICY or not re.fullmatch(r"\w[\w-]{0,39}", name):
        raise ValueError(f"'{name}' cannot name a baseline. Use up to 40 letters, digits, _ and -, but not '{POLICY}'")
    options = dict(given) if isinstance(given, dict) else {"kind": given}
    kind = str(options.pop("kind", name))
    if ":" in kind:
        return OwnController(kind=kind, options=options)
    if kind.lower() not in _BUILT_IN:
        raise ValueError(f"{name}: its kind must be pid, lqr or your own 'module:name', but is '{kind}'")
    try:
        return parse(_BUILT_IN[kind.lower()], defaults | options)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
