"""A trial's figures as tables and lines of text, for the terminal and for the report."""

import json
from collections.abc import Iterator
from functools import partial

import yaml

from dqn_core.control.trials.figures import SUMMARY_FIGURES, by_controller
from dqn_core.runs.documents import Json
from dqn_core.runs.signoff import number, quantity, result_word
from dqn_core.spec.requirements import MARGIN_UNITS, MARGINS, UNLIMITED_MARGINS

_WORDS = {
    "steady_state_error": "steady-state error",
    "rms": "RMS",
    "min": "minimum",
    "max": "maximum",
    "final": "final value",
    "stable": "stable",
    "gain_db": "gain margin",
    "phase_deg": "phase margin",
    "delay": "delay margin",
}


def figure_words(figure: str) -> str:
    return _WORDS.get(figure, figure.replace("_", " "))


def figure_name(name: str) -> str:
    """A figure such as `speed.rise_time` or `margins.gain_db` in words."""
    signal, _, figure = name.rpartition(".")
    return figure_words(figure) if figure in MARGIN_UNITS else f"{signal} {figure_words(figure)}"


def settings_text(settings: Json) -> str:
    """A scenario's settings, with a parameter under its own name."""
    as_text = partial(json.dumps, ensure_ascii=False)
    return ", ".join(f"{key.removeprefix('env.kwargs.')} = {as_text(value)}" for key, value in settings.items())


def scenario_title(place: int, settings: Json) -> str:
    return f"Scenario {place}: {settings_text(settings)}" if settings else f"Scenario {place}"


def figure_rows(figures: Json) -> list[list[str]]:
    """The figures as a table of text: a header, then a row for each figure, with a column for each controller."""
    controllers = by_controller(figures)
    played = list(controllers.values())
    rows = [["figure", *controllers], *_response_rows(played)]
    if any(MARGINS in found for found in played):
        for figure, unit in MARGIN_UNITS.items():
            values = ((found.get(MARGINS) or {}).get(figure) for found in played)
            cells = ("unlimited" if v and v == UNLIMITED_MARGINS.get(figure) else quantity(v, None) for v in values)
            rows.append([_labelled(_WORDS[figure], unit), *cells])
    rows.append(["total reward, mean", *(number(found["return_mean"]) for found in played)])
    rows.append(["total reward, worst", *(number(found["return_min"]) for found in played)])
    rows.append(["ended early", *(f"{found['terminated']:,} of {found['episodes']:,}" for found in played)])
    if "requirements" in played[0]:
        rows.append(["episodes that pass", *(f"{one['episodes_passed']:,} of {one['episodes']:,}" for one in played)])
        rows.append(["result", *(result_word(found["passed"]) for found in played)])
    return rows


def _response_rows(played: list[Json]) -> Iterator[list[str]]:
    """The worst of each response's figures. One that some episodes lack says how many have it."""
    for signal, response in played[0].get("responses", {}).items():
        has_step = any(found["responses"][signal]["steps"] for found in played)
        for figure in (figure for figure in SUMMARY_FIGURES if figure in response):
            if has_step or figure in ("steady_state_error", "recovery_time"):
                label = _labelled(figure_name(f"{signal}.{figure}"), response[figure]["unit"])
                yield [label, *(_reached(found["responses"][signal][figure], found["episodes"]) for found in played)]


def _reached(figure: Json, episodes: int) -> str:
    count = f"{figure['episodes']:,} of {episodes:,}"
    if figure["worst"] is None:
        return f"reached in {count}"
    return number(figure["worst"]) + ("" if figure["episodes"] == episodes else f" (reached in {count})")


def _labelled(label: str, unit: str | None) -> str:
    return f"{label} ({unit})" if unit else label


def margin_lines(figures: Json) -> list[str]:
    """A line for each controller that has no margins, with the reason."""
    reasons = {name: found.get(MARGINS, {}).get("reason") for name, found in by_controller(figures).items()}
    return [f"No margins for {name}: {reason}" for name, reason in reasons.items() if reason]


def gain_lines(figures: Json) -> list[str]:
    """A line for each controller that has PID loops, with its gains as a spec takes them."""
    loops = {name: found["loops"] for name, found in by_controller(figures).items() if "loops" in found}
    return [f"The loops of {name}: {_as_yaml(written)}" for name, written in loops.items()]


def _as_yaml(value: Json) -> str:
    return yaml.safe_dump(value, default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**30).strip()
