"""The Python API. Heavy imports wait until a function is called, which keeps the CLI quick."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqnflow.arguments import require, require_if_given

if TYPE_CHECKING:
    from dqn_core.policy.policy import Policy

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunResult:
    """How a run stands at its last checkpoint."""

    name: str
    state: str
    """Either `finished`, or `stopped` if the run was interrupted or ran out of its time budget."""
    reason: str | None
    step: int
    updates: int
    episodes: int
    eval_return: float | None
    """The mean return of the latest evaluation."""
    best_return: float | None
    """The mean return of the best evaluation."""
    weights_sha256: str | None
    mlflow_run_id: str | None
    path: Path
    passed: bool | None = None
    """Whether the finished run has met the requirements of its trials. None if it has none, or is not finished."""
    verdict: str | None = None
    """A sentence on why it has passed or failed."""


def _result(run: Run) -> RunResult:
    status = run.status()
    status |= {"best_return": status["best"] and status["best"]["return_mean"], "path": run.path}
    return RunResult(**{field.name: status[field.name] for field in dataclasses.fields(RunResult)})


def train(
    spec: PathLike | Mapping[str, Any],
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    home: PathLike | None = None,
    budget_seconds: float | None = None,
    resume_if_exists: bool = False,
    services: bool = True,
) -> RunResult:
    """Train a new run from a preset's name, a YAML file or a mapping. `overrides` has dotted keys.

    After `budget_seconds` the run stops at a checkpoint, ready for `resume`. Bad input raises `InputError`
    before anything is created, and a failed run raises `RunError`. With `resume_if_exists`, a run of that name and
    spec goes on, whether it is in the workspace or only in its mirror. Within a stage that always holds for a named
    run, since a resume repeats a stage that was cut short. Without `services`, neither Prefect nor MLflow is used.
    """
    require("train", "spec", spec)
    require_if_given("train", name=name, overrides=overrides, home=home, budget_seconds=budget_seconds)
    from dqn_tasks.stage_scope import is_within_stage
    from dqnflow.display import showing_progress
    from dqnflow.launch import Launcher, find_or_create_run

    resume_if_exists = resume_if_exists or (name is not None and is_within_stage.get())
    with showing_progress() as progress:
        workspace = Workspace(home)
        launcher = Launcher(workspace, budget_seconds, progress, services=services)
        found = find_or_create_run(workspace, spec, name, overrides, resume_if_exists=resume_if_exists)
        return _result(launcher.run(*found))


def resume(
    name: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    mirror: PathLike | None = None,
    home: PathLike | None = None,
    budget_seconds: float | None = None,
    services: bool = True,
) -> RunResult:
    """Go on from a run's last checkpoint. To extend a finished one, raise its `stop` rule in `overrides`.

    With `mirror`, the URL or folder that was the run's `storage.mirror`, the run is first pulled from there.
    """
    require("resume", "name", name)
    require_if_given("resume", overrides=overrides, mirror=mirror, home=home, budget_seconds=budget_seconds)
    from dqnflow.display import showing_progress
    from dqnflow.launch import Launcher

    with showing_progress() as progress:
        launcher = Launcher(Workspace(home), budget_seconds, progress, services=services)
        return _result(launcher.resume(name, overrides, mirror=None if mirror is None else os.fspath(mirror)))


def load_policy(name: PathLike, checkpoint: str | int = "best", *, home: PathLike | None = None) -> "Policy":
    """A run's `best` or `last` policy, or the one saved at a step. `name` may be a `.safetensors` file."""
    require("load_policy", "name", name, "policy")
    require_if_given("load_policy", home=home)
    from dqn_core.policy.policy import Policy

    workspace = Workspace(home)
    if os.fspath(name).endswith(".safetensors"):
        return Policy.load(name)
    return Policy.load(workspace.run(os.fspath(name)).policy_path(str(checkpoint)))
