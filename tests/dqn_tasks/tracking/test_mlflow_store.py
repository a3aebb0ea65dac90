from unittest import mock

import pytest

from dqn_tasks.tracking import mlflow_store

SERVERS = [
    "azureml://example.invalid/mlflow/v1.0/workspaces/w",
    "databricks",
    "databricks://profile",
    "arn:aws:sagemaker:eu-west-1:000000000000:mlflow-tracking-server/s",
    "HTTPS://example.invalid",
]
OTHERS = ["sqlite:////data/mlflow.db", "postgresql+psycopg2://example.invalid/db", "file:///data/runs", "/data/runs"]


@pytest.mark.parametrize("uri", SERVERS + OTHERS)
def test_a_server_keeps_its_own_place_for_artifacts(workspace, monkeypatch, uri):
    client = mock.Mock(**{"get_experiment_by_name.return_value": None})
    monkeypatch.setattr(mlflow_store, "MlflowClient", lambda _: client)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    mlflow_store.MlflowStore(workspace).experiment_id("new")
    location = None if uri in SERVERS else (workspace.mlruns_path / "artifacts").as_uri()
    assert client.create_experiment.call_args.args[:2] == ("new", location)
