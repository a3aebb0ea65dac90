"""The training process's side: starting a stage's process, relaying what it says, and ending it."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from dqn_core.errors import RunError, Stopped
from dqn_core.processes.helper import Channel, Helper, kill_descendants, start_module

_WATCH_SECONDS = 0.1


@dataclass(eq=False)
class _Child:
    channel: Channel
    exit_code: Callable[[], int | None]
    """Waits for its end."""
    pid: int | None = None
    heard_at: float = field(default_factory=time.monotonic)
    is_cancelled: bool = False
    timed_out: bool = False


def _kill_tree(pid: int | None) -> None:
    if pid:
        kill_descendants(pid)
        with suppress(psutil.Error):
            psutil.Process(pid).kill()


class StageProcesses:
    """With `forks`, each is forked from a server that has imported torch and dqnflow, but none of the user's code.
    That is safe on Linux alone. Elsewhere each starts from nothing, which takes seconds."""

    def __init__(self, *, forks: bool = sys.platform == "linux") -> None:
        self._forks = forks
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._children: set[_Child] = set()
        self._is_cancelled = False
        self._lock = threading.Lock()

    def start(self) -> None:
        """Begin the imports, so that the first stage need not wait for them. Call it again after `cancel`."""
        with self._lock:
            self._is_cancelled = False
            if self._forks:
                self._live_server()

    def run(self, work: bytes, label: str, timeout: float | None) -> Any:
        """Call the pickled function in a new process, with a function that it calls to show progress."""
        with self._lock:
            if self._is_cancelled:
                raise Stopped("the run has ended")
            child = self._fork() if self._forks else _spawn()
            self._children.add(child)
        ended = threading.Event()
        threading.Thread(target=_watch, args=(child, timeout, ended), name="dqnflow-stage-watch", daemon=True).start()
        try:
            with child.channel.incoming:
                kind, value = _converse(child, work)
        finally:
            ended.set()
            code = child.exit_code()
            with self._lock:
                self._children.discard(child)
        if kind == "result":
            return value
        if child.is_cancelled:
            raise Stopped("the run has ended")
        if kind == "error":
            raise value
        if child.timed_out:
            raise RunError(
                f"Stage '{label}' made no progress for {timeout:g} s, and was ended. If it needs longer, raise its "
                "timeout_seconds."
            )
        how = f"was ended by {signal.Signals(-code).name}" if code and code < 0 else f"died, with exit code {code}"
        raise RunError(f"The process of stage '{label}' {how}.")

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for child in self._children:
                child.is_cancelled = True
                _kill_tree(child.pid)
            if self._server and any(child.pid is None for child in self._children):  # it is still importing
                self._end_server()

    def close(self) -> None:
        self.cancel()
        with self._lock:
            self._end_server()

    def _end_server(self) -> None:
        if self._server:
            (process, connection), self._server = self._server, None
            connection.close()
            _kill_tree(process.pid)
            process.wait()

    def _live_server(self) -> socket.socket:
        if self._server and self._server[0].poll() is not None:
            self._end_server()
        if not self._server:
            ours, theirs = socket.socketpair()
            with theirs:
                self._server = start_module("dqn_tasks.processes.fork_server", os.getpid(), stdin=theirs), ours
        return self._server[1]

    def _fork(self) -> _Child:
        (their_requests, requests), (replies, their_replies), (status, their_status) = (os.pipe() for _ in range(3))
        theirs, server = [their_requests, their_replies, their_status], self._live_server()
        with suppress(OSError):  # a server that has just died shows as a process that died
            socket.send_fds(server, [b"!"], theirs)
        for descriptor in theirs:
            os.close(descriptor)

        def exit_code() -> int | None:
            with open(status, "rb") as file:
                return int(text) if (text := file.read()) else None

        return _Child(Channel(replies, requests), exit_code)


def _spawn() -> _Child:
    helper = Helper("dqn_tasks.processes.child", os.getpid())
    return _Child(helper, helper.process.wait)


def _converse(child: _Child, work: bytes) -> tuple[str, Any]:
    """The child's last word: its `result`, its `error`, or `none`."""
    child.channel.send((sys.path, os.getcwd(), dict(os.environ), work))
    child.channel.let_go()
    for kind, value in child.channel:
        child.heard_at = time.monotonic()
        if kind == "pid":
            child.pid = value
        elif kind == "log":
            logging.getLogger(value[0]).log(value[1], "%s", value[2])
        elif kind != "progress":
            return kind, value
    return "none", None


def _watch(child: _Child, timeout: float | None, ended: threading.Event) -> None:
    """Silence is counted in ticks, so that a machine that slept, or a job that was suspended, times nothing out."""
    heard_at, silence = child.heard_at, 0.0
    while not ended.wait(_WATCH_SECONDS):
        silence = silence + _WATCH_SECONDS if child.pid and child.heard_at == heard_at else 0.0
        heard_at = child.heard_at
        child.timed_out |= timeout is not None and silence > timeout
        if child.timed_out or child.is_cancelled:
            _kill_tree(child.pid)
