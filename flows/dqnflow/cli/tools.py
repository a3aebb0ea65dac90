"""Commands that look inside a simulator or a run."""

from typing import Annotated

import typer

from dqnflow.api import tools
from dqnflow.cli.common import ArtifactPath, AsJson, Assignments, Home, Name, overrides_from, show

app = typer.Typer()


@app.command("check-env")
def check_env(
    env: Annotated[str, typer.Argument(help="A Gymnasium id, `module:Id-v0`, a preset or a YAML file.")],
    steps: Annotated[
        int | None, typer.Option(min=1, help="Random steps to take. Default: 10,000, or as many as fit in 10 s.")
    ] = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Try a simulator: its spaces, its speed, whether it is deterministic, and whether it leaks memory."""
    found = show(as_json, tools.check_env, env, overrides_from(assignments), steps=steps, home=home)
    for warning in found["warnings"]:
        typer.echo(f"Warning: {warning}", err=True)


@app.command()
def inspect(
    name: Name,
    output: ArtifactPath = None,
    seed: Annotated[int, typer.Option(min=0, help="Picks the samples.")] = 0,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Draw samples of a run's replay as the network sees them, and count its rewards, actions and episode ends."""
    show(as_json, tools.inspect, name, output, seed=seed, home=home)
