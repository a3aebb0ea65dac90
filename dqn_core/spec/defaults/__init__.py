"""The defaults of each algorithm, which are the YAML files beside this module.

A file is a list of layers, and a later layer beats an earlier one. A layer has:

- `set`: a part of a spec. In place of a number of steps, `{share: 0.1, min: 1_000, max: 50_000}` is that share of the
  run's length, within those bounds.
- `when`: conditions that must all hold, and `unless`: conditions of which none may. A condition names a field of
  `Problem`, `kind`, `own_class`, `imports` (of recorded data), `offline` (in some phase), or a key that the user's
  spec states. Its value is one to equal, a list of such, or `true` for any but null, false and 0.
"""

import functools
import itertools
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from dqn_core.spec.kinds import KINDS, Kind, kind_of
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.merging import flatten, is_stated
from dqn_core.spec.reading.yaml_text import read_yaml

_OPEN_ENDED_STEPS = 500_000
"""The length that schedules follow where no rule limits the steps."""
_ATARI_ID = re.compile(r"\bALE/|(NoFrameskip|Deterministic)-v")


@dataclass(frozen=True)
class Problem:
    """What the defaults depend on, beside the keys that a spec states."""

    actions: Literal["discrete", "box"]
    images: bool
    """Whether convolutions take a part of the observation."""
    picture: bool = False
    """Whether the observation is one such image, grey or RGB, and no stack of them."""
    frames: bool = False
    """Whether that picture comes straight from a simulator, and is large enough to be worth shrinking."""
    atari: bool = False
    """Whether the simulator is an Atari game."""
    copies: bool = False
    """Whether any number of copies is known to run side by side, unlike hardware or a vector of a fixed size."""
    tabular: bool = False
    """Whether the observation is only the number of a state."""
    recurrent_weights: bool = False
    """Whether `init.weights` brings a `network.recurrent` that the spec does not state."""


def suitable_kind(problem: Problem) -> str:
    return "dqn" if problem.actions == "discrete" else "sac"


def likely_defaults(stated: Spec, written: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults as far as a spec shows them without its simulator, which is all of them for a preset."""
    is_named = is_stated(written, "agent.kind")
    kind = kind_of(stated.agent.kind) if is_named else None
    of_box = [key for key in KINDS["sac"].keys if key not in KINDS["dqn"].keys]
    has_box_keys = bool(stated.env.plant) or any(_stated_value(key, stated, written) for key in of_box)
    is_box = kind.actions == ("box",) if kind else has_box_keys
    is_atari, pixels = bool(_ATARI_ID.search(stated.env.id or "")), stated.env.pixels
    is_picture = is_atari or bool(pixels)
    problem = Problem("box" if is_box else "discrete", is_picture, is_picture, is_atari and not pixels, is_atari)
    name = stated.agent.kind if is_named else suitable_kind(problem)
    return (defaults_of(kind, problem, stated, written) if (kind := kind_of(name)) else {}) | {"agent.kind": name}


def defaults_of(kind: Kind, problem: Problem, stated: Spec, written: Mapping[str, Any]) -> dict[str, Any]:
    """An algorithm's defaults by dotted key. `written` is the user's spec, and `stated` is that once checked."""
    imports = bool(stated.init.replay) or any(stage.imports for stage in stated.pipeline.values())
    facts = asdict(problem) | {"imports": imports, "kind": next((n for n, row in KINDS.items() if row == kind), None)}
    phases = [flatten(stage.settings) for stage in stated.pipeline.values() if stage.is_phase]
    facts["offline"] = any(settings.get("init.offline", stated.init.offline) for settings in phases)
    facts["own_class"] = stated.agent.kind not in KINDS
    if problem.recurrent_weights:
        facts["network.recurrent"] = True

    def holds(name: str, wanted: Any) -> bool:
        value = facts[name] if name in facts else _stated_value(name, stated, written)
        if isinstance(wanted, bool):
            return bool(value) == wanted
        return value in wanted if isinstance(wanted, list) else bool(value == wanted)

    values: dict[str, Any] = {}
    for layer in (layer for name in kind.defaults for layer in _layers(name)):
        when, unless = (layer.get(word, {}).items() for word in ("when", "unless"))
        if all(holds(*condition) for condition in when) and not any(holds(*condition) for condition in unless):
            values |= flatten(layer["set"], is_value=_is_share)
    if is_stated(written, "stop.steps") or any(stage.until for stage in stated.pipeline.values()):
        values.pop("stop.steps", None)  # it would cut phases short
    length = values.get("stop.steps") or stated.max_steps or _OPEN_ENDED_STEPS
    values = {key: _steps(value, length) if _is_share(value) else value for key, value in values.items()}
    return _beside_own_schedules(values, [flatten(written), *phases])


def _beside_own_schedules(values: dict[str, Any], layers: list[dict[str, Any]]) -> dict[str, Any]:
    """Leave out the parts of the default `lr_scale` that would bend one which the spec or a phase states.

    A warm-up would otherwise wait for half of the run, and then end at the default's lowest rate.
    """
    values = dict(values)
    for layer, section in itertools.product(layers, ("optimizer", "actor_optimizer")):
        stated = {part for part in ("start", "end", "steps", "after") if f"{section}.lr_scale.{part}" in layer}
        if stated & {"start", "steps"} and "after" not in stated and "optimizer.lr_scale.after" in values:
            values["optimizer.lr_scale.steps"] += values.pop("optimizer.lr_scale.after")
        if "start" in stated and "end" not in stated:
            values.pop("optimizer.lr_scale.end", None)
    return values


@functools.cache
def _layers(name: str) -> list[dict[str, Any]]:
    layers: Any = read_yaml(Path(__file__).with_name(f"{name}.yaml")).data
    return list(layers)


def _stated_value(key: str, stated: Spec, written: Mapping[str, Any]) -> Any:
    try:
        return attrgetter(key)(stated) if is_stated(written, key) else None
    except AttributeError:  # its section is null
        return None


def _is_share(value: Any) -> bool:
    return isinstance(value, Mapping) and "share" in value


def _steps(share: Mapping[str, Any], length: int) -> int:
    return int(min(max(round(share["share"] * length), share.get("min", 1)), share.get("max", float("inf"))))
