"""Commands about many runs."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from dqn_core.errors import InputError
from dqn_core.runs.documents import Json
from dqn_core.runs.workspace import Workspace
from dqnflow.cli.common import (
    AsJson,
    Assignments,
    Budget,
    Home,
    SpecArgument,
    exit_if_failed,
    headline,
    overrides_from,
    reporting,
    state_of,
    table,
)

app = typer.Typer()

Pool = Annotated[str | None, typer.Option(metavar="NAME", help="Send the runs to this Prefect work pool.")]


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
    pool: Pool = None,
    budget_seconds: Budget = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Train a run for each combination of settings. Repeat the command to resume what is unfinished."""
    from dqn_core.sweeps.grid import parse_grid, parse_variants
    from dqnflow.sweeps.driver import misses_requirements, run_sweep
    from dqnflow.sweeps.members import Request

    request = Request(
        spec=spec,
        grid=parse_grid(grid or []),
        variants=parse_variants(variants or []),
        overrides=overrides_from(assignments),
        name=name,
        jobs=jobs,
        pool=pool,
        budget_seconds=budget_seconds,
    )
    with reporting(as_json) as report:
        result = run_sweep(Workspace(home), request)
        rows = [
            (run["name"], state_of(run), f"{run['step']:,}", run["best"] and f"{run['best']['return_mean']:,.2f}")
            for run in result["runs"]
        ]
        report(result, _describe(result, table([("NAME", "STATE", "STEP", "BEST"), *rows])))
    exit_if_failed({"passed": not misses_requirements(result["state"], result["runs"])})
    raise typer.Exit(1 if result["state"] == "failed" else 0)


def _describe(result: Json, *body: str) -> str:
    lines = [headline(result), *body]
    if result["state"] != "finished":
        lines.append("The same command goes on with what is unfinished.")
    return "\n".join([*lines, f"Compare the runs with `dqnflow compare {result['name']}`."])


@app.command()
def tune(
    spec: SpecArgument,
    ranges: Annotated[
        list[str] | None,
        typer.Option(
            "--range",
            metavar="KEY=RANGE",
            help="Values to try: 0.9..0.999, log:1e-4..1e-2, int:1..5, logint:16..512, or choices as A,B,C.",
        ),
    ] = None,
    trials: Annotated[int, typer.Option(metavar="N", help="Trials in all. Raise it to add more.")] = 20,
    seeds: Annotated[int, typer.Option(metavar="N", help="Runs in a trial, whose scores are averaged.")] = 3,
    maximize: Annotated[
        str | None, typer.Option(metavar="NAME", help="A metric or STAGE.KEY. Default: eval/return_mean.")
    ] = None,
    minimize: Annotated[str | None, typer.Option(metavar="NAME", help="The same, where lower is better.")] = None,
    score: Annotated[
        Literal["last", "best", "mean"], typer.Option(case_sensitive=False, help="Which of a metric's points counts.")
    ] = "last",
    prune: Annotated[bool, typer.Option(help="Stop trials that fall behind the median.")] = True,
    prune_after: Annotated[
        int | None, typer.Option(metavar="STEPS", min=0, help="Prune no run sooner. Default: a quarter of its steps.")
    ] = None,
    startup_trials: Annotated[
        int, typer.Option(metavar="N", help="The first trials, which are drawn at random and never pruned.")
    ] = 5,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the best spec here too.")
    ] = None,
    assignments: Assignments = None,
    name: Annotated[str | None, typer.Option(help="The study's name. Default: derived from its settings.")] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", metavar="N", help="Runs at a time. Default: 1, or --seeds on a pool.")
    ] = None,
    pool: Pool = None,
    budget_seconds: Budget = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Search for the best settings with Optuna, and write them as a spec. Repeat the command to resume."""
    from dqn_core.sweeps.objective import StudyObjective
    from dqn_core.sweeps.ranges import parse_ranges
    from dqn_core.sweeps.study import Strategy
    from dqnflow.sweeps.tuning import TuneRequest, run_tune

    if maximize is not None and minimize is not None:
        raise InputError("A study has one score. Give --maximize or --minimize, not both.")
    metric = minimize or maximize or StudyObjective.name
    request = TuneRequest(
        spec=spec,
        ranges=parse_ranges(ranges or []),
        trials=trials,
        seeds=seeds,
        objective=StudyObjective(metric, "minimize" if minimize else "maximize", score),
        strategy=Strategy(startup_trials, prune, prune_after),
        output=output,
        overrides=overrides_from(assignments),
        name=name,
        jobs=jobs,
        pool=pool,
        budget_seconds=budget_seconds,
    )
    with reporting(as_json) as report:
        result = run_tune(Workspace(home), request)
        report(result, _describe_study(result))
    raise typer.Exit(1 if result["state"] == "failed" else 0)


def _describe_study(result: Json) -> str:
    from dqn_core.sweeps.grid import describe

    rows = [
        (trial["number"], state_of(trial), trial["score"] and f"{trial['score']:,.6g}", describe(trial["values"]))
        for trial in result["trials"]
    ]
    lines = [table([("TRIAL", "STATE", "SCORE", "VALUES"), *rows])]
    lines += [f"Trial {trial['number']}: {trial['reason']}" for trial in result["trials"] if trial["state"] == "failed"]
    if best := result["best"]:
        lines.append(f"The best is trial {best['number']}. Train it with `dqnflow train {best['file']}`.")
    return _describe(result, *lines)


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
    from dqn_core.runs.files import write_atomic

    formats = {path: format_for(path) for path in outputs or []}
    with reporting(as_json) as report:
        comparison = Comparison.of(Workspace(home), names, metric, score)
        for path, render in formats.items():
            write_atomic(path, render(comparison), durable=False)
        lines = [comparison.title, table(comparison.cells()), *(f"Wrote {path}." for path in formats)]
        report(comparison.to_json(), "\n".join(lines))
