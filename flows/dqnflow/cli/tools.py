"""Commands that look inside a simulator or a run."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from dqn_core.errors import InputError
from dqn_core.runs.documents import Json
from dqn_core.runs.workspace import Workspace
from dqnflow.cli.common import ArtifactPath, AsJson, Assignments, Home, Name, overrides_from, reporting, table
from dqnflow.presets import PRESETS

app = typer.Typer()

_TRIAL_STEPS = 10_000
_TRIAL_SECONDS = 10.0
_MAX_LISTED = 20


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
    from dqn_core.spec.defaults import likely_defaults
    from dqn_core.spec.reading.load import load_spec

    Workspace(home)  # makes the modules in it importable
    is_spec = env.lower() in PRESETS or env.lower().endswith((".yaml", ".yml")) or Path(env).is_file()
    spec = load_spec(
        env if is_spec else {"env": {"id": env}}, overrides_from(assignments), presets=PRESETS, defaults=likely_defaults
    )
    with reporting(as_json) as report:
        from dqn_core.diagnostics import env_check
        from dqn_core.envs.spaces import one_line

        found = env_check.check_env(spec.env, steps or _TRIAL_STEPS, math.inf if steps else _TRIAL_SECONDS)
        data = {"env": spec.env.name, **vars(found), "spaces": found.spaces.to_json(), "warnings": found.warnings}
        rows = [
            ("env", spec.env.name),
            ("observations", one_line(found.spaces.observation)),
            ("actions", one_line(found.spaces.action)),
            ("speed", f"{found.steps_per_s:,.0f} steps/s, over {found.steps:,} random steps"),
            ("episodes", f"{found.terminated:,} terminated, {found.episodes - found.terminated:,} truncated"),
            ("rewards", "from {:,.4g} to {:,.4g}".format(*found.reward_range)),
            ("deterministic", "yes" if found.deterministic else "no"),
            ("leaks memory", f"{'yes' if found.leaks else 'no'} (grew {found.memory_growth_mb:,.1f} MB)"),
            ("renders", f"no: {found.render_problem}" if found.render_problem else "yes"),
        ]
        report(data, table(rows))
    for warning in found.warnings:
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
    run = Workspace(home).run(name)
    path = output or run.artifacts_path / "inspect.png"
    if path.suffix.lower() != ".png":
        raise InputError(f"The replay figure is a PNG, so its name must end in .png, and '{path}' does not.")
    with reporting(as_json) as report:
        from dqn_core.diagnostics.inspection import inspect_run

        found = inspect_run(run, path, seed)
        rows = [
            ("replay", f"{found['steps']:,} steps, at step {found['step']:,}"),
            *_labelled("rewards", _reward_lines(found["rewards"])),
            *_labelled("actions", _action_lines(found["actions"])),
            ("episode ends", ", ".join(f"{n:,} {end.replace('_', ' ')}" for end, n in found["episode_ends"].items())),
            ("figure", path),
        ]
        report(found, table(rows))


def _labelled(label: str, lines: list[str]) -> list[tuple[str, str]]:
    if len(lines) > _MAX_LISTED:
        lines = [*lines[:_MAX_LISTED], f"and {len(lines) - _MAX_LISTED:,} more, which --json lists"]
    return [("" if index else label, line) for index, line in enumerate(lines)]


def _reward_lines(rewards: Json) -> list[str]:
    if "counts" in rewards:
        return [f"{value}: {count:,}" for value, count in rewards["counts"].items()]
    bins = zip(pairwise(rewards["edges"]), rewards["histogram"], strict=True)
    return [f"{low:.4g} to {high:.4g}: {count:,}" for (low, high), count in bins]


def _action_lines(actions: Json) -> list[str]:
    if "counts" in actions:
        return [f"{action}: {count:,}" for action, count in actions["counts"].items()]
    figures = enumerate(zip(actions["min"], actions["max"], actions["mean"], strict=True))
    return [f"[{index}] from {low:.4g} to {high:.4g}, mean {mean:.4g}" for index, (low, high, mean) in figures]
