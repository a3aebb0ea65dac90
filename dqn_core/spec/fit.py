"""The `with` of a `fit` stage, and the result that a run's spec keeps in it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from dqn_core.spec.init import ImportData
from dqn_core.spec.section import Section

Start = Literal["spec", "rest", "estimated"]
"""How each stretch of a log begins: as the spec's episodes do, likewise but after its own first inputs, or in states
that are fitted too."""

FIT_OUTPUTS = ("parameters", "standard_errors", "fit_percent", "fit_percent_by_output", "unfelt", "confounded")


class FitResult(Section):
    parameters: dict[str, float]
    standard_errors: dict[str, float | None]
    """None for a parameter that the log does not determine."""
    fit_percent: float
    """That output's fit percent which is the lowest, on rows that were held out."""
    fit_percent_by_output: dict[str, float]
    unfelt: list[str]
    """The parameters that the log does not feel."""
    confounded: list[list[str]]
    """The groups of parameters that the log cannot tell apart."""
    start: Start
    piece_rows: int | None = None
    """The length of the pieces into which the log was cut, if the model is unstable."""
    initial_states: list[float]
    """The estimated initial states, one stretch after another."""
    log_digest: str | None = None
    model_digest: str | None = None
    """With `log_digest`, what the result was worked out from. If either has changed, the fit is made again."""

    @property
    def outputs(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(FIT_OUTPUTS))

    def describe(self, name: str) -> str:
        """A parameter with its value and standard error."""
        error = self.standard_errors[name]
        return f"{name} = {self.parameters[name]:.5g} " + ("(not determined)" if error is None else f"± {error:.2g}")


class FitArguments(ImportData):
    parameters: Annotated[list[str], Field(min_length=1, max_length=50)]
    """The parameters of `env.plant` to fit."""
    result: FitResult | None = None
    """Filled in when the run is planned."""

    @field_validator("parameters", mode="before")
    @classmethod
    def _listed(cls, names: Any) -> Any:
        return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else names

    @field_validator("parameters")
    @classmethod
    def _each_once(cls, names: list[str]) -> list[str]:
        return list(dict.fromkeys(names))


def outputs_by_parameter(arguments: Mapping[str, Any], _: int) -> list[str]:
    """The dotted keys under which a gate finds each parameter's figures."""
    names = FitArguments.model_validate(arguments).parameters
    return [f"{key}.{name}" for key in ("parameters", "standard_errors") for name in names]
