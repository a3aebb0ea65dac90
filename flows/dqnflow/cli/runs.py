"""Commands that look after runs. They import neither torch, Prefect nor MLflow."""

import sys
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from dqn_core.errors import DqnflowError, RunError
from dqn_core.retrying import wait_for
from dqn_core.runs.documents import Json
from dqn_core.runs.outcome import RunOutcome
from dqn_core.runs.signoff import condition_line, pass_rate_line, requirement_rows, result_word, trial_verdict
from dqn_core.runs.workspace import Workspace
from dqn_core.text.safe_text import printable
from dqnflow.cli.common import AsJson, Home, Name, headline, reporting, size, state_of, table

app = typer.Typer()

_STOP_SECONDS = 30


def _score(value: float | None) -> str | None:
    return None if value is None else f"{value:,.2f}"


def _describe_stages(status: Json) -> list[str]:
    """A table of the run's stages, or nothing unless there are phases, gates or a shipped policy to tell of."""
    rows, phases, is_worth_telling = [], 0, False
    verdicts = [trial_verdict(name, stage)[1] for name, stage in status["stages"].items() if stage.get("signs_off")]
    for name, stage in status["stages"].items():
        outputs, detail = stage["outputs"], " ".join(stage.get("reason", "").split())
        if detail in verdicts:  # the table of requirements says the rest
            detail = f"{detail.split()[0]} has not passed"
        if isinstance(outputs, list):
            detail = f"{len(outputs)} combinations"
        elif "weights_sha256" in outputs:
            detail = str(outputs.get("uri", outputs.get("file", "")))
        is_worth_telling |= bool(detail or stage.get("conditions"))
        if isinstance(outputs, dict) and outputs.keys() >= {"first_step", "last_step"}:
            phases, detail = phases + 1, f"steps {outputs['first_step']} to {outputs['last_step']}"
        rows.append(("", name, "under way" if detail and stage["state"] == "waiting" else stage["state"], detail))
        rows += [("", "", "", condition_line(each)) for each in stage.get("conditions", ())]
    return ["Stages:", table(rows)] if is_worth_telling or phases > 1 else []


def _describe_requirements(status: Json) -> list[str]:
    """For each trial with requirements, every one of them with its worst value and its result."""
    lines, trials = [], RunOutcome(status["stages"]).trials
    for name, stage in status["stages"].items():
        if outputs := trials.get(name):
            lines.append(f"Requirements of '{name}', at step {outputs['step']:,}: {result_word(outputs['passed'])}")
            lines += [table([("", *row) for row in requirement_rows(outputs)]), f"  {pass_rate_line(outputs)}"]
        elif stage.get("signs_off") and status["passed"] is False:
            lines.append(printable(trial_verdict(name, stage)[1]))
    return lines


def describe_status(status: Json) -> str:
    best, artifacts = status["best"], Path(status["path"], "artifacts")
    gifs = sorted(artifacts.glob("gifs/*.gif"), key=lambda path: path.stem.rpartition("-")[2])
    rows = {
        "env": status["env"],
        "step": f"{status['step']:,}" + (f" of {status['most_steps']:,}" if status["most_steps"] else ""),
        "updates": f"{status['updates']:,}",
        "episodes": f"{status['episodes']:,}",
        "simulator restarts": status["simulator_restarts"] or None,
        "time": timedelta(seconds=round(status["seconds"])),
        "average return": _score(status["average_return"]),
        "last evaluation": _score(status["eval_return"]),
        "best evaluation": best and f"{_score(best['return_mean'])} at step {best['step']:,}",
        "replay": f"{status['replay']['size']:,} steps in {size(status['replay']['bytes'])}",
        "learning curve": next(artifacts.glob("curve.png"), None),
        "GIF": gifs[-1] if gifs else None,
        "MLflow run": status["mlflow_run_id"],
    }
    lines = [headline(status)]
    lines.append(table([("", key, value) for key, value in rows.items() if value is not None]))
    lines += [*_describe_stages(status), *_describe_requirements(status)]
    if status["state"] in ("stopped", "crashed", "failed"):
        lines.append(f"Go on with `dqnflow resume {status['name']}`.")
    return "\n".join(lines)


@app.command()
def status(name: Name, as_json: AsJson = False, home: Home = None) -> None:
    """Show how a run stands at its last checkpoint."""
    with reporting(as_json) as report:
        found = Workspace(home).run(name).status()
        report(found, describe_status(found))


@app.command()
def ls(as_json: AsJson = False, home: Home = None) -> None:
    """List the runs of the workspace."""
    workspace, found = Workspace(home), []
    for name in workspace.names():
        try:
            found.append(workspace.run(name).status())
        except DqnflowError as error:
            typer.echo(f"Warning: {error}", err=True)
    rows = [
        (s["name"], state_of(s), s["env"], f"{s['step']:,}", _score(s["best"] and s["best"]["return_mean"]))
        for s in found
    ]
    with reporting(as_json) as report:
        text = table([("NAME", "STATE", "ENV", "STEP", "BEST"), *rows])
        report(found, text if found else f"No runs in {workspace.runs_path}. Try `dqnflow train cartpole`.")


@app.command()
def stop(name: Name, home: Home = None) -> None:
    """Stop a running run at a checkpoint, and wait until it has."""
    run = Workspace(home).run(name)

    def has_stopped() -> bool:
        if is_held := run.is_held():
            run.stop_path.touch()  # each time, since a run that is just starting deletes it
        return not is_held

    if not wait_for(has_stopped, _STOP_SECONDS):
        raise RunError(f"Run '{name}' was asked to stop, but is still running after {_STOP_SECONDS} s.")
    found = run.status()
    print(f"Run '{name}' is {found['state']}, with a checkpoint at step {found['step']:,}.")


@app.command()
def verify(name: Name, as_json: AsJson = False, home: Home = None) -> None:
    """Check a run's files against their checksums. It exits with 1 if any is damaged."""
    from dqn_core.session.verify import verify as verify_run

    found = verify_run(Workspace(home).run(name))
    lines = list(found["problems"]) or [f"Run '{name}' is intact."]
    if not found["ok"]:
        step = found["resumable_step"]
        lines.append("No checkpoint is intact." if step is None else f"It can resume from step {step:,}.")
    with reporting(as_json) as report:
        report(found, "\n".join(lines))
    raise typer.Exit(0 if found["ok"] else 1)


@app.command()
def rm(
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask on a terminal.")] = False,
    home: Home = None,
) -> None:
    """Delete a run's folder: its replay and checkpoints. Its record in MLflow stays."""
    workspace = Workspace(home)
    run = workspace.run(name)
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Delete {run.path}?", abort=True)
    workspace.remove(name)
    print(f"Deleted {run.path}.")
