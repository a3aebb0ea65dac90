"""Commands that use a trained agent."""

from pathlib import Path
from typing import Annotated

import typer

from dqnflow.api import policies
from dqnflow.cli.common import ArtifactPath, AsJson, Assignments, Home, Name, WhichCheckpoint, overrides_from, show

app = typer.Typer()

Epsilon = Annotated[float | None, typer.Option(help="The chance of a random action. Default: eval.epsilon.")]
Seed = Annotated[int, typer.Option(help="Picks the episodes. They are fresh: training evaluates on others.")]


@app.command("eval")
def evaluate(
    name: Name,
    episodes: Annotated[int | None, typer.Option(help="Default: eval.episodes.")] = None,
    steps: Annotated[int | None, typer.Option(help="Play for this many steps instead.")] = None,
    checkpoint: WhichCheckpoint = "best",
    epsilon: Epsilon = None,
    seed: Seed = 0,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save every step of the episodes, as .npz or .csv.")
    ] = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Score a run's policy on whole episodes."""
    options = {"episodes": episodes, "steps": steps, "checkpoint": checkpoint, "epsilon": epsilon, "seed": seed}
    show(as_json, policies.evaluate, name, overrides_from(assignments), **options, output=output, home=home)


@app.command()
def render(
    name: Name,
    output: ArtifactPath = None,
    checkpoint: WhichCheckpoint = "best",
    epsilon: Epsilon = None,
    seed: Seed = 0,
    assignments: Assignments = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Record an episode as a GIF."""
    options = {"checkpoint": checkpoint, "epsilon": epsilon, "seed": seed, "home": home}
    show(as_json, policies.render, name, output, overrides_from(assignments), **options)


@app.command()
def export(
    name: Name,
    output: ArtifactPath = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="best, last, or a saved step. Default: the one that the gates judged, else best.")
    ] = None,
    as_json: AsJson = False,
    home: Home = None,
    force: Annotated[
        bool, typer.Option("--force", help="Write a policy that failed its gate. The file says so.")
    ] = False,
    format: Annotated[
        str | None, typer.Option("--format", help="pt2, onnx, c, fmu or m. Default: --output's suffix, else pt2.")
    ] = None,
) -> None:
    """Write a policy as a torch program or an ONNX graph, or the whole controller as C, an FMU or MATLAB."""
    show(as_json, policies.export, name, output, format=format, checkpoint=checkpoint, force=force, home=home)
