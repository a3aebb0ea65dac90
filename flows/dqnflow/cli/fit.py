"""The `fit` command."""

from pathlib import Path
from typing import Annotated

import typer

from dqn_core.errors import InputError
from dqnflow.api import control
from dqnflow.cli.common import AsJson, Assignments, SpecArgument, overrides_from, show

app = typer.Typer()


def _columns(texts: list[str]) -> dict[str, str | None]:
    found = {}
    for signal, equals, column in (text.partition("=") for text in texts):
        if not equals:
            raise InputError(f"--column takes SIGNAL=COLUMN, such as speed=Encoder, but got '{signal}'.")
        found[signal.strip()] = None if column.strip() == "null" else column.strip()
    return found


@app.command()
def fit(
    spec: SpecArgument,
    file: Annotated[Path, typer.Argument(help="A log with columns for the plant's inputs, its outputs and time.")],
    parameters: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B,...", help="The parameters to fit. Default: those of the spec's fit stage."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="SIGNAL=COLUMN", help="The column of a signal, or of time or episode."),
    ] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, if the numbers do not show it.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The plot, a .png. Default: FILE-fit.png, in this folder.")
    ] = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
) -> None:
    """Fit parameters of a spec's plant to a log, and plot the model against it."""
    options = {"columns": _columns(columns or []), "decimal": decimal, "output": output}
    show(as_json, control.fit, spec, file, parameters or (), overrides_from(assignments), **options)
