"""A simulation's figures as tables, and as one HTML page that holds its plots."""

from collections.abc import Iterator
from contextlib import suppress
from html import escape
from pathlib import Path

from dqn_core.control.trials.plot import plot_name, scenario_title
from dqn_core.runs.documents import Json
from dqn_core.runs.files import atomic_file
from dqn_core.spec.simulation import POLICY
from dqn_core.text.html_page import html_image, html_page, html_table

REPORT = "report.html"

_COLUMNS = {
    "return_mean": "mean return",
    "return_min": "least return",
    "overshoot_max": "overshoot %",
    "undershoot_max": "undershoot %",
    "rise_time_max": "rise time",
    "settling_time_max": "settling time",
    "steady_state_error_max": "steady-state error",
    "terminated": "terminated",
    "episodes": "episodes",
}


def figure_rows(figures: Json) -> list[list[str]]:
    """The figures as a table of text: a header, and a row for each controller."""

    def cell(found: Json, key: str) -> str:
        if found[key] is None:
            return "never" if found["step_responses"] else "no step"
        return f"{found[key]:.4g}" if abs(found[key]) < 1000 else f"{found[key]:,.0f}"

    keys = [key for key in _COLUMNS if key in figures]
    controllers = {POLICY: figures, **figures["baselines"]}
    rows = [[name, *(cell(found, key) for key in keys)] for name, found in controllers.items()]
    titles = dict(_COLUMNS)
    if unit := figures.get("scenarios", [figures])[0].get("unit"):
        titles["steady_state_error_max"] += f" ({unit})"
    return [["controller", *(titles[key] for key in keys)], *rows]


def write_report(path: Path, name: str, step: int, summary: Json, plots: Path) -> None:
    """Write the page, with the scenarios' PNGs from the folder `plots`. One of them is in memory at a time."""
    with atomic_file(path) as file:
        file.writelines(html_page(f"Simulation of {name}, at step {step:,}", _body(summary, plots)))


def _body(summary: Json, plots: Path) -> Iterator[str]:
    yield "<p>All controllers and scenarios played episodes with the same seeds."
    if "step_responses" in summary:
        yield "Each step-response figure is the worst of all steps and episodes. The grey band is that of settling."
    scenarios = summary["scenarios"]
    titles = [scenario_title(number, scenario["settings"]) for number, scenario in enumerate(scenarios)]
    if len(scenarios) > 1:
        yield f"<h2>All {len(scenarios)} scenarios</h2>\n{html_table(overall := figure_rows(summary))}"
        rows = [[name, *figure_rows(scenario)[1][1:]] for name, scenario in zip(titles, scenarios, strict=True)]
        yield f"<h2>The policy, by scenario</h2>\n{html_table([['scenario', *overall[0][1:]], *rows])}"
    for number, scenario in enumerate(scenarios):
        yield f"<h2>{escape(titles[number])}</h2>\n{html_table(figure_rows(scenario))}"
        with suppress(FileNotFoundError):  # artifacts are the user's to delete, also between a stop and a resume
            yield html_image((plots / plot_name(number)).read_bytes(), f"The signals of scenario {number}")
