"""The figures of episodes, and how those of several episodes or scenarios become one set."""

import math
from collections.abc import Sequence
from typing import Any

from dqn_core.control.trials.judging import judge_scenarios
from dqn_core.control.trials.step_response import StepInfo
from dqn_core.runs.documents import Json
from dqn_core.spec.requirements import MARGINS, UNLIMITED_MARGINS
from dqn_core.spec.simulation import POLICY
from dqn_core.spec.task_arguments import STEP_FIGURES

SUMMARY_FIGURES = ("overshoot", "undershoot", "rise_time", "settling_time", "steady_state_error", "recovery_time")
"""The figures of each response that a trial's outputs and tables show."""


def worst(values: Sequence[float | None]) -> float | None:
    """The greatest of the figures. None, a figure that was never reached, is greater than any."""
    return None if None in values else max((value for value in values if value is not None), default=None)


def episode_figures(total: float, length: int, terminated: bool) -> Json:
    returns = {"return_mean": total, "return_std": 0.0, "return_min": total, "return_max": total}
    return returns | {"length_mean": float(length), "episodes": 1, "terminated": int(terminated)}


def step_figures(steps: Sequence[StepInfo]) -> Json:
    maxima = {key: worst([getattr(step, key.removesuffix("_max")) for step in steps]) for key in STEP_FIGURES}
    return maxima | {"step_responses": len(steps)}


def combine(parts: Sequence[Json]) -> Json:
    """Combine the figures of episodes or scenarios into those of all their episodes."""
    episodes = sum(part["episodes"] for part in parts)

    def mean(values: Sequence[float]) -> float:
        return math.fsum(value * (part["episodes"] / episodes) for value, part in zip(values, parts, strict=True))

    def each(key: str) -> list[Any]:
        return [part[key] for part in parts]

    lowest, highest = min(each("return_min")), max(each("return_max"))
    average = min(max(mean(each("return_mean")), lowest), highest)  # equal returns must not differ from their mean
    deviations = [math.hypot(part["return_std"], part["return_mean"] - average) for part in parts]
    found: Json = {
        "return_mean": average,
        "return_std": math.sqrt(mean([deviation * deviation for deviation in deviations])),
        "return_min": lowest,
        "return_max": highest,
        "length_mean": mean(each("length_mean")),
        "episodes": episodes,
        "terminated": sum(each("terminated")),
    }
    if "responses" in parts[0]:
        responses = each("responses")
        shared = (name for name in responses[0] if all(name in other for other in responses))
        found["responses"] = {name: _combine_responses([other[name] for other in responses]) for name in shared}
    if "step_responses" in parts[0]:
        # An episode with no step has no figures, but one that was terminated may have failed before its step.
        stepped = [part for part in parts if part["step_responses"] or part["terminated"]]
        found |= {key: worst([part[key] for part in stepped]) for key in STEP_FIGURES}
        found["steady_state_error_max"] = worst(each("steady_state_error_max"))
        found["step_responses"] = sum(each("step_responses"))
    return found


def _combine_responses(parts: Sequence[Json]) -> Json:
    """For each figure of one signal's response, how many episodes reach it, and the worst value among those."""
    found: Json = {"steps": sum(part["steps"] for part in parts)}
    for figure in (figure for figure in SUMMARY_FIGURES if all(figure in part for part in parts)):
        reached = [part[figure] for part in parts if part[figure]["episodes"]]
        greatest, episodes = worst([each["worst"] for each in reached]), sum(each["episodes"] for each in reached)
        found[figure] = parts[0][figure] | {"worst": greatest, "episodes": episodes}
    return found


def worst_margins(scenarios: Sequence[Json]) -> Json:
    """One controller's margins over all scenarios. If it has none in one of them, it has none."""
    lacking = [(place, found) for place, found in enumerate(scenarios) if not found["stable"]]
    if not lacking:
        return {"stable": True} | {name: min(found[name] for found in scenarios) for name in UNLIMITED_MARGINS}
    place, found = min(lacking, key=lambda each: each[1]["stable"] is None)
    return found | {"reason": f"in scenario {place}, " * (len(scenarios) > 1) + found["reason"]}


def with_baselines(policy: Json, baselines: dict[str, Json]) -> Json:
    """The policy's figures, which are empty if the baselines played alone, with the others' under `baselines`.
    Baselines that play alone have passed if all of them have."""
    if not policy:
        results = [figures["passed"] for figures in baselines.values() if "passed" in figures]
        return ({"passed": all(results)} if results else {}) | {"baselines": baselines}
    others = {
        name: figures | {"policy_advantage": policy["return_mean"] - figures["return_mean"]}
        for name, figures in baselines.items()
    }
    return policy | {"baselines": others}


def by_controller(figures: Json) -> dict[str, Json]:
    """The figures of the policy, if it played, and then those of each baseline."""
    return ({POLICY: figures} if "episodes" in figures else {}) | dict(figures["baselines"])


def summarize(scenarios: Sequence[Json]) -> Json:
    """The figures over all scenarios, with each one's own under `scenarios`."""
    played = [by_controller(scenario) for scenario in scenarios]
    found = {name: combine([each[name] for each in played]) for name in played[0]}
    for name, figures in played[0].items():
        found[name] |= judge_scenarios([each[name] for each in played])
        found[name] |= {"loops": figures["loops"]} if "loops" in figures else {}
        if all(MARGINS in each[name] for each in played):
            found[name][MARGINS] = worst_margins([each[name][MARGINS] for each in played])
    return with_baselines(found.pop(POLICY, {}), found) | {"scenarios": list(scenarios)}
