"""What runs the attempts at a job. `dqnflow` provides it with Prefect."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

from dqn_core.stages.job import Job

T = TypeVar("T")


class Orchestrator(Protocol):
    """Runs and records the calls of jobs. `index` is a call's number in `for_each`, or None."""

    def announce(self, job: Job) -> None:
        """Note that a job is due. Jobs are announced in the order in which they would run in turn."""

    def call(self, job: Job, index: int | None, work: Callable[[], T]) -> T: ...

    def submit(self, job: Job, index: int | None, work: Callable[[], T]) -> Future[T]: ...

    def report_unstarted(self, job: Job) -> None:
        """Note that a job was skipped, or could not even start."""

    def cancel(self) -> None:
        """Cut the waits between attempts short."""
