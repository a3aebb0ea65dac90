"""Options and output that several commands share."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from dqnflow.api.report import Report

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


def overrides_from(assignments: list[str] | None) -> dict[str, Any]:
    """The overrides of `--set`."""
    from dqn_core.spec.reading.load import parse_overrides

    return parse_overrides(assignments or [])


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


def show(as_json: bool, function: Callable[..., Report], *arguments: Any, **options: Any) -> Report:
    """Call a function of the API, and print what it returns."""
    with reporting(as_json) as report:
        report(found := function(*arguments, **options), str(found))
    return found


def exit_if_failed(result: Mapping[str, Any]) -> None:
    """End the command with exit code 3 if requirements were judged, and not met."""
    if result.get("passed") is False:
        raise typer.Exit(3)
