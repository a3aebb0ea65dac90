"""The `simulate` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dqn_core.errors import InputError
from dqnflow.api import control
from dqnflow.cli.common import AsJson, Assignments, Home, exit_if_failed, overrides_from, show

app = typer.Typer()


def _baselines(texts: list[str]) -> dict[str, Any]:
    from dqn_core.spec.reading.yaml_text import parse_yaml

    found = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        found[name if equals else name.rpartition(":")[2]] = parse_yaml(value, "--baseline").data if equals else name
    return found


def _is_null(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in ("null", "none")


def _step_response(text: str) -> dict[str, str] | str:
    signal, colon, reference = text.partition(":")
    if _is_null(text):
        return text
    if not colon:
        raise InputError(
            f"--step-response takes SIGNAL:REFERENCE, such as speed:target or speed:100, but got '{text}'."
        )
    return {"signal": signal, "reference": reference}


@app.command()
def simulate(
    name: Annotated[str, typer.Argument(help="The run's name, or a spec, whose baselines then play alone.")],
    stage: Annotated[str | None, typer.Option(help="The simulate stage to repeat. Default: the run's last.")] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,...", help="The scenarios, in place of the stage's. Grids multiply."),
    ] = None,
    baselines: Annotated[
        list[str] | None,
        typer.Option(
            "--baseline",
            metavar="[NAME=]CONTROLLER",
            help="Add a controller: lqr, pid (which tunes itself), 'pid={kp: 2, ki: 1}' or mine=module:Class. "
            "NAME=null removes one.",
        ),
    ] = None,
    step_response: Annotated[
        str | None, typer.Option(metavar="SIGNAL:REFERENCE", help="Measure how a signal follows its reference.")
    ] = None,
    requirements: Annotated[
        list[str] | None,
        typer.Option(
            "--requirement",
            metavar="'SIGNAL.FIGURE OP NUMBER'",
            help="What must hold in each episode, in place of the stage's requirements. Repeat it for several.",
        ),
    ] = None,
    pass_rate: Annotated[float | None, typer.Option(help="The share of episodes that must meet them all.")] = None,
    episodes: Annotated[int | None, typer.Option(help="For each controller and scenario.")] = None,
    checkpoint: Annotated[
        str | None, typer.Option(help="best, last, or a saved step. Default: the stage's, or best.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Picks the episodes. Default: the run's, as in the stage.")] = None,
    signal_format: Annotated[
        str | None, typer.Option("--format", help="csv or mat, for the signals, or null for no file.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="A folder for all files, an .html file for the report, or a .csv or .mat file for all signals. "
            "Default: in the run's artifacts.",
        ),
    ] = None,
    assignments: Assignments = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Play a run's policy and baseline controllers through scenarios: plots, step responses and signals.

    It exits with 3 if the policy, or a baseline that plays without one, fails the requirements.
    """
    from dqn_core.sweeps.grid import parse_grid

    given = {
        "baselines": _baselines(baselines) if baselines else None,
        "step_response": None if step_response is None else _step_response(step_response),
        "requirements": [text for text in requirements if not _is_null(text)] if requirements else None,
        "pass_rate": pass_rate,
        "episodes": episodes,
        "checkpoint": checkpoint,
        "format": signal_format,
    }
    arguments = {key: None if _is_null(value) else value for key, value in given.items() if value is not None}
    options = {"stage": stage, "grid": parse_grid(grid or []), "seed": seed, "output": output, "home": home}
    exit_if_failed(show(as_json, control.simulate, name, overrides_from(assignments), **options, **arguments))
