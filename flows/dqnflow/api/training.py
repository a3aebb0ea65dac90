"""Functions that train one run."""

import os
from collections.abc import Mapping
from typing import Any

from dqn_core.errors import InputError
from dqn_core.own_code.references import OBJECT, is_object
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.reading.python_values import is_code, name_of, plain
from dqn_core.text.foreign import described
from dqnflow.api.arguments import (
    Overrides,
    PathLike,
    RunLike,
    SpecLike,
    checked,
    locate,
    running_own_code,
    settings,
    source_of,
)
from dqnflow.api.result import RunResult
from dqnflow.display import showing_progress


@checked(name="new name")
def train(
    spec: SpecLike,
    name: str | None = None,
    overrides: Overrides = None,
    *,
    home: PathLike | None = None,
    budget_seconds: float | None = None,
    resume_if_exists: bool = False,
    services: bool = True,
) -> RunResult:
    """Train a new run from a preset, a YAML file, a mapping, a Gymnasium id, or a function that makes a simulator.

    `overrides` has dotted keys. After `budget_seconds` the run stops at a checkpoint, ready for `resume`. Bad input
    raises `InputError` before anything is created, and a failed run raises `RunError`. With `resume_if_exists`, a run
    of that name and spec goes on, whether it is in the workspace or only in its mirror. Within a stage that always
    holds for a named run, since a resume repeats a stage that was cut short. Without `services`, neither Prefect nor
    MLflow is used.
    """
    from dqn_tasks.stage_scope import is_within_stage
    from dqnflow.launch import Launcher, find_or_create_run

    resume_if_exists = resume_if_exists or (name is not None and is_within_stage.get())
    with running_own_code(), showing_progress() as progress:
        workspace, source = Workspace(home), source_of(spec)
        launcher = Launcher(workspace, budget_seconds, progress, services=services)
        found = find_or_create_run(workspace, source, name, settings(overrides), resume_if_exists=resume_if_exists)
        return RunResult.of(launcher.run(*found))


@checked()
def resume(
    name: RunLike,
    overrides: Overrides = None,
    *,
    mirror: PathLike | None = None,
    home: PathLike | None = None,
    budget_seconds: float | None = None,
    services: bool = True,
) -> RunResult:
    """Go on from a run's last checkpoint. To extend a finished one, raise its `stop` rule in `overrides`.

    With `mirror`, the URL or folder that was the run's `storage.mirror`, the run is first pulled from there.
    """
    from dqnflow.launch import Launcher

    with running_own_code(), showing_progress() as progress:
        workspace, name = locate(name, home)
        launcher = Launcher(workspace, budget_seconds, progress, services=services)
        run = launcher.resume(name, settings(overrides), mirror=None if mirror is None else os.fspath(mirror))
        return RunResult.of(run)


def provide(*objects: Any, replacing: str | None = None) -> None:
    """Give this process the functions and classes that a run was made from, or the spec that holds them.

    With `replacing`, the name under which a run knows its object, other code takes that object's place.
    """
    from dqn_core.own_code.objects import OBJECTS

    for each in objects:
        if not (is_code(each) or (isinstance(each, Mapping) and replacing is None)):
            raise InputError(f"dqnflow.provide takes functions, classes and specs, but got {described(each)}.")
    if replacing is None:
        for each in objects:
            name_of(each) if is_code(each) else plain(each)
    elif is_object(replacing) and len(objects) == 1:
        OBJECTS.replace(replacing, *objects)
    else:
        raise InputError(f"dqnflow.provide: replacing takes one object, and a name that begins with '{OBJECT}:'.")
