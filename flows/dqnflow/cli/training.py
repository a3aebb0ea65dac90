"""Commands that train."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from dqn_core.runs.workspace import Workspace
from dqnflow.api.text import describe_status
from dqnflow.cli.common import (
    AsJson,
    Assignments,
    Budget,
    Home,
    Name,
    NoServices,
    SpecArgument,
    exit_if_failed,
    overrides_from,
    reporting,
)
from dqnflow.display import showing_progress

if TYPE_CHECKING:
    from dqnflow.launch import Launcher

app = typer.Typer()


@app.command()
def train(
    spec: SpecArgument,
    name: Annotated[str | None, typer.Option(help="The run's name. Default: the spec's, with the time.")] = None,
    assignments: Assignments = None,
    resume_if_exists: Annotated[
        bool, typer.Option("--resume-if-exists", help="Go on with the run of this --name and spec, if there is one.")
    ] = False,
    budget_seconds: Budget = None,
    no_services: NoServices = False,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Train a new run. It exits with 3 if the run fails its requirements."""
    from dqnflow.launch import find_or_create_run

    overrides, workspace = overrides_from(assignments), Workspace(home)
    with reporting(as_json) as report, _launcher(workspace, budget_seconds, not no_services) as launcher:
        found = find_or_create_run(workspace, spec, name, overrides, resume_if_exists=resume_if_exists)
        status = launcher.run(*found).status()
        report(status, describe_status(status))
    exit_if_failed(status)


@app.command()
def resume(
    name: Name,
    mirror: Annotated[
        str | None, typer.Option("--from", metavar="URL", help="Pull the run from this storage.mirror first.")
    ] = None,
    assignments: Assignments = None,
    budget_seconds: Budget = None,
    no_services: NoServices = False,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Go on from a run's last checkpoint. To extend a finished run, raise or unset the stop rule that ended it."""
    overrides = overrides_from(assignments)
    with reporting(as_json) as report, _launcher(Workspace(home), budget_seconds, not no_services) as launcher:
        status = launcher.resume(name, overrides, mirror=mirror).status()
        report(status, describe_status(status))
    exit_if_failed(status)


@contextmanager
def _launcher(workspace: Workspace, budget: float | None, services: bool) -> Iterator["Launcher"]:
    from dqnflow.launch import Launcher
    from dqnflow.orchestration.prefect_link import PrefectLink, early_server

    with showing_progress() as progress, early_server(workspace) if services else nullcontext() as server:
        link = partial(PrefectLink, early=server)
        yield Launcher(workspace, budget, progress, owns_process=True, orchestrator=link, services=services)
