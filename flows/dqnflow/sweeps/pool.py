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
from dqnflow.orchestration.paging import read_all
from dqnflow.sweeps.members import Member

logger = logging.getLogger(__name__)

FLOW_NAME = "dqnflow-pooled-run"
_ENTRYPOINT = "dqnflow.sweeps.flows.pooled_run"
_MOST_CRASHES = 3  # in a row, with no new step in the mirror
_START_SECONDS = 600.0  # for a worker to get from taking a flow run to holding its lease


def require_shared_mlflow(where: str) -> None:
    if os.environ.get("MLFLOW_TRACKING_URI", "").partition(":")[0] in ("", "sqlite", "file"):
        raise InputError(f"A sweep on a work pool needs a shared MLflow server. Set MLFLOW_TRACKING_URI {where}.")


def planned_stop(flow_run: uuid.UUID) -> str | None:
    """Why its sweep cancelled it, if that was no mishap. A worker has to ask, since it only receives a signal."""
    with suppress(httpx.HTTPError, RuntimeError), get_client(sync_client=True) as client:
        messages = {state.message for state in client.read_flow_run_states(flow_run)}
        return next((reason for reason in (PRUNED, BUDGET_SPENT) if _sentence(reason) in messages), None)
    return None


def _sentence(reason: str) -> str:
    return f"{reason.capitalize()}."


@dataclass
class _Job:
    member: Member
    mirror: Mirror
    links: dict[str, str]
    flow_run: uuid.UUID | None = None
    """None until Prefect has taken it."""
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
        self._jobs: dict[str, _Job] = {}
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
            if member.status and (commit := self._mirror(member).latest()) and commit.step >= member.status.step:
                continue
            if member.status:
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
        job = _Job(member, self._mirror(member), links)
        if member.status is None:
            _announce(member, job.mirror)
        elif (sent := self._sent.get(member.name)) and sent["pool"] == self._pool:
            # The sweep's last process may have been killed, and left this one going.
            with self._prefect():
                state = self._state(earlier := uuid.UUID(sent["id"]))
            if not (state.is_final() or state.is_cancelling()):
                job.flow_run, job.old_epoch = earlier, sent["old_epoch"]
        self._jobs[member.name] = job

    def collect(self) -> dict[str, str | None]:
        ended: dict[str, str | None] = {}
        failing = False
        self._states.clear()
        for name, job in list(self._jobs.items()):
            try:
                with self._prefect():
                    is_over, failure = self._follow(job)
            except CorruptError as error:
                is_over, failure = True, str(error)
            except RunError as error:
                if not (self._failing or failing):
                    logger.warning("%s The sweep keeps trying.", error)
                failing, job.seen_at = True, time.monotonic()  # a missing heartbeat is ignored during an outage
                continue
            if is_over:
                ended[name] = failure
                del self._jobs[name]
        self._failing = failing
        return ended

    def stop(self, reason: str) -> None:
        for job in self._jobs.values():
            job.stop_reason = job.stop_reason or reason

    def cancel(self, name: str, reason: str) -> None:
        if job := self._jobs.get(name):
            job.stop_reason = reason
        elif sent := self._sent.get(name):  # a killed process of the sweep may have left it going
            with suppress(RunError), self._prefect():
                if not (state := self._state(earlier := uuid.UUID(sent["id"]))).is_final():
                    self._cancel(earlier, state, reason)

    def _cancel(self, flow_run: uuid.UUID, state: State[object], reason: str) -> None:
        cancel = Cancelled if state.is_scheduled() else Cancelling
        self._client.set_flow_run_state(flow_run, cancel(message=_sentence(reason)))

    def _follow(self, job: _Job) -> tuple[bool, str | None]:
        """Whether a run has ended, and why if it failed."""
        name = job.member.name
        if job.flow_run is None:
            if not job.stop_reason:
                self._submit(job)
            return bool(job.stop_reason), None
        state = self._state(job.flow_run)
        if state.is_scheduled():
            job.seen_at = time.monotonic()
        elif not state.is_final() and self._has_gone_silent(job):
            state = Crashed(message="Its worker stopped renewing the run's lease.")
            self._client.set_flow_run_state(job.flow_run, state, force=True)
        if state.is_crashed() and not job.stop_reason:
            step = commit.step if (commit := job.mirror.latest()) else 0
            job.crashes, job.step = 1 if step > job.step else job.crashes + 1, step
            if job.crashes >= _MOST_CRASHES:
                return True, f"It crashed {job.crashes} times at step {step:,}. {state.message}"
            logger.warning("%s has lost its worker, and goes back to the pool at step %s.", name, f"{step:,}")
            job.flow_run = None
        elif state.is_final():
            logger.info("%s: %s", name, state.message or state.name)
            return True, state.message or "Its flow run failed." if state.is_failed() else None
        elif job.stop_reason and not job.cancelled:
            self._cancel(job.flow_run, state, job.stop_reason)
            job.cancelled = True
        return False, None

    def _has_gone_silent(self, job: _Job) -> bool:
        """To Prefect, the flow run of a dead machine runs for ever. Its lease tells, by our own clock."""
        term = latest_term(job.mirror)
        if term != job.seen:
            job.seen, job.seen_at = term, time.monotonic()
        is_holding = term and term.epoch > job.old_epoch and term.expires
        return time.monotonic() - job.seen_at > (term.seconds if term and is_holding else _START_SECONDS)

    def _submit(self, job: _Job) -> None:
        member = job.member
        job.old_epoch = term.epoch if (term := latest_term(job.mirror)) else ""
        parameters = {"name": member.name, "mirror": job.mirror.store.url, "overrides": member.changes}
        job.flow_run = self._client.create_flow_run_from_deployment(
            self._deployment, parameters={**parameters, "links": job.links}, name=member.name, tags=[self._sweep.name]
        ).id
        job.seen_at = time.monotonic()
        self._sent[member.name] = {"id": str(job.flow_run), "pool": self._pool, "old_epoch": job.old_epoch}
        write_document(self._sweep.flow_runs_path, {"runs": self._sent})

    def _state(self, flow_run: uuid.UUID) -> State[object]:
        """One call reads those of all jobs: Prefect Cloud allows 250 calls a minute."""
        if flow_run not in self._states:
            ids = list({flow_run, *(job.flow_run for job in self._jobs.values() if job.flow_run)})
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
