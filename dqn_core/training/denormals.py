"""Flushing denormal numbers to zero. Averages of dead units' gradients decay into them, which slows many CPUs."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_Job = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_SETTERS = {flush: _Job(lambda _, flush=flush: torch.set_flush_denormal(flush)) for flush in (False, True)}
_run_on_each_thread = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if sys.platform == "linux" else None


@contextmanager
def flushing_denormals() -> Iterator[None]:
    _set_flush(True)
    try:
        yield
    finally:
        _set_flush(False)


def _set_flush(flush: bool) -> None:
    """Set the flag on every thread. torch changes only the caller's, so OpenMP takes it to the others."""
    torch.set_flush_denormal(flush)
    if _run_on_each_thread and (threads := torch.get_num_threads()) > 1:
        _run_on_each_thread(_SETTERS[flush], None, threads, 0)
