"""Commands about many runs."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from dqnflow.api import runs, sweeps
from dqnflow.cli.common import (
    AsJson,
    Assignments,
    Budget,
    Home,
    NoServices,
    SpecArgument,
    exit_if_failed,
    overrides_from,
    show,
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
    no_services: NoServices = False,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Train a run for each combination of settings. Repeat the command to resume what is unfinished."""
    from dqn_core.sweeps.grid import parse_grid, parse_variants

    result = show(
        as_json,
        sweeps.sweep,
        spec,
        parse_grid(grid or []),
        variants=parse_variants(variants or []),
        overrides=overrides_from(assignments),
        name=name,
        jobs=jobs,
        pool=pool,
        home=home,
        budget_seconds=budget_seconds,
        services=not no_services,
    )
    exit_if_failed(result)
    raise typer.Exit(1 if result["state"] == "failed" else 0)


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
    no_services: NoServices = False,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Search for the best settings with Optuna, and write them as a spec. Repeat the command to resume."""
    from dqn_core.sweeps.grid import split_assignments

    result = show(
        as_json,
        sweeps.tune,
        spec,
        split_assignments(ranges or [], "--range", "KEY=RANGE, such as agent.gamma=0.9..0.999"),
        overrides_from(assignments),
        trials=trials,
        seeds=seeds,
        maximize=maximize,
        minimize=minimize,
        score=score,
        prune=prune,
        prune_after=prune_after,
        startup_trials=startup_trials,
        output=output,
        name=name,
        jobs=jobs,
        pool=pool,
        home=home,
        budget_seconds=budget_seconds,
        services=not no_services,
    )
    exit_if_failed(result)
    raise typer.Exit(1 if result["state"] == "failed" else 0)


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
    show(as_json, runs.compare, *names, metric=metric, score=score, output=outputs or (), home=home)
