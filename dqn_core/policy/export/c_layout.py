"""Where each number lies in the flat arrays that the C functions take, for their header."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from dqn_core.envs.spaces import Part, action_elements
from dqn_core.policy.export.instructions import number, with_unit
from dqn_core.policy.named_inputs import column_names
from dqn_core.policy.policy import Policy
from dqn_core.spec.plant import Plant

_MOST_LINES = 64  # a part with more elements gets one line for all


class _Run(NamedTuple):
    """Numbers that lie side by side."""

    size: int
    name: str
    meaning: str


def layout(policy: Policy) -> dict[str, Any]:
    """The sizes of the arrays, and lines of text that describe them."""
    env, spaces = policy.spec.env, policy.spaces
    columns = {} if env.plant else column_names(policy.spec, spaces)
    parts = [_runs(name, part, columns.get(name, [])) for name, part in spaces.observation_parts.items()]
    action = _runs("action", Part((), spaces.action), [])
    if spaces.logged and not spaces.masked:
        values = (", ".join(map(str, sorted(set(element)))) for element in zip(*spaces.logged, strict=True))
        action = [_Run(1, f"action[{at}]", f"one of the logged values {each}") for at, each in enumerate(values)]
    plant = None if env.wrappers else env.plant  # a wrapper may have changed what the elements mean
    if plant:
        parts = [[_Run(1, with_unit(plant, name), _signal(plant, name)) for name in plant.observed]]
        action = [
            _Run(1, with_unit(plant, name), f"{number(each.min)} to {number(each.max)}")
            for name, each in plant.inputs.items()
        ]
    frames = [f" at t-{age}" if age else " at t" for age in reversed(range(env.stack))] if env.stack > 1 else [""]
    observation = [run._replace(name=run.name + frame) for part in parts for frame in frames for run in part]
    elements = zip(*action_elements(spaces.action), strict=True) if spaces.masked else []
    mask = [_Run(n, f"action[{at}]", f"the values {low} to {low + n - 1}") for at, (low, n) in enumerate(elements)]
    found: dict[str, Any] = {}
    for array, runs in {"observation": observation, "action": action, "mask": mask}.items():
        found |= {f"{array}_size": sum(run.size for run in runs), f"{array}_layout": _lines(array, runs)}
    return found


def _runs(name: str, part: Part, columns: list[str]) -> list[_Run]:
    shape = part.field.shape
    if len(columns) == math.prod(shape):
        return [_Run(1, column, _range(part, index)) for column, index in zip(columns, np.ndindex(shape), strict=True)]
    name += f" (from {', '.join(columns)})" if columns else ""
    if math.prod(shape) > _MOST_LINES:
        return [_Run(math.prod(shape), f"{name}, shaped {shape}", _range(part, ...))]
    return [_Run(1, f"{name}{list(index) or ''}", _range(part, index)) for index in np.ndindex(shape)]


def _range(part: Part, index: Any) -> str:
    if isinstance(part.space, Box):
        return f"{float(part.space.low[index].min()):g} to {float(part.space.high[index].max()):g}"
    if not part.categories:
        return "0 or 1"
    first, count = (array.astype(np.int64)[index] for array in part.categories)
    return f"an integer from {first.min()} to {(first + count - 1).max()}"


def _signal(plant: Plant, name: str) -> str:
    """What a signal of the observation is. The instructions say how to compute it."""
    if error := plant.errors.get(name):
        return f"{error.reference} - {error.output}"
    if name in plant.integrals:
        return f"the integral of {plant.integrals[name]} over the earlier samples, as above"
    if name in plant.inputs:
        return "the previous action, before any rate limit or delay"
    if name == "time":
        return "since the start"
    return "the reference" if name in plant.reference_signals else "as measured"


def _lines(array: str, runs: list[_Run]) -> list[str]:
    places, start = [], 0
    for run in runs:
        places.append(f"{array}[{start}{f'..{start + run.size - 1}' if run.size > 1 else ''}]")
        start += run.size
    width = max(map(len, places), default=0)
    return [f"{place:{width}}  {run.name}: {run.meaning}" for place, run in zip(places, runs, strict=True)]
