"""A trial as one HTML page: the verdict first, then the episodes that fail, the figures and the plots."""

from collections.abc import Iterator
from contextlib import suppress
from html import escape
from pathlib import Path

from dqn_core.control.trials.figures import by_controller
from dqn_core.control.trials.plot import bode_name, plot_name
from dqn_core.control.trials.tables import figure_name, figure_rows, gain_lines, margin_lines, scenario_title
from dqn_core.runs.documents import Json
from dqn_core.runs.files import atomic_file
from dqn_core.runs.signoff import limit_text, met_text, number, percent, quantity, result_word
from dqn_core.spec.requirements import MARGINS
from dqn_core.spec.simulation import POLICY
from dqn_core.text.html_page import Cell, html_image, html_page, html_table

REPORT = "report.html"

_MARGINS_METHOD = (
    "Margins are those of small deviations from where the loop rests with each scenario's nominal parameters. The gain "
    "margin is the smaller of the rise and the fall that the loop bears."
)


def write_report(path: Path, name: str, summary: Json, plots: Path) -> None:
    """Write the page, with the scenarios' PNGs from the folder `plots`. One of them is in memory at a time."""
    with atomic_file(path) as file:
        title = f"Trial of {name}" if "step" in summary else f"Baselines of {name}"
        file.writelines(html_page(title, _body(summary, plots)))


def _body(summary: Json, plots: Path) -> Iterator[str]:
    controllers, scenarios = by_controller(summary), summary["scenarios"]
    judged = {POLICY: summary} if POLICY in controllers else controllers
    if "passed" in summary:
        for name, found in judged.items():
            yield _banner(name, found)
        yield html_table(_requirement_rows(controllers))
    else:
        yield '<p class="verdict"><b>No verdict.</b> This trial states no requirements.</p>'
    yield f'<p class="note">{escape(_method(summary))}</p>'
    if "passed" in summary and len(scenarios) > 1:
        yield f"<h2>Pass rate by scenario</h2>\n{html_table(_scenario_rows(scenarios))}"
    for name, found in judged.items():
        yield from _failures(name, found, len(scenarios))
    yield f"<h2>Figures{f' over all {len(scenarios)} scenarios' if len(scenarios) > 1 else ''}</h2>"
    yield _figure_table(summary)
    if next(iter(controllers.values())).get("responses"):
        yield '<p class="note">Each figure of a response is the worst of all steps and episodes that reach it.</p>'
    if any(MARGINS in found for found in controllers.values()):
        yield f'<p class="note">{_MARGINS_METHOD}</p>'
    yield from (f'<p class="note">{escape(line)}</p>' for line in (*margin_lines(summary), *gain_lines(summary)))
    for place, scenario in enumerate(scenarios):
        yield from _scenario(place, scenario, plots, has_table=len(scenarios) > 1)


def _banner(name: str, found: Json) -> str:
    subject = "The policy" if name == POLICY else f"'{name}'"
    total, missed = len(found["requirements"]), sum(not each["passed"] for each in found["requirements"])
    if found["passed"] or not missed:
        sentence = f"{subject}: {found['verdict']}."
    else:
        sentence = f"{subject} misses {missed} of {total} requirement{'s' * (total > 1)}."
    word = result_word(found["passed"])
    return f'<p class="verdict {word.lower()}"><b>{word}</b> {escape(sentence)}</p>'


def _judged_cell(text: str, passed: bool, note: str = "") -> Cell:
    """A result, with a mark that survives a print in black and white."""
    return Cell(f"{text} {'✓' if passed else '✗'}", note, result_word(passed).lower())


def _requirement_rows(controllers: dict[str, Json]) -> list[list[str | Cell]]:
    """A row for each requirement, with its limit and each controller's worst value, and one for the pass rate."""
    played = list(controllers.values())
    rows: list[list[str | Cell]] = [["requirement", "limit", *(Cell(name, "worst value") for name in controllers)]]
    for results in zip(*(found["requirements"] for found in played), strict=True):
        limit = limit_text(results[0]).replace("<=", "≤").replace(">=", "≥").removeprefix("== ")
        rows.append([figure_name(results[0]["figure"]), Cell(limit, style="limit")])
        for each in results:
            notes = [f"met in {met_text(each).removesuffix(' episodes')}"] * (each["met"] < each["judged"])
            notes += [f"no value in {each['missing']:,}"] * (0 < each["missing"] < each["judged"])
            worst = quantity(each["worst"], each["unit"], each["limit"])
            rows[-1].append(_judged_cell(worst, each["passed"], "\n".join(notes)))
    rows.append(
        [Cell("pass rate", "95% confidence"), Cell(f"≥ {percent(played[0]['required_pass_rate'])}", style="limit")]
    )
    for found in played:
        interval = " to ".join(map(percent, found["pass_rate_interval"]))
        rows[-1].append(_judged_cell(percent(found["pass_rate"]), found["passed"], interval))
    return rows


def _method(summary: Json) -> str:
    scenarios = summary["scenarios"]
    count = next(iter(by_controller(scenarios[0]).values()))["episodes"]
    text = f"Every controller played the same {count:,} episode{'s' * (count > 1)}"
    if len(scenarios) > 1:
        text += f" in each of {len(scenarios)} scenarios" + ", and must pass in each" * ("passed" in summary)
    if "step" in summary:
        text += f". The policy is that of step {summary['step']:,}, with weights {summary['weights_sha256'][:12]}"
    return f"{text}."


def _scenario_rows(scenarios: list[Json]) -> list[list[str | Cell]]:
    rows: list[list[str | Cell]] = [["scenario", *by_controller(scenarios[0])]]
    for place, scenario in enumerate(scenarios):
        rows.append([scenario_title(place, scenario["settings"]).removeprefix("Scenario ")])
        for found in by_controller(scenario).values():
            rows[-1].append(_judged_cell(f"{found['episodes_passed']:,} of {found['episodes']:,}", found["passed"]))
    return rows


def _failures(name: str, found: Json, scenarios: int) -> Iterator[str]:
    """The worst episodes that miss a requirement, with what they drew, and where in each range failures lie."""
    if not (failures := found.get("failures")):
        return
    yield f"<h2>Episodes in which {'the policy' if name == POLICY else escape(name)} fails</h2>"
    results = {each["requirement"]: each for each in found["requirements"]}
    rows: list[list[str | Cell]] = [["episode", "misses", "drawn parameters"]]
    for failure in failures:
        misses = (
            f"{figure_name(results[text]['figure'])}: {quantity(value, results[text]['unit'], results[text]['limit'])}"
            for text, value in failure["missed"].items()
        )
        episode = Cell(str(failure["episode"]), f"scenario {failure['scenario']}" * (scenarios > 1))
        drawn = ", ".join(_unbroken(f"{key} = {number(value)}") for key, value in failure["parameters"].items())
        rows.append([episode, "the plant failed" if failure["plant_failed"] else "\n".join(misses), drawn or "none"])
    yield html_table(rows, words=True)
    yield '<p class="note">These are the worst of each kind. The files episodes-N.csv list every episode.</p>'
    ranges = [
        [f"{figure_name(results[group]['figure'])} missed" if group in results else group, _ranges_text(drawn)]
        for group, drawn in found["parameter_ranges"].items()
        if drawn
    ]
    if ranges:
        yield html_table([["episodes", "range of their parameters"], *ranges], words=True)


def _ranges_text(ranges: Json) -> str:
    return ", ".join(
        _unbroken(f"{name} = {' to '.join(map(number, dict.fromkeys(ends)))}") for name, ends in ranges.items()
    )


def _unbroken(text: str) -> str:
    return text.replace(" ", "\N{NO-BREAK SPACE}")


def _figure_table(figures: Json) -> str:
    """The table of figures, with the count of episodes that reach one in small print."""
    rows = figure_rows(figures)
    return html_table([[Cell(name), *(Cell(*x.removesuffix(")").split(" (")) for x in row)] for name, *row in rows])


def _scenario(place: int, scenario: Json, plots: Path, *, has_table: bool) -> Iterator[str]:
    title = scenario_title(place, scenario["settings"]) if has_table or scenario["settings"] else "Signals"
    yield f"<section>\n<h2>{escape(title)}</h2>"
    for name, subject in ((plot_name(place), "signals"), (bode_name(place), "Bode plot")):
        with suppress(FileNotFoundError):  # artifacts are the user's to delete, also between a stop and a resume
            yield html_image((plots / name).read_bytes(), f"The {subject} of scenario {place}")
    if has_table:
        yield _figure_table(scenario)
        yield from (f'<p class="note">{escape(line)}</p>' for line in margin_lines(scenario))
    yield "</section>"
