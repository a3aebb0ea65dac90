"""A trial's requirements, such as `speed.overshoot < 5`, and the figures that they may name."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from dqn_core.errors import suggest
from dqn_core.spec.edges import ORDERINGS
from dqn_core.spec.section import parse_number

SIGNAL_FIGURES = ("min", "max", "rms", "final")
PERCENT_FIGURES = ("overshoot", "undershoot")
TIME_FIGURES = ("rise_time", "settling_time", "transient_time", "peak_time", "recovery_time")
RESPONSE_FIGURES = (*PERCENT_FIGURES, *TIME_FIGURES, "steady_state_error", "peak", "settling_min", "settling_max")
"""The figures of a signal that follows a reference."""
MARGINS = "margins"
MARGIN_UNITS = {"stable": None, "gain_db": "dB", "phase_deg": "deg", "delay": "s"}
UNLIMITED_MARGINS = {"gain_db": 100.0, "phase_deg": 180.0, "delay": 1e9}
"""The values that stand for a margin without a limit, since JSON has no infinity."""

_REQUIREMENT = re.compile(r"(\S.*)\.(\w+)\s*(<=|>=|==|<|>)\s*(.+)")


class Requirement(NamedTuple):
    signal: str
    figure: str
    comparison: str
    limit: float
    text: str

    @classmethod
    def parse(cls, given: object) -> "Requirement":
        if not (isinstance(given, str) and (match := _REQUIREMENT.fullmatch(given.strip()))):
            raise ValueError(
                f"{given!r:.80} must read SIGNAL.FIGURE OP NUMBER, such as 'speed.overshoot < 5', where OP is one of "
                "< <= > >="
            )
        text, signal, figure, comparison, word = match[0], *match.groups()
        if re.search("[<>]", signal + word):
            raise ValueError(f"'{text}' has more than one comparison. Write a list, with one in each entry")
        known = (*SIGNAL_FIGURES, *RESPONSE_FIGURES, *(MARGIN_UNITS if signal == MARGINS else ()))
        if figure in MARGIN_UNITS and signal != MARGINS:
            raise ValueError(f"in '{text}', {figure} is a figure of the whole loop. Write {MARGINS}.{figure}")
        if figure not in known:
            hint = suggest(figure, MARGIN_UNITS if signal == MARGINS else known)
            raise ValueError(f"in '{text}', there is no figure '{figure}'.{hint}")
        if figure == "stable":
            if (comparison, word.lower()) != ("==", "true"):
                raise ValueError(f"'{text}' must read '{MARGINS}.stable == true'")
            return cls(signal, figure, comparison, True, text)
        if comparison not in ORDERINGS:
            raise ValueError(f"in '{text}', no measured figure is exact. Use one of < <= > >=")
        if (limit := parse_number(word)) is None or not math.isfinite(limit):
            raise ValueError(f"in '{text}', {comparison} must be followed by one number, with a point and no unit")
        return cls(signal, figure, comparison, float(limit), text)

    @property
    def name(self) -> str:
        return f"{self.signal}.{self.figure}"

    @property
    def is_on_margins(self) -> bool:
        return self.figure in MARGIN_UNITS

    @property
    def is_upper_limit(self) -> bool:
        return self.comparison.startswith("<")

    def holds(self, value: float | None) -> bool:
        """Whether a figure meets the limit. One that does not exist, which is None, never does."""
        if value is None:
            return False
        return bool(value) if self.comparison == "==" else ORDERINGS[self.comparison](value, self.limit)

    def worst(self, values: Iterable[float | None]) -> float | None:
        """The value that lies farthest towards the wrong side of the limit, among those that exist."""
        return (max if self.is_upper_limit else min)((value for value in values if value is not None), default=None)

    def excess(self, value: float | None) -> float:
        """How far a figure lies beyond the limit, as a part of the limit. It is negative within the limit."""
        if value is None:
            return math.inf
        return (value - self.limit if self.is_upper_limit else self.limit - value) / (abs(self.limit) or 1.0)
