"""Helper processes, from both sides: how one is started, spoken to and ended.

A helper is a module with a function `main(parent, *arguments)`. Its input closes however its parent ends, SIGKILL
included. Messages are pickles on private pipes, and are never stored. `multiprocessing` would run the user's main
script again in each child.
"""

import importlib
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, ClassVar, NoReturn
from weakref import WeakSet

import psutil

from dqn_core.processes.signals import ignore_signals
from dqn_core.runs.files import writing

_LENGTH_BYTES = 8
_GREETING = b"\0dqnflow\0"


class Channel:
    """Unbuffered, so that a thread which waits for a message holds no lock when the process exits."""

    _open: ClassVar["WeakSet[Channel]"] = WeakSet()

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming, self.outgoing = io.FileIO(incoming), io.FileIO(outgoing, "w")
        self._sending = threading.Lock()
        self._open.add(self)

    def send(self, message: object) -> None:
        """A process that has ended is no error here. Whoever waits for it finds that out."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        rest = memoryview(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
        with self._sending, suppress(OSError, ValueError):
            while rest:
                rest = rest[self.outgoing.write(rest) :]

    def receive(self) -> Any:
        """None once the other side has gone, or has let go."""
        with suppress(EOFError):
            return pickle.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES), "little")))
        return None

    def __iter__(self) -> Iterator[Any]:
        while (message := self.receive()) is not None:
            yield message

    def let_go(self) -> None:
        """To the other side, it looks as if this process had ended."""
        self.outgoing.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self.incoming.readinto(rest)):
                raise EOFError
            rest = rest[count:]
        return data

    @classmethod
    def _let_go_of_all(cls) -> None:
        """A process that a simulator forks would otherwise keep a death from being seen."""
        for channel in list(cls._open):
            channel.let_go()


class Helper(Channel):
    """It has a session of its own: Ctrl-C is for the parent, which needs its helpers while it winds down."""

    def __init__(
        self,
        module: str,
        *arguments: object,
        env: Mapping[str, str] | None = None,
        log_path: Path | None = None,
        cwd: Path | None = None,
    ) -> None:
        """What it prints is added to `log_path`, or else goes to our error stream."""
        if log_path:
            with writing(log_path):
                log_path.parent.mkdir(parents=True, exist_ok=True)
                log_path.touch()
            env = {"PYTHONUTF8": "1", **(os.environ if env is None else env)}  # or Windows could not print all text
        (their_input, outgoing), (incoming, their_output) = os.pipe(), os.pipe()
        super().__init__(incoming, outgoing)
        self._is_greeted = False
        self._relay: threading.Thread | None = None
        with (
            io.FileIO(their_input) as stdin,
            io.FileIO(their_output, "w") as stdout,
            log_path.open("ab") if log_path else nullcontext() as log,
        ):
            self.process = start_module(
                __name__, module, *arguments, stdin=stdin, stdout=stdout, stderr=log, env=env, cwd=cwd
            )

    def receive(self) -> Any:
        """What Python printed as it started, such as a site's banner, lies before the first message."""
        seen = b""
        while not self._is_greeted and (byte := self.incoming.read(1)):
            self._is_greeted = (seen := seen[-len(_GREETING) :] + byte).endswith(_GREETING)
        return super().receive()

    def relay(self, handle: Callable[[Any], object]) -> None:
        """Have a thread call `handle` with each message."""

        def work() -> None:
            with self.incoming:
                for message in self:
                    handle(message)

        self._relay = threading.Thread(target=work, name="dqnflow-helper", daemon=True)
        self._relay.start()

    def has_ended(self, within: float = 0) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(within)
        return self.process.returncode is not None

    def kill(self) -> None:
        """With the programs that it has started, but not its own helpers, which end by themselves."""
        with suppress(OSError):
            self.process.kill() if sys.platform == "win32" else os.killpg(self.process.pid, signal.SIGKILL)

    def end(self, patience: float = 0) -> int:
        """Let go, and kill it unless it ends within `patience` seconds. Return its exit code."""
        self.let_go()
        try:
            self.has_ended(patience)
        finally:
            if not self.has_ended():
                self.kill()
        self._relay.join(5) if self._relay else self.incoming.close()
        return self.process.wait()


def start_module(module: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    """-P keeps a user's own `tasks.py` or `random.py` in the current folder out of the way."""
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    return subprocess.Popen(command, start_new_session=True, creationflags=group, **options)


def kill_descendants(pid: int | None = None) -> None:
    """By default, those of this process."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def exit_now(code: int) -> NoReturn:
    """With all that this process has started, and without waiting for its threads."""
    kill_descendants()
    os._exit(code)


def exit_with(pid: int) -> None:
    """For a helper that may be too busy to look at its input."""

    def watch() -> None:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        exit_now(1)

    threading.Thread(target=watch, daemon=True).start()


def _become_helper(module: str, *arguments: str) -> None:
    """The pipes get handles of their own before anything is imported. A simulator then cannot read or print among the
    messages, and on Windows, a thread that waits for one does not stall the loading of libraries."""
    ignore_signals()
    parent = Channel(os.dup(0), os.dup(1))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    with suppress(OSError):
        parent.outgoing.write(_GREETING)
    sys.exit(importlib.import_module(module).main(parent, *arguments))


if __name__ == "__main__":
    importlib.import_module("dqn_core.processes.helper")._become_helper(*sys.argv[1:])
elif sys.platform != "win32":
    os.register_at_fork(after_in_child=Channel._let_go_of_all)
