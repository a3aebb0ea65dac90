"""A child process from both sides: `Child` in the process that starts it, and `Parent` within it.

A child is a module with a function `main(parent, *arguments)`. `multiprocessing` is not used, because it would run
the user's main script again in each child.

On Linux, a process that has started no thread, used no GPU and run none of the user's code may fork its children
instead. They then share its imports.
"""

import gc
import importlib
import io
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, Protocol, Self, cast

import psutil

from dqn_core.processes.channel import Channel
from dqn_core.processes.signals import ignore_signals
from dqn_core.runs.files import writing

CAN_FORK = sys.platform == "linux"
"""Whether forking is safe here. The system libraries of macOS do not survive it."""

_GREETING = b"\0dqnflow\0"


class Process(Protocol):
    """The part of `subprocess.Popen` that a forked process has too."""

    @property
    def pid(self) -> int: ...

    def wait(self, timeout: float | None = None) -> int: ...


class Child(Channel):
    """A child process, and the channel to it.

    It has a session of its own, so that Ctrl-C reaches only the parent, which needs its children while it winds down.
    """

    def __init__(self, process: Process, incoming: int, outgoing: int) -> None:
        super().__init__(incoming, outgoing)
        self.process = process
        self.stop_reason: str | None = None
        self._is_greeted = False

    @classmethod
    def start(
        cls,
        module: str,
        *arguments: object,
        env: Mapping[str, str] | None = None,
        log_path: Path | None = None,
        cwd: Path | None = None,
    ) -> Self:
        """Run `module.main` in a new interpreter. What it prints is added to `log_path`, or else to our stderr."""
        if log_path:
            env = {"PYTHONUTF8": "1", **(os.environ if env is None else env)}  # or Windows could not print all text
        with open_log(log_path) if log_path else nullcontext() as log:
            (their_input, outgoing), (incoming, their_output) = os.pipe(), os.pipe()
            with io.FileIO(their_input) as stdin, io.FileIO(their_output, "w") as stdout:
                process = start_module(
                    __name__, module, *arguments, stdin=stdin, stdout=stdout, stderr=log, env=env, cwd=cwd
                )
        return cls(process, incoming, outgoing)

    @classmethod
    def fork(cls, module: str) -> Self:
        """Run `module.main` in a copy of this process."""
        (their_input, outgoing), (incoming, their_output), parent_pid = os.pipe(), os.pipe(), os.getpid()

        def run() -> int | None:
            os.close(incoming)
            os.close(outgoing)
            return _run_main(Parent(parent_pid, their_input, their_output), module)

        with io.FileIO(their_input), io.FileIO(their_output, "w"):
            return cls(fork_this_process(run), incoming, outgoing)

    def receive(self) -> Any:
        seen = b""  # what Python printed as it started, such as a site's banner, lies before the greeting
        while not self._is_greeted and (byte := self.incoming.read(1)):
            self._is_greeted = (seen := seen[-len(_GREETING) :] + byte).endswith(_GREETING)
        return super().receive()

    def has_ended(self, within: float = 0) -> bool:
        return has_ended(self.process, within)

    def ask_to_stop(self, reason: str, kill_after: float = 0) -> None:
        """Send the reason to stop, and with `kill_after`, kill the process if it still runs that many seconds later."""
        self.stop_reason = reason
        self.send(reason)

        def kill_if_late() -> None:
            if not self.has_ended(kill_after):
                self.kill()

        if kill_after:
            threading.Thread(target=kill_if_late, daemon=True).start()

    def kill(self) -> None:
        """Kill the process and the programs that it started. Its own `Child`ren notice that, and end by themselves."""
        with suppress(OSError):
            if sys.platform == "win32":
                self.process.kill()
            else:
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self, grace_seconds: float = 0) -> int:
        """Hang up, kill the process unless it ends within `grace_seconds`, and return its exit code."""
        self.hang_up()
        try:
            self.has_ended(grace_seconds)
        finally:
            if not self.has_ended():
                self.kill()
        if self._listener:
            self._listener.join(5)
        else:
            self.incoming.close()
        return self.process.wait()


class Parent(Channel):
    """A child's channel to the process that started it. The channel closes when that process dies."""

    def __init__(self, pid: int, incoming: int, outgoing: int) -> None:
        super().__init__(incoming, outgoing)
        self.pid = pid
        with suppress(OSError):
            self.outgoing.write(_GREETING)

    def exit_when_dead(self) -> None:
        """End this process soon after the parent dies, even if it is too busy to read the channel."""

        def watch() -> None:
            with suppress(psutil.Error):
                process = psutil.Process(self.pid)
                while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.5)
            exit_now(1)

        threading.Thread(target=watch, daemon=True).start()


def start_module(module: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """Run `python -m module`, with this process's id before the arguments, in a session of its own."""
    # -P keeps a user's own `tasks.py` or `random.py` in the current folder out of the way.
    command = [sys.executable, "-P", "-m", module, *map(str, (os.getpid(), *arguments))]
    group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    return subprocess.Popen(command, start_new_session=True, creationflags=group, **options)


def fork_this_process(run: Callable[[], int | None]) -> Process:
    """Call `run` in a copy of this process, in a session of its own. What it returns is the copy's exit code."""
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()  # or each side's collector would copy every page that holds an object
    if pid := os.fork():
        return cast(Process, psutil.Process(pid))
    try:
        gc.enable()  # the parent may be amid its imports
        os.setsid()
        os._exit(run() or 0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # the rest of the stack is the parent's to unwind


def has_ended(process: Process, within: float = 0) -> bool:
    try:
        process.wait(within)
    except (subprocess.TimeoutExpired, psutil.TimeoutExpired, TimeoutError):
        return False
    return True


def name_process(module: str) -> None:
    """Name this process after its module, for `ps` and `top` on Linux. A fork has its parent's command line."""
    with suppress(OSError):
        Path("/proc/self/comm").write_bytes(module.rpartition(".")[2].encode())


def open_log(path: Path) -> BinaryIO:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab")


def print_to(descriptor: int) -> None:
    """Send this process's standard output and error to an open file."""
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def kill_descendants(pid: int | None = None) -> None:
    """Kill every process below `pid`, which by default is this process."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def kill_tree(pid: int) -> None:
    """Kill a process and every process below it."""
    kill_descendants(pid)
    with suppress(psutil.Error):
        psutil.Process(pid).kill()


def exit_now(code: int) -> NoReturn:
    """End this process and all that it started, without waiting for its threads."""
    kill_descendants()
    os._exit(code)


def _run_main(parent: Parent, module: str, *arguments: str) -> int | None:
    ignore_signals()
    name_process(module)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    code: int | None = importlib.import_module(module).main(parent, *arguments)
    return code


if __name__ == "__main__":
    # The pipes get handles of their own before anything is imported. A simulator then cannot read or print among the
    # messages, and on Windows, a thread that waits for one does not stall the loading of libraries.
    sys.exit(_run_main(Parent(int(sys.argv[1]), os.dup(0), os.dup(1)), *sys.argv[2:]))
