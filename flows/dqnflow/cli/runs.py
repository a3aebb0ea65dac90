"""Commands that look after runs. They import neither torch, Prefect nor MLflow."""

import sys
from typing import Annotated

import typer

from dqn_core.runs.workspace import Workspace
from dqnflow.api import runs
from dqnflow.api.text import score_text, state_of, table
from dqnflow.cli.common import AsJson, Home, Name, reporting, show

app = typer.Typer()


@app.command()
def status(name: Name, as_json: AsJson = False, home: Home = None) -> None:
    """Show how a run stands at its last checkpoint."""
    show(as_json, runs.status, name, home=home)


@app.command()
def ls(as_json: AsJson = False, home: Home = None) -> None:
    """List the runs of the workspace."""
    workspace, found = Workspace(home), runs.ls(home=home)
    rows = [
        (s["name"], state_of(s), s["env"], f"{s['step']:,}", score_text(s["best"] and s["best"]["return_mean"]))
        for s in found
    ]
    with reporting(as_json) as report:
        text = table([("NAME", "STATE", "ENV", "STEP", "BEST"), *rows])
        report(found, text if found else f"No runs in {workspace.runs_path}. Try `dqnflow train cartpole`.")


@app.command()
def stop(name: Name, home: Home = None) -> None:
    """Stop a running run at a checkpoint, and wait until it has."""
    found = runs.stop(name, home=home)
    print(f"Run '{name}' is {found['state']}, with a checkpoint at step {found['step']:,}.")


@app.command()
def verify(name: Name, as_json: AsJson = False, home: Home = None) -> None:
    """Check a run's files against their checksums. It exits with 1 if any is damaged."""
    raise typer.Exit(0 if show(as_json, runs.verify, name, home=home)["ok"] else 1)


@app.command()
def rm(
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask on a terminal.")] = False,
    home: Home = None,
) -> None:
    """Delete a run's folder: its replay and checkpoints. Its record in MLflow stays."""
    run = Workspace(home).run(name)
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Delete {run.path}?", abort=True)
    runs.rm(name, home=home)
    print(f"Deleted {run.path}.")
