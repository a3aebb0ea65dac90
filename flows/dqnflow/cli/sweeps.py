"""Commands about many runs."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from dqn_core.documents import Json
from dqn_core.runs.workspace import Workspace
from dqnflow.cli.common import AsJson, Assignments, Home, SpecArgument, reporting, table
from dqnflow.cli.training import Budget

app = typer.Typer()


@app.command()
def sweep(
    spec: SpecArgument,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B,...", help="Values to try, read as YAML. Grids multiply.")
    ] = None,
    variants: Annotated[
        list[str] | None,
        typer.Option("--variant", metavar="{KEY: VALUE, ...}", help="Settings that go together, run with each grid."),
    ] = None,
    assignments: Assignments = None,
    name: Annotated[str | None, typer.Option(help="The sweep's name. Default: derived from its settings.")] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", metavar="N", help="Runs at a time. Default: 1, or all on a pool.")
    ] = None,
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="Send the runs to this Prefect work pool.")] = None,
    budget_seconds: Budget = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Train a run for each combination of settings. Repeat the command to resume what is unfinished."""
    from dqn_core.config.load import parse_overrides
    from dqn_core.sweeps.grid import parse_grid, parse_variants
    from dqnflow.sweeps.driver import run_sweep
    from dqnflow.sweeps.members import Request

    request = Request(
        spec=spec,
        grid=parse_grid(grid or []),
        variants=parse_variants(variants or []),
        overrides=parse_overrides(assignments or []),
        name=name,
        jobs=jobs,
        pool=pool,
        budget_seconds=budget_seconds,
    )
    with reporting(as_json) as report:
        result = run_sweep(Workspace(home), request)
        report(result, _describe_sweep(result))
    raise typer.Exit(1 if result["state"] == "failed" else 0)


def _describe_sweep(result: Json) -> str:
    rows = [
        (run["name"], run["state"], f"{run['step']:,}", run["best"] and f"{run['best']['return_mean']:,.2f}")
        for run in result["runs"]
    ]
    lines = [f"{result['name']}: {result['state']}" + (f" ({result['reason']})" if result["reason"] else "")]
    lines.append(table([("NAME", "STATE", "STEP", "BEST"), *rows]))
    if result["state"] != "finished":
        lines.append("The same command goes on with what is unfinished.")
    return "\n".join([*lines, f"Compare the runs with `dqnflow compare {result['name']}`."])


@app.command()
def compare(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Runs and sweeps.")],
    metric: Annotated[str, typer.Option(help="Any metric of the runs.")] = "eval/return_mean",
    score: Annotated[
        Literal["last", "best"], typer.Option(case_sensitive=False, help="A run's last value, or its highest.")
    ] = "last",
    outputs: Annotated[
        list[Path] | None, typer.Option("--output", "-o", metavar="FILE", help="Write a .csv, .png, .svg or .html.")
    ] = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Compare configurations, with their seeds as samples."""
    from dqn_core.compare.comparison import Comparison
    from dqn_core.compare.formats import format_for
    from dqn_core.files import write_atomic

    formats = {path: format_for(path) for path in outputs or []}
    with reporting(as_json) as report:
        comparison = Comparison.of(Workspace(home), names, metric, score)
        for path, render in formats.items():
            write_atomic(path, render(comparison), durable=False)
        # A setting may hold line breaks, or codes that a terminal would obey.
        cells = [[cell if cell.isprintable() else ascii(cell) for cell in line] for line in comparison.cells()]
        lines = [comparison.title, table(cells), *(f"Wrote {path}." for path in formats)]
        report(comparison.to_json(), "\n".join(lines))
