"""Training a sweep's unfinished runs, a few at a time."""

import logging
import signal
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from types import FrameType
from typing import Protocol

from dqn_core.processes.stopping import BUDGET_SPENT, handling_signals, signal_reason
from dqn_core.runs.documents import Json, write_document
from dqn_core.runs.run import now
from dqn_core.runs.signoff import joint_verdict
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.model import Spec
from dqn_core.sweeps.grid import digest
from dqn_core.sweeps.run_status import RunStatuses
from dqn_core.sweeps.sweep import SWEEP_STOPPED, Sweep
from dqnflow.sweeps.members import Member, Request, prepare
from dqnflow.sweeps.tracker import SweepTracker

logger = logging.getLogger(__name__)

_STOP_SECONDS = 60.0


class Executor(Protocol):
    """Trains a sweep's runs, on this machine or on a work pool."""

    poll_seconds: float
    jobs: int
    """How many runs may train at a time."""

    def has_cores_for(self, member: Member) -> bool: ...

    def start(self, member: Member, links: dict[str, str]) -> None:
        """Start a run, with `links` added to its tracking record."""

    def collect(self) -> dict[str, str | None]:
        """Return the runs that have ended since the last call, each with the cause if it failed."""

    def cancel(self, name: str, reason: str) -> None:
        """Ask a run to stop at a checkpoint, if it trains."""


class RunQueue(Protocol):
    """Which runs train: those of a grid, or of a study's trials."""

    def peek(self) -> Member | None:
        """The run to start next, if there is one for now."""

    def take(self) -> Member:
        """Remove and return the run that `peek` gave, which is in the sweep's record from here on."""

    def review(self, ended: dict[str, str | None]) -> dict[str, str]:
        """Take note of the runs that have ended. Return those that are no longer wanted, each with the reason."""


class _GridQueue:
    def __init__(self, members: list[Member]) -> None:
        self.failures: dict[str, str] = {}
        self._waiting = list(members)
        self._count = len(members)

    def peek(self) -> Member | None:
        return next(iter(self._waiting), None)

    def take(self) -> Member:
        member = self._waiting.pop(0)
        logger.info("Starting %s (%d of %d).", member.name, self._count - len(self._waiting), self._count)
        return member

    def review(self, ended: dict[str, str | None]) -> dict[str, str]:
        self.failures |= {name: failure for name, failure in ended.items() if failure}
        return {}


class SweepStop:
    """Whether a sweep is to stop, and why: a signal, a request, or its time budget."""

    def __init__(self, budget_seconds: float | None) -> None:
        self._reason: str | None = None
        self._budget_end = time.monotonic() + budget_seconds if budget_seconds else float("inf")

    @property
    def reason(self) -> str | None:
        return self._reason or (BUDGET_SPENT if time.monotonic() > self._budget_end else None)

    @property
    def first_reason(self) -> str | None:
        """The reason to report. A spent budget stays the reason even if its runs then had to be hurried."""
        return BUDGET_SPENT if self._reason == SWEEP_STOPPED else self.reason

    def on_signal(self, number: int, _: FrameType | None) -> None:
        if self._reason and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._reason = signal_reason(number)

    def request(self, reason: str) -> None:
        self._reason = self._reason or reason


Page = Callable[[Sweep, SweepStop], AbstractContextManager[object]]
"""Shows a sweep while it runs, and may stop it."""


def run_sweep(workspace: Workspace, request: Request, page: Page = lambda *_: nullcontext()) -> Json:
    """Run a sweep, and return what `dqnflow sweep --json` prints. A run that fails does not stop the others."""
    stop = SweepStop(request.budget_seconds)
    sweep, members = prepare(workspace, request)
    waiting = [member for member in members if not member.is_done]
    executor = make_executor(sweep, request, waiting)
    with sweep.hold(), handling_signals(stop.on_signal):
        save_record(sweep, members[0].spec, members)
        logger.info("Sweep '%s' has yet to finish %d of %d runs.", sweep.name, len(waiting), len(members))
        with closing(SweepTracker(sweep, is_on=request.services)) as tracker, page(sweep, stop):
            parent = supervise(executor, queue := _GridQueue(waiting), tracker, stop)
            runs = _report(workspace, members, queue.failures)
            states = {run["state"] for run in runs}
            state = "failed" if states & {"failed", "crashed"} else "finished" if states == {"finished"} else "stopped"
            verdicts = {run["name"]: (run["passed"], run["verdict"]) for run in runs if state == "finished"}
            passed, verdict = joint_verdict(verdicts)
            tracker.tell(state, stop.first_reason, passed, verdict)
    reason = stop.first_reason if state != "finished" else None
    return {
        "name": sweep.name,
        "state": state,
        "reason": reason,
        "passed": passed,
        "verdict": verdict,
        "mlflow_run_id": parent,
        "runs": runs,
    }


def make_executor(sweep: Sweep, request: Request, members: list[Member]) -> AbstractContextManager[Executor]:
    """Check what the executor needs, and return it. Nothing is started until it is entered."""
    if request.pool:
        from dqnflow.orchestration.prefect_link import prepare_client

        prepare_client(None)
        from dqnflow.sweeps.pool import PoolExecutor

        return PoolExecutor(sweep, members, request.pool, request.jobs)
    from dqnflow.sweeps.local import LocalExecutor

    return LocalExecutor(sweep, members, request.jobs or 1, services=request.services)


def save_record(sweep: Sweep, spec: Spec, members: list[Member]) -> None:
    """Add `members` to the sweep's record. `spec` says where the sweep is kept."""
    mirror = spec.storage.mirror
    # With a mirror, a sweep that is resumed on another machine finds its MLflow run again.
    uid = f"{digest(mirror)}{digest(sweep.name)}" if mirror else uuid.uuid4().hex
    record = {"uid": uid, "created": now(), "experiment": spec.tracking.experiment, **sweep.record()}
    for member in members:
        entry = {"values": member.values, "spec": member.first_spec, "mirror": member.spec.storage.mirror}
        changed = {*record["runs"].get(member.name, {}).get("changed", ()), *member.changes}
        record["runs"][member.name] = {**entry, "changed": sorted(changed), "stated": list(member.stated)}
    write_document(sweep.record_path, record)


def supervise(
    executor: AbstractContextManager[Executor], queue: RunQueue, tracker: SweepTracker, stop: SweepStop
) -> str | None:
    """Train the queue's runs until it is empty or the sweep is stopped. Return the id of their parent in MLflow."""
    with executor as opened:
        parent = tracker.wait_for_id(lambda: stop.reason is not None)
        _drive(opened, queue, {"mlflow_parent_run_id": parent} if parent else {}, tracker, stop)
    return parent


def _drive(executor: Executor, queue: RunQueue, links: dict[str, str], tracker: SweepTracker, stop: SweepStop) -> None:
    running: set[str] = set()
    obeyed = deadline = None
    while True:
        ended = executor.collect()
        running -= ended.keys()
        for name, failure in ended.items():
            if failure:
                logger.warning("%s failed: %s", name, failure)
        for name, reason in queue.review(ended).items():
            executor.cancel(name, reason)
        if ended:
            tracker.tell("running")
        # A study chooses values as late as it can, when it knows the most.
        while len(running) < executor.jobs and not stop.reason and (member := queue.peek()):
            if stop.reason or not executor.has_cores_for(member):
                break
            executor.start(queue.take(), links)
            running.add(member.name)
        if not running:
            return
        if (cause := stop.reason) and cause != obeyed:
            logger.info("Stopping at checkpoints, since %s. The same command goes on from there.", cause)
            obeyed, deadline = cause, time.monotonic() + _STOP_SECONDS
            for name in running:
                executor.cancel(name, cause if cause == BUDGET_SPENT else SWEEP_STOPPED)
        if deadline and time.monotonic() > deadline and obeyed == BUDGET_SPENT:  # a budget interrupts no stage
            stop.request(SWEEP_STOPPED)
        elif deadline and time.monotonic() > deadline:
            logger.warning("Not stopped after %g s: %s.", _STOP_SECONDS, ", ".join(sorted(running)))
            return
        time.sleep(executor.poll_seconds)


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
        passed, verdict = status.verdict if status and state == "finished" else (None, None)
        runs.append(
            {
                "name": member.name,
                "values": member.values,
                "state": state,
                "reason": reason,
                "passed": passed,
                "verdict": verdict,
                "result": status.outcome.result if status and state == "finished" else None,
                "step": summary.get("step", 0),
                **{key: summary.get(key) for key in ("eval_return", "best", "weights_sha256")},
            }
        )
    return runs
