"""Who may write a run's mirror.

Each claim makes a lease with a higher epoch than all before it. Expiry only decides when a claim may be made.
What keeps two writers apart is the order of epochs, which needs neither agreeing clocks nor conditional writes.
"""

import logging
import re
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from dqn_core.errors import CorruptError, InputError
from dqn_core.mirror.commits import EPOCH, Mirror
from dqn_core.mirror.store import MirrorError
from dqn_core.runs.documents import read_document, seal, unseal, write_document
from dqn_core.runs.run import Run

logger = logging.getLogger(__name__)

RENEWALS_PER_TERM = 4
_LEASE_NAME = re.compile(rf"{EPOCH}\.json")
_UNREADABLE_SECONDS = 60.0


class LeaseLost(MirrorError):
    """Another process has claimed the run."""


class LeaseGone(MirrorError):
    """The lease has vanished, as when the mirror is emptied."""


@dataclass(frozen=True)
class Term:
    """A lease as others see it. Every renewal changes it."""

    epoch: str
    holder: str = ""
    host: str = "another machine"
    seconds: float = _UNREADABLE_SECONDS
    expires: float = float("inf")
    """When the lease ends by its holder's clock, or 0 once it has been released."""


def holder_name(run: Run) -> str:
    """Name this copy of a run as a lease's holder. Whoever has its lock knows that an earlier namesake is dead."""
    path = run.path / "mirror" / "copy.json"
    try:
        copy = read_document(path)["id"]
    except CorruptError:
        write_document(path, {"id": (copy := secrets.token_hex(8))})
    return f"{socket.gethostname()} {run.path} {copy}"


def _epochs(mirror: Mirror) -> list[str]:
    names = mirror.store.names(f"{mirror.name}/leases")
    return [name.removesuffix(".json") for name in names if _LEASE_NAME.fullmatch(name)]


def _key(mirror: Mirror, epoch: str) -> str:
    return f"{mirror.name}/leases/{epoch}.json"


def latest_term(mirror: Mirror) -> Term | None:
    if not (epochs := _epochs(mirror)):
        return None
    with suppress(CorruptError, KeyError, TypeError, ValueError):
        stored = unseal(mirror.store.read(_key(mirror, epochs[-1])) or b"", mirror.url)
        return Term(epochs[-1], stored["holder"], stored["host"], float(stored["seconds"]), float(stored["expires"]))
    return Term(epochs[-1])


def wait_until_free(mirror: Mirror, holder: str | None, check: Callable[[], None] = lambda: None) -> Term | None:
    """Wait out a dead holder's lease and return it, or refuse a live one. `check` may raise to end the wait."""
    first, since = None, time.monotonic()
    while (term := latest_term(mirror)) and term.holder != holder and term.expires > time.time():
        if first is None:
            first = term
            logger.info(
                "Run '%s' was last written by %s. Waiting up to %g s to see whether it still is.",
                *(mirror.name, term.host, term.seconds),
            )
        elif term != first:
            raise InputError(
                f"Run '{mirror.name}' is running on {term.host}, which holds its mirror {mirror.store.url}. "
                f"Stop it there first, with `dqnflow stop {mirror.name}`."
            )
        elif time.monotonic() - since > term.seconds:  # its clock is ahead of ours
            break
        check()
        time.sleep(min(0.5, term.seconds / 10))
    return term


class Lease:
    def __init__(self, mirror: Mirror, holder: str, seconds: float) -> None:
        self.epoch = ""
        self.seconds = seconds
        self._mirror = mirror
        self._holder = holder

    def claim(self, check: Callable[[], None]) -> None:
        mirror = self._mirror
        term = wait_until_free(mirror, self._holder, check)
        highest = max(self.epoch, term.epoch if term else "0")
        self.epoch = f"{int(highest.partition('-')[0]) + 1:08d}-{secrets.token_hex(4)}"
        self._write(time.time() + self.seconds)
        self.confirm()
        mirror.store.delete(_key(mirror, epoch) for epoch in _epochs(mirror) if epoch < self.epoch)

    def confirm(self) -> None:
        """Raise unless this is still the highest lease."""
        mirror = self._mirror
        epochs = _epochs(mirror)
        if epochs and epochs[-1] > self.epoch:
            raise LeaseLost(f"{(latest_term(mirror) or Term('')).host} has taken over its mirror")
        if self.epoch not in epochs:
            raise LeaseGone(f"The mirror {mirror.store.url} has lost this run's files.")

    def renew(self) -> None:
        self.confirm()
        self._write(time.time() + self.seconds)

    def release(self) -> None:
        self.confirm()
        self._write(0)

    def _write(self, expires: float) -> None:
        term = {"holder": self._holder, "host": socket.gethostname(), "seconds": self.seconds, "expires": expires}
        self._mirror.store.write(_key(self._mirror, self.epoch), seal(term).encode())
