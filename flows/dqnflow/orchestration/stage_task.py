"""The runs of stages as Prefect task runs, with `needs` as their edges.

A stage that runs many times has a task run of its own around them, which Prefect's graph draws as one bar that unfolds.
"""

import contextvars
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID, uuid4

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRunResult
from prefect.context import TaskRunContext
from prefect.futures import PrefectConcurrentFuture
from prefect.states import Cancelled, Completed, Failed
from prefect.task_engine import run_task_sync

from dqn_core.errors import Stopped
from dqn_core.processes.stopping import BUDGET_SPENT
from dqn_core.stages.calls import Orchestrator, TaskRun

if TYPE_CHECKING:
    from dqn_core.session.session import Session

T = TypeVar("T")
_Edges = dict[str, set[UUID]]


def _make_task(work: Callable[[], Any], run: TaskRun, label: str, edges: _Edges, **options: Any) -> Task[[], Any]:
    def name_and_link() -> str:
        """Prefect calls it before it reports the start. Its `wait_for` takes only task runs that have completed."""
        context = TaskRunContext.get()
        assert context
        context.task_run.task_inputs |= {key: [TaskRunResult(id=each) for each in ids] for key, ids in edges.items()}
        return label

    options |= {"cache_policy": NO_CACHE, "persist_result": False}  # the default could skip a repeated epoch
    return Task(work, name=run.name, description=run.stage.task, task_run_name=name_and_link, **options)


class _Group:
    """Once it is closed and its members have ended, it ends as the last of them did, or as one that failed."""

    def __init__(self, run: TaskRun, needs: set[UUID], flow_context: contextvars.Context) -> None:
        self.members: list[Future[State[Any]]] = []
        self.closed = threading.Event()
        task = _make_task(self._outcome, run, run.name, {"needs": needs})
        # Not in the flow's pool of threads, which a user's settings may keep too small for the members as well.
        self.id = uuid4()
        work = partial(flow_context.copy().run, run_task_sync, task, task_run_id=self.id, return_type="state")
        self.thread = threading.Thread(target=work, name="dqnflow-group", daemon=True)
        self.thread.start()

    def _outcome(self) -> State[Any]:
        self.closed.wait()
        states = [member.result() for member in self.members]
        state = next((state for state in states if state.is_failed()), states[-1])
        return State(type=state.type, name=state.name, message=state.message)


class PrefectOrchestrator(Orchestrator):
    """Make it inside a flow. Results go around Prefect, which would take a value that two stages share for an edge."""

    def __init__(self, session: "Session") -> None:
        self._graph, self._control = session.graph, session.control
        self._ids: dict[str, UUID] = {}
        """By label, those of the task runs that have completed."""
        self._bars: dict[str, UUID] = {}
        """By label, the group's id or else its own."""
        self._groups: dict[str, _Group] = {}
        # Stages also start between the rounds of an epoch, and must not become that task's children.
        self._flow_context = contextvars.copy_context()
        self._cancelled = threading.Event()

    def call(self, run: TaskRun, work: Callable[[], T]) -> T:
        results: list[T | Stopped] = []
        retrying = {"retries": run.stage.retries, "retry_delay_seconds": run.stage.retry_seconds}
        task, ended = self._task(run, self._attempt(work, results), **retrying)
        try:
            ended.set_result(task(return_state=True))
        finally:
            if not ended.done():
                ended.set_result(Cancelled())
        return _result(ended.result(), results)

    def submit(self, run: TaskRun, work: Callable[[], T]) -> Future[T]:
        results: list[T | Stopped] = []
        future: Future[T] = Future()
        attempts = itertools.count()

        def after_the_delay() -> T:
            """A stop could not cut Prefect's own delay short, and the flow would wait for it."""
            if next(attempts):
                self._cancelled.wait(run.stage.retry_seconds)
            return work()

        def relay(submitted: Future[State[Any]]) -> None:
            ended.set_result(Failed() if submitted.exception() else submitted.result())
            try:
                future.set_result(_result(submitted.result(), results))
            except BaseException as error:
                future.set_exception(error)

        task, ended = self._task(run, self._attempt(after_the_delay, results), retries=run.stage.retries)
        submitted = self._flow_context.copy().run(task.submit)
        assert isinstance(submitted, PrefectConcurrentFuture)
        submitted.wrapped_future.add_done_callback(relay)
        return future

    def cancel(self) -> None:
        self._cancelled.set()

    def skip(self, run: TaskRun, reason: str) -> None:
        self._end_as(run, lambda: Completed(name="Skipped", message=f"Skipped, because {reason}."))

    def fail(self, run: TaskRun, error: BaseException) -> None:
        self._end_as(run, lambda: Failed(message=str(error)))

    def close(self) -> None:
        for group in self._groups.values():
            group.closed.set()
        for group in self._groups.values():
            group.thread.join(1)

    def _end_as(self, run: TaskRun, make_state: Callable[[], State[Any]]) -> None:
        """The state is made within the task, since the server ignores one that is older than the last."""
        task, ended = self._task(run, make_state)
        ended.set_result(self._flow_context.copy().run(lambda: task(return_state=True)))

    def _attempt(self, work: Callable[[], T], results: list[T | Stopped]) -> Callable[[], State[Any] | None]:
        def attempt() -> State[Any] | None:
            try:
                results.append(work())
            except Stopped as stop:
                results.append(stop)
                if self._control.reason == BUDGET_SPENT:  # Prefect logs any state but Completed as an error
                    return Completed(name="Stopped", message=f"Stopped: {BUDGET_SPENT}.")
                return Cancelled(message=f"Stopped: {stop}.")
            return None

        return attempt

    def _task(self, run: TaskRun, work: Callable[[], Any], **options: Any) -> tuple[Task[[], Any], Future[State[Any]]]:
        """The caller puts its final state into the future."""
        met = [label for label in run.after if label in self._ids]  # others failed, or are of an earlier flow run
        edges = {"wait_for": {self._ids[label] for label in met}}
        ended: Future[State[Any]] = Future()
        bars = {self._bars[label] for label in met}
        if group := self._group(run, bars):
            group.members.append(ended)
            edges["__parents__"] = {group.id}
        else:
            edges["needs"] = bars - edges["wait_for"]

        def remember(_: object) -> None:
            if (state := ended.result()).is_completed() and (own := state.state_details.task_run_id):
                self._bars[run.label] = group.id if group else own
                self._ids[run.label] = own

        ended.add_done_callback(remember)
        return _make_task(work, run, run.label, edges, **options), ended

    def _group(self, run: TaskRun, needs: set[UUID]) -> _Group | None:
        graph, name = self._graph, run.name
        repeats = graph.timing[name] == "loop"
        for other, group in self._groups.items():
            if other in graph.ancestors[name] and (name in graph.phases or not repeats):
                group.closed.set()
        if not (repeats or run.stage.for_each):
            return None
        if name not in self._groups or self._groups[name].closed.is_set():
            self._groups[name] = _Group(run, needs, self._flow_context)
        return self._groups[name]


def _result(state: State[Any], results: list[T | Stopped]) -> T:
    if not results:
        state.result(_sync=True)  # type: ignore[call-overload]
    if isinstance(result := results[-1], Stopped):
        raise result
    return result
