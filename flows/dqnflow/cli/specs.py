"""Commands about specs. None of them trains."""

import json
from pathlib import Path
from typing import Annotated

import typer

from dqnflow.api import specs
from dqnflow.api.text import table
from dqnflow.cli.common import AsJson, Assignments, Home, SpecArgument, overrides_from, reporting, show

app = typer.Typer()


@app.command()
def plan(
    spec: SpecArgument,
    assignments: Assignments = None,
    mermaid: Annotated[bool, typer.Option("--mermaid", help="Print the stage graph as Mermaid.")] = False,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Check a spec, and show its stages and the RAM and disk that it will need."""
    with reporting(as_json) as report:
        found = specs.plan(spec, overrides_from(assignments), home=home)
        report(found, found["mermaid"] if mermaid else str(found))
    for warning in found["warnings"]:
        typer.echo(f"Warning: {warning}", err=True)


@app.command()
def presets(
    name: Annotated[str | None, typer.Argument(help="Print this preset in full.")] = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """List the built-in specs."""
    if name:
        show(as_json, specs.preset, name)
    else:
        with reporting(as_json) as report:
            report(found := specs.list_presets(), table([list(preset.values()) for preset in found]))


@app.command()
def init(
    path: Annotated[Path, typer.Argument(help="The file to write.")] = Path("spec.yaml"),
    preset: Annotated[str, typer.Option(help="The preset to extend.")] = "cartpole",
) -> None:
    """Write a commented starter spec."""
    specs.init(path, preset)
    print(f"Wrote {path}. Edit it, then run `dqnflow train {path}`.")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    print(json.dumps(specs.schema(), indent=1))
