"""Functions that look after runs, and read their curves. They import neither torch, Prefect nor MLflow."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from dqn_core.errors import DqnflowError, InputError, RunError
from dqn_core.retrying import wait_for
from dqn_core.runs.files import write_atomic
from dqn_core.runs.workspace import Workspace
from dqnflow.api.arguments import PathLike, RunLike, checked, locate, open_run
from dqnflow.api.report import Report
from dqnflow.api.text import status_report, table

if TYPE_CHECKING:
    import pandas

    from dqn_core.compare.comparison import Comparison

logger = logging.getLogger(__name__)

_STOP_SECONDS = 30


@checked()
def status(name: RunLike, *, home: PathLike | None = None) -> Report:
    """How a run stands at its last checkpoint."""
    return status_report(open_run(name, home).status())


@checked()
def ls(*, home: PathLike | None = None) -> list[Report]:
    """The status of each run of the workspace."""
    workspace, found = Workspace(home), []
    for name in workspace.names():
        try:
            found.append(status_report(workspace.run(name).status()))
        except DqnflowError as error:
            logger.warning("%s", error)
    return found


@checked()
def stop(name: RunLike, *, home: PathLike | None = None) -> Report:
    """Stop a running run at a checkpoint, wait until it has, and return its status."""
    run = open_run(name, home)

    def has_stopped() -> bool:
        if is_held := run.is_held():
            run.stop_path.touch()  # each time, since a run that is just starting deletes it
        return not is_held

    if not wait_for(has_stopped, _STOP_SECONDS):
        raise RunError(f"Run '{run.name}' was asked to stop, but is still running after {_STOP_SECONDS} s.")
    return status_report(run.status())


@checked()
def verify(name: RunLike, *, home: PathLike | None = None) -> Report:
    """Check a run's files against their checksums."""
    from dqn_core.session.verify import verify as verify_run

    found = verify_run(run := open_run(name, home))
    lines = list(found["problems"]) or [f"Run '{run.name}' is intact."]
    if not found["ok"]:
        step = found["resumable_step"]
        lines.append("No checkpoint is intact." if step is None else f"It can resume from step {step:,}.")
    return Report(found, "\n".join(lines))


@checked()
def rm(name: RunLike, *, home: PathLike | None = None) -> None:
    """Delete a run's folder: its replay and checkpoints. Its record in MLflow stays."""
    workspace, name = locate(name, home)
    workspace.remove(name)


@checked(names="name")
def metrics(*names: RunLike, home: PathLike | None = None) -> "pandas.DataFrame":
    """Every point of these runs and sweeps up to their last checkpoints, as columns `run`, `step`, `key`, `value`."""
    from dqn_core.compare.points import read_points

    return read_points(*_locate_all(names, home))


@checked(names="name", output="outputs")
def compare(
    *names: RunLike,
    metric: str = "eval/return_mean",
    score: Literal["last", "best"] = "last",
    output: PathLike | Sequence[PathLike] = (),
    home: PathLike | None = None,
) -> Report:
    """Compare the configurations of runs and sweeps, with their seeds as samples."""
    from dqn_core.compare.comparison import Comparison
    from dqn_core.compare.formats import format_for

    if score not in ("last", "best"):
        raise InputError(f"The score is 'last' or 'best', but is {score!r:.60}.")
    paths = output if isinstance(output, Sequence) and not isinstance(output, str) else [output]
    formats = {Path(path): format_for(Path(path)) for path in paths}
    comparison = Comparison.of(*_locate_all(names, home), metric, score)
    for path, render in formats.items():
        write_atomic(path, render(comparison), durable=False)
    lines = [comparison.title, table(comparison.cells()), *(f"Wrote {path}." for path in formats)]
    return Report(comparison.to_json(), "\n".join(lines), partial(_curves, comparison))


def _curves(comparison: "Comparison") -> list[bytes]:
    from dqn_core.compare.plot import draw

    return [draw(comparison, "png")]


def _locate_all(names: Sequence[RunLike], home: PathLike | None) -> tuple[Workspace, list[str]]:
    found = [locate(name, home) for name in names]
    if len({workspace.home for workspace, _ in found}) != 1:
        raise InputError("Name one or more runs or sweeps, all of one workspace.")
    return found[0][0], [name for _, name in found]
