"""A process that ends another one which cannot end itself, because C code holds Python's GIL and never returns.

It is run as a script that imports little, so it starts at once and takes a few megabytes.
"""

import math
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

_WORKER_GRACE_SECONDS = 3.0  # for the simulator to close


def start_guard(*arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-P", __file__, *map(str, arguments)], **options)


def _guard_worker(worker: int) -> None:
    """Kill the worker's process group once the worker dies, or its input closes, which this shares but never reads."""
    watch, deadline = select.poll(), math.inf
    watch.register(0, select.POLLHUP)
    while os.getppid() == worker and time.monotonic() < deadline:
        if deadline == math.inf and watch.poll(100):
            deadline = time.monotonic() + _WORKER_GRACE_SECONDS
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)


def _programs_of(parent: int) -> list[int]:
    """The programs that a process's simulator has started. A `Child` has another session, and ends by itself."""
    import psutil

    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(OSError):
            if os.getsid(child.pid) == os.getsid(parent):
                found.append(child.pid)
    return found


def _guard_training(parent: int, seconds: float, stop_file: str, numbers: set[int], message: str) -> None:
    """Kill the parent `seconds` after a stop signal or the stop file.

    Standard input has the number of each signal that the parent gets, which Python writes without the GIL.
    """
    deadline = None
    while os.getppid() == parent:
        arrived = os.read(0, 64) if select.select([0], [], [], 0.1)[0] else None
        if arrived == b"":
            return
        if deadline is None and (numbers.intersection(arrived or b"") or os.path.exists(stop_file)):
            deadline = time.monotonic() + seconds
        if deadline and time.monotonic() > deadline:
            for pid in [parent, *_programs_of(parent)]:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            return print(message, file=sys.stderr)


if __name__ == "__main__":
    if sys.argv[1] == "worker":
        _guard_worker(int(sys.argv[2]))
    else:
        _, _, parent, seconds, stop_file, listed, message = sys.argv
        numbers = set(map(int, listed.split()))
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        _guard_training(int(parent), float(seconds), stop_file, numbers, message)
