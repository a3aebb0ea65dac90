"""Options and output that several commands share."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from dqn_core.runs.outcome import RunOutcome
from dqn_core.runs.signoff import result_word
from dqn_core.text.safe_text import printable

Home = Annotated[
    Path | None, typer.Option("--home", help="The workspace. Default: $DQNFLOW_HOME, or the current folder.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value, and nothing else.")]
Name = Annotated[str, typer.Argument(help="The run's name.")]
SpecArgument = Annotated[str, typer.Argument(help="A preset (see `dqnflow presets`) or a YAML file.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the spec. The value is read as YAML."),
]
Budget = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Stop at a checkpoint after this long, ready to resume.")
]
NoServices = Annotated[
    bool, typer.Option("--no-services", help="Do without Prefect and MLflow. A later resume sends MLflow the run.")
]
ArtifactPath = Annotated[Path | None, typer.Option("--output", "-o", help="Default: in the run's artifacts.")]
WhichCheckpoint = Annotated[
    str, typer.Option("--checkpoint", help="best, last, or the step of an agent that a save rule kept.")
]


def overrides_from(assignments: list[str] | None, options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The overrides of `--set`, and on top of them the `options` that were given, by their spec keys."""
    from dqn_core.spec.reading.load import parse_overrides

    given = {key: value for key, value in (options or {}).items() if value is not None}
    return parse_overrides(assignments or []) | given


@contextmanager
def reporting(as_json: bool) -> Iterator[Callable[[Any, str], None]]:
    """Yield a function that takes a result as data and as text. One of them is printed when the block ends.

    With `as_json`, whatever a simulator prints meanwhile, from Python or from C, goes to standard error.
    """
    results: list[str] = []
    saved = os.dup(1)
    if as_json:
        os.dup2(2, 1)
    try:
        yield lambda data, text: results.append(json.dumps(data, indent=2) if as_json else text)
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
    print(*results, sep="\n")


def exit_if_failed(result: Mapping[str, Any]) -> None:
    """End the command with exit code 3 if requirements were judged, and not met."""
    if result.get("passed") is False:
        raise typer.Exit(3)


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
