"""The pair of pipes between a process and its child. Messages are pickles, and are never stored."""

import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakSet

_LENGTH_BYTES = 8
_channels: "WeakSet[Channel]" = WeakSet()


class Channel:
    """One end of the pipes. The other end sees it close however this process ends, SIGKILL included.

    Nothing is buffered, so that a thread which waits for a message holds no lock when the process exits.
    """

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming, self.outgoing = io.FileIO(incoming), io.FileIO(outgoing, "w")
        self._sending = threading.Lock()
        self._listener: threading.Thread | None = None
        _channels.add(self)

    def send(self, message: object) -> None:
        """Send a message, or drop it if the other process has ended. Whoever waits for that process finds out."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        rest = memoryview(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
        with self._sending, suppress(OSError, ValueError):
            while rest:
                rest = rest[self.outgoing.write(rest) :]

    def receive(self) -> Any:
        """Wait for the next message. Return None once the other process has ended or hung up."""
        with suppress(EOFError):
            return pickle.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES), "little")))
        return None

    def __iter__(self) -> Iterator[Any]:
        while (message := self.receive()) is not None:
            yield message

    def listen(
        self, on_message: Callable[[Any], object] = lambda _: None, on_close: Callable[[], object] = lambda: None
    ) -> None:
        """Receive on a thread, which calls `on_close` once the other process has ended or hung up."""

        def work() -> None:
            with self.incoming:
                for message in self:
                    on_message(message)
            on_close()

        self._listener = threading.Thread(target=work, name="dqnflow-channel", daemon=True)
        self._listener.start()

    def hang_up(self) -> None:
        """Send no more. To the other process it looks as if this one had ended, but it can still reply."""
        self.outgoing.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self.incoming.readinto(rest)):
                raise EOFError
            rest = rest[count:]
        return data


def _hang_up_all() -> None:
    """Close a fork's copies of the pipes. A simulator that forks would otherwise hide this process's death."""
    for channel in list(_channels):
        channel.hang_up()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_hang_up_all)
