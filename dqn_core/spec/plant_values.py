"""A value in `env.plant`: a number, or the name of a parameter."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from dqn_core.spec.section import parse_number


class ParameterName(str):
    """The name of a parameter, written in place of a number. `-NAME` is its negative."""

    @property
    def bare(self) -> str:
        return self.removeprefix("-")


def _number_or_text(value: Any) -> Any:
    if isinstance(value, str):
        return value if (number := parse_number(value)) is None else number
    if not isinstance(value, int | float):
        raise ValueError(f"must be a number or the name of a parameter, but is {value!r:.60}")
    return value


Value = Annotated[
    float | str,
    BeforeValidator(_number_or_text),
    AfterValidator(lambda value: ParameterName(value) if isinstance(value, str) else value),
]
