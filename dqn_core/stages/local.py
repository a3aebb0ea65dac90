"""Running a pipeline with threads alone, for a run without Prefect."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dqn_core.errors import Stopped
from dqn_core.retrying import wait_for
from dqn_core.stages.calls import Tasks
from dqn_core.stages.driver import Driver
from dqn_core.stages.job import Job
from dqn_core.stages.orchestrator import Orchestrator
from dqn_core.stages.training import Training

logger = logging.getLogger(__name__)

T = TypeVar("T")


class LocalOrchestrator(Orchestrator):
    """Makes the attempts at each call, with its stage's retries, and keeps no record of them."""

    def __init__(self, training: Training) -> None:
        self._stages, self._control = training.spec.pipeline, training.control
        self._cancelled = threading.Event()

    def announce(self, job: Job) -> None:
        pass

    def call(self, job: Job, index: int | None, work: Callable[[], T]) -> T:
        stage = self._stages[job.name]
        for _ in range(stage.retries):
            try:
                return work()
            except Stopped:
                raise
            except Exception as error:
                logger.warning("Stage '%s' is tried again in %g s. %s", job.name, stage.retry_seconds, error)
            wait_for(lambda: self._cancelled.is_set() or self._control.reason, stage.retry_seconds)
        return work()

    def submit(self, job: Job, index: int | None, work: Callable[[], T]) -> Future[T]:
        thread = ThreadPoolExecutor(1, "dqnflow-stage")
        future = thread.submit(self.call, job, index, work)
        thread.shutdown(wait=False)
        return future

    def report_unstarted(self, job: Job) -> None:
        pass

    def cancel(self) -> None:
        self._cancelled.set()


def drive(training: Training, tasks: Tasks) -> str:
    """Run the pipeline to its end, and return why training went no further."""
    return Driver(training, tasks, LocalOrchestrator(training)).run()
