"""A process that does the slow imports once, and then forks children that start at once. It runs no user's code.

A request is three pipes: the child's input, its output, and one on which the server reports its id and then its exit
code. When the parent ends, the server kills every child with all that it started, even one that hangs in C code.
"""

import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import wait

from dqn_core.processes.child import Child, Parent, exit_now, kill_descendants, kill_tree, start_module
from dqn_core.processes.signals import ignore_signals

_POLL_SECONDS = 0.02
_IDLE_SECONDS = 1.0
_SET_CHILD_SUBREAPER = 36


class _Fork:
    """A forked `Process`. Only the server can wait for it, so this reads the server's reports."""

    def __init__(self, server_pid: int, reports: int) -> None:
        self._pid, self._exit_code = Future[int](), Future[int]()
        threading.Thread(target=self._read, args=(server_pid, reports), name="dqnflow-fork", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._pid.result()

    def wait(self, timeout: float | None = None) -> int:
        return self._exit_code.result(timeout)

    def _read(self, server_pid: int, reports: int) -> None:
        with open(reports, "rb", buffering=0) as file:  # a server that dies shows as a child that was killed
            self._pid.set_result(int(file.readline() or server_pid))
            self._exit_code.set_result(int(file.readline() or -signal.SIGKILL))


class ForkServer:
    """Starts the server, which imports `preload`. Each of its children runs `module.main(parent, preload)`."""

    def __init__(self, module: str, preload: str) -> None:
        self._requests, theirs = socket.socketpair()  # unlike a pipe, a socket can carry file descriptors
        with theirs:
            self._process = start_module(__name__, module, preload, stdin=theirs)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def is_importing(self) -> bool:
        return not wait([self._requests], 0)

    def fork(self) -> Child:
        (their_input, outgoing), (incoming, their_output), (reports, their_reports) = (os.pipe() for _ in range(3))
        theirs = [their_input, their_output, their_reports]
        with suppress(OSError):
            socket.send_fds(self._requests, [b"!"], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        return Child(_Fork(self._process.pid, reports), incoming, outgoing)

    def close(self) -> None:
        kill_tree(self._process.pid)
        self._process.wait()
        self._requests.close()


def _serve(parent_pid: int, module: str, preload: str) -> None:
    ignore_signals()
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    gc.disable()  # imports leave little garbage, and looking for it takes a tenth of their time
    importlib.import_module(preload)
    main = importlib.import_module(module).main
    gc.freeze()  # or each child's collector would copy every page that holds an object
    gc.enable()
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)  # what a child leaves behind becomes ours, and not init's
    requests.send(b"!")  # for `is_importing`
    reports: dict[int, int] = {}
    while os.getppid() == parent_pid:  # a process that forks must have no thread to watch its parent
        if select.select([requests], [], [], _POLL_SECONDS if reports else _IDLE_SECONDS)[0]:
            message, descriptors, *_ = socket.recv_fds(requests, 1, 3)
            if not message:
                break
            incoming, outgoing, report = descriptors
            if not (pid := os.fork()):
                os.setsid()
                for descriptor in (requests.detach(), report, *reports.values()):
                    os.close(descriptor)
                for descriptor in (incoming, outgoing):
                    os.set_inheritable(descriptor, False)
                main(Parent(parent_pid, incoming, outgoing), preload)
            os.close(incoming)
            os.close(outgoing)
            reports[pid] = report
            os.write(report, b"%d\n" % pid)
        _reap(reports)


def _reap(reports: dict[int, int]) -> None:
    """Kill what each ended child has left running, and report its exit code."""
    while reports and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        pid, status = ended
        if pid in reports:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            if len(reports) == 1:  # or a stray could belong to a child that still runs
                kill_descendants()
            with open(reports.pop(pid), "w") as file:
                print(os.waitstatus_to_exitcode(status), file=file)


if __name__ == "__main__":
    with suppress(ConnectionError):  # the parent has died
        _serve(int(sys.argv[1]), *sys.argv[2:])
    exit_now(0)
