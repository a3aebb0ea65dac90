"""Commands that train."""

from typing import Annotated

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
    from dqn_core.spec.reading.load import spec_as_stated
    from dqnflow.launch import find_or_create_run, launching
    from dqnflow.presets import PRESETS

    overrides, workspace = overrides_from(assignments), Workspace(home)
    if name is not None and not resume_if_exists:  # mistakes are told before the slow imports
        workspace.require_free(name)
    stated = spec_as_stated(spec, overrides, PRESETS)
    launch = launching(workspace, budget_seconds, stated, services=not no_services)
    with reporting(as_json) as report, launch as launcher:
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
    from dqnflow.launch import launching

    overrides, workspace = overrides_from(assignments), Workspace(home)
    if mirror is None:
        workspace.run(name)  # a wrong name is told before the slow imports
    launch = launching(workspace, budget_seconds, services=not no_services)
    with reporting(as_json) as report, launch as launcher:
        status = launcher.resume(name, overrides, mirror=mirror).status()
        report(status, describe_status(status))
    exit_if_failed(status)
