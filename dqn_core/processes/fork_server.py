"""A process that does the slow imports once, and then forks children that start at once. It runs no user's code.

A request is a line that names something to import, or three pipes: the child's input, its output, and one on which the
server reports its id and then its exit code.
"""

import ctypes
import importlib
import json
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import NoReturn

from dqn_core.processes.child import (
    Child,
    Parent,
    Process,
    fork_this_process,
    has_ended,
    kill_descendants,
    kill_tree,
    name_process,
    open_log,
    print_to,
    start_module,
)
from dqn_core.processes.importing import importing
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
    """Starts the server. Each of its children runs `module.main(parent)`.

    The server is a new interpreter with the variables `env`, or with `is_copy` a fork of this process. With
    `ends_children`, it kills what a child leaves running, and when this process ends, every child with all that it
    started, even one that hangs in C code.
    """

    def __init__(
        self, module: str, *, ends_children: bool, is_copy: bool = False, env: Mapping[str, str] | None = None
    ) -> None:
        self._requests, theirs = socket.socketpair()  # unlike a pipe, a socket can carry file descriptors
        self._unanswered, parent_pid = 0, os.getpid()

        def serve() -> None:
            self._requests.close()
            _run(theirs, parent_pid, module, ends_children)

        with theirs:
            self._process: Process = (
                fork_this_process(serve)
                if is_copy
                else start_module(__name__, module, int(ends_children), stdin=theirs, env=env)
            )
        self.preload(module)

    def has_ended(self) -> bool:
        return has_ended(self._process)

    def preload(self, name: str, variables: Mapping[str, str] | None = None) -> None:
        """Have the server set `variables`, and import a module or call a `module:function`. It does not wait."""
        self._unanswered += 1
        with suppress(OSError):
            self._requests.sendall(b"?%s\n" % json.dumps([name, dict(variables or {})]).encode())

    def is_importing(self) -> bool:
        with suppress(OSError):
            self._unanswered -= len(self._requests.recv(self._unanswered, socket.MSG_DONTWAIT))
        return self._unanswered > 0

    def fork(self, log_path: Path | None = None) -> Child:
        """Start a child. What it prints is added to `log_path`, or else to the server's output."""
        with open_log(log_path) if log_path else nullcontext() as log:
            (their_input, outgoing), (incoming, their_output), (reports, their_reports) = (os.pipe() for _ in range(3))
            theirs = [their_input, their_output, their_reports]
            with suppress(OSError):
                socket.send_fds(self._requests, [b"!"], theirs + ([log.fileno()] if log else []))
        for descriptor in theirs:
            os.close(descriptor)
        return Child(_Fork(self._process.pid, reports), incoming, outgoing)

    def close(self) -> None:
        """Kill the server and its children."""
        if not self.has_ended():
            kill_tree(self._process.pid)
        self._process.wait()
        self._requests.close()


def seed_anew() -> None:
    """Give a child's global generators states of their own, or every fork would draw the same unseeded numbers."""
    import numpy as np
    import torch

    np.random.seed()
    torch.default_generator.seed()


def _run(requests: socket.socket, parent_pid: int, module: str, ends_children: bool) -> NoReturn:
    ignore_signals()
    name_process("fork_server")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    if ends_children:
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)  # what a child leaves behind becomes ours, and not init's
    parent = None
    with suppress(ConnectionError):  # the parent has died
        parent = _serve(requests, parent_pid, ends_children)
    if parent:
        name_process(module)
        sys.exit(importlib.import_module(module).main(parent))
    if ends_children:
        kill_descendants()
    os._exit(0)


def _serve(requests: socket.socket, parent_pid: int, ends_children: bool) -> Parent | None:
    """Serve until the parent ends. Within each child, return its channel to the parent."""
    reports: dict[int, int] = {}
    while os.getppid() == parent_pid:  # a process that forks must have no thread to watch its parent
        if select.select([requests], [], [], _POLL_SECONDS if reports else _IDLE_SECONDS)[0]:
            message, descriptors, *_ = socket.recv_fds(requests, 1, 4)
            if not message:
                break
            if not descriptors:
                with requests.makefile("rb", buffering=0) as file:
                    _preload(*json.loads(file.readline()))
                requests.send(b"!")
                continue
            incoming, outgoing, report, *log = descriptors
            if not (pid := os.fork()):
                os.setsid()
                if log:
                    print_to(*log)
                for descriptor in (requests.detach(), report, *log, *reports.values()):
                    os.close(descriptor)
                for descriptor in (incoming, outgoing):
                    os.set_inheritable(descriptor, False)
                return Parent(parent_pid, incoming, outgoing)
            for descriptor in (incoming, outgoing, *log):
                os.close(descriptor)
            reports[pid] = report
            os.write(report, b"%d\n" % pid)
        _reap(reports, ends_children)
    return None


def _preload(name: str, variables: dict[str, str]) -> None:
    os.environ |= variables
    with importing(), suppress(Exception):  # the child that needs it meets the error again, and reports it
        if callable(found := resolve_name(name)):
            found()


def _reap(reports: dict[int, int], ends_children: bool) -> None:
    """Report the exit code of each child that has ended, after killing what it has left running."""
    while reports and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        pid, status = ended
        if pid in reports:
            if ends_children:
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                if len(reports) == 1:  # or a stray could belong to a child that still runs
                    kill_descendants()
            with open(reports.pop(pid), "w") as file:
                print(os.waitstatus_to_exitcode(status), file=file)


if __name__ == "__main__":
    _run(socket.socket(fileno=os.dup(0)), int(sys.argv[1]), sys.argv[2], sys.argv[3] == "1")
