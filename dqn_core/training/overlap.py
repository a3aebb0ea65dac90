"""Running a job beside the caller, with the same result as running it first."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")


class Overlap(Generic[Result]):
    """Runs one job at a time: if `parallel`, on its own thread and CUDA stream. A job must share no data."""

    def __init__(self, device: torch.device, *, parallel: bool) -> None:
        self._executor = ThreadPoolExecutor(1, "dqnflow-learner") if parallel else None
        self._device = device
        self._stream = torch.cuda.Stream(device) if parallel and device.type == "cuda" else None
        self._job: Future[Result] | None = None
        self._inputs: object = None

    def start(self, job: Callable[[], Result]) -> None:
        if self._executor is None:
            result, self._job = job(), Future()
            self._job.set_result(result)
            return
        # Each stream waits for the other at both ends, so memory that one frees is safe for it to reuse.
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        # `job` holds its inputs, which are kept until `result` has ordered the streams.
        self._job, self._inputs = self._executor.submit(self._on_stream, job), job

    def result(self) -> Result | None:
        """Wait for the job. None if there has been none since the last call."""
        if self._job is None:
            return None
        result = self._job.result()
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        self._job = self._inputs = None
        return result

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown()

    def _on_stream(self, job: Callable[[], Result]) -> Result:
        if self._stream is None:
            return job()
        # A new thread is on card 0, and going back there from the stream would open a context on it.
        torch.cuda.set_device(self._stream.device)
        with torch.cuda.stream(self._stream):
            return job()
