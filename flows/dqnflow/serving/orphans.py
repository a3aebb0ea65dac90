"""Flow runs whose process is gone. Left to itself, Prefect shows them as running for ever."""

from collections.abc import Container
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed

from dqn_core.errors import DqnflowError
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_tasks.tracking.tracker import Tracker
from dqnflow.orchestration.flow_page import CANCELLED, RUN_LABEL, WORKSPACE_LABEL, final_state, workspace_label
from dqnflow.orchestration.paging import read_all

_ACTIVE = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]
_IS_ACTIVE = {"state": {"type": {"any_": _ACTIVE}}}


def active_flow_runs(client: SyncPrefectClient, workspace: Workspace) -> list[FlowRun]:
    """This workspace's unfinished flow runs. On a shared server, nothing is known here about the others."""
    active = FlowRunFilter.model_validate(_IS_ACTIVE)
    found = read_all(client.read_flow_runs, flow_run_filter=active, sort=FlowRunSort.ID_DESC)
    return [item for item in found if item.labels.get(WORKSPACE_LABEL) == workspace_label(workspace)]


def find(workspace: Workspace, active: list[FlowRun], children: Container[UUID]) -> list[FlowRun]:
    """The active flow runs that are neither a child of the runner nor the newest of a run that is locked."""
    since = {item.id: item.state.timestamp for item in active if item.state and item.id not in children}
    others = sorted((item for item in active if item.id in since), key=lambda item: since[item.id])
    newest = {item.labels.get(RUN_LABEL): item.id for item in others}
    return [
        item for item in others if not (item.id in newest.values() and (run := _run(workspace, item)) and run.is_held())
    ]


def settle(
    client: SyncPrefectClient, workspace: Workspace, flow_run_id: UUID, cause: str, stop_reason: str | None = None
) -> tuple[str, State[Any]] | None:
    """Give a flow run that has no process its final state, if it lacks one. Return its name and state."""
    try:
        flow_run = client.read_flow_run(flow_run_id)
        state = flow_run.state
        assert state
        # Before training starts, Prefect takes the signal that stops a flow for a crash.
        if state.type in _ACTIVE or (stop_reason and state.is_crashed()):
            state = _outcome(workspace, flow_run, cause, stop_reason or (CANCELLED if state.is_cancelling() else None))
            tasks = TaskRunFilter.model_validate({"flow_run_id": {"any_": [flow_run_id]}, **_IS_ACTIVE})
            for task_run in read_all(client.read_task_runs, task_run_filter=tasks):
                client.set_task_run_state(task_run.id, State(type=state.type, message=state.message), force=True)
            client.set_flow_run_state(flow_run_id, state, force=True)
            if state.is_crashed() and (run := _run(workspace, flow_run)):
                _tell_mlflow(workspace, run)
    except ObjectNotFound:
        return None
    return flow_run.name, state


def _tell_mlflow(workspace: Workspace, run: Run) -> None:
    """Have a new tracker report the crash, unless the run is mirrored and so may be going on elsewhere by now."""
    with suppress(DqnflowError):
        if "mlflow_run_id" in run.tracking() and not run.record()["spec"]["storage"]["mirror"]:
            Tracker(workspace, run).hang_up()


def _run(workspace: Workspace, flow_run: FlowRun) -> Run | None:
    name = flow_run.labels.get(RUN_LABEL)
    return workspace.run(name) if isinstance(name, str) and name in workspace.names() else None


def _outcome(workspace: Workspace, flow_run: FlowRun, cause: str, stop_reason: str | None) -> State[Any]:
    run = _run(workspace, flow_run)
    if run and run.tracking().get("prefect_flow_run_id") == str(flow_run.id):
        state, reason = run.recorded_state()
        # It ended in good order while the server was away, unless that was in an earlier attempt.
        if state != "running" and flow_run.state and not flow_run.state.is_pending():
            return final_state(run, state, reason)
    if stop_reason:
        return Cancelled(message=f"Stopped: {stop_reason}.")
    return Crashed(message=cause + (f" `dqnflow resume {run.name}` goes on from its last checkpoint." if run else ""))
