"""Commands about specs. None of them trains."""

import json
from pathlib import Path
from typing import Annotated

import typer

from dqn_core.errors import InputError, suggest
from dqn_core.runs.files import write_atomic
from dqn_core.runs.workspace import Workspace
from dqnflow.cli.common import AsJson, Assignments, Home, SpecArgument, overrides_from, reporting, size, table
from dqnflow.presets import PRESETS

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
    from dqnflow import graph
    from dqnflow.display import showing_notices
    from dqnflow.launch import plan_run

    with reporting(as_json) as report, showing_notices():
        found = plan_run(Workspace(home), spec, overrides_from(assignments))
        resolved, machine = found.spec, found.machine
        data = {
            "spec": resolved.to_json(),
            "spaces": found.spaces.to_json(),
            "machine": machine.to_json(),
            "mermaid": graph.as_mermaid(resolved),
            **{key: getattr(found, key) for key in ("parameters", "ram_bytes", "disk_bytes", "free_disk_bytes")},
            "warnings": found.warnings,
        }
        rows = [
            ("env", f"{resolved.env.count} × {resolved.env.name}" if resolved.env.name else None),
            ("observations", " ".join(str(found.spaces.observation).split())[:200]),
            ("actions", " ".join(str(found.spaces.action).split())[:200]),
            ("agent", f"{resolved.agent.kind}, {found.parameters:,} weights, {machine.precision} on {machine.device}"),
            ("kernels", machine.kernels),
            ("steps", resolved.max_steps and f"{resolved.max_steps:,}"),
            ("RAM", f"about {size(found.ram_bytes)}, all processes together"),
            ("disk", f"about {size(found.disk_bytes)}, of {size(found.free_disk_bytes)} free"),
        ]
        report(data, data["mermaid"] if mermaid else f"{table(rows)}\n\nStages:\n{graph.as_text(resolved)}")
    for warning in found.warnings:
        typer.echo(f"Warning: {warning}", err=True)


@app.command()
def presets(
    name: Annotated[str | None, typer.Argument(help="Print this preset in full.")] = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """List the built-in specs."""
    from dqn_core.spec.reading.load import dump_spec
    from dqnflow.launch import read_spec

    with reporting(as_json) as report:
        if name:
            spec = read_spec(name)
            report(spec.to_json(), dump_spec(spec).rstrip())
        else:
            specs = {name: read_spec(name) for name in PRESETS}
            found = [{"name": n, "env": s.env.name, "description": s.description} for n, s in specs.items()]
            report(found, table([list(preset.values()) for preset in found]))


@app.command()
def init(
    path: Annotated[Path, typer.Argument(help="The file to write.")] = Path("spec.yaml"),
    preset: Annotated[str, typer.Option(help="The preset to extend.")] = "cartpole",
) -> None:
    """Write a commented starter spec."""
    from dqnflow.reference import starter_spec

    if path.exists():
        raise InputError(f"{path} already exists, and is left as it is. Choose another name.")
    if str(path).lower() in PRESETS:  # `dqnflow train` would take the preset, and pass the file over
        raise InputError(f"'{path}' is a preset. To start from it, run `dqnflow init {path}.yaml --preset {path}`.")
    if preset.lower() not in PRESETS:
        raise InputError(f"There is no preset '{preset}'.{suggest(preset, PRESETS)}")
    write_atomic(path, starter_spec(preset.lower()).encode())
    print(f"Wrote {path}. Edit it, then run `dqnflow train {path}`.")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from dqnflow.reference import json_schema

    print(json.dumps(json_schema(), indent=1))
