"""Where each number lies in the flat arrays that the exports as C, FMU and MATLAB take and give."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from dqn_core.envs.spaces import Part, action_elements
from dqn_core.policy.export.instructions import number
from dqn_core.policy.named_inputs import column_names
from dqn_core.policy.network_law import bare_plant
from dqn_core.policy.policy import Policy
from dqn_core.spec.plant import Plant

_MAX_LINES = 64  # a part with more elements gets one line for all


class Span(NamedTuple):
    """Numbers that lie side by side in a flat array, and share one line of the header."""

    size: int
    name: str
    meaning: str
    unit: str | None = None


def layout(policy: Policy) -> dict[str, Any]:
    """The sizes of the arrays, their spans, and lines of text that describe them in C and in MATLAB."""
    env, spaces = policy.spec.env, policy.spaces
    columns = {} if env.plant else column_names(policy.spec, spaces)
    parts = [_spans(name, part, columns.get(name, [])) for name, part in spaces.observation_parts.items()]
    action = _spans("action", Part((), spaces.action), [])
    if spaces.logged and not spaces.masked:
        values = (", ".join(map(str, sorted(set(element)))) for element in zip(*spaces.logged, strict=True))
        action = [Span(1, f"action[{at}]", f"one of the logged values {each}") for at, each in enumerate(values)]
    measured = [span for part in parts for span in part]
    if plant := bare_plant(env):
        parts = [[Span(1, name, _signal(plant, name), plant.unit_of(name)) for name in plant.observed]]
        measured = [Span(1, name, _signal(plant, name), plant.unit_of(name)) for name in plant.measured]
        action = [
            Span(1, name, f"{number(each.min)} to {number(each.max)}", plant.unit_of(name))
            for name, each in plant.inputs.items()
        ]
    frames = [f" at t-{age}" if age else " at t" for age in reversed(range(env.stack))] if env.stack > 1 else [""]
    observation = [span._replace(name=span.name + frame) for part in parts for frame in frames for span in part]
    elements = zip(*action_elements(spaces.action), strict=True) if spaces.masked else []
    mask = [Span(n, f"action[{at}]", f"the values {low} to {low + n - 1}") for at, (low, n) in enumerate(elements)]
    found: dict[str, Any] = {}
    for array, spans in {"observation": observation, "measured": measured, "action": action, "mask": mask}.items():
        found |= {f"{array}_size": sum(span.size for span in spans), f"{array}_spans": spans}
        found |= {
            f"{array}_layout": _lines(array, spans, "[{}]", "..", 0),
            f"{array}_in_m": _lines(array, spans, "({})", ":", 1),
        }
    return found


def _spans(name: str, part: Part, columns: list[str]) -> list[Span]:
    shape = part.field.shape
    if len(columns) == math.prod(shape):
        return [Span(1, column, _range(part, index)) for column, index in zip(columns, np.ndindex(shape), strict=True)]
    name += f" (from {', '.join(columns)})" if columns else ""
    if math.prod(shape) > _MAX_LINES:
        return [Span(math.prod(shape), f"{name}, shaped {shape}", _range(part, ...))]
    return [Span(1, f"{name}{list(index) or ''}", _range(part, index)) for index in np.ndindex(shape)]


def _range(part: Part, index: Any) -> str:
    if isinstance(part.space, Box):
        return f"{float(part.space.low[index].min()):g} to {float(part.space.high[index].max()):g}"
    if not part.categories:
        return "0 or 1"
    first, count = (array.astype(np.int64)[index] for array in part.categories)
    return f"an integer from {first.min()} to {(first + count - 1).max()}"


def _signal(plant: Plant, name: str) -> str:
    """What a signal of the readings or of the observation is."""
    if error := plant.errors.get(name):
        return f"{error.reference} - {error.output}"
    if name in plant.integrals:
        return f"the integral of {plant.integrals[name]} over the earlier samples"
    if name in plant.inputs:
        return "the previous action, before any rate limit or delay"
    if name in plant.pid_terms:
        return "a term of the PID, without its gain"
    if name == "time":
        return "since the start"
    if name in plant.sensors:
        return "as measured, with no filter"
    if name in plant.reference_signals:
        return "the reference"
    return "no output of the plant; training saw its true value, so measure or estimate it"


def _lines(array: str, spans: list[Span], brackets: str, to: str, start: int) -> list[str]:
    """An indented line for each span, with indices that count from `start`."""
    places = []
    for span in spans:
        places.append(array + brackets.format(f"{start}{to}{start + span.size - 1}" if span.size > 1 else start))
        start += span.size
    width = max(map(len, places), default=0)
    return [
        f"  {place:{width}}  {span.name}{f' [{span.unit}]' if span.unit else ''}: {span.meaning}"
        for place, span in zip(places, spans, strict=True)
    ]
