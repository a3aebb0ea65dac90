"""A flow run's page in Prefect: its labels, its artifacts, and the Cancel, Pause and Delete buttons on it."""

import contextvars
import logging
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate, LogCreate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound, Pause
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, Failed

from dqn_core.processes.stopping import BUDGET_SPENT
from dqn_core.runs.outcome import RunOutcome
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.text.safe_text import printable, without_passwords
from dqnflow.serving.addresses import Addresses, mlflow_page

logger = logging.getLogger(__name__)

RUN_LABEL = "dqnflow.run"
WORKSPACE_LABEL = "dqnflow.workspace"
CANCELLED = "it was cancelled in Prefect"
PAUSED = "it was paused in Prefect"
DELETED = "its flow run was deleted in Prefect"
REQUIREMENTS_FAILED, GATE_FAILED = "Requirements failed", "Gate failed"
"""The names of the final states of a run that has finished, and has not passed."""

_POLL_SECONDS = 2.0
_UPDATE_SECONDS = (6.0, 60.0)


def workspace_label(workspace: Workspace) -> str:
    return f"{socket.gethostname()}:{workspace.home}"


def this_flow_run() -> FlowRun:
    """The current flow run, as it was when its flow started."""
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    return context.flow_run


def label_flow_run(workspace: Workspace, name: str) -> None:
    """Tie the current flow run to a run. Retry finds the run by it, and `up` the flow runs that have died."""
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(flow_run.id, {RUN_LABEL: name, WORKSPACE_LABEL: workspace_label(workspace)})


def final_state(run: Run, state: str, reason: str | None) -> State[Any]:
    """How a flow run ends if its run ends so. Keeping to a time budget is what was asked for.

    A run that may not ship, for a missed requirement or a false `when`, is red, under a name that says which.
    """
    checkpoint = run.checkpoints.latest()
    message = f"{state.capitalize()} at step {checkpoint.step if checkpoint else 0:,}: {(reason or '').rstrip('.')}."
    outcome = RunOutcome.of(run, state)
    message = " ".join([message, *map(printable, outcome.sentences())])
    if outcome.requirements_passed is False:
        return Failed(name=REQUIREMENTS_FAILED, message=message)
    if outcome.gate_passed is False:
        return Failed(name=GATE_FAILED, message=message)
    if state == "finished" or reason == BUDGET_SPENT:
        return Completed(message=message)
    return Cancelled(message=message) if state == "stopped" else Failed(message=message)


def end_flow(run: Run, state: str, reason: str | None) -> State[Any]:
    """What a flow returns. A paused one keeps its state, so that Resume can start it again."""
    if reason in (PAUSED, DELETED):
        raise Pause(reason)
    return final_state(run, state, reason)


def mlflow_run_url(workspace: Workspace, links: Mapping[str, str]) -> str | None:
    """The address of a run's page in MLflow, from `links`, the run's tracking record."""
    if "mlflow_experiment_id" not in links:
        return None
    page = f"experiments/{links['mlflow_experiment_id']}/runs/{links['mlflow_run_id']}"
    return mlflow_page(mlflow_root(workspace), page)


def mlflow_root(workspace: Workspace) -> str:
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    return without_passwords(uri if uri.startswith("http") else Addresses.last(workspace).mlflow)


def log_to_page(client: SyncPrefectClient, flow_run_id: UUID, message: str, level: int = logging.INFO) -> None:
    """Add a line to a flow run's log, and not to the terminal's. The flow need not be running."""
    text, now = without_passwords(message), datetime.now(UTC)
    client.create_logs([LogCreate(name="dqnflow", level=level, message=text, timestamp=now, flow_run_id=flow_run_id)])


class FlowPage(ABC):
    """The page of the current flow run. It talks to the server on a thread of its own, so the flow never waits."""

    def __init__(self, stop: Callable[[str], None], seconds_left: Callable[[], float | None] = lambda: None) -> None:
        self.id, self._flow_id = this_flow_run().id, this_flow_run().flow_id
        self._stop, self._seconds_left = stop, seconds_left
        self._artifacts: dict[str | None, UUID] | None = None
        self._shown: dict[str, object] = {}
        self._closing = threading.Event()
        self._context = contextvars.copy_context()

    @abstractmethod
    def update(self, client: SyncPrefectClient, is_last: bool) -> None:
        """Call `show` for each artifact."""

    def __enter__(self) -> Self:
        self._thread = self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._wait()

    def update_again(self) -> None:
        """Update the page once more after its end, unless the server has not answered so far."""
        if self._shown and not self._thread.is_alive():
            self._thread = self._start()
            self._wait()

    def show(self, client: SyncPrefectClient, key: str, data: object, description: str) -> None:
        """Create or update an artifact. Its card cuts `description` off at about 30 characters to a paragraph."""
        if self._shown.get(key) == (data, description):
            return
        if key in (artifacts := self._own_artifacts(client)):
            client.update_artifact(artifacts[key], ArtifactUpdate(data=data, description=description))
        else:
            artifact = ArtifactCreate(
                key=key,
                type="progress" if key == "progress" else "markdown",
                data=data,
                description=description,
                metadata_={"by": "dqnflow"},
                flow_run_id=self.id,
            )
            artifacts[key] = client.create_artifact(artifact).id
        self._shown[key] = (data, description)

    def remove(self, client: SyncPrefectClient, key: str) -> None:
        if key in (artifacts := self._own_artifacts(client)):
            client.delete_artifact(artifacts[key])
            del artifacts[key]
        self._shown.pop(key, None)

    def _own_artifacts(self, client: SyncPrefectClient) -> dict[str | None, UUID]:
        if self._artifacts is None:  # a retry keeps the flow run, and goes on with its artifacts
            mine = ArtifactFilter.model_validate({"flow_run_id": {"any_": [self.id]}, "key": {"exists_": True}})
            found = client.read_artifacts(artifact_filter=mine)
            self._artifacts = {item.key: item.id for item in found if (item.metadata_ or {}).get("by") == "dqnflow"}
        return self._artifacts

    def _start(self) -> threading.Thread:
        thread = threading.Thread(target=self._context.copy().run, args=(self._work,), name="dqnflow-page", daemon=True)
        thread.start()
        return thread

    def _wait(self) -> None:
        left = self._seconds_left()
        self._thread.join(15 if left is None else left / 4)

    def _work(self) -> None:
        with suppress(Exception), get_client(sync_client=True) as client:
            began = due = time.monotonic()
            while True:
                is_last = self._closing.is_set()
                try:
                    if not is_last:
                        self._obey_buttons(client)
                    if is_last or time.monotonic() >= due:
                        self.update(client, is_last)
                        # Each update is an event on the server, so a long run makes them ever more rarely.
                        now, (shortest, longest) = time.monotonic(), _UPDATE_SECONDS
                        due = now + min(max((now - began) / 20, shortest), longest)
                except Exception:  # the server may be restarting, and the next round makes up for this one
                    logger.debug("Cannot update the flow run's page.", exc_info=True)
                if is_last:
                    return
                self._closing.wait(_POLL_SECONDS)

    def _obey_buttons(self, client: SyncPrefectClient) -> None:
        try:
            state = client.read_flow_run(self.id).state
        except ObjectNotFound:
            client.read_flow(self._flow_id)  # it raises too if another workspace's server has taken the port
            return self._stop(DELETED)
        if state and not self._closing.is_set():
            if state.is_cancelling() or state.is_cancelled():
                self._stop(CANCELLED)
            elif state.is_paused():
                self._stop(PAUSED)
