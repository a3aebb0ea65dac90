"""The `dqnflow` command. Commands import what they need when they run, so that light ones stay quick."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from dqn_core.errors import DqnflowError, InputError
from dqnflow.cli import fit, policies, runs, serve, simulate, specs, sweeps, tools, training
from dqnflow.cli.common import Home
from dqnflow.display import print_error, showing_notices

app = typer.Typer(
    help="Train DQN-style agents with replay on disk, exact resume, Prefect and MLflow.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for module in (training, specs, runs, policies, simulate, fit, tools, serve, sweeps):
    app.add_typer(module.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("dqnflow"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    home: Home = None,
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    if home:
        os.environ["DQNFLOW_HOME"] = str(home)


def main() -> None:
    gc.set_threshold(10_000)  # the default spends half a second on searching imports for garbage
    atexit.register(gc.freeze)  # or Python spends a second at exit on searching torch and Prefect for garbage
    try:
        with showing_notices():
            app(prog_name="dqnflow")
    except DqnflowError as error:
        print_error(error)
        sys.exit(2 if isinstance(error, InputError) else 1)
