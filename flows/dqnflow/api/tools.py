"""Functions that look inside a simulator or a run."""

import math
from itertools import pairwise
from pathlib import Path

from dqn_core.errors import InputError
from dqn_core.runs.documents import Json
from dqn_core.runs.workspace import Workspace
from dqnflow.api.arguments import (
    Overrides,
    PathLike,
    RunLike,
    SpecLike,
    checked,
    open_run,
    running_own_code,
    settings,
    source_of,
)
from dqnflow.api.report import Report, read_images
from dqnflow.api.text import table
from dqnflow.presets import PRESETS

_TRIAL_STEPS = 10_000
_TRIAL_SECONDS = 10.0
_MAX_LISTED = 20


@checked(steps="jobs")
def check_env(
    spec: SpecLike, overrides: Overrides = None, *, steps: int | None = None, home: PathLike | None = None
) -> Report:
    """Try a simulator: its spaces, its speed, whether it is deterministic, and whether it leaks memory."""
    from dqn_core.spec.defaults import likely_defaults
    from dqn_core.spec.reading.load import load_spec, names_a_simulator

    Workspace(home)  # makes the modules in it importable
    if isinstance(source := source_of(spec), str) and not names_a_simulator(source):
        is_spec = source.lower() in PRESETS or source.lower().endswith((".yaml", ".yml")) or Path(source).is_file()
        source = source if is_spec else {"env": {"id": source}}
    with running_own_code():
        env = load_spec(source, settings(overrides), presets=PRESETS, defaults=likely_defaults).env
        from dqn_core.diagnostics import env_check
        from dqn_core.envs.spaces import one_line

        found = env_check.check_env(env, steps or _TRIAL_STEPS, math.inf if steps else _TRIAL_SECONDS)
    data = {"env": env.name, **vars(found), "spaces": found.spaces.to_json(), "warnings": found.warnings}
    rows = [
        ("env", env.name),
        ("observations", one_line(found.spaces.observation)),
        ("actions", one_line(found.spaces.action)),
        ("speed", f"{found.steps_per_s:,.0f} steps/s, over {found.steps:,} random steps"),
        ("episodes", f"{found.terminated:,} terminated, {found.episodes - found.terminated:,} truncated"),
        ("rewards", "from {:,.4g} to {:,.4g}".format(*found.reward_range)),
        ("deterministic", "yes" if found.deterministic else "no"),
        ("leaks memory", f"{'yes' if found.leaks else 'no'} (grew {found.memory_growth_mb:,.1f} MB)"),
        ("renders", f"no: {found.render_problem}" if found.render_problem else "yes"),
    ]
    return Report(data, table(rows))


@checked()
def inspect(name: RunLike, output: PathLike | None = None, *, seed: int = 0, home: PathLike | None = None) -> Report:
    """Draw samples of a run's replay as the network sees them, and count its rewards, actions and episode ends."""
    run = open_run(name, home)
    path = Path(output or run.artifacts_path / "inspect.png")
    if path.suffix.lower() != ".png":
        raise InputError(f"The replay figure is a PNG, so its name must end in .png, and '{path}' does not.")
    from dqn_core.diagnostics.inspection import inspect_run

    with running_own_code():
        found = inspect_run(run, path, seed)
    rows = [
        ("replay", f"{found['steps']:,} steps, at step {found['step']:,}"),
        *_labelled("rewards", _reward_lines(found["rewards"])),
        *_labelled("actions", _action_lines(found["actions"])),
        ("episode ends", ", ".join(f"{n:,} {end.replace('_', ' ')}" for end, n in found["episode_ends"].items())),
        ("figure", path),
    ]
    return Report(found, table(rows), read_images([path]))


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
