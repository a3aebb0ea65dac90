"""Taking an open run through its pipeline, whatever runs the stages."""

import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from dqn_core.errors import CorruptError, DqnflowError, Stopped, failing_stage
from dqn_core.runs.run import Run
from dqn_core.session.metrics import time_metrics
from dqn_core.stages.calls import Tasks
from dqn_core.stages.job import Job
from dqn_core.stages.orchestrator import Orchestrator
from dqn_core.stages.outdating import drop_outdated_results, drop_outdated_scores, scoring_of
from dqn_core.stages.queue import JobQueue
from dqn_core.stages.state import PipelineState
from dqn_core.stages.training import Training

ERROR_LOG = "error.txt"

_MAX_LAG = 3  # epochs by which stages may fall behind training


class Driver:
    """Opens the state of a run's stages, drops what a resume has outdated, and runs what is due."""

    def __init__(self, training: Training, tasks: Tasks, orchestrator: Orchestrator) -> None:
        self._training, self._tasks, self._orchestrator = training, tasks, orchestrator
        self._state = state = PipelineState(training)
        self._graph = state.graph
        drop_outdated_scores(state)
        drop_outdated_results(state)
        self._queue = JobQueue(state, tasks, self._orchestrator)

    def all_stages_done(self) -> bool:
        return not self._state.jobs and self._next_stage() is None

    def run(self) -> str:
        """Run every stage that is due until the run is over, and return why it is.

        A stage counts as done once a checkpoint holds its result, so a resume skips none, and repeats only one that
        was cut short.
        """
        state = self._state
        try:
            with self._training.clock.charging("orchestration"):
                state.shipments.withdraw_the_rest(self._tasks.move_alias)
                if state.has_dropped_results():
                    state.commit()
                self._wait_if_needed()
                while name := self._next_stage():
                    self._run_stage(name)
                self._wait_for_all("end_stages")
                if state.has_uncommitted_results:
                    state.commit()
                state.hand_over()
        finally:
            self._queue.cancel()
        return self._training.position().end_reason

    def _next_stage(self) -> str | None:
        now = self._training.position()
        return self._state.schedule.next(now.step, now.phase_number, phase_finished=now.phase_finished)

    def _run_stage(self, name: str) -> None:
        graph, now = self._graph, self._training.position()
        job = Job(name, now.step, now.phase_number)
        is_later_phase = name in graph.phases[now.phase_number + 1 :]
        if (is_later_phase or graph.timing[name] == "between") and name != graph.phases[0]:
            self._wait_for_all("stages")
            if reason := self._state.gates.why_not_reached(name, self._training.position()):
                return self._skip(replace(job, skip_reason=reason))
        if is_later_phase:
            return self._begin_phase(job)
        if name in graph.phases:
            self._train_epoch(job)
        else:
            self._orchestrator.announce(self._state.open_job(name))
        return self._wait_if_needed()

    def _wait_for_all(self, clock_part: str) -> None:
        with self._training.clock.charging(clock_part):
            self._queue.wait_until(lambda: False)

    def _wait_if_needed(self) -> None:
        """Training waits for a foreground stage, for an evaluation that a rule reads, and where there is no room."""
        graph, spec, state = self._graph, self._training.spec, self._state
        self._queue.poll()
        now = self._training.position()
        phase = graph.phases[max(0, now.phase_number)]
        all_rules = (spec.stop, spec.save, graph.stages[phase].until)
        is_ruled = any(rules and rules.eval_return is not None for rules in all_rules)

        def can_go_on() -> bool:
            names = {job.name for job in state.jobs}
            if any(graph.stages[name].is_foreground for name in names) or (is_ruled and graph.main_evaluation in names):
                return False
            return len({job.step for job in state.jobs}) <= _MAX_LAG and not self._queue.must_take_turns

        is_ending = now.phase_finished and (now.stop_reason or phase == graph.phases[-1])
        with self._training.clock.charging("end_stages" if is_ending else "stages"):
            self._queue.wait_until(can_go_on)

    def _skip(self, job: Job) -> None:
        """Skip a phase, or a stage before a phase that training does not reach."""
        self._orchestrator.announce(job)
        self._queue.close(job)
        self._state.schedule.hand_out(job.name, job.step)
        self._state.commit()

    def _begin_phase(self, job: Job) -> None:
        training, state, ancestors = self._training, self._state, self._graph.ancestors[job.name]
        with training.clock.charging("stages"):
            self._queue.wait_until(lambda: not any(other.name in ancestors for other in state.jobs))
        try:
            state.gates.decide(gated := replace(job, upstream=state.upstream_of(job.name)), training.position())
            if gated.skip_reason:
                return self._skip(gated)
            with training.clock.charging("stages"):
                state.begin_phase(gated)
                if scoring_of(training.spec, job.phase_number) != scoring_of(training.spec, job.phase_number + 1):
                    training.forget_evaluations(rescore_best=False)
        except DqnflowError as error:
            self._orchestrator.announce(failed := replace(job, start_error=error))
            self._orchestrator.report_unstarted(failed)
            raise failing_stage(error, job.name) from error.__cause__

    def _train_epoch(self, job: Job) -> None:
        training, schedule, now = self._training, self._state.schedule, self._training.position()
        if 0 < job.step == schedule.epoch[1]:
            training.metrics.record(job.step, time_metrics(training.clock))
        training.report_progress(job.name)
        end = schedule.epoch_end(job.phase_number, now.epoch_steps, now.prefill)
        try:
            self._orchestrator.announce(job)
            self._orchestrator.call(job, None, partial(self._train_beside_jobs, end))
        except Exception as error:
            raise failing_stage(error, job.name) from error.__cause__
        schedule.end_epoch(training.position().step)
        self._state.commit()

    def _train_beside_jobs(self, end: int) -> None:
        self._state.hand_over()
        with closing(self._tasks.train_epoch(end)) as rounds:
            for _ in rounds:
                self._queue.poll()


@contextmanager
def recording_outcome(run: Run) -> Iterator[None]:
    """Mark the run as running, and as stopped or failed if that is how the block ends."""
    run.set_state("running")
    try:
        yield
    except (Stopped, KeyboardInterrupt) as stop:
        run.set_state("stopped", str(stop) or "it was interrupted")
        raise
    except Exception as error:
        run.set_state(
            "failed",
            str(error) if isinstance(error, DqnflowError) else repr(error),
            stage=getattr(error, "stage", None),
        )
        with suppress(OSError):
            (run.path / ERROR_LOG).write_text(traceback.format_exc(), encoding="utf-8")
        error.__notes__ = []
        if not isinstance(error, CorruptError) and (checkpoint := run.checkpoints.latest()):
            error.add_note(
                f"The checkpoint at step {checkpoint.step:,} is kept: `dqnflow resume {run.name}` goes on from it. "
                f"The traceback is in {run.path / ERROR_LOG}."
            )
        raise
