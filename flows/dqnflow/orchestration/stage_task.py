"""The runs of stages as Prefect task runs, with `needs` as their edges."""

import contextvars
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.futures import PrefectConcurrentFuture
from prefect.states import Cancelled, Completed, Failed

from dqn_core.errors import Stopped
from dqn_core.pipeline.calls import Orchestrator, TaskRun

T = TypeVar("T")


class PrefectOrchestrator(Orchestrator):
    """Make it inside a flow. Results go around Prefect, which would take a value that two stages share for an edge."""

    def __init__(self) -> None:
        self._states: dict[str, State[Any]] = {}
        # Stages also start between the rounds of an epoch, and must not become that task's children.
        self._flow_context = contextvars.copy_context()
        self._cancelled = threading.Event()

    def call(self, run: TaskRun, work: Callable[[], T]) -> T:
        results: list[T | Stopped] = []
        state = _task(run, work, results, run.stage.retry_seconds)(wait_for=self._upstream(run), return_state=True)
        return self._result(run, state, results)

    def submit(self, run: TaskRun, work: Callable[[], T]) -> Future[T]:
        results: list[T | Stopped] = []
        future: Future[T] = Future()
        attempts = itertools.count()

        def after_the_delay() -> T:
            """A stop could not cut Prefect's own delay short, and the flow would wait for it."""
            if next(attempts):
                self._cancelled.wait(run.stage.retry_seconds)
            return work()

        task = _task(run, after_the_delay, results, 0)
        submitted = self._flow_context.copy().run(lambda: task.submit(return_state=False, wait_for=self._upstream(run)))
        assert isinstance(submitted, PrefectConcurrentFuture)

        def relay(_: object) -> None:
            try:
                future.set_result(self._result(run, submitted.wrapped_future.result(), results))
            except BaseException as error:
                future.set_exception(error)

        submitted.wrapped_future.add_done_callback(relay)
        return future

    def cancel(self) -> None:
        self._cancelled.set()

    def skip(self, run: TaskRun, reason: str) -> None:
        self._end_as(run, lambda: Completed(name="Skipped", message=f"Skipped, because {reason}."))

    def fail(self, run: TaskRun, error: BaseException) -> None:
        self._end_as(run, lambda: Failed(message=str(error)))

    def _end_as(self, run: TaskRun, make_state: Callable[[], State[Any]]) -> None:
        """The state is made within the task, since the server ignores one that is older than the last."""
        task = Task(make_state, name=run.name, task_run_name=run.label, cache_policy=NO_CACHE, persist_result=False)
        ended = self._flow_context.copy().run(task, wait_for=self._upstream(run), return_state=True)
        if ended.is_completed():
            self._states[run.label] = ended

    def _upstream(self, run: TaskRun) -> list[State[Any]]:
        """A need may have failed without ending the run, or have been met in an earlier flow run."""
        return [self._states[label] for label in run.after if label in self._states]

    def _result(self, run: TaskRun, state: State[Any], results: list[T | Stopped]) -> T:
        if not results:
            state.result(_sync=True)  # type: ignore[call-overload]
        if isinstance(result := results[-1], Stopped):
            raise result
        self._states[run.label] = state
        return result


def _task(run: TaskRun, work: Callable[[], T], results: list[T | Stopped], delay: float) -> Task[[], Any]:
    def attempt() -> State[Any] | None:
        try:
            results.append(work())
        except Stopped as stop:
            results.append(stop)
            return Cancelled(message=f"Stopped: {stop}.")
        return None

    return Task(
        attempt,
        name=run.name,
        description=run.stage.task,
        task_run_name=run.label,
        retries=run.stage.retries,
        retry_delay_seconds=delay,
        cache_policy=NO_CACHE,  # the default could skip a repeated epoch
        persist_result=False,
    )
