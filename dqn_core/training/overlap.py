"""Running two jobs side by side, with the same result as one after the other."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch


class Overlap:
    """The side job gets a thread and, on CUDA, a stream. The jobs must not touch each other's data."""

    def __init__(self, device: torch.device, *, parallel: bool) -> None:
        self._executor = ThreadPoolExecutor(1, "dqnflow-lane") if parallel else None
        self._device = device
        self._stream = torch.cuda.Stream(device) if parallel and device.type == "cuda" else None

    def run(self, main: Callable[[], None], side: Callable[[], None]) -> None:
        if self._executor is None:
            main()
            side()
            return
        # Each stream waits for the other at both ends, so memory that one frees is safe for it to reuse.
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        job = self._executor.submit(self._on_stream, side)
        try:
            main()
        finally:
            wait([job])
        job.result()
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown()

    def _on_stream(self, job: Callable[[], None]) -> None:
        if self._stream is None:
            return job()
        with torch.cuda.stream(self._stream):
            return job()
