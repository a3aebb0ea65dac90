"""Functions that train many runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from dqn_core.errors import InputError
from dqn_core.runs.documents import Json
from dqn_core.runs.workspace import Workspace
from dqn_core.text.safe_text import printable
from dqnflow.api.arguments import Overrides, PathLike, SpecLike, checked, grid_of, running_own_code, settings, source_of
from dqnflow.api.report import Report
from dqnflow.api.text import headline, state_of, table


@checked(name="new name")
def sweep(
    spec: SpecLike,
    grid: Mapping[str, Sequence[Any]] | None = None,
    overrides: Overrides = None,
    *,
    variants: Sequence[Mapping[str, Any]] = (),
    name: str | None = None,
    jobs: int | None = None,
    pool: str | None = None,
    home: PathLike | None = None,
    budget_seconds: float | None = None,
    services: bool = True,
) -> Report:
    """Train a run for each combination of settings. The same call goes on with what is unfinished."""
    from dqnflow.sweeps.driver import run_sweep
    from dqnflow.sweeps.members import Request

    with running_own_code():
        request = Request(
            spec=source_of(spec),
            grid=grid_of(grid),
            variants=list(map(settings, variants)),
            overrides=settings(overrides),
            name=name,
            jobs=jobs,
            pool=pool,
            budget_seconds=budget_seconds,
            services=services,
        )
        result = run_sweep(Workspace(home), request)
    rows = [
        (run["name"], state_of(run), f"{run['step']:,}", run["best"] and f"{run['best']['return_mean']:,.2f}")
        for run in result["runs"]
    ]
    return Report(result, _describe(result, table([("NAME", "STATE", "STEP", "BEST"), *rows])))


@checked(name="new name")
def tune(
    spec: SpecLike,
    ranges: Mapping[str, str | Sequence[Any]],
    overrides: Overrides = None,
    *,
    trials: int = 20,
    seeds: int = 3,
    maximize: str | None = None,
    minimize: str | None = None,
    score: Literal["last", "best", "mean"] = "last",
    prune: bool = True,
    prune_after: int | None = None,
    startup_trials: int = 5,
    output: PathLike | None = None,
    name: str | None = None,
    jobs: int | None = None,
    pool: str | None = None,
    home: PathLike | None = None,
    budget_seconds: float | None = None,
    services: bool = True,
) -> Report:
    """Search for the best settings with Optuna. A range is text such as `log:1e-4..1e-2`, or a list of choices."""
    from dqn_core.sweeps.grid import canonical
    from dqn_core.sweeps.objective import StudyObjective
    from dqn_core.sweeps.ranges import parse_ranges
    from dqn_core.sweeps.study import Strategy
    from dqnflow.sweeps.tuning import TuneRequest, run_tune

    if maximize is not None and minimize is not None:
        raise InputError("A study has one score. Give --maximize or --minimize, not both.")
    if score not in ("last", "best", "mean"):
        raise InputError(f"The score is 'last', 'best' or 'mean', but is {score!r:.60}.")
    metric = minimize or maximize or StudyObjective.name
    with running_own_code():
        choices = grid_of({key: values for key, values in ranges.items() if not isinstance(values, str)})
        texts = {**ranges, **{key: canonical(values)[1:-1] for key, values in choices.items()}}
        request = TuneRequest(
            spec=source_of(spec),
            ranges=parse_ranges(f"{key}={text}" for key, text in texts.items()),
            trials=trials,
            seeds=seeds,
            objective=StudyObjective(metric, "minimize" if minimize else "maximize", score),
            strategy=Strategy(startup_trials, prune, prune_after),
            output=Path(output) if output else None,
            overrides=settings(overrides),
            name=name,
            jobs=jobs,
            pool=pool,
            budget_seconds=budget_seconds,
            services=services,
        )
        result = run_tune(Workspace(home), request)
    return Report(result, _describe_study(result))


def _describe(result: Json, *body: str) -> str:
    lines = [headline(result), *body]
    if result["passed"] is False:
        lines.append(printable(f"{result['verdict']}."))
    if result["state"] != "finished":
        lines.append("The same command goes on with what is unfinished.")
    return "\n".join([*lines, f"Compare the runs with `dqnflow compare {result['name']}`."])


def _describe_study(result: Json) -> str:
    from dqn_core.sweeps.grid import describe

    rows = [
        (trial["number"], state_of(trial), trial["score"] and f"{trial['score']:,.6g}", describe(trial["values"]))
        for trial in result["trials"]
    ]
    lines = [table([("TRIAL", "STATE", "SCORE", "VALUES"), *rows])]
    lines += [f"Trial {trial['number']}: {trial['reason']}" for trial in result["trials"] if trial["state"] == "failed"]
    if best := result["best"]:
        advice = f"Train it with `dqnflow train {best['file']}`."
        if best["passed"] is False:
            advice = f"It FAILED its requirements. Its spec is {best['file']}."
            if passing := [str(trial["number"]) for trial in result["trials"] if trial["passed"]]:
                advice += f" Trials that met them: {', '.join(passing)}."
        lines.append(f"The best is trial {best['number']}. {advice}")
    return _describe(result, *lines)
