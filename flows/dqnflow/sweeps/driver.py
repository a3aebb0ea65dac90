"""Taking a sweep's unfinished runs through, a few at a time."""

import logging
import signal
import time
import uuid
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from types import FrameType
from typing import Protocol

from dqn_core.documents import Json, write_document
from dqn_core.runs.run import now
from dqn_core.runs.workspace import Workspace
from dqn_core.sweeps.grid import digest
from dqn_core.sweeps.run_status import RunStatuses
from dqn_core.sweeps.sweep import Sweep
from dqn_core.training.stopping import BUDGET_SPENT, handling_signals, signal_reason
from dqnflow.sweeps.members import Member, Request, prepare
from dqnflow.sweeps.tracker import SweepTracker

logger = logging.getLogger(__name__)

_STOP_SECONDS = 60.0


class Executor(Protocol):
    """Where the runs train."""

    poll_seconds: float

    def has_room_for(self, member: Member) -> bool: ...

    def start(self, member: Member, links: dict[str, str]) -> None:
        """`links` go to the run's tracking record."""

    def collect(self) -> dict[str, str | None]:
        """The runs that have ended since the last call, each with the cause if it failed."""

    def stop(self) -> None:
        """Ask every run to stop at a checkpoint."""


class _Stop:
    def __init__(self, budget_seconds: float | None) -> None:
        self._reason: str | None = None
        self._budget_end = time.monotonic() + budget_seconds if budget_seconds else float("inf")

    @property
    def reason(self) -> str | None:
        return self._reason or (BUDGET_SPENT if time.monotonic() > self._budget_end else None)

    def on_signal(self, number: int, _: FrameType | None) -> None:
        if self._reason and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._reason = signal_reason(number)


def run_sweep(workspace: Workspace, request: Request) -> Json:
    """What `dqnflow sweep --json` prints. A run that fails does not stop the others."""
    stop = _Stop(request.budget_seconds)
    sweep, members = prepare(workspace, request)
    waiting = [member for member in members if not member.is_done]
    executor = _executor(sweep, request, waiting)
    with sweep.hold(), handling_signals(stop.on_signal):
        _save(sweep, members)
        logger.info("Sweep '%s' has yet to finish %d of %d runs.", sweep.name, len(waiting), len(members))
        with closing(SweepTracker(sweep)) as tracker:
            with executor as opened:
                parent = tracker.wait_for_id(lambda: stop.reason is not None)
                failures = _drive(opened, waiting, {"mlflow_parent_run_id": parent} if parent else {}, stop)
            runs = _report(workspace, members, failures)
            states = {run["state"] for run in runs}
            state = "failed" if states & {"failed", "crashed"} else "finished" if states == {"finished"} else "stopped"
            tracker.tell(state)
    reason = stop.reason if state != "finished" else None
    return {"name": sweep.name, "state": state, "reason": reason, "mlflow_run_id": parent, "runs": runs}


def _executor(sweep: Sweep, request: Request, members: list[Member]) -> AbstractContextManager[Executor]:
    """Making one checks what it needs; entering it starts things."""
    if request.pool:
        from dqnflow.orchestration.prefect_link import prepare_client

        prepare_client(None)
        from dqnflow.sweeps.pool import PoolExecutor

        return PoolExecutor(sweep, members, request.pool, request.jobs)
    from dqnflow.sweeps.local import LocalExecutor

    return LocalExecutor(sweep, members, request.jobs or 1)


def _save(sweep: Sweep, members: list[Member]) -> None:
    mirror = members[0].spec.storage.mirror
    # With a mirror, a sweep that is taken up on another machine finds its MLflow run again.
    uid = f"{digest(mirror)}{digest(sweep.name)}" if mirror else uuid.uuid4().hex
    record = {"uid": uid, "created": now(), **sweep.record()}
    for member in members:
        entry = {"values": member.values, "spec": member.first_spec, "mirror": member.spec.storage.mirror}
        changed = {*record["runs"].get(member.name, {}).get("changed", ()), *member.changes}
        record["runs"][member.name] = {**entry, "changed": sorted(changed)}
    write_document(sweep.record_path, record)


def _drive(executor: Executor, members: list[Member], links: dict[str, str], stop: _Stop) -> dict[str, str]:
    waiting, failures = list(members), {}
    running: set[str] = set()
    deadline = None
    while running or (waiting and not stop.reason):
        while waiting and not stop.reason and executor.has_room_for(waiting[0]):
            member = waiting.pop(0)
            logger.info("Starting %s (%d of %d).", member.name, len(members) - len(waiting), len(members))
            executor.start(member, links)
            running.add(member.name)
        if stop.reason and deadline is None:
            logger.info("Stopping at checkpoints, since %s. The same command goes on from there.", stop.reason)
            deadline = time.monotonic() + _STOP_SECONDS
            executor.stop()
        time.sleep(executor.poll_seconds)
        for name, failure in executor.collect().items():
            running.discard(name)
            if failure:
                failures[name] = failure
                logger.warning("%s failed: %s", name, failure)
        if running and deadline and time.monotonic() > deadline:
            logger.warning("Not stopped after %g s: %s.", _STOP_SECONDS, ", ".join(sorted(running)))
            break
    return failures


def _report(workspace: Workspace, members: list[Member], failures: dict[str, str]) -> list[Json]:
    statuses, runs = RunStatuses(workspace), []
    for member in members:
        status = statuses.of(member.name, member.spec.storage.mirror)
        state, reason = (status.state, status.reason) if status else ("waiting", None)
        if member.name in failures:
            state, reason = "crashed" if state == "crashed" else "failed", failures[member.name]
        elif state == "finished" and not replace(member, status=status).is_done:
            state, reason = "waiting", None  # to be extended
        summary = status.summary if status else {}
        runs.append(
            {
                "name": member.name,
                "values": member.values,
                "state": state,
                "reason": reason,
                "step": summary.get("step", 0),
                **{key: summary.get(key) for key in ("eval_return", "best", "weights_sha256")},
            }
        )
    return runs
