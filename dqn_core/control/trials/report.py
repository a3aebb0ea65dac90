"""A simulation's figures as tables, and as one HTML page that holds its plots."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from html import escape
from pathlib import Path

import yaml

from dqn_core.control.trials.figures import by_controller
from dqn_core.control.trials.plot import plot_name, scenario_title
from dqn_core.runs.documents import Json
from dqn_core.runs.files import atomic_file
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

    controllers = by_controller(figures)
    keys = [key for key in _COLUMNS if key in next(iter(controllers.values()))]
    rows = [[name, *(cell(found, key) for key in keys)] for name, found in controllers.items()]
    titles = dict(_COLUMNS)
    if unit := figures.get("scenarios", [figures])[0].get("unit"):
        titles["steady_state_error_max"] += f" ({unit})"
    return [["controller", *(titles[key] for key in keys)], *rows]


def gain_lines(figures: Json) -> list[str]:
    """A line for each controller that has PID loops, with its gains as a spec takes them."""
    loops = {name: found["loops"] for name, found in by_controller(figures).items() if "loops" in found}
    as_yaml = partial(yaml.safe_dump, default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**30)
    return [f"The loops of {name}: {as_yaml(written).strip()}" for name, written in loops.items()]


def write_report(path: Path, name: str, step: int | None, summary: Json, plots: Path) -> None:
    """Write the page, with the scenarios' PNGs from the folder `plots`. One of them is in memory at a time."""
    with atomic_file(path) as file:
        title = f"Baselines of {name}" if step is None else f"Simulation of {name}, at step {step:,}"
        file.writelines(html_page(title, _body(summary, plots)))


def _body(summary: Json, plots: Path) -> Iterator[str]:
    yield "<p>All controllers and scenarios played episodes with the same seeds."
    first, figures = next(iter(by_controller(summary).items()))
    if "step_responses" in figures:
        yield "Each step-response figure is the worst of all steps and episodes. The grey band is that of settling."
    yield from (f"<p>{escape(line)}" for line in gain_lines(summary))
    scenarios = summary["scenarios"]
    titles = [scenario_title(number, scenario["settings"]) for number, scenario in enumerate(scenarios)]
    if len(scenarios) > 1:
        yield f"<h2>All {len(scenarios)} scenarios</h2>\n{html_table(overall := figure_rows(summary))}"
        rows = [[name, *figure_rows(scenario)[1][1:]] for name, scenario in zip(titles, scenarios, strict=True)]
        yield f"<h2>{escape(first)}, by scenario</h2>\n{html_table([['scenario', *overall[0][1:]], *rows])}"
    for number, scenario in enumerate(scenarios):
        yield f"<h2>{escape(titles[number])}</h2>\n{html_table(figure_rows(scenario))}"
        with suppress(FileNotFoundError):  # artifacts are the user's to delete, also between a stop and a resume
            yield html_image((plots / plot_name(number)).read_bytes(), f"The signals of scenario {number}")
