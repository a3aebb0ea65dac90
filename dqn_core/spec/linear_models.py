"""The linear models that `env.plant` can state in the spec itself: transfer functions and matrices."""

import itertools
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from dqn_core.spec.plant_values import Value
from dqn_core.spec.section import Section


def _as_rows(value: Any) -> Any:
    """Read a bare value, or a flat list of them, as a list with one row."""
    entries = value if isinstance(value, list) else [value]
    if any(isinstance(entry, str) and (";" in entry or len(entry.split()) > 1) for entry in entries):
        raise ValueError("needs commas between its numbers and brackets around each row, as in [[0, 1], [-2, -3]]")
    if not any(isinstance(entry, list) for entry in entries):
        return [entries]
    return [entry if isinstance(entry, list) else [entry] for entry in entries]


Rows = Annotated[list[Annotated[list[Value], Field(min_length=1)]], BeforeValidator(_as_rows)]


def without_leading_zeros(factor: list[float | str]) -> list[float | str]:
    return list(itertools.dropwhile(lambda value: value == 0, factor))


def _degree(factors: list[list[float | str]]) -> int:
    return sum(len(without_leading_zeros(factor)) - 1 for factor in factors)


class TransferFunction(Section):
    num: Rows
    """The numerator's coefficients, from the highest power of s down. A list of such lists is their product."""
    den: Rows
    """The denominator's coefficients, likewise."""
    delay: Value = 0.0
    """The dead time in seconds, which need not be a whole number of samples."""
    offset: Value = 0.0
    """A constant that is added to the output, such as the ambient temperature."""
    input: str | None = None
    """The input or disturbance that drives it. Unset, the plant's one input, plus the disturbances that no entry
    names."""
    output: str | None = None
    """The output that it adds to. Unset, the plant's one output."""

    @model_validator(mode="after")
    def _is_proper(self) -> Self:
        for key, factors in (("num", self.num), ("den", self.den)):
            if not all(map(without_leading_zeros, factors)):
                raise ValueError(f"{key} is zero")
        if _degree(self.num) > _degree(self.den):
            raise ValueError(
                f"is improper: num has degree {_degree(self.num)}, and den only {_degree(self.den)}. Such a plant "
                "would differentiate its input. Add the lag that the real one has"
            )
        return self


class StateSpace(Section):
    A: Rows
    """The state matrix, as a list of rows."""
    B: Rows
    """The input matrix, with a column for each input and then for each disturbance."""
    C: Rows | None = None
    """The output matrix. Unset, the outputs are states."""
    D: Rows | None = None
    """The direct feedthrough. Unset, 0."""
    Ts: float = 0.0
    """0 for continuous matrices, their period in seconds for discrete ones, or −1 for discrete at `sample_time`."""

    @model_validator(mode="after")
    def _is_rectangular(self) -> Self:
        for key, rows in self.matrices.items():
            if len(set(map(len, rows))) > 1:
                raise ValueError(f"{key} has rows of different lengths")
        return self

    @property
    def matrices(self) -> dict[str, list[list[float | str]]]:
        """The matrices that are given, by name."""
        return {key: rows for key in "ABCD" if (rows := getattr(self, key))}
