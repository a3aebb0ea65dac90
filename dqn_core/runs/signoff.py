"""Whether a run has met its requirements, and the words for that. It reads the plain outputs of trials."""

from collections.abc import Mapping
from typing import Any

from dqn_core.runs.documents import Json


def run_verdict(stages: Mapping[str, Json]) -> tuple[bool | None, str | None]:
    """Whether a finished run's deciding trials have all passed, and a sentence on why. Both are None without any."""
    found = [trial_verdict(name, stage) for name, stage in stages.items() if stage.get("signs_off")]
    if not found:
        return None, None
    failed = [sentence for passed, sentence in found if not passed]
    return not failed, ". ".join(failed or [sentence for _, sentence in found])


def joint_verdict(runs: Mapping[str, tuple[bool | None, str | None]]) -> tuple[bool | None, str | None]:
    """The verdict on several runs, from each one's by name. One that has failed decides it; a pass needs them all."""
    if failed := [f"{name}: {sentence}" for name, (passed, sentence) in runs.items() if passed is False]:
        return False, failed[0] + f". In all, {_count(len(failed), len(runs), 'run')} failed" * (len(runs) > 1)
    if runs and all(passed for passed, _ in runs.values()):
        return True, f"The requirements are met in {_count(len(runs), len(runs), 'run')}"
    return None, None


def trial_verdict(name: str, stage: Json) -> tuple[bool, str]:
    """The result of one trial, from its entry in `status`. A trial that judged nothing has not passed."""
    outputs = stage["outputs"]
    if "passed" not in outputs:
        cause = " ".join(stage.get("reason", "it has not run").split()).rstrip(".")
        return False, f"'{name}' has not judged the requirements: {cause}"
    return outputs["passed"], f"'{name}' {result_word(outputs['passed']).lower()}: {outputs['verdict']}"


def result_word(passed: bool) -> str:
    return "PASSED" if passed else "FAILED"


def number(value: float, apart_from: float | None = None) -> str:
    """A figure in four digits, or in as many more as keep it from reading like the limit `apart_from`."""
    whole = len(f"{abs(value):.0f}") if 1000 <= abs(value) < 1e12 else 0
    digits = max(4, whole)
    while value != apart_from and float(f"{value:.{digits}g}") == apart_from:
        digits += 1
    return f"{value:,.0f}" if digits == whole else f"{value + 0.0:.{digits}g}"


def percent(share: float) -> str:
    return f"{number(100 * share, 100)}%"


def quantity(value: float | None, unit: str | None, apart_from: float | None = None) -> str:
    if value is None or isinstance(value, bool):
        return "no value" if value is None else str(value).lower()
    return f"{number(value, apart_from)} {unit or ''}".rstrip()


def limit_text(requirement: Json) -> str:
    limit = requirement["limit"]
    shown = "true" if isinstance(limit, bool) else f"{limit:.15g}"
    return f"{requirement['comparison']} {shown} {requirement['unit'] or ''}".rstrip()


def worst_text(requirement: Json) -> str:
    """The worst value, with the number of episodes that had none."""
    worst = quantity(requirement["worst"], requirement["unit"], requirement["limit"])
    is_partial = requirement["missing"] and requirement["worst"] is not None
    return f"{worst}; no value in {requirement['missing']:,}" if is_partial else worst


def met_text(requirement: Json) -> str:
    return _count(requirement["met"], requirement["judged"], requirement["per"])


def requirement_rows(outputs: Json) -> list[list[str]]:
    """One controller's requirements as a table of text, with a header."""
    rows = [
        [each["figure"], limit_text(each), worst_text(each), met_text(each), result_word(each["passed"])]
        for each in outputs["requirements"]
    ]
    return [["requirement", "limit", "worst", "met in", "result"], *rows]


def pass_rate_line(outputs: Json) -> str:
    low, high = map(percent, outputs["pass_rate_interval"])
    where = " in each scenario" if len(outputs.get("scenarios", ())) > 1 else ""
    return (
        f"Pass rate {percent(outputs['pass_rate'])} ({_count(outputs['episodes_passed'], outputs['episodes'])}; 95% "
        f"confidence {low} to {high}). Required: {percent(outputs['required_pass_rate'])}{where}."
    )


def verdict_sentence(outputs: Json, scenario_rates: list[float]) -> str:
    """Why a controller has passed or failed. `scenario_rates` are the pass rates of several scenarios, if any."""
    together = _count(outputs["episodes_passed"], outputs["episodes"])
    if outputs["passed"]:
        return f"every requirement holds in {together}"
    missed = [
        f"{each['requirement']} holds in {met_text(each)} (worst: {worst_text(each)})"
        for each in outputs["requirements"]
        if not each["passed"]
    ]
    parts = missed or [f"the requirements hold together in {together}"]
    if (required := outputs["required_pass_rate"]) < 1:
        lowest = min(scenario_rates, default=outputs["pass_rate"])
        where = f" of scenario {scenario_rates.index(lowest)}" if len(scenario_rates) > 1 else ""
        parts.append(f"the pass rate{where} is {number(100 * lowest, 100 * required)}%, below {percent(required)}")
    return "; ".join(parts)


def condition_line(condition: Json) -> str:
    """A gate's condition with its value and result."""
    return f"{condition['condition']}: {'holds' if condition['passed'] else 'FAILS'} ({_shown(condition['value'])})"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value[:8])) + ", ..." * (len(value) > 8)
    if isinstance(value, float):
        return f"{value:.6g}"
    return quantity(value, None) if value is None or isinstance(value, bool) else str(value)[:60]


def _count(part: int, whole: int, noun: str = "episode") -> str:
    return f"{part:,} of {whole:,} {noun}{'s' * (whole != 1)}"
