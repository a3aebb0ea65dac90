"""What runs the attempts at a job. Prefect's orchestrator extends the plain one here."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dqn_core.stages.job import Job

T = TypeVar("T")


class Orchestrator:
    """Makes one attempt at each call, and keeps no record. `index` is a call's number in `for_each`, or None."""

    def announce(self, job: Job) -> None:
        """Note that a job is due. Jobs are announced in the order in which they would run in turn."""

    def call(self, job: Job, index: int | None, work: Callable[[], T]) -> T:
        return work()

    def submit(self, job: Job, index: int | None, work: Callable[[], T]) -> Future[T]:
        thread = ThreadPoolExecutor(1, "dqnflow-stage")
        future = thread.submit(work)
        thread.shutdown(wait=False)
        return future

    def report_unstarted(self, job: Job) -> None:
        """Note that a job was skipped, or could not even start."""

    def cancel(self) -> None:
        """Cut the waits between attempts short."""
