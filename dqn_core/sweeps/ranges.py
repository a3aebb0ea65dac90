"""The values that a study may try for each key, as an interval or as choices: reading them, and checking them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from dqn_core.errors import InputError
from dqn_core.runs.documents import Json
from dqn_core.spec.reading.yaml_text import parse_yaml
from dqn_core.spec.section import parse_number
from dqn_core.sweeps.grid import canonical, split_assignments

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

_INTERVAL = re.compile(r"(?:(\w+):)?\s*([^\s/\\]*?)\s*\.\.\s*([^\s/\\]*)")
_KINDS = ("", "log", "int", "logint")
_FORMS = "LOW..HIGH, log:LOW..HIGH, int:LOW..HIGH, logint:LOW..HIGH, or two or more choices as A,B,C"
_DIGITS = 4

T = TypeVar("T")


@dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    log: bool = False
    integer: bool = False

    def __str__(self) -> str:
        kind = ("log" if self.log else "") + ("int" if self.integer else "")
        return f"{kind}:{self.low:.15g}..{self.high:.15g}".removeprefix(":")

    @property
    def size(self) -> float:
        return self.high - self.low + 1 if self.integer else math.inf

    @property
    def extremes(self) -> list[Any]:
        return [self._clamp(self.low), self._clamp(self.high)]

    @property
    def has_whole_ends(self) -> bool:
        return self.low % 1 == self.high % 1 == 0

    def distribution(self) -> "BaseDistribution":
        from optuna.distributions import FloatDistribution, IntDistribution

        if self.integer:
            return IntDistribution(int(self.low), int(self.high), log=self.log)
        return FloatDistribution(self.low, self.high, log=self.log)

    def value_for(self, parameter: Any) -> Any:
        """The value for Optuna's parameter, rounded to a few digits so that people can read and type it."""
        narrowness = round(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low)))
        return self._clamp(parameter if self.integer else float(f"{parameter:.{_DIGITS + max(0, narrowness)}g}"))

    def parameter_for(self, value: Any) -> Any:
        return value

    def _clamp(self, value: float) -> float:
        return (int if self.integer else float)(min(max(value, self.low), self.high))


@dataclass(frozen=True)
class Choices:
    """A list of values. Optuna is given their positions, since a value may be a list or a mapping."""

    values: list[Any]

    def __str__(self) -> str:
        return canonical(self.values)

    @property
    def size(self) -> float:
        return len(self.values)

    @property
    def extremes(self) -> list[Any]:
        return self.values

    def distribution(self) -> "BaseDistribution":
        from optuna.distributions import CategoricalDistribution

        return CategoricalDistribution(range(len(self.values)))

    def value_for(self, parameter: Any) -> Any:
        return self.values[parameter]

    def parameter_for(self, value: Any) -> Any:
        return list(map(canonical, self.values)).index(canonical(value))


Range = Interval | Choices


def parse_ranges(assignments: Iterable[str]) -> dict[str, Range]:
    """Read strings such as `optimizer.lr=log:1e-4..1e-2` and `agent.loss=huber,squared`."""
    ranges: dict[str, Range] = {}
    for key, text in split_assignments(assignments, "--range", "KEY=RANGE, such as agent.gamma=0.9..0.999").items():
        if "..." in text:  # `1...5` could start at 1. or end at .5
            raise InputError(f"--range {key}: put two dots between the ends, as in 0.1..0.5.")
        match = _INTERVAL.fullmatch(text)
        ranges[key] = _interval(key, *match.groups("")) if match else _choices(key, text)
    return ranges


def _interval(key: str, kind: str, *ends: str) -> Interval:
    low, high = map(parse_number, ends)
    if kind.lower() not in _KINDS or low is None or high is None or not math.isfinite(high - low):
        raise InputError(f"--range {key}: write {_FORMS}. LOW and HIGH are numbers such as 5, 0.5 or 1e-4.")
    interval = Interval(float(low), float(high), log="log" in kind.lower(), integer="int" in kind.lower())
    if low >= high:
        raise InputError(f"--range {key}: the lower end comes first, but {low} is not below {high}.")
    if interval.log and low <= 0:
        raise InputError(f"--range {key}: a log range must start above 0.")
    if interval.integer and not interval.has_whole_ends:
        raise InputError(f"--range {key}: an integer range needs integers as its ends.")
    return interval


def _choices(key: str, text: str) -> Choices:
    values = parse_yaml(f"[{text}]", f"--range {key}").data
    if not isinstance(values, list) or len(values) < 2:
        raise InputError(f"--range {key}: '{text}' is not a range. Write {_FORMS}. For one value, use --set.")
    if len(set(map(canonical, values))) < len(values):
        raise InputError(f"--range {key} has a choice twice.")
    return Choices(values)


def check_keys(ranges: Mapping[str, Range], overrides: Mapping[str, object]) -> None:
    if not ranges:
        raise InputError("A study needs a range, such as --range optimizer.lr=log:1e-4..1e-2.")
    for key in ranges:
        if key == "seed":
            raise InputError("The seed cannot be tuned. --seeds says how many each trial is scored on.")
        if key.partition(".")[0] in ("storage", "tracking"):
            raise InputError(f"{key} says where runs are kept, and cannot be tuned.")
        if key in overrides:
            raise InputError(f"{key} is both in --range and in --set. Leave it out of one.")


def try_extremes(ranges: Mapping[str, Range], check: Callable[[Json], T]) -> list[T]:
    """Call `check` with each end and each choice, and return its results. It refuses one with an InputError."""
    return [_try(ranges, key, value, check) for key, found in ranges.items() for value in found.extremes]


def with_integer_keys(ranges: Mapping[str, Range], read_spec: Callable[[Json], object]) -> dict[str, Range]:
    """The ranges, with each interval made an integer one if its key takes no fraction."""
    result = dict(ranges)
    for key, found in ranges.items():
        if isinstance(found, Interval) and found.has_whole_ends:
            try:
                _try(ranges, key, found.low + 0.5, read_spec)
            except InputError:
                result[key] = replace(found, integer=True)
    return result


def _try(ranges: Mapping[str, Range], key: str, value: object, check: Callable[[Json], T]) -> T:
    """Check a value with the other keys at their first ends, or else at their last, since it may suit only some."""
    first, last = ({other: found.extremes[end] for other, found in ranges.items()} | {key: value} for end in (0, -1))
    try:
        return check(first)
    except InputError as error:
        try:
            return check(last)
        except InputError:
            raise error from None
