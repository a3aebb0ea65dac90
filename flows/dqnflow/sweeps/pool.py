"""A sweep's runs as flow runs of a Prefect work pool. Prefect picks the worker, and the mirror carries the run."""

import logging
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Self

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import State, WorkerStatus
from prefect.client.schemas.sorting import FlowRunSort
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Cancelling, Crashed

from dqn_core.errors import CorruptError, InputError, RunError, suggest
from dqn_core.mirror.commits import Commit, Mirror
from dqn_core.mirror.lease import Term, latest_term
from dqn_core.mirror.snapshot import Snapshot
from dqn_core.mirror.store import Store
from dqn_core.mirror.writer import Writer
from dqn_core.processes.stopping import BUDGET_SPENT
from dqn_core.runs.documents import Json, read_document, write_document
from dqn_core.runs.run import UNSTARTED_REASON, new_record
from dqn_core.sweeps.sweep import PRUNED, Sweep
from dqnflow.orchestration.flow_page import GATE_FAILED, REQUIREMENTS_FAILED
from dqnflow.orchestration.paging import read_all
from dqnflow.sweeps.members import Member

logger = logging.getLogger(__name__)

FLOW_NAME = "dqnflow-pooled-run"
_ENTRYPOINT = "dqnflow.sweeps.flows.pooled_run"
_MAX_CRASHES = 3  # in a row, with no new step in the mirror
_START_SECONDS = 600.0  # for a worker to get from taking a flow run to holding its lease


def require_shared_mlflow(where: str) -> None:
    if os.environ.get("MLFLOW_TRACKING_URI", "").partition(":")[0] in ("", "sqlite", "file"):
        raise InputError(f"A sweep on a work pool needs a shared MLflow server. Set MLFLOW_TRACKING_URI {where}.")


def planned_stop(flow_run: uuid.UUID) -> str | None:
    """The reason, if pruning or a budget cancelled the flow run. A worker only receives a signal."""
    with suppress(httpx.HTTPError, RuntimeError), get_client(sync_client=True) as client:
        messages = {state.message for state in client.read_flow_run_states(flow_run)}
        return next((reason for reason in (PRUNED, BUDGET_SPENT) if _sentence(reason) in messages), None)
    return None


def _sentence(reason: str) -> str:
    return f"{reason.capitalize()}."


@dataclass
class _PooledRun:
    """A run that has been handed to the pool, and what has been seen of it since."""

    member: Member
    mirror: Mirror
    links: dict[str, str]
    flow_run: uuid.UUID | None = None
    """The flow run's id, or None until Prefect has accepted the run."""
    old_epoch: str = ""
    """The highest lease from before this flow run."""
    crashes: int = 0
    step: int = 0
    stop_reason: str | None = None
    cancelled: bool = False
    seen: Term | None = None
    seen_at: float = field(default_factory=time.monotonic)


class PoolExecutor:
    poll_seconds = 1.0
    _client: SyncPrefectClient

    def __init__(self, sweep: Sweep, members: list[Member], pool: str, jobs: int | None) -> None:
        self._sweep = sweep
        self._pool = pool
        self.jobs = jobs or len(members)
        self._runs: dict[str, _PooledRun] = {}
        self._states: dict[uuid.UUID, State[object] | None] = {}
        self._failing = False
        self._stack = ExitStack()
        self._url = get_current_settings().api.url
        if not self._url:
            raise InputError("A sweep on a work pool needs the pool's server. Set PREFECT_API_URL.")
        require_shared_mlflow("here and on every worker")
        self._stores = {url: Store(url) for url in {str(member.spec.storage.mirror) for member in members}}
        try:
            with self._prefect(), get_client(sync_client=True) as client:
                pools = [found.name for found in client.read_work_pools()]
                workers = client.read_workers_for_work_pool(pool) if pool in pools else []
            for store in self._stores.values():
                store.require_answer(f"{members[0].name}/leases")
        except RunError as error:
            raise InputError(str(error)) from None
        if pool not in pools:
            hint = suggest(pool, pools) or f" Create it with `prefect work-pool create {pool} --type process`."
            raise InputError(f"There is no work pool '{pool}' at {self._url}.{hint}")
        if members and not any(worker.status == WorkerStatus.ONLINE for worker in workers):
            logger.warning("No worker is online. The runs wait for `prefect worker start --pool %s`.", pool)
        for member in members:
            if member.status and not ((commit := self._mirror(member).latest()) and commit.step >= member.status.step):
                raise InputError(
                    f"Run '{member.name}' is further on here than in the mirror. Send it there first: `dqnflow resume "
                    f"{member.name} --set storage.mirror={member.spec.storage.mirror} --budget-seconds 1`."
                )

    def __enter__(self) -> Self:
        with self._prefect(), ExitStack() as stack:
            self._client = stack.enter_context(get_client(sync_client=True))
            self._deployment = self._client.create_deployment(
                self._client.create_flow_from_name(FLOW_NAME),
                self._pool,
                work_pool_name=self._pool,
                entrypoint=_ENTRYPOINT,
                description="One run of a sweep. `dqnflow sweep --pool` creates the flow runs.",
                enforce_parameter_schema=False,
            )
            self._stack = stack.pop_all()
        path = self._sweep.flow_runs_path
        self._sent: Json = read_document(path)["runs"] if path.exists() else {}
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def has_cores_for(self, member: Member) -> bool:
        return True  # the workers' own limits see to that

    def start(self, member: Member, links: dict[str, str]) -> None:
        run = _PooledRun(member, self._mirror(member), links)
        if member.status is None:
            _announce(member, run.mirror)
        elif (sent := self._sent.get(member.name)) and sent["pool"] == self._pool:
            # The sweep's last process may have been killed, and left this one going.
            with self._prefect():
                state = self._state(earlier := uuid.UUID(sent["id"]))
            if not (state.is_final() or state.is_cancelling()):
                run.flow_run, run.old_epoch = earlier, sent["old_epoch"]
        self._runs[member.name] = run

    def collect(self) -> dict[str, str | None]:
        ended: dict[str, str | None] = {}
        failing = False
        self._states.clear()
        for name, run in list(self._runs.items()):
            try:
                with self._prefect():
                    is_over, failure = self._follow(run)
            except CorruptError as error:
                is_over, failure = True, str(error)
            except RunError as error:
                if not (self._failing or failing):
                    logger.warning("%s The sweep keeps trying.", error)
                failing, run.seen_at = True, time.monotonic()  # a missing heartbeat is ignored during an outage
                continue
            if is_over:
                ended[name] = failure
                del self._runs[name]
        self._failing = failing
        return ended

    def cancel(self, name: str, reason: str) -> None:
        if run := self._runs.get(name):
            run.stop_reason = run.stop_reason or reason
        elif sent := self._sent.get(name):  # a killed process of the sweep may have left it going
            with suppress(RunError), self._prefect():
                if not (state := self._state(earlier := uuid.UUID(sent["id"]))).is_final():
                    self._cancel(earlier, state, reason)

    def _cancel(self, flow_run: uuid.UUID, state: State[object], reason: str) -> None:
        cancel = Cancelled if state.is_scheduled() else Cancelling
        self._client.set_flow_run_state(flow_run, cancel(message=_sentence(reason)))

    def _follow(self, run: _PooledRun) -> tuple[bool, str | None]:
        """Submit, resubmit or cancel a run as its state requires. Return whether it has ended, and why if it failed."""
        name = run.member.name
        if run.flow_run is None:
            if not run.stop_reason:
                self._submit(run)
            return bool(run.stop_reason), None
        state = self._state(run.flow_run)
        if state.is_scheduled():
            run.seen_at = time.monotonic()
        elif not state.is_final():
            if (term := latest_term(run.mirror)) != run.seen:
                run.seen, run.seen_at = term, time.monotonic()
            if self._has_gone_silent(run):
                state = Crashed(message="Its worker stopped renewing the run's lease.")
                self._client.set_flow_run_state(run.flow_run, state, force=True)
        if state.is_crashed() and not run.stop_reason:
            step = commit.step if (commit := run.mirror.latest()) else 0
            run.crashes, run.step = 1 if step > run.step else run.crashes + 1, step
            if run.crashes >= _MAX_CRASHES:
                return True, f"It crashed {run.crashes} times at step {step:,}. {state.message}"
            logger.warning("%s has lost its worker, and goes back to the pool at step %s.", name, f"{step:,}")
            run.flow_run = None
        elif state.is_final():
            logger.info("%s: %s", name, state.message or state.name)
            has_failed = state.is_failed() and state.name not in (REQUIREMENTS_FAILED, GATE_FAILED)  # those finished
            return True, state.message or "Its flow run failed." if has_failed else None
        elif run.stop_reason and not run.cancelled:
            self._cancel(run.flow_run, state, run.stop_reason)
            run.cancelled = True
        return False, None

    def _has_gone_silent(self, run: _PooledRun) -> bool:
        """Whether a run's lease has lapsed, by our own clock. To Prefect, a dead machine's flow run never ends."""
        term = run.seen
        is_holding = term and term.epoch > run.old_epoch and term.expires
        return time.monotonic() - run.seen_at > (term.seconds if term and is_holding else _START_SECONDS)

    def _submit(self, run: _PooledRun) -> None:
        member = run.member
        run.old_epoch = term.epoch if (term := latest_term(run.mirror)) else ""
        parameters = {"name": member.name, "mirror": run.mirror.store.url, "overrides": member.changes}
        run.flow_run = self._client.create_flow_run_from_deployment(
            self._deployment, parameters={**parameters, "links": run.links}, name=member.name, tags=[self._sweep.name]
        ).id
        run.seen_at = time.monotonic()
        self._sent[member.name] = {"id": str(run.flow_run), "pool": self._pool, "old_epoch": run.old_epoch}
        write_document(self._sweep.flow_runs_path, {"runs": self._sent})

    def _state(self, flow_run: uuid.UUID) -> State[object]:
        """A flow run's state. One call reads them all, since Prefect Cloud allows only 250 calls a minute."""
        if flow_run not in self._states:
            ids = list({flow_run, *(run.flow_run for run in self._runs.values() if run.flow_run)})
            wanted = FlowRunFilter.model_validate({"id": {"any_": ids}})
            found = read_all(self._client.read_flow_runs, flow_run_filter=wanted, sort=FlowRunSort.ID_DESC)
            self._states = dict.fromkeys(ids) | {item.id: item.state for item in found}
        return self._states[flow_run] or Cancelled(message="Its flow run was deleted.")

    def _mirror(self, member: Member) -> Mirror:
        return Mirror(self._stores[str(member.spec.storage.mirror)], member.name)

    @contextmanager
    def _prefect(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, RuntimeError) as error:
            raise RunError(f"Cannot reach Prefect at {self._url}: {str(error).rstrip('.')}.") from error


def _announce(member: Member, mirror: Mirror) -> None:
    """Create the run in the mirror. Every worker then only resumes, and all of them agree on which run it is."""
    record = new_record(member.spec.to_json(), member.plan.spaces.to_json())
    commit = Commit(run=record, state="stopped", reason=UNSTARTED_REASON)
    writer = Writer(
        mirror, commit.run["uid"], f"{socket.gethostname()} {os.getpid()}", member.spec.storage.lease_seconds
    )
    writer.claim(lambda: None)
    writer.publish(Snapshot(commit, {}))
    writer.lease.release()
