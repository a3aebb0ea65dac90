"""Functions about specs. None of them trains."""

from pathlib import Path
from typing import TYPE_CHECKING

from dqn_core.errors import InputError, suggest
from dqn_core.runs.documents import Json
from dqn_core.runs.files import write_atomic
from dqn_core.runs.workspace import Workspace
from dqnflow.api.arguments import Overrides, PathLike, SpecLike, checked, running_own_code, settings, source_of
from dqnflow.api.report import Report
from dqnflow.api.text import size, table
from dqnflow.presets import PRESETS

if TYPE_CHECKING:
    from dqn_core.envs.spaces import Env


@checked()
def plan(spec: SpecLike, overrides: Overrides = None, *, home: PathLike | None = None) -> Report:
    """Check a spec, and show its stages and the RAM and disk that it will need."""
    from dqnflow import graph
    from dqnflow.launch import plan_run

    with running_own_code():
        found = plan_run(Workspace(home), source_of(spec), settings(overrides))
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
    return Report(data, f"{table(rows)}\n\nStages:\n{graph.as_text(resolved)}")


@checked()
def make_env(spec: SpecLike, overrides: Overrides = None, *, render: bool = False) -> "Env":
    """A new simulator of a spec, as a Gymnasium environment."""
    from dqn_core.envs.factory import EnvFactory
    from dqnflow.launch import read_spec

    return EnvFactory(read_spec(source_of(spec), settings(overrides)).env)(render=render, raw=True)


def list_presets() -> list[Json]:
    """The name, simulator and description of each built-in spec."""
    from dqnflow.launch import read_spec

    specs = {name: read_spec(name) for name in PRESETS}
    return [{"name": name, "env": spec.env.name, "description": spec.description} for name, spec in specs.items()]


def preset(name: str) -> Report:
    """A built-in spec in full."""
    from dqn_core.spec.reading.load import dump_spec
    from dqnflow.launch import read_spec

    spec = read_spec(name)
    return Report(spec.to_json(), dump_spec(spec).rstrip())


@checked(path="output")
def init(path: PathLike = "spec.yaml", preset: str = "cartpole") -> None:
    """Write a commented starter spec."""
    from dqnflow.reference import starter_spec

    if (path := Path(path)).exists():
        raise InputError(f"{path} already exists, and is left as it is. Choose another name.")
    if str(path).lower() in PRESETS:  # `dqnflow train` would take the preset, and pass the file over
        raise InputError(f"'{path}' is a preset. To start from it, run `dqnflow init {path}.yaml --preset {path}`.")
    if preset.lower() not in PRESETS:
        raise InputError(f"There is no preset '{preset}'.{suggest(preset, PRESETS)}")
    write_atomic(path, starter_spec(preset.lower()).encode())


def schema() -> Json:
    """The JSON Schema of a spec."""
    from dqnflow.reference import json_schema

    return json_schema()
