"""Taking an open run through its pipeline, whatever runs the stages."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from dqn_core.errors import CorruptError, DqnflowError, Stopped, failing_stage
from dqn_core.runs.run import Run
from dqn_core.session.session import Session
from dqn_core.stages.calls import Orchestrator, TaskRun, Tasks
from dqn_core.stages.gates import skip_reason, why_training_is_over
from dqn_core.stages.queue import JobQueue

ERROR_LOG = "error.txt"

_MOST_LAG = 3  # epochs by which stages may fall behind training


def drive(session: Session, tasks: Tasks, orchestrator: Orchestrator | None = None) -> str:
    """Run every stage that is due until the run is over, and return why it is.

    A stage counts as done once a checkpoint holds its result, so a resume skips none, and repeats only one that was
    cut short.
    """
    driver = _Driver(session, tasks, orchestrator or Orchestrator())
    session.between_rounds = driver.queue.poll
    try:
        with session.clock.charging("orchestration"):
            session.shipments.withdraw_the_rest(tasks.move_alias)
            session.commit_what_was_outdated()
            driver.wait_if_needed()
            while name := session.schedule.next(session.step, is_over=session.is_over()):
                driver.handle(name)
            driver.drain("end_stages")
            if not driver.queue.is_committed:
                session.checkpoint()
    finally:
        driver.queue.cancel()
    return session.end_reason()


class _Driver:
    def __init__(self, session: Session, tasks: Tasks, orchestrator: Orchestrator) -> None:
        self._session, self._tasks, self._orchestrator = session, tasks, orchestrator
        self.queue = JobQueue(session, tasks, orchestrator)

    def handle(self, name: str) -> None:
        session, graph = self._session, self._session.graph
        is_later_phase = name in graph.phases[session.schedule.phase_number + 1 :]
        if (is_later_phase or graph.timing[name] == "between") and name != graph.phases[0]:
            self.drain("stages")
            if reason := why_training_is_over(session, name):
                return self._skip(name, reason)
        if is_later_phase:
            return self._begin_phase(name)
        if name in graph.phases:
            return self._train_epoch(name)
        session.schedule.done[name] = session.step
        self.queue.add(name)
        return self.wait_if_needed()

    def drain(self, part: str) -> None:
        with self._session.clock.charging(part):
            self.queue.wait_until(lambda: False)

    def wait_if_needed(self) -> None:
        """Training waits for a foreground stage, for an evaluation that a rule reads, and where there is no room."""
        session, queue = self._session, self.queue
        graph, spec = session.graph, session.spec
        is_ruled = any(rules.eval_return is not None for rules in (spec.stop, spec.save, session.phase.until))

        def can_go_on() -> bool:
            names = {job.name for job in queue.jobs}
            if any(graph.stages[name].is_foreground for name in names) or (is_ruled and graph.main_evaluation in names):
                return False
            return len({job.step for job in queue.jobs}) <= _MOST_LAG and not queue.must_take_turns

        queue.poll()
        is_ending = session.is_over() and (session.stop_reason() or session.schedule.phase == graph.phases[-1])
        with session.clock.charging("end_stages" if is_ending else "stages"):
            queue.wait_until(can_go_on)

    def _task_run(self, name: str, label: str) -> TaskRun:
        """An epoch follows the one before it, and a phase's first follows the phase's needs."""
        after = self.queue.labels.get(name) or self.queue.labels_before(name)
        self.queue.labels[name] = [label]
        return TaskRun(name, self._session.spec.pipeline[name], label, after)

    def _skip(self, name: str, reason: str) -> None:
        session = self._session
        task_run = self._task_run(name, f"{name} at {session.step:,}")
        session.stages.put(name, self.queue.skip(task_run, session.step, session.schedule.phase_number, reason))
        session.schedule.done[name] = session.step
        session.checkpoint()

    def _begin_phase(self, name: str) -> None:
        session, ancestors = self._session, self._session.graph.ancestors[name]
        with session.clock.charging("stages"):
            self.queue.wait_until(lambda: not any(job.name in ancestors for job in self.queue.jobs))
        try:
            if reason := skip_reason(session, name, session.upstream_of(name)):
                return self._skip(name, reason)
            with session.clock.charging("stages"):
                return session.begin_phase()
        except DqnflowError as error:
            self._orchestrator.fail(self._task_run(name, f"{name} from {session.step:,}"), error)
            raise failing_stage(error, name) from error.__cause__

    def _train_epoch(self, name: str) -> None:
        session = self._session
        if 0 < session.step == session.schedule.epoch[1]:
            session.log_time_split()
        session.stage = name
        try:
            task_run = self._task_run(name, f"{name} from {session.step:,}")
            self._orchestrator.call(task_run, partial(self._tasks.train_epoch, session))
        except Exception as error:
            raise failing_stage(error, name) from error.__cause__
        session.schedule.end_epoch(session.step)
        session.checkpoint()
        self.wait_if_needed()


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
