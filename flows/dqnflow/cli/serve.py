"""Commands that serve the Prefect and MLflow UIs."""

from typing import Annotated

import typer

from dqnflow.api import serving
from dqnflow.cli.common import Home

app = typer.Typer()

Port = Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes any free port.")]


@app.command()
def up(
    prefect_port: Port = 4200,
    mlflow_port: Port = 5000,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Runs that train at once. Others wait.")] = 1,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs DQNFLOW_AUTH=USER:PASSWORD.")
    ] = "127.0.0.1",
    home: Home = None,
) -> None:
    """Serve the Prefect and MLflow UIs, and start what is scheduled there, until Ctrl-C."""
    serving.up(prefect_port=prefect_port, mlflow_port=mlflow_port, limit=limit, host=host, home=home)
