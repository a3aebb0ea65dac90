"""What a study scores its runs on: a metric, or a stage's output."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dqn_core.errors import InputError, RunError, suggest
from dqn_core.runs.documents import Json
from dqn_core.runs.journal import Entry
from dqn_core.spec.edges import look_up
from dqn_core.spec.metric_names import BUILT_IN_PREFIXES, is_built_in_metric
from dqn_core.spec.model import Spec
from dqn_core.sweeps.run_status import RunStatus, metric_points

Curve = list[float | None]
"""A run's score at each of a study's milestones that it has passed. The last milestone stands for the run's end."""

_NOT_NUMBERS = ("file", "name", "uri", "weights_sha256", "baselines", "scenarios")
_NOT_METRICS = ("step", "passed", "episodes_passed")


class NoScore(RunError):
    """A run has finished, but with nothing to rank it by."""


class UnknownScore(NoScore):
    """A finished run does not know the score's name."""


@dataclass(frozen=True)
class StudyObjective:
    name: str = "eval/return_mean"
    direction: Literal["maximize", "minimize"] = "maximize"
    score: Literal["last", "best", "mean"] = "last"
    """Which of a metric's points counts."""

    def check(self, specs: Sequence[Spec]) -> None:
        """Refuse a name that no run of these specs can have. A user's own code may log or return any."""
        problems = [self._problem(spec) for spec in specs]
        if all(problems):
            raise InputError(f"Cannot score on '{self.name}': {problems[0]}")

    def is_built_in(self, spec: Spec) -> bool:
        """Whether the name is sure to be right, so that a run which lacks it has merely fallen short."""
        prefix, _, rest = self.name.partition("/")
        if prefix == "episode":
            return bool(spec.env.name) and (is_built_in_metric(self.name) or rest in spec.env.log_info)
        return (prefix != "eval" and is_built_in_metric(self.name)) or self.name in _stage_names(spec)

    def curve(self, status: RunStatus, entries: Iterable[Entry], milestones: Sequence[int]) -> Curve:
        """Score a run at each milestone that it has passed. One that ended early keeps its score at the later ones.

        A finished run that has no score raises `NoScore`.
        """
        (stage, _, key), is_finished = self.name.partition("."), status.state == "finished"
        if key and stage in status.record["spec"]["pipeline"]:
            return [*[None] * (len(milestones) - 1), _output(status.summary, stage, key)] if is_finished else []
        names: set[str] = set()
        steps, values = metric_points(entries, self.name, names).T.tolist()
        # An evaluation may lag behind training, so a milestone is passed only once the metric has reached it.
        passed = [step for step in milestones[:-1] if is_finished or (steps and step <= steps[-1])]
        curve = [self._reduce(values[: bisect_right(steps, step)]) for step in passed]
        if not is_finished:
            return curve
        if not values:
            raise UnknownScore(f"it logged no '{self.name}'.{suggest(self.name, names)}")
        if (score := self._reduce(values)) is None:
            raise NoScore(f"its {self.name} is not a finite number.")
        return [*curve, score]

    def _reduce(self, values: list[float]) -> float | None:
        if not values:
            return None
        best = np.fmax if self.direction == "maximize" else np.fmin
        found = {"last": values[-1], "best": best.reduce(values), "mean": sum(values) / len(values)}[self.score]
        return float(found) if math.isfinite(found) else None

    def _problem(self, spec: Spec) -> str | None:
        stage, _, key = self.name.partition(".")
        is_output = key and stage in spec.pipeline
        if is_output and self.score != "last":
            return f"a stage's output has one value, so --score {self.score} does not apply. Name a metric."
        if self.is_built_in(spec):
            return None
        if is_output:
            keys = _output_names(spec, stage)
            is_known = spec.pipeline[stage].output_keys(spec.env.log_info)
            return f"stage '{stage}' has no such number among its outputs.{suggest(key, keys)}" if is_known else None
        if key and "/" not in stage and (hint := suggest(stage, spec.pipeline)).startswith(" Did"):
            return f"there is no stage '{stage}'.{hint}"
        prefix = self.name.partition("/")[0]
        if any(each.is_users for each in spec.pipeline.values()) or (prefix == "train" and ":" in spec.agent.kind):
            return None
        if prefix in BUILT_IN_PREFIXES - {"eval"}:
            return "this spec logs no such metric. The manual lists them in comparing.md."
        return f"it is neither a metric of this spec nor STAGE.KEY.{suggest(self.name, _stage_names(spec))}"


def _output(summary: Json, stage: str, key: str) -> float:
    """The number that a stage has output. After `for_each`, it is the mean over the combinations."""
    if (record := summary["stages"].get(stage, {"state": "waiting"}))["state"] != "done":
        raise NoScore(f"stage '{stage}' is marked {record['state']}: {record.get('reason', 'it never ran')}")
    try:
        found = look_up({stage: record["outputs"]}, stage, key)
    except RunError as error:
        raise UnknownScore(str(error)) from None
    values = found if isinstance(record["outputs"], list) else [found]
    for value in values:
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise NoScore(f"its {stage}.{key} is {value!r:.60}, not a finite number.")
    return float(np.mean(values))


def _output_names(spec: Spec, stage: str) -> list[str]:
    """The names of a built-in stage's outputs that hold numbers. A user's stage has none that are known."""
    return [key for key in spec.pipeline[stage].output_keys(spec.env.log_info) if key not in _NOT_NUMBERS]


def _stage_names(spec: Spec) -> Iterator[str]:
    """The outputs and metrics of the built-in stages."""
    main = spec.graph.main_evaluation
    for name, stage in spec.pipeline.items():
        keys = _output_names(spec, name)
        yield from (f"{name}.{key}" for key in keys)
        keys = [key for key in keys if key.rpartition(".")[2] not in _NOT_METRICS and not key.startswith("scenarios.")]
        if stage.simulates:
            yield from (f"{name}/{key.removeprefix('baselines.').replace('.', '/')}" for key in keys)
        elif stage.row.logs_metrics:
            endings = [f"/{index}" for index in range(len(stage.combinations))] if stage.for_each else [""]
            for key in ["avg_max_q"] if stage.row.evaluates and not spec.env.name else keys:
                yield from (f"{'eval' if name == main else name}/{key}{ending}" for ending in endings)
