"""Judging a controller against a trial's requirements, one episode at a time, in memory that does not grow."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dqn_core.control.trials.measures import Measures, unit_of
from dqn_core.runs.documents import Json
from dqn_core.runs.signoff import verdict_sentence
from dqn_core.spec.plant import Plant
from dqn_core.spec.requirements import Requirement
from dqn_core.spec.task_arguments import Simulate

_LISTED_FAILURES = 10
_TAIL = 0.025  # on each side of the confidence interval
_ALL, _PLANT = "all episodes", "the plant failed"

Ranges = dict[str, list[float]]
"""The least and the greatest draw of each parameter."""


class Judgement(NamedTuple):
    """What the requirements say of one episode."""

    passed: bool
    missed: list[str]
    excess: float
    """How far it lies beyond its nearest limit, as a part of that limit. Margins are no episode's, and do not count."""


class Tally:
    """Counts one controller's episodes in one scenario. The scenario's `margins` hold for each of them."""

    def __init__(self, options: Simulate, plant: Plant | None, margins: Json | None) -> None:
        self._options, self._plant, self._margins = options, plant, margins
        self._worst: dict[Requirement, float | None] = dict.fromkeys(options.requirements)
        self._met, self._missing = dict.fromkeys(self._worst, 0), dict.fromkeys(self._worst, 0)
        self._episodes = self._passed = 0
        self._failures: dict[str, list[tuple[float, Json]]] = {}
        self._ranges: dict[str, Ranges] = {}

    def add(self, measures: Measures, parameters: Mapping[str, float], has_failed: bool) -> Judgement:
        """Judge the next episode, which drew `parameters`. `has_failed` says that its plant did."""
        missed, excess = {}, -math.inf
        for requirement in self._worst:
            value = self._value(requirement, measures)
            self._worst[requirement] = requirement.worst((self._worst[requirement], value))
            self._met[requirement] += (holds := requirement.holds(value))
            self._missing[requirement] += value is None
            if not holds:
                missed[requirement] = value
            if not requirement.is_on_margins:
                excess = max(excess, requirement.excess(value))
        own = {requirement: value for requirement, value in missed.items() if not requirement.is_on_margins}
        causes = {_PLANT: math.inf} if has_failed else {each.text: each.excess(value) for each, value in own.items()}
        failure = {"episode": self._episodes, "parameters": dict(parameters), "plant_failed": has_failed}
        for cause, size in causes.items():
            entry = size, failure | {"missed": {requirement.text: value for requirement, value in own.items()}}
            ranked = sorted([*self._failures.get(cause, ()), entry], key=lambda each: -each[0])
            self._failures[cause] = ranked[:_LISTED_FAILURES]
        point = {name: [value, value] for name, value in parameters.items()}
        for group in (_ALL, *causes):
            self._ranges[group] = _joined([self._ranges.get(group, {}), point])
        self._episodes += 1
        self._passed += (passed := not (missed or has_failed))
        return Judgement(passed, [requirement.text for requirement in missed], math.inf if has_failed else excess)

    def _value(self, requirement: Requirement, measures: Measures) -> float | None:
        if not requirement.is_on_margins:
            return requirement.worst(measures.get(requirement.name, ()))
        margins = self._margins or {}
        return margins.get(requirement.figure) if margins.get("stable") or requirement.figure == "stable" else None

    def figures(self) -> Json:
        """The scenario's outputs that requirements and margins add."""
        found: Json = {"margins": self._margins} if self._margins else {}
        if not self._worst:
            return found
        required, count = self._options.pass_rate, self._episodes
        found |= {"passed": self._passed / count >= required, "episodes": count, "episodes_passed": self._passed}
        found |= {"required_pass_rate": required, "requirements": list(map(self._result, self._worst))}
        failures = _in_turn([failure for _, failure in ranked] for ranked in self._failures.values())
        found |= {"failures": failures, "parameter_ranges": self._ranges}
        return _concluded(found, count, [])

    def _result(self, requirement: Requirement) -> Json:
        met, missing, judged = self._met[requirement], self._missing[requirement], self._episodes
        if requirement.is_on_margins:
            met, missing, judged = met // judged, missing // judged, 1
        return {
            "requirement": requirement.text,
            "figure": requirement.name,
            "comparison": requirement.comparison,
            "limit": requirement.limit,
            "unit": unit_of(requirement.signal, requirement.figure, self._plant),
            "worst": self._worst[requirement],
            "met": met,
            "judged": judged,
            "missing": missing,
            "per": "scenario" if requirement.is_on_margins else "episode",
            "passed": met / judged >= self._options.pass_rate,
        }


def judge_scenarios(scenarios: Sequence[Json]) -> Json:
    """One controller's result over all scenarios, from its result in each. It must pass in every one."""
    if "requirements" not in scenarios[0]:
        return {}
    found: Json = {key: sum(each[key] for each in scenarios) for key in ("episodes", "episodes_passed")}
    found |= {"passed": all(each["passed"] for each in scenarios)}
    found["required_pass_rate"] = scenarios[0]["required_pass_rate"]
    found["requirements"] = list(map(_over_scenarios, zip(*(each["requirements"] for each in scenarios), strict=True)))
    listed = ([{"scenario": n} | failure for failure in each["failures"]] for n, each in enumerate(scenarios))
    found["failures"] = _in_turn(listed)
    ranges = [each["parameter_ranges"] for each in scenarios]
    groups = dict.fromkeys(itertools.chain(*ranges))
    found["parameter_ranges"] = {group: _joined([each.get(group, {}) for each in ranges]) for group in groups}
    # Scenarios play the same seeds, so their episodes are no independent draws.
    return _concluded(found, min(each["episodes"] for each in scenarios), [each["pass_rate"] for each in scenarios])


def confidence_interval(rate: float, draws: int) -> list[float]:
    """The exact 95% interval of Clopper and Pearson (1934) for a share that was seen in independent draws."""
    from scipy.special import betaincinv

    good, bad = rate * draws, (1 - rate) * draws
    low = float(betaincinv(good, bad + 1, _TAIL)) if rate > 0 else 0.0
    return [low, float(betaincinv(good + 1, bad, 1 - _TAIL)) if rate < 1 else 1.0]


def _concluded(found: Json, draws: int, scenario_rates: list[float]) -> Json:
    rate = found["episodes_passed"] / found["episodes"]
    found = found | {"pass_rate": rate, "pass_rate_interval": confidence_interval(rate, draws)}
    return found | {"verdict": verdict_sentence(found, scenario_rates)}


def _over_scenarios(results: Sequence[Json]) -> Json:
    worst = Requirement.parse(results[0]["requirement"]).worst(each["worst"] for each in results)
    counts = {key: sum(each[key] for each in results) for key in ("met", "judged", "missing")}
    return results[0] | counts | {"worst": worst, "passed": all(each["passed"] for each in results)}


def _in_turn(lists: Iterable[list[Json]]) -> list[Json]:
    """The first failure of each list, then the second, and so on, so that one cause does not crowd out another."""
    merged = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*lists)))
    return list({(each.get("scenario"), each["episode"]): each for each in merged}.values())[:_LISTED_FAILURES]


def _joined(parts: Sequence[Ranges]) -> Ranges:
    ends = {name: [end for part in parts for end in part.get(name, ())] for name in itertools.chain(*parts)}
    return {name: [min(values), max(values)] for name, values in ends.items()}
