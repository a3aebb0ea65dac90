"""Reaching MLflow: the workspace's SQLite database, or whatever `MLFLOW_TRACKING_URI` names."""

import os
import sqlite3
from contextlib import closing

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.utils.uri import is_local_uri

from dqn_core.processes.stopping import BUDGET_SPENT
from dqn_core.runs.workspace import Workspace
from dqn_tasks.sqlite import migrating
from dqn_tasks.tracking.mlflow_schema import upgrade_if_older

_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # else the UI opens in its GenAI view
_ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
)
_STATUS = {"running": "RUNNING", "finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED", "crashed": "FAILED"}


def mlflow_status(state: str, reason: str | None) -> str:
    """MLflow's status for a run's state. It has no "paused", so a run that kept to its budget counts as finished."""
    return "FINISHED" if (state, reason) == ("stopped", BUDGET_SPENT) else _STATUS[state]


def _is_server(uri: str) -> bool:
    """Whether a tracking URI names neither a database nor a folder. Plugins add schemes, such as `azureml`."""
    engine = uri.partition(":")[0].partition("+")[0].lower()
    return engine not in DATABASE_ENGINES and not is_local_uri(uri)


class MlflowStore:
    def __init__(self, workspace: Workspace) -> None:
        self._database = workspace.mlruns_path / "mlflow.db"
        local = f"sqlite:///{self._database.as_posix()}"
        self.uri = os.environ.get("MLFLOW_TRACKING_URI") or local
        self.artifact_root = (workspace.mlruns_path / "artifacts").as_uri()
        if self.uri != local:
            self.client = MlflowClient(self.uri)
            return
        with migrating(self._database):
            upgrade_if_older(self._database)
            self.client = MlflowClient(self.uri)
            self.client.search_experiments(max_results=1)
            self._follow_move()

    def experiment_id(self, name: str) -> str:
        """The id of the experiment of that name, which is created or restored if need be."""
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            location = None if _is_server(self.uri) else self.artifact_root  # a server has its own place for them
            try:
                return self.client.create_experiment(name, location, _EXPERIMENT_TAGS)
            except MlflowException:
                if (experiment := self.client.get_experiment_by_name(name)) is None:  # else we lost a race
                    raise
        if experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def _follow_move(self) -> None:
        """Point the stored artifact paths at this workspace, for which MLflow has no API.

        They are absolute, so a moved workspace would show no artifacts, and a copied one would write into the original.
        """
        with closing(sqlite3.connect(self._database, timeout=10)) as database, database:
            stale = database.execute(
                "SELECT DISTINCT artifact_location FROM experiments "
                "WHERE artifact_location LIKE 'file:%/mlruns/artifacts' AND artifact_location != ?",
                (self.artifact_root,),
            )
            for (old,) in stale.fetchall():
                for table, column in _ARTIFACT_COLUMNS:
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                        {"old": old, "new": self.artifact_root},
                    )
