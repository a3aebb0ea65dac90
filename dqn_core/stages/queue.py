"""Running stages beside training, with the results that they would have had in turn.

A stage that is due becomes a job, with the policy of that step. Jobs run side by side, but they are closed, which
applies their results, in the order in which they were due. Whatever reads a result first waits for all jobs before
it, so nothing that is computed depends on when a job finished.
"""

import logging
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

import psutil

from dqn_core.errors import CorruptError, DqnflowError, failing_stage
from dqn_core.policy.file import read_policy_file
from dqn_core.stages.calls import Result, Tasks
from dqn_core.stages.job import Job, Record
from dqn_core.stages.job_calls import calls_of, policies_of, saved_result, saving_result
from dqn_core.stages.orchestrator import Orchestrator
from dqn_core.stages.state import PipelineState

logger = logging.getLogger(__name__)

_PROCESS_BYTES = 400 << 20  # the free RAM that each stage's process should find
_POLL_SECONDS = 0.05
_ENDED = ("done", "skipped", "failed")
_AWAITS_MLFLOW = "the run is without services. A resume with them registers the policy"


class JobQueue:
    def __init__(self, state: PipelineState, tasks: Tasks, orchestrator: Orchestrator) -> None:
        self._state, self._training, self._graph = state, state.training, state.graph
        self._tasks, self._orchestrator = tasks, orchestrator
        self._training_waits = False
        self._needs_this_process = False
        for job in state.jobs:
            self._readmit(job)

    @property
    def must_take_turns(self) -> bool:
        """Whether training has to wait for the jobs, for want of a core, of RAM, or of another process."""
        is_short = self._training.machine.cores < 2 or psutil.virtual_memory().available < _PROCESS_BYTES
        return self._needs_this_process or is_short

    def poll(self) -> None:
        """Between two rounds, close the jobs that have succeeded and start others. Failures wait for `wait_until`."""
        state = self._state
        if state.jobs:
            with self._training.clock.charging("orchestration"):
                self._start_ready_jobs()
                while state.jobs and state.jobs[0].status in ("done", "skipped"):
                    self.close(state.jobs[0])
                    state.hand_over()
                    self._start_ready_jobs()

    def wait_until(self, is_enough: Callable[[], bool]) -> None:
        """Close jobs until `is_enough`, and then those that have ended. Raise the error of one that stops the run."""
        state = self._state
        self._training_waits = True
        try:
            while state.jobs and (state.jobs[0].status in _ENDED or not is_enough()):
                self._training.control.check()
                self._training.report_progress(state.jobs[0].name)
                self._start_ready_jobs()
                if state.jobs[0].status in _ENDED:
                    self.close(state.jobs[0])
                    state.commit()
                elif running := self._running():
                    wait(running, _POLL_SECONDS, FIRST_COMPLETED)
        finally:
            self._training_waits = False

    def cancel(self) -> None:
        """End the work of all jobs. They stay open in the checkpoint, and a resume starts them again."""
        self._tasks.cancel()
        self._orchestrator.cancel()
        wait(self._running(), 2)

    def close(self, job: Job) -> None:
        """Apply the outcome of a job that has ended. Raise its error, unless its stage is optional."""
        state, stage = self._state, self._graph.stages[job.name]
        metrics: dict[str, float] = {}
        if not job.calls:
            self._orchestrator.report_unstarted(job)
        if job.skip_reason:
            logger.info("Step %s: stage '%s' is skipped, because %s.", f"{job.step:,}", job.name, job.skip_reason)
            record = Record("skipped", job.step, {}, job.skip_reason, job.phase_number)
        elif error := job.error:
            if not (stage.optional and isinstance(error, DqnflowError)):
                raise failing_stage(error, job.name)
            logger.warning("The run goes on without stage '%s' at step %s. %s", job.name, f"{job.step:,}", error)
            record = Record("failed", job.step, {}, str(error), job.phase_number, state.fingerprints.of(job))
        else:
            result = self._tasks.merge(job.calls[0], job.results)
            if job.name == self._graph.main_evaluation and "return_mean" in result.outputs:
                self._training.add_evaluation(job.step, result.metrics["eval/return_mean"])
            fingerprint, metrics = state.fingerprints.of(job, job.results), result.metrics
            record = Record("done", job.step, result.outputs, None, job.phase_number, fingerprint)
        record.conditions = job.conditions
        # A stage that training did not reach was never queued, and has no verdict. Nor has one that awaits MLflow.
        if stage.ships and job in state.jobs and job.skip_reason != _AWAITS_MLFLOW:
            state.shipments.add(job, record, policies_of(self._training, job))
            state.shipments.withdraw_the_rest(self._tasks.move_alias)
        state.close_job(job, record, metrics)
        self._training.control.note_progress()

    def _readmit(self, job: Job) -> None:
        """Take on a job that was open in the checkpoint, unless the file of its policy is damaged."""
        training = self._training
        try:
            if self._graph.stages[job.name].has_process:
                if job.step == training.position().step:
                    training.saved_policies.keep_for_stages()
                read_policy_file(training.run.saved_policy_path(job.step, "pending"))
        except CorruptError as error:
            logger.warning("%s The run goes on without stage '%s' at step %s.", error, job.name, f"{job.step:,}")
            self._state.drop_job(job)
        else:
            self._orchestrator.announce(job)

    def _running(self) -> list[Future[Result]]:
        return [future for job in self._state.jobs for future in job.futures.values() if not future.done()]

    def _has_room(self) -> bool:
        """Whether another process may start. Training keeps one core; while it waits, one process may always run."""
        running = len(self._running())
        if self._training_waits and not running:
            return True
        cores = self._training.machine.cores - (not self._training_waits)
        return running < cores and psutil.virtual_memory().available > (running + 1) * _PROCESS_BYTES

    def _is_ready(self, job: Job, earlier: list[Job]) -> bool:
        """A user's stage sees all metrics, and `best` depends on all evaluations. Others read only their needs."""
        stage = self._graph.stages[job.name]
        if stage.is_users or stage.checkpoint or not stage.has_process:
            return not earlier
        return not any(other.name in self._graph.ancestors[job.name] for other in earlier)

    def _start_ready_jobs(self) -> None:
        jobs = self._state.jobs
        for position, job in enumerate(jobs):
            if job.status == "waiting" and self._is_ready(job, jobs[:position]):
                self._decide(job)
            for place in range(len(job.calls)):
                if place not in job.futures and not self._start(job, place):
                    return

    def _decide(self, job: Job) -> None:
        """Ask the job's gate. If it may run, give it its calls, and the results that they saved before a kill."""
        state, stage = self._state, self._graph.stages[job.name]
        try:
            state.gates.decide(job, self._training.position())
            if stage.row.sets_alias and not (job.skip_reason or self._tasks.has_mlflow):
                job.skip_reason = _AWAITS_MLFLOW
            calls = [] if job.skip_reason else calls_of(self._training, self._graph, job)
            if calls and stage.row.sets_alias:
                shipped = calls[0].policy_file(calls[0].checkpoint)
                state.shipments.note_alias(calls[0].alias_uri, shipped.sha256)
        except DqnflowError as error:
            job.start_error = error
            return
        job.calls = calls
        for place, call in enumerate(calls):
            if stage.has_process and (result := saved_result(call, state.fingerprints.of(job))):
                job.futures[place] = Future()
                job.futures[place].set_result(result)

    def _start(self, job: Job, place: int) -> bool:
        """Start one of the job's calls if there is room. Return whether further calls may start."""
        if not self._has_room():
            return False
        state, call, has_process = self._state, job.calls[place], self._graph.stages[job.name].has_process
        saving = partial(saving_result, call, state.fingerprints.of(job))
        if has_process and (work := self._tasks.in_own_process(call)):
            job.futures[place] = self._orchestrator.submit(job, call.index, partial(saving, work))
            return True
        self._needs_this_process |= has_process
        if self._training_waits and job is state.jobs[0]:
            state.hand_over()
            work, future = partial(self._tasks.run_here, call), Future[Result]()
            try:
                future.set_result(
                    self._orchestrator.call(job, call.index, partial(saving, work) if has_process else work)
                )
            except DqnflowError as error:
                future.set_exception(error)
            job.futures[place] = future
        return False
