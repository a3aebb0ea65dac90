"""How much memory a run may take on this machine."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MB = 1 << 20


class Limit(NamedTuple):
    size: int
    source: str
    """Who sets the limit, as a clause that the size completes, such as "this machine has"."""


def in_mb(size: float) -> str:
    return f"{size / MB:,.0f} MB"


def memory_limit(root: Path = Path("/")) -> Limit:
    """The memory limit that all of a run's processes share."""
    groups = (Limit(size, "this job's cgroup allows") for size in _cgroup_limits(root))
    return min([Limit(psutil.virtual_memory().total, "this machine has"), *groups])


def address_space_left() -> Limit | None:
    """What this process can still allocate, if it has a limit of its own."""
    if sys.platform != "linux":  # no other system enforces one
        return None
    import resource

    size = resource.getrlimit(resource.RLIMIT_AS)[0]
    if size == resource.RLIM_INFINITY:
        return None
    return Limit(size - psutil.Process().memory_info().vms, "`ulimit -v` leaves")


def _cgroup_limits(root: Path) -> Iterator[int]:
    """The limits of this process's cgroup and of those above it, where schedulers and containers set theirs."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):  # version 2, or version 1
                name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
                for folder in (own, *own.parents):
                    with suppress(OSError, ValueError):  # no limit reads "max"
                        yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())
