"""Starting the flow runs that Prefect says are due, each in a process that cannot outlive `up`.

Prefect's `serve` leaves its processes running when it is killed, lets late firings pile up, and does not
notice flow runs that died while it was away.
"""

import logging
import os
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.responses import SetStateStatus
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Failed, Pending

from dqn_core.errors import InputError
from dqn_core.processes.child import Child
from dqn_core.runs.workspace import Workspace
from dqnflow.orchestration.flow_page import CANCELLED, WORKSPACE_LABEL, log_to_page, workspace_label
from dqnflow.orchestration.paging import read_all
from dqnflow.orchestration.titles import title
from dqnflow.serving import orphans
from dqnflow.serving.flow_process import UP_STOPPED
from dqnflow.serving.form_checks import check_form

logger = logging.getLogger(__name__)

_KILL_SECONDS = 20.0
_REPORT_SECONDS = 30.0
_MISSED = timedelta(minutes=1)


class Runner:
    def __init__(
        self, workspace: Workspace, client: SyncPrefectClient, deployments: dict[UUID, str], limit: int
    ) -> None:
        self._workspace = workspace
        self._client = client
        self._deployments = deployments
        self._limit = limit
        self._children: dict[UUID, Child] = {}
        self._deployment_of: dict[UUID, str] = {}
        self._checked: set[UUID | None] = set()
        """The states of the waiting flow runs whose forms have been checked. Retry makes a new state."""
        self._started = datetime.now(UTC)
        self._report_at = float("-inf")
        self._log_path = workspace.prefect_path / "runs.log"

    def poll(self) -> None:
        self._reap()
        active = orphans.active_flow_runs(self._client, self._workspace)
        for flow_run in active:
            child = self._children.get(flow_run.id)
            if child and not child.stop_reason and flow_run.state and flow_run.state.is_cancelling():
                child.ask_to_stop(CANCELLED, _KILL_SECONDS)
        for flow_run in orphans.find(self._workspace, active, self._children):
            orphans.settle(self._client, self._workspace, flow_run.id, "Its process ended without saying why.")
        due = self._take_due()
        for place, flow_run in enumerate(due):
            assert flow_run.deployment_id
            deployment = self._deployments[flow_run.deployment_id]
            if flow_run.id not in self._children and self._has_room(deployment):
                self._start(deployment, flow_run)
            elif flow_run.state_id not in self._checked and not (flow_run.auto_scheduled or flow_run.run_count):
                self._fail_if_mistaken(deployment, flow_run, [*active, *due[:place]])
        self._checked = {flow_run.state_id for flow_run in due}

    def close(self) -> None:
        if self._children:
            logger.info("Stopping %d run(s) at a checkpoint. Retry in Prefect carries one on.", len(self._children))
        for child in self._children.values():
            if not child.stop_reason:
                child.ask_to_stop(UP_STOPPED, _KILL_SECONDS)
        for child in self._children.values():
            child.close(_KILL_SECONDS)
        with suppress(httpx.HTTPError):  # the next `up` sees to them
            self._reap()

    def _has_room(self, deployment: str) -> bool:
        """Whether a flow run may start. Evaluations are counted apart, so that none waits for a day of training."""
        is_short = deployment == "evaluate"
        return sum((other == "evaluate") == is_short for other in self._deployment_of.values()) < self._limit

    def _fail_if_mistaken(self, deployment: str, flow_run: FlowRun, ahead: list[FlowRun]) -> None:
        """Fail a waiting flow run whose form has a mistake now, while its user is still looking."""
        try:
            check_form(self._workspace, deployment, flow_run, ahead)
        except InputError as error:
            with suppress(ObjectNotFound):
                log_to_page(self._client, flow_run.id, str(error), logging.ERROR)
                state: State[Any] = Failed(message=str(error))
                self._client.set_flow_run_state(flow_run.id, state)
                _log_end(deployment, title(deployment, flow_run), state)
        except Exception:  # one odd form must not end `up`, and its own process reports the same error
            logger.debug("Cannot check the form of flow run %s.", flow_run.id, exc_info=True)

    def _take_due(self) -> list[FlowRun]:
        """Return the flow runs to start, oldest first. Of a schedule's waiting firings, cancel all but the newest."""
        now, ids = datetime.now(UTC), list(self._deployments)
        scheduled: dict[str, object] = {"deployment_id": {"any_": ids}, "state": {"type": {"any_": ["SCHEDULED"]}}}
        if time.monotonic() > self._report_at:
            # This call keeps the deployments "Ready". It writes, and so would keep SQLite locked if made each second.
            self._client.get_scheduled_flow_runs_for_deployments(ids, now, limit=1)
            self._report_at = time.monotonic() + _REPORT_SECONDS
            self._read_and_name(scheduled)
        due = self._read_and_name(scheduled | {"next_scheduled_start_time": {"before_": now}})
        # One that is retried or resumed has another state name, and was asked for by a person.
        firings = [item for item in due if item.auto_scheduled and item.state_name in ("Scheduled", "Late")]
        newest = {(item.deployment_id, item.created_by and item.created_by.id): item.id for item in firings}
        for firing in firings:
            if (firing.next_scheduled_start_time or self._started) < self._started - _MISSED:
                message = "It came due while `dqnflow up` was not running."
            elif firing.id not in newest.values():
                message = "Other runs were still going when its schedule fired again."
            else:
                continue
            due.remove(firing)
            with suppress(ObjectNotFound):
                self._client.set_flow_run_state(firing.id, Cancelled(name="Skipped", message=message))
        return due

    def _read_and_name(self, query: dict[str, object]) -> list[FlowRun]:
        wanted, order = FlowRunFilter.model_validate(query), FlowRunSort.NEXT_SCHEDULED_START_TIME_ASC
        found = read_all(self._client.read_flow_runs, flow_run_filter=wanted, sort=order)
        for flow_run in found:
            assert flow_run.deployment_id
            name = title(self._deployments[flow_run.deployment_id], flow_run)
            if name != flow_run.name and not flow_run.run_count:
                with suppress(ObjectNotFound, httpx.HTTPStatusError):
                    self._client.set_flow_run_name(flow_run.id, name)
        return found

    def _start(self, deployment: str, flow_run: FlowRun) -> None:
        try:
            self._client.update_flow_run_labels(flow_run.id, {WORKSPACE_LABEL: workspace_label(self._workspace)})
            if self._client.set_flow_run_state(flow_run.id, Pending()).status != SetStateStatus.ACCEPT:
                return
        except ObjectNotFound:
            return
        home, command = self._workspace.home, ("dqnflow.serving.flow_process", deployment, str(flow_run.id))
        child = Child.start(*command, env=os.environ | {"DQNFLOW_HOME": str(home)}, log_path=self._log_path, cwd=home)
        self._children[flow_run.id], self._deployment_of[flow_run.id] = child, deployment
        logger.info("%s  %s started.", f"{datetime.now():%H:%M:%S}", deployment)

    def _reap(self) -> None:
        for flow_run_id, child in list(self._children.items()):
            if not child.has_ended():
                continue
            message = f"Its process ended with code {child.close()}. See {self._log_path}."
            if ended := orphans.settle(self._client, self._workspace, flow_run_id, message, child.stop_reason):
                _log_end(self._deployment_of[flow_run_id], *ended)
            del self._children[flow_run_id], self._deployment_of[flow_run_id]


def _log_end(deployment: str, name: str, state: State[Any]) -> None:
    logger.info("%s  %s '%s': %s. %s", f"{datetime.now():%H:%M:%S}", deployment, name, state.name, state.message or "")
