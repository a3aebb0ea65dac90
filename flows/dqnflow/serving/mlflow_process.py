"""MLflow's UI and API in one process. `mlflow server` would start sixteen, with 3.5 GB between them."""

import os
from contextlib import nullcontext
from pathlib import Path

from dqn_core.processes.child import Parent
from dqn_core.runs.workspace import Workspace
from dqnflow.serving.server import Serving


def main(parent: Parent, home: str, host: str, port: str) -> None:
    password = os.environ.get("DQNFLOW_AUTH") or None
    serving = Serving(parent, host, int(port), has_password=bool(password))
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    os.environ["MLFLOW_ENABLE_AI_GATEWAY"] = "false"
    # MLflow's own check trusts every page on localhost, and none on its public address. `AccessControl` replaces it.
    os.environ["MLFLOW_SERVER_DISABLE_SECURITY_MIDDLEWARE"] = "true"
    from dqn_tasks.tracking.mlflow_store import MlflowStore
    from dqnflow.serving.access import AccessControl
    from dqnflow.serving.landing import OpenOnRuns

    store = MlflowStore(Workspace(home))
    # What `mlflow server` hands to its workers.
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = os.environ["_MLFLOW_SERVER_REGISTRY_STORE"] = store.uri
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = store.artifact_root
    from mlflow.server import app as flask_app
    from mlflow.server.fastapi_app import app

    pages = OpenOnRuns(app, store, Path(str(flask_app.static_folder), "index.html"))
    serving.run(AccessControl(pages, any_host=bool(password), password=password), nullcontext())
