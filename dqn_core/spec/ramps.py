"""Values of a spec that change with the step count, such as epsilon."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from dqn_core.spec.section import Probability, Section


class Ramp(Section):
    """A value that moves with the step count, prefill included."""

    start: NonNegativeFloat = 1.0
    """The value until `after`."""
    end: NonNegativeFloat = 1.0
    """The value from `after + steps` on."""
    steps: PositiveInt = 100_000
    """How long the change takes."""
    after: NonNegativeInt = 0
    """The step at which the change begins."""
    shape: Literal["linear", "exponential"] = "linear"
    """`exponential` multiplies by the same factor at every step."""

    @model_validator(mode="after")
    def _exponential_is_positive(self) -> Self:
        if self.shape == "exponential" and not (self.start and self.end):
            raise ValueError("an exponential change needs start and end above 0. To reach 0, set shape to linear")
        return self

    def at(self, step: int) -> float:
        done = min(max((step - self.after) / self.steps, 0.0), 1.0)
        if self.shape == "exponential":
            return float(self.start * (self.end / self.start) ** done)
        return self.start * (1 - done) + self.end * done


class Epsilon(Ramp):
    start: Probability = 1.0
    """The value until `after`."""
    end: Probability = 0.05
    """The value from `after + steps` on."""


class Share(Ramp):
    start: Probability = 1.0
    """The share, from 0 to 1, until `after`."""
    end: Probability = 1.0
    """The share from `after + steps` on."""


class Sigma(Ramp):
    start: NonNegativeFloat = 0.1
    """The value until `after`."""
    end: NonNegativeFloat = 0.1
    """The value from `after + steps` on."""


class Beta(Ramp):
    start: Probability = 0.4
    """The value until `after`."""
    end: Probability = 1.0
    """The value from `after + steps` on."""
