"""The text for people that functions and commands share: tables, sizes, and how a run stands."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from dqn_core.runs.documents import Json
from dqn_core.runs.outcome import RunOutcome
from dqn_core.runs.signoff import condition_line, pass_rate_line, requirement_rows, result_word, trial_verdict
from dqn_core.text.safe_text import printable
from dqnflow.api.report import Report, read_images


def state_of(status: Mapping[str, Any]) -> str:
    """A run's state, with the result of its requirements or its gate once it has finished."""
    if status["state"] == "finished" and "stages" in status:
        result = RunOutcome(status["stages"]).result
    else:  # a row of a sweep, or of a study
        passed = status.get("passed")
        result = status.get("result", None if passed is None else f"requirements {result_word(passed)}")
    return f"{status['state']}, {result}" if result else f"{status['state']}"


def headline(status: Mapping[str, Any]) -> str:
    """The name of a run or a sweep, its state, and the reason for that."""
    return f"{status['name']}: {state_of(status)}" + (f" ({status['reason']})" if status["reason"] else "")


def size(number: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if number < 1024:
            return f"{number:,.{int(number < 10 and unit != 'bytes')}f} {unit}"
        number /= 1024
    return f"{number:,.1f} TB"


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def score_text(value: float | None) -> str | None:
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
    rows = {
        "env": status["env"],
        "step": f"{status['step']:,}" + (f" of {status['most_steps']:,}" if status["most_steps"] else ""),
        "updates": f"{status['updates']:,}",
        "episodes": f"{status['episodes']:,}",
        "simulator restarts": status["simulator_restarts"] or None,
        "time": timedelta(seconds=round(status["seconds"])),
        "average return": score_text(status["average_return"]),
        "last evaluation": score_text(status["eval_return"]),
        "best evaluation": best and f"{score_text(best['return_mean'])} at step {best['step']:,}",
        "replay": f"{status['replay']['size']:,} steps in {size(status['replay']['bytes'])}",
        "learning curve": next(artifacts.glob("curve.png"), None),
        "GIF": _latest(artifacts, "gifs/*.gif"),
        "MLflow run": status["mlflow_run_id"],
    }
    lines = [headline(status)]
    lines.append(table([("", key, value) for key, value in rows.items() if value is not None]))
    lines += [*_describe_stages(status), *_describe_requirements(status)]
    if status["state"] in ("stopped", "crashed", "failed"):
        lines.append(f"Go on with `dqnflow resume {status['name']}`.")
    return "\n".join(lines)


def status_report(status: Json) -> Report:
    return Report(status, describe_status(status), partial(_plots_of_run, Path(status["path"], "artifacts")))


def _latest(artifacts: Path, pattern: str) -> Path | None:
    """The artifact of the highest step, which ends its name."""
    return max(artifacts.glob(pattern), key=lambda path: path.stem.rpartition("-")[2], default=None)


def _plots_of_run(artifacts: Path) -> list[bytes]:
    """The learning curve, the latest trial's plots, and the latest GIF."""
    trial, gif = _latest(artifacts, "simulations/*-*"), _latest(artifacts, "gifs/*.gif")
    plots = sorted(trial.glob("scenario-*.png")) if trial else []
    return read_images([artifacts / "curve.png", *([gif] if gif else []), *plots])
