"""Sorting runs into configurations. Runs that differ only in their seed are samples of one configuration."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from dqn_core.compare.series import Series
from dqn_core.runs.documents import Json
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.merging import flatten
from dqn_core.spec.traits import INCIDENTAL, has_trait
from dqn_core.sweeps.grid import canonical, describe

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_LABEL = 80


@dataclass(frozen=True)
class RunGroup:
    """The runs of one configuration on one simulator."""

    label: str
    """The configuration's name, which is the same on every simulator."""
    env: str
    settings: Json
    """The configuration's values of the keys in which the configurations differ."""
    runs: list[Series]


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def make_groups(runs: Sequence[Series]) -> list[RunGroup]:
    settings = {run.name: _settings(run) for run in runs}

    def differing(among: Sequence[Series]) -> list[str]:
        keys = dict.fromkeys(key for run in among for key in settings[run.name])
        return [key for key in keys if len({canonical(settings[run.name].get(key)) for run in among}) > 1]

    def chosen(run: Series) -> Json:
        return {key: settings[run.name].get(key) for key in keys}

    def sample(run: Series) -> Hashable:
        return _env(run), run.seed, canonical(chosen(run))

    every = differing(runs)
    keys = [key for key in every if not _is_incidental(key)]
    # Runs that were trained with different code are no samples of one configuration.
    for alike in group_by(runs, lambda run: (_env(run), canonical(chosen(run)))):
        for module in _differing_code(alike):
            keys.append(key := f"code of {module}")
            for run in runs:
                settings[run.name][key] = run.code[module][:8] if module in run.code else None
    # One seed that was run twice with another incidental key is an experiment on that key.
    tested = {key for twins in group_by(runs, sample) for key in differing(twins)}
    keys = [key for key in dict.fromkeys([*every, *keys]) if key in keys or key in tested]
    for twins in group_by(runs, sample):
        if len(twins) > 1:
            logger.info("%s have the same settings and seed, and count as one.", ", ".join(run.name for run in twins))
    groups = []
    for configuration in group_by(runs, lambda run: canonical(chosen(run))):
        label = describe(values := chosen(configuration[0])) or "all"
        if len(label) > _MAX_LABEL:
            label = f"as {configuration[0].name}"
        groups += [RunGroup(label, _env(same[0]), values, same) for same in group_by(configuration, _env)]
    return groups


def _differing_code(runs: list[Series]) -> list[str]:
    modules = sorted({module for run in runs for module in run.code})
    return [name for name in modules if len({run.code[name] for run in runs if name in run.code}) > 1]


def _env(run: Series) -> str:
    return EnvSpec.model_validate(run.record["spec"]["env"]).name or "offline"


def _settings(run: Series) -> Json:
    settings = flatten(Spec.model_validate(run.record["spec"]).to_json())  # with the keys that later releases added
    for change in run.record["changes"]:
        for key, (old, _) in change["keys"].items():
            if "optimizer." in key:  # the spec only has the latest value
                settings[f"{key} (until step {change['step']})"] = old
    return {key: value for key, value in settings.items() if key not in ("seed", "env.id", "env.make") and value != {}}


def _is_incidental(key: str) -> bool:
    is_argument = key.startswith("pipeline.") and ".with." in key  # such as an evaluation's epsilon
    return not is_argument and has_trait(key, INCIDENTAL, Spec)
