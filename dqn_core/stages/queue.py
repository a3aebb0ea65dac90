"""Running stages beside training, with the results that they would have had in turn.

A stage that is due becomes a job, with the policy of that step. Jobs run side by side, but their results are taken
up in the order in which they were due. Whatever reads a result first waits for all jobs before it, so nothing that
is computed depends on when a job finished.
"""

import logging
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

import psutil

from dqn_core.errors import CorruptError, DqnflowError, failing_stage
from dqn_core.policy.file import read_policy_file
from dqn_core.session.session import Session
from dqn_core.stages.calls import Orchestrator, Result, TaskRun, Tasks
from dqn_core.stages.gates import skip_reason
from dqn_core.stages.job_runs import JobRun, SavedResult, calls_of, fingerprint_of, labels_of, policies_of
from dqn_core.stages.records import Job, Record
from dqn_core.stages.stage_metrics import record_stage_metrics

logger = logging.getLogger(__name__)

_PROCESS_BYTES = 400 << 20  # the free RAM that each stage's process should find
_POLL_SECONDS = 0.05

Outcome = list[JobRun] | str | DqnflowError
"""Of a job that has been looked at: its runs, why it is skipped, or why it cannot start."""


class JobQueue:
    def __init__(self, session: Session, tasks: Tasks, orchestrator: Orchestrator) -> None:
        self._session, self._tasks, self._orchestrator = session, tasks, orchestrator
        self.jobs = session.stages.jobs
        self.labels: dict[str, list[str]] = {}
        """Those of each stage's latest task runs."""
        self._after: dict[int, list[str]] = {}
        self._outcomes: dict[int, Outcome] = {}
        """These two are by a job's `id`."""
        self.is_committed = True
        """False after `poll` has taken a result up, which it leaves to the next checkpoint."""
        session.on_checkpoint.append(lambda _: setattr(self, "is_committed", True))
        self._is_waiting = False
        self._needs_this_process = False
        for job in list(self.jobs):
            self._readmit(job)

    def add(self, name: str) -> None:
        session = self._session
        if session.spec.pipeline[name].has_process and session.step not in session.stages.pending_steps:
            with session.clock.charging("checkpoint"):
                session.saved_policies.keep_for_stages()
        job = Job(
            name=name,
            step=session.step,
            phase_number=session.schedule.phase_number,
            has_probe=bool(session.probe_sha256),
            saved=list(session.saved_policies.saved),
            metrics=session.latest_metrics | session.time_split(),
            upstream=session.upstream_of(name),
        )
        self.jobs.append(job)
        self._link(job)

    def labels_before(self, name: str) -> list[str]:
        """Of the phases that a stage needs, only the latest counts."""
        graph = self._session.graph
        earlier = [phase for phase in graph.phases if phase in graph.needs[name] and phase in self.labels][:-1]
        return [label for need in graph.needs[name] if need not in earlier for label in self.labels.get(need, ())]

    @property
    def must_take_turns(self) -> bool:
        """Whether training has to wait for the jobs, for want of a core, of RAM, or of another process."""
        is_short = self._session.machine.cores < 2 or psutil.virtual_memory().available < _PROCESS_BYTES
        return self._needs_this_process or is_short

    def poll(self) -> None:
        """Between two rounds: take up what has succeeded, and start what can start. Failures wait for `wait_until`."""
        if self.jobs and not self._is_waiting:
            with self._session.clock.charging("orchestration"):
                self._start_ready_jobs()
                while self.jobs and self._has_ended(self.jobs[0]) and not self._error_of(self.jobs[0]):
                    self._take_up()
                    self._start_ready_jobs()

    def wait_until(self, is_enough: Callable[[], bool]) -> None:
        """Take up jobs until that holds, and then those that have ended. Raise the error of one that stops the run."""
        session = self._session
        try:
            while self.jobs and (self._has_ended(self.jobs[0]) or not is_enough()):
                self._is_waiting, session.stage = True, self.jobs[0].name
                session.keep_responsive()
                self._start_ready_jobs()
                if self._has_ended(self.jobs[0]):
                    self._take_up()
                    session.checkpoint()
                elif running := self._running():
                    wait(running, _POLL_SECONDS, FIRST_COMPLETED)
        finally:
            self._is_waiting = False

    def cancel(self) -> None:
        """The jobs stay open in the checkpoint, and a resume starts them again."""
        self._tasks.cancel()
        self._orchestrator.cancel()
        wait(self._running(), 2)

    def _readmit(self, job: Job) -> None:
        """After a resume."""
        try:
            if self._session.spec.pipeline[job.name].has_process:
                self._require_policy(job)
        except CorruptError as error:
            logger.warning("%s The run goes on without stage '%s' at step %s.", error, job.name, f"{job.step:,}")
            self.jobs.remove(job)
        else:
            self._link(job)

    def _require_policy(self, job: Job) -> None:
        session = self._session
        if job.step == session.step:
            session.saved_policies.keep_for_stages()
        read_policy_file(session.run.saved_policy_path(job.step, "pending"))

    def _link(self, job: Job) -> None:
        self._after[id(job)] = self.labels_before(job.name)
        skipped = f"{job.name} at {job.step:,}"  # stands for all combinations
        self.labels[job.name] = list(dict.fromkeys([*labels_of(self._session, job), skipped]))

    def _running(self) -> list[Future[Result]]:
        runs = (run for outcome in self._outcomes.values() if isinstance(outcome, list) for run in outcome)
        return [run.future for run in runs if run.future and not run.future.done()]

    def _has_room(self) -> bool:
        """Training keeps one core. While it waits, one process may always run."""
        running = len(self._running())
        if self._is_waiting and not running:
            return True
        cores = self._session.machine.cores - (not self._is_waiting)
        return running < cores and psutil.virtual_memory().available > (running + 1) * _PROCESS_BYTES

    def _is_ready(self, position: int) -> bool:
        """A user's stage sees all metrics, and `best` depends on all evaluations. Others read only their needs."""
        job, graph = self.jobs[position], self._session.graph
        stage = graph.stages[job.name]
        if stage.is_users or stage.checkpoint or not stage.has_process:
            return position == 0
        return not any(earlier.name in graph.ancestors[job.name] for earlier in self.jobs[:position])

    def _start_ready_jobs(self) -> None:
        for position, job in enumerate(self.jobs):
            if id(job) not in self._outcomes and self._is_ready(position):
                self._outcomes[id(job)] = self._look_at(job)
            runs = self._outcomes.get(id(job))
            for run in runs if isinstance(runs, list) else ():
                if run.future is None and not self._start(run, is_first=position == 0):
                    return

    def _look_at(self, job: Job) -> Outcome:
        session = self._session
        stage, labels, after = session.spec.pipeline[job.name], labels_of(session, job), self._after[id(job)]
        try:
            if reason := skip_reason(session, job.name, job.upstream):
                return reason
            calls = calls_of(session, job)
            if stage.task == "register":
                shipped = calls[0].policy_file(calls[0].arguments["checkpoint"])
                session.shipments.note_alias(calls[0].alias_uri, shipped.sha256)
        except DqnflowError as error:
            return error
        fingerprint = fingerprint_of(session, job)
        runs = [
            JobRun(call, TaskRun(job.name, stage, label, after), SavedResult(call, fingerprint))
            for call, label in zip(calls, labels, strict=True)
        ]
        for run in runs if stage.has_process else ():
            if result := run.saved.read():
                run.future = Future()
                run.future.set_result(result)
        return runs

    def _start(self, run: JobRun, *, is_first: bool) -> bool:
        if not self._has_room():
            return False
        has_process = run.call.stage.has_process
        if has_process and (work := self._tasks.in_own_process(run.call)):
            run.future = self._orchestrator.submit(run.task_run, partial(run.saved.saving, work))
            return True
        self._needs_this_process |= has_process
        if not (self._is_waiting and is_first):
            return False
        work = partial(self._tasks.run_here, self._session, run.call)
        future: Future[Result] = Future()
        try:
            saving = partial(run.saved.saving, work) if has_process else work
            future.set_result(self._orchestrator.call(run.task_run, saving))
        except DqnflowError as error:
            future.set_exception(error)
        run.future = future
        return False  # what follows may be able to start once this is taken up

    def _has_ended(self, job: Job) -> bool:
        outcome = self._outcomes.get(id(job))
        if isinstance(outcome, list):
            return all(run.future and run.future.done() for run in outcome)
        return outcome is not None

    def _error_of(self, job: Job) -> BaseException | None:
        outcome = self._outcomes[id(job)]
        if isinstance(outcome, list):
            return next(filter(None, (run.future.exception() for run in outcome if run.future)), None)
        return None if isinstance(outcome, str) else outcome

    def _take_up(self) -> None:
        session, job = self._session, self.jobs[0]
        stage, outcome = session.spec.pipeline[job.name], self._outcomes[id(job)]
        task_run = TaskRun(job.name, stage, f"{job.name} at {job.step:,}", self._after[id(job)])
        logged: dict[str, float] = {}
        if error := self._error_of(job):
            if error is outcome:
                self._orchestrator.fail(task_run, error)
            if not (stage.optional and isinstance(error, DqnflowError)):
                raise failing_stage(error, job.name)
            logger.warning("The run goes on without stage '%s' at step %s. %s", job.name, f"{job.step:,}", error)
            record = Record("failed", job.step, {}, str(error), job.phase_number, fingerprint_of(session, job))
        elif isinstance(outcome, list):
            record, logged = self._apply(job, outcome)
        else:
            record = self.skip(task_run, job.step, job.phase_number, str(outcome))
        if stage.ships:
            session.shipments.add(job, record, policies_of(session, job))
            session.shipments.withdraw_the_rest(self._tasks.move_alias)
        session.stages.put(job.name, record)
        self.is_committed = False
        session.control.has_progressed = True
        del self.jobs[0], self._outcomes[id(job)], self._after[id(job)]
        for later in self.jobs:
            later.metrics |= logged
            if job.name in session.graph.ancestors[later.name]:
                later.upstream[job.name] = record

    def skip(self, task_run: TaskRun, step: int, phase_number: int, reason: str) -> Record:
        logger.info("Step %s: stage '%s' is skipped, because %s.", f"{step:,}", task_run.name, reason)
        self._orchestrator.skip(task_run, reason)
        return Record("skipped", step, {}, reason, phase_number)

    def _apply(self, job: Job, runs: list[JobRun]) -> tuple[Record, dict[str, float]]:
        """Return the job's record, and the metrics that it logged."""
        session = self._session
        results = [run.future.result() for run in runs if run.future]
        result = self._tasks.merge(runs[0].call, results)
        if job.name == session.graph.main_evaluation and "return_mean" in result.outputs:
            session.add_evaluation(job.step, result.metrics["eval/return_mean"])
        fingerprint = fingerprint_of(session, job, results)
        record = Record("done", job.step, result.outputs, None, job.phase_number, fingerprint)
        return record, record_stage_metrics(session, job, result.metrics)
