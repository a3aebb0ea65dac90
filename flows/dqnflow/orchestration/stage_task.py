"""The runs of stages as Prefect task runs, with `needs` and the policy that they take as their edges.

A stage that runs many times has a task run of its own around them, which Prefect's graph draws as one bar that unfolds.
"""

import contextvars
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar
from uuid import UUID, uuid4
from weakref import WeakKeyDictionary

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRunResult
from prefect.context import TaskRunContext
from prefect.futures import PrefectConcurrentFuture
from prefect.states import Cancelled, Completed, Failed
from prefect.task_engine import run_task_sync

from dqn_core.errors import Stopped
from dqn_core.processes.stopping import BUDGET_SPENT, StopControl
from dqn_core.spec.graph import Graph
from dqn_core.stages.job import Job
from dqn_core.stages.orchestrator import Orchestrator
from dqn_core.stages.shipping import shipping_guards

T = TypeVar("T")
_Edges = dict[str, set[UUID]]
_Completed = dict[UUID, UUID]
"""The ids of a job's completed or skipped task runs, each with that of its bar: its parent's, or its own."""
_SKIPPED = "Skipped"


def _make_task(work: Callable[[], Any], name: str, label: str, edges: _Edges, **options: Any) -> Task[[], Any]:
    def name_and_link() -> str:
        """Set the edges just before Prefect reports the start. Its own `wait_for` takes only completed task runs."""
        context = TaskRunContext.get()
        assert context
        context.task_run.task_inputs |= {key: [TaskRunResult(id=each) for each in ids] for key, ids in edges.items()}
        return label

    options |= {"cache_policy": NO_CACHE, "persist_result": False}  # the default could skip a repeated epoch
    return Task(work, name=name, task_run_name=name_and_link, **options)


class _ParentTaskRun:
    """The task run around a stage's. Once it is closed, it ends when its last member did.

    It takes the state of a member that failed, or else of the last that was not skipped.
    """

    def __init__(self, name: str, description: str, needs: set[UUID], flow_context: contextvars.Context) -> None:
        self.members: list[Future[State[Any]]] = []
        self.closed = threading.Event()
        task = _make_task(self._outcome, name, name, {"needs": needs}, description=description, retries=0)
        # Not in the flow's pool of threads, which a user's settings may keep too small for the members as well.
        self.id = uuid4()
        work = partial(flow_context.copy().run, run_task_sync, task, task_run_id=self.id, return_type="state")
        self.thread = threading.Thread(target=work, name="dqnflow-group", daemon=True)
        self.thread.start()

    def _outcome(self) -> State[Any]:
        self.closed.wait()
        states = [member.result() for member in self.members]
        ran = [state for state in states if state.name != _SKIPPED]
        state, context = next((state for state in ran if state.is_failed()), (ran or states)[-1]), TaskRunContext.get()
        assert context
        assert context.task_run.start_time
        if not ran:
            context.task_run.name += " skipped"
        end = max(context.task_run.start_time, *(state.timestamp for state in states))
        return State(type=state.type, name=state.name, message=state.message, timestamp=end)


class PrefectOrchestrator(Orchestrator):
    """Runs jobs as task runs of the flow in which it is made, with retries.

    Results go around Prefect, which would take a value that two stages share for an edge.
    """

    def __init__(self, graph: Graph, control: StopControl) -> None:
        self._graph, self._control = graph, control
        self._latest: dict[str, _Completed] = {}
        """The task runs of each stage's latest job."""
        self._links: WeakKeyDictionary[Job, tuple[list[_Completed], _Completed]] = WeakKeyDictionary()
        """The task runs of the jobs that each job needs, and its own."""
        self._phase: str | None = None
        """The phase that has trained last in this flow run."""
        self._parents: dict[str, _ParentTaskRun] = {}
        # Stages also start between the rounds of an epoch, and must not become that task's children.
        self._flow_context = contextvars.copy_context()
        self._cancelled = threading.Event()

    def announce(self, job: Job) -> None:
        """An epoch follows the one before it. Of the phases that a stage needs, only the latest counts."""
        graph, name, latest = self._graph, job.name, self._latest
        earlier = [phase for phase in graph.phases if phase in graph.needs[name] and phase in latest][:-1]
        needs = [name] if name in graph.phases and name in latest else graph.needs[name]
        needs = [*(need for need in needs if need not in earlier), *self._unstated_needs(name)]
        needed = [latest[need] for need in needs if need in latest]
        latest[name] = {}
        self._links[job] = (needed, latest[name])
        if name in graph.phases and not job.skip_reason:
            self._phase = name

    def _unstated_needs(self, name: str) -> list[str]:
        """What a stage follows whether or not it says so: the phase that made its policy or, for the first epoch, the
        stages that prepared training. They are left out where its own needs lead there."""
        graph, phase = self._graph, self._phase
        if phase is None:
            starts = [other for other in graph.order if graph.timing[other] == "start" and name in graph.phases]
            preparing = [other for other in starts if graph.stages[other].fills_replay or graph.stages[other].fits]
            return [each for each in preparing if all(each not in graph.ancestors[o] for o in (name, *preparing))]

        def follows_the_phase(need: str) -> bool:
            if graph.timing[need] == "loop":
                return need == phase if need in graph.phases else phase in graph.phases_of(need)
            return graph.timing[need] == "end"

        is_linked = name in graph.phases or any(map(follows_the_phase, graph.needs[name]))
        return [] if is_linked or graph.timing[name] == "start" else [phase]

    def call(self, job: Job, index: int | None, work: Callable[[], T]) -> T:
        results: list[T | Stopped] = []
        stage = self._graph.stages[job.name]
        retrying = {"retries": stage.retries, "retry_delay_seconds": stage.retry_seconds}
        task, ended = self._task(job, index, self._attempt(work, results), **retrying)
        try:
            ended.set_result(task(return_state=True))
        finally:
            if not ended.done():
                ended.set_result(Cancelled())
        return _result(ended.result(), results)

    def submit(self, job: Job, index: int | None, work: Callable[[], T]) -> Future[T]:
        results: list[T | Stopped] = []
        future: Future[T] = Future()
        attempts, stage = itertools.count(), self._graph.stages[job.name]

        def after_the_delay() -> T:
            """A stop could not cut Prefect's own delay short, and the flow would wait for it."""
            if next(attempts):
                self._cancelled.wait(stage.retry_seconds)
            return work()

        def relay(submitted: Future[State[Any]]) -> None:
            ended.set_result(Failed() if submitted.exception() else submitted.result())
            try:
                future.set_result(_result(submitted.result(), results))
            except BaseException as error:
                future.set_exception(error)

        task, ended = self._task(job, index, self._attempt(after_the_delay, results), retries=stage.retries)
        submitted = self._flow_context.copy().run(task.submit)
        assert isinstance(submitted, PrefectConcurrentFuture)
        submitted.wrapped_future.add_done_callback(relay)
        return future

    def cancel(self) -> None:
        self._cancelled.set()

    def report_unstarted(self, job: Job) -> None:
        def make_state() -> State[Any]:
            """Make the state within the task, since the server ignores one that is older than the last."""
            if job.skip_reason:  # a grey bar, or a red one where a gate keeps the policy from shipping
                kind = Failed if self._stops_shipping(job) else Cancelled
                return kind(name=_SKIPPED, message=f"Skipped, because {job.skip_reason}.")
            return Failed(message=str(job.start_error))

        task, ended = self._task(job, None, make_state, retries=0)
        ended.set_result(self._flow_context.copy().run(lambda: task(return_state=True)))

    def close(self) -> None:
        for parent in self._parents.values():
            parent.closed.set()
        for parent in self._parents.values():
            parent.thread.join(1)

    def _stops_shipping(self, job: Job) -> bool:
        return job.name in shipping_guards(self._graph) and not all(each["passed"] for each in job.conditions)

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

    def _task(
        self, job: Job, index: int | None, work: Callable[[], Any], **options: Any
    ) -> tuple[Task[[], Any], Future[State[Any]]]:
        """A task with the job's edges, and a future into which the caller puts its final state."""
        (needed, own), stage = self._links[job], self._graph.stages[job.name]
        met = {id_: bar for completed in needed for id_, bar in completed.copy().items()}
        edges, bars = {"wait_for": set(met)}, set(met.values())
        ended: Future[State[Any]] = Future()
        if parent := self._parent(job, bars):
            parent.members.append(ended)
            edges["__parents__"] = {parent.id}
            if self._graph.timing[job.name] != "loop" and index == len(job.calls) - 1:
                parent.closed.set()
        else:
            edges["needs"] = bars - edges["wait_for"]

        def remember(_: object) -> None:
            state = ended.result()
            if (state.is_completed() or state.name == _SKIPPED) and (id_ := state.state_details.task_run_id):
                own[id_] = parent.id if parent else id_

        ended.add_done_callback(remember)
        name = job.name if index is None else f"{job.name}[{index}]"
        label = f"{name} {'skipped at' if job.skip_reason else 'from' if stage.trains else 'at'} {job.step:,}"
        return _make_task(work, job.name, label, edges, description=stage.task, **options), ended

    def _parent(self, job: Job, needs: set[UUID]) -> _ParentTaskRun | None:
        """Return the bar in which the job is drawn, if it is one of several, and close those that are over."""
        graph, name, stage = self._graph, job.name, self._graph.stages[job.name]
        repeats = graph.timing[name] == "loop" and name not in graph.phases
        for other, parent in self._parents.items():
            if not repeats and (other in graph.ancestors[name] or other in set(graph.phases) - {self._phase}):
                parent.closed.set()
            if other in graph.phases and graph.timing[name] == "end":
                parent.closed.set()
        if not (repeats or ((stage.for_each or name in graph.phases) and not job.skip_reason)):
            return None
        if name not in self._parents or self._parents[name].closed.is_set():
            self._parents[name] = _ParentTaskRun(name, stage.task, needs, self._flow_context)
        return self._parents[name]


def _result(state: State[Any], results: list[T | Stopped]) -> T:
    if not results:
        state.result(_sync=True)  # type: ignore[call-overload]
    if isinstance(result := results[-1], Stopped):
        raise result
    return result
