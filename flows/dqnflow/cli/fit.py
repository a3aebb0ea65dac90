"""The `fit` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dqn_core.errors import InputError
from dqnflow.cli.common import AsJson, Assignments, SpecArgument, overrides_from, reporting, table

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
    from pydantic import ValidationError

    from dqn_core.spec.fit import FitArguments
    from dqn_core.spec.reading.messages import explain_section
    from dqnflow.launch import read_spec

    output = output or Path(f"{file.stem}-fit.png")
    if output.suffix.lower() != ".png":
        raise InputError(f"--output must end in .png, but is {output}.")
    with reporting(as_json) as report:
        found = read_spec(spec, overrides_from(assignments))
        stated: dict[str, Any] = next((stage.arguments for stage in found.pipeline.values() if stage.fits), {})
        mapping = (stated.get("columns") or {}) | _columns(columns or [])
        flags = {"parameters": ",".join(parameters or ()), "columns": mapping, "decimal": decimal, "file": str(file)}
        given = stated | {key: value for key, value in flags.items() if value}
        if not given.get("parameters"):
            raise InputError("Name the parameters to fit, as in --parameters gain,lag.")
        try:
            arguments = FitArguments.model_validate(given)
        except ValidationError as error:
            raise InputError(f"--{explain_section(error, FitArguments, '')[1:]}") from None
        from dqn_core.control.fitting.fit import fit_parameters, open_log, plant_to_fit
        from dqn_core.control.fitting.plot import draw_fit

        plant = plant_to_fit(found.env, arguments.parameters)
        log = open_log(plant, arguments, "--column")
        result = fit_parameters(plant, log, arguments.parameters)
        draw_fit(output, plant, log, result)
        errors = {name: "not determined" if e is None else f"{e:.2g}" for name, e in result.standard_errors.items()}
        rows = [(name, f"{value:.6g}", errors[name]) for name, value in result.parameters.items()]
        percents = ", ".join(f"{percent:.1f}% of {name}" for name, percent in result.fit_percent_by_output.items())
        ending = f"On rows that were held out, the model fits {percents}. The plot is {output}."
        text = f"{table([('parameter', 'value', 'standard error'), *rows])}\n\n{ending}"
        report(result.outputs | {"file": str(output)}, text)
