"""A run's page in Prefect: its progress, scores and links, and the Cancel and Pause buttons on it."""

import contextvars
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import State
from prefect.exceptions import Pause
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Completed, Failed

from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.training.stopping import BUDGET_SPENT
from dqnflow.display import describe
from dqnflow.serving.addresses import Addresses

if TYPE_CHECKING:
    from dqn_core.pipeline.session import Session
    from dqn_core.training.monitor import Progress

logger = logging.getLogger(__name__)

RUN_LABEL = "dqnflow.run"
WORKSPACE_LABEL = "dqnflow.workspace"
CANCELLED = "it was cancelled in Prefect"
PAUSED = "it was paused in Prefect"

_POLL_SECONDS = 2.0
_UPDATE_SECONDS = (6.0, 60.0)


def workspace_label(workspace: Workspace) -> str:
    return f"{socket.gethostname()}:{workspace.home}"


def label_flow_run(workspace: Workspace, name: str) -> None:
    """Tie the current flow run to a run. Retry finds the run by it, and `up` the flow runs that have died."""
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(flow_run.id, {RUN_LABEL: name, WORKSPACE_LABEL: workspace_label(workspace)})


def final_state(run: Run, state: str, reason: str | None) -> State[Any]:
    """How a flow run ends if its run ends so. Keeping to a time budget is what was asked for."""
    checkpoint = run.checkpoints.latest()
    message = f"{state.capitalize()} at step {checkpoint.step if checkpoint else 0:,}: {(reason or '').rstrip('.')}."
    if state == "finished" or reason == BUDGET_SPENT:
        return Completed(message=message)
    return Cancelled(message=message) if state == "stopped" else Failed(message=message)


def end_flow(run: Run, state: str, reason: str | None) -> State[Any]:
    """What a flow returns. A paused one keeps its state, so that Resume can start it again."""
    if reason == PAUSED:
        raise Pause(reason)
    return final_state(run, state, reason)


def _without_password(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")


def mlflow_run_url(workspace: Workspace, run: Run) -> str | None:
    links, uri = run.tracking(), os.environ.get("MLFLOW_TRACKING_URI", "")
    if "mlflow_run_id" not in links:
        return None
    root = _without_password(uri) if uri.startswith("http") else Addresses.last(workspace).mlflow
    page = f"experiments/{links['mlflow_experiment_id']}/runs/{links['mlflow_run_id']}"
    return f"{root}/#/{page}?workflowType=machine_learning"  # else MLflow opens with its menu for language models


class FlowPage:
    """Use it inside a flow. All talk with the server is on a thread of its own, so training never waits."""

    def __init__(self, workspace: Workspace, session: "Session") -> None:
        self._workspace = workspace
        self._session = session
        self._id = UUID(flow_run.id)
        self._progress: Progress | None = None
        self._artifacts: dict[str | None, UUID] | None = None
        self._shown: dict[str, object] = {}
        self._closing = threading.Event()
        self._context = contextvars.copy_context()

    def __enter__(self) -> Self:
        root = _without_password(get_current_settings().ui_url or "")
        self._session.run.update_tracking(
            prefect_flow_run_id=str(self._id), prefect_flow_run_url=f"{root}/runs/flow-run/{self._id}"
        )
        self._session.on_progress.append(self._note)
        self._thread = self._start(self._work)
        return self

    def __exit__(self, *_: object) -> None:
        self._session.on_progress.remove(self._note)
        self._closing.set()
        self._wait_for(self._thread)

    def link_late(self) -> None:
        """Call it once the tracker is done: a short run is over before MLflow has given it an id."""

        def link() -> None:
            with suppress(Exception), get_client(sync_client=True) as client:
                self._link(client)

        if self._artifacts is not None and "mlflow" not in self._shown and not self._thread.is_alive():
            self._wait_for(self._start(link))

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=self._context.copy().run, args=(work,), name="dqnflow-page", daemon=True)
        thread.start()
        return thread

    def _wait_for(self, thread: threading.Thread) -> None:
        left = self._session.control.seconds_left()
        thread.join(15 if left is None else left / 4)

    def _note(self, progress: "Progress") -> None:
        self._progress = progress

    def _work(self) -> None:
        with suppress(Exception), get_client(sync_client=True) as client:
            began = due = time.monotonic()
            while True:
                is_last = self._closing.is_set()
                try:
                    if not is_last:
                        self._obey_buttons(client)
                    if is_last or time.monotonic() >= due:
                        self._update(client, is_last)
                        # Each update is an event on the server, so a long run makes them ever more rarely.
                        now, (least, most) = time.monotonic(), _UPDATE_SECONDS
                        due = now + min(max((now - began) / 20, least), most)
                except Exception:  # the server may be restarting, and the next round makes up for this one
                    logger.debug("Cannot update the flow run's page.", exc_info=True)
                if is_last:
                    return
                self._closing.wait(_POLL_SECONDS)

    def _obey_buttons(self, client: SyncPrefectClient) -> None:
        state = client.read_flow_run(self._id).state
        if state and not self._closing.is_set():
            if state.is_cancelling() or state.is_cancelled():
                self._session.control.request(CANCELLED)
            elif state.is_paused():
                self._session.control.request(PAUSED)

    def _update(self, client: SyncPrefectClient, is_last: bool) -> None:
        session = self._session
        if self._artifacts is None:
            label_flow_run(self._workspace, session.run.name)
            # A retry keeps the flow run, and goes on with its artifacts.
            mine = ArtifactFilter.model_validate({"flow_run_id": {"any_": [self._id]}})
            found = client.read_artifacts(artifact_filter=mine)
            self._artifacts = {item.key: item.id for item in found if (item.metadata_ or {}).get("by") == "dqnflow"}
        progress, total = None if is_last else self._progress, session.most_steps
        summary = session.last_checkpoint.manifest["summary"]
        step = max(summary["step"], progress.step if progress else 0)
        if total:
            figures = describe(progress) if progress else f"{min(step, total):,} of {total:,} steps"
            self._show(client, "progress", min(100.0, round(100 * step / total, 1)), figures)
        self._show(client, "scores", *self._scores(summary))
        self._link(client)

    def _link(self, client: SyncPrefectClient) -> None:
        if "mlflow" not in self._shown and (url := mlflow_run_url(self._workspace, self._session.run)):
            link = f"[Open this run in MLflow]({url})"
            self._show(client, "mlflow", link, link)

    def _show(self, client: SyncPrefectClient, key: str, data: object, description: str) -> None:
        assert self._artifacts is not None
        if self._shown.get(key) == (data, description):
            return
        if key in self._artifacts:
            client.update_artifact(self._artifacts[key], ArtifactUpdate(data=data, description=description))
        else:
            artifact = ArtifactCreate(
                key=key,
                type="progress" if key == "progress" else "markdown",
                data=data,
                description=description,
                metadata_={"by": "dqnflow"},
                flow_run_id=self._id,
            )
            self._artifacts[key] = client.create_artifact(artifact).id
        self._shown[key] = (data, description)

    def _scores(self, summary: dict[str, Any]) -> tuple[str, str]:
        """The artifact, and the text of its card."""

        def score(value: float | None) -> str:
            return "none yet" if value is None else f"{value:,.2f}"

        best = summary["best"]
        rows = {
            "Last checkpoint": f"step {summary['step']:,}",
            "Episodes": f"{summary['episodes']:,}",
            "Average training return": score(summary["average_return"]),
            "Last evaluation": score(summary["eval_return"]),
            "Best evaluation": f"{score(best['return_mean'])} at step {int(best['step']):,}" if best else score(None),
        }
        table = "".join(f"| {name} | {value} |\n" for name, value in rows.items())
        card = f"Last {rows['Last evaluation']}, best {score(best['return_mean'])}" if best else "No evaluation yet"
        return f"| Run | `{self._session.run.name}` |\n|---|---|\n{table}", card
