"""Opening MLflow's bare address on the runs. Left to itself, it shows a page about language models."""

from pathlib import Path
from typing import TYPE_CHECKING

from starlette.concurrency import run_in_threadpool
from starlette.responses import HTMLResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from dqn_core.spec.storage import TrackingSpec
from dqnflow.serving.addresses import mlflow_page

if TYPE_CHECKING:
    from dqn_tasks.tracking.mlflow_store import MlflowStore

# Until the user chooses otherwise: the menu for training on every page, and no assistant over a quarter of it.
_PREFERENCES = """
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
"""


class OpenOnRuns:
    """ASGI middleware that leads MLflow's first page to the experiment of the newest run.

    A script does it, since MLflow's pages differ only after the `#`, which a server never sees.
    """

    def __init__(self, app: ASGIApp, store: "MlflowStore", index: Path) -> None:
        self._app, self._store, self._index = app, store, index

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_first_page = scope["type"] == "http" and (scope["method"], scope["path"]) == ("GET", "/")
        app = await run_in_threadpool(self._first_page) if is_first_page else self._app
        await app(scope, receive, send)

    def _first_page(self) -> HTMLResponse:
        client = self._store.client
        newest = client.search_runs([each.experiment_id for each in client.search_experiments()], max_results=1)
        experiment = newest[0].info.experiment_id if newest else self._store.experiment_id(TrackingSpec().experiment)
        runs = mlflow_page("", f"experiments/{int(experiment)}/runs").lstrip("/")
        script = f"<script>location.hash || history.replaceState(null, '', '{runs}');{_PREFERENCES}</script>"
        page = self._index.read_text(encoding="utf-8").replace("<head>", f"<head>{script}", 1)
        return HTMLResponse(page, headers={"Cache-Control": "no-store"})
