"""Values that pass between stages: `${STAGE.KEY}` in `with`, and the conditions of `when`. Nothing runs as code."""

import json
import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from dqn_core.errors import RunError, suggest
from dqn_core.spec.section import leaves, parse_number

_OUTPUT = r"(\w[\w-]*)\.(\w[\w./-]*)"
_REFERENCE = re.compile(rf"\$\{{{_OUTPUT}\}}")
_CONDITION = re.compile(rf"""{_OUTPUT}\s*(<=|>=|==|!=|<|>)\s*('[^']*'|"[^"]*"|[\w.+-]+)""")
_WORDS = {"true": True, "false": False, "null": None}
ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

Outputs = Mapping[str, Any]
"""The outputs of each stage: a mapping, or after `for_each` a list of mappings."""


def look_up(outputs: Outputs, stage: str, key: str) -> Any:
    """One output, or after `for_each` the list of each combination's. Dots lead into mappings and lists."""

    def find(value: Any, key: str) -> Any:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        keys, (first, _, rest) = value if isinstance(value, dict) else {}, key.partition(".")
        if key in keys:
            return keys[key]
        if first in keys:
            return find(keys[first], rest)
        hint = suggest(key, keys) if keys else " It has none, since it failed or returned no mapping."
        raise RunError(f"stage '{stage}' has no output '{key}'.{hint}")

    found = outputs.get(stage, {})
    return [find(each, key) for each in found] if isinstance(found, list) else find(found, key)


def texts_in(value: Any) -> list[str]:
    """The strings anywhere within a JSON value."""
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, str)]


def references(value: Any) -> list[str]:
    """What stands in the place of STAGE in each `${STAGE.KEY}`, anywhere within `value`."""
    return [match[1] for text in texts_in(value) for match in _REFERENCE.finditer(text)]


def referenced_stages(value: Any, stages: Collection[str]) -> list[str]:
    return [name for name in references(value) if name in stages]


def substitute(value: Any, stages: Collection[str], outputs: Outputs) -> Any:
    """Fill in each `${STAGE.KEY}`. As an entire value it keeps its type, and if it names no stage it stays text."""
    if isinstance(value, dict):
        return {key: substitute(item, stages, outputs) for key, item in value.items()}
    if isinstance(value, list):
        return [substitute(item, stages, outputs) for item in value]
    if not isinstance(value, str):
        return value
    if (match := _REFERENCE.fullmatch(value)) and match[1] in stages:
        return look_up(outputs, match[1], match[2])
    return _REFERENCE.sub(lambda m: str(look_up(outputs, m[1], m[2])) if m[1] in stages else m[0], value)


class Condition(NamedTuple):
    text: str
    stage: str
    key: str
    comparison: str
    value: Any

    @classmethod
    def parse(cls, text: str) -> "Condition":
        if not (match := _CONDITION.fullmatch(text.strip())):
            raise ValueError(
                f"'{text}' must read STAGE.KEY OP VALUE, such as 'evaluate.return_mean >= 475', where OP is one of "
                "< <= > >= == !=. For several conditions, write a list"
            )
        stage, key, comparison, word = match.groups()
        value: Any = parse_number(word)
        if value is None:
            if comparison in ORDERINGS:
                raise ValueError(f"in '{text}', {comparison} must be followed by a number")
            if re.fullmatch(_OUTPUT, word):
                raise ValueError(f"in '{text}', an output can only be compared with a constant. For text, add quotes")
            value = _WORDS.get(word.lower(), word[1:-1] if word[0] in "'\"" else word)
        return cls(match[0], stage, key, comparison, value)

    def why_false(self, outputs: Outputs) -> str | None:
        """Why the condition fails, or None if it holds for every combination. No ordering holds for null."""
        found, fans_out = look_up(outputs, self.stage, self.key), isinstance(outputs[self.stage], list)
        for index, value in enumerate(found if fans_out else [found]):
            if self.comparison not in ORDERINGS:
                holds = (value == self.value) == (self.comparison == "==")
            elif isinstance(value, int | float | None):
                holds = value is not None and ORDERINGS[self.comparison](value, self.value)
            else:
                raise RunError(f"{self.stage}.{self.key} is {value!r:.60}, which is not a number.")
            if not holds:
                shown = f"{value:.6g}" if isinstance(value, float) else json.dumps(value)[:60]
                where = f" in combination {index}" if fans_out else ""
                return f"'{self.text}' is false: {self.key} is {shown}{where}"
        return None

    def check(self, outputs: Outputs) -> dict[str, Any]:
        """The condition with its value and its result, as a run keeps them. An output that is missing fails it."""
        try:
            value, passed = look_up(outputs, self.stage, self.key), not self.why_false(outputs)
        except RunError:
            value, passed = None, False
        return {"condition": self.text, "value": value, "passed": passed}


class TrialPassed(Condition):
    """The condition that a trial with requirements puts on the stages that need it."""

    @classmethod
    def of(cls, trial: str) -> "TrialPassed":
        return cls(f"{trial}.passed == true", trial, "passed", "==", True)

    def why_false(self, outputs: Outputs) -> str | None:
        found = outputs.get(self.stage, {})
        if "passed" not in found:
            return f"'{self.stage}' has not judged the requirements"
        return None if found["passed"] else f"'{self.stage}' failed: {found['verdict']}"
