"""The function that serves the Prefect and MLflow UIs."""

from dqn_core.runs.workspace import Workspace
from dqnflow.api.arguments import PathLike, checked


@checked()
def up(
    *,
    prefect_port: int = 4200,
    mlflow_port: int = 5000,
    limit: int = 1,
    host: str = "127.0.0.1",
    home: PathLike | None = None,
) -> None:
    """Serve the Prefect and MLflow UIs, and start what is scheduled there, until Ctrl-C."""
    from dqnflow.serving.up import Up

    Up(workspace=Workspace(home), host=host, prefect_port=prefect_port, mlflow_port=mlflow_port, limit=limit).serve()
