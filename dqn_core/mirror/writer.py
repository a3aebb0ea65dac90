"""Writing commits to a mirror, under its lease."""

import hashlib
import time
from collections import deque
from collections.abc import Callable

from dqn_core.mirror.commits import Commit, Mirror, piece_digest
from dqn_core.mirror.lease import Lease
from dqn_core.mirror.snapshot import Segment, Snapshot
from dqn_core.mirror.store import MirrorError
from dqn_core.runs.documents import seal


class Writer:
    """Publishes commits, and keeps the last two. Where files sync late, it also keeps one older than `sync_seconds`:
    a machine may be lost when its deletions have arrived, but not yet its new files.

    However late the calls of a replaced writer land, they do no harm. Its commits sort below its successor's.
    It prunes only if its lease was still the highest after its commit, so any successor starts from that
    commit or a later one, and uses none of the pruned pieces.
    """

    def __init__(self, mirror: Mirror, uid: str, holder: str, lease_seconds: float, sync_seconds: float = 0) -> None:
        self.mirror = mirror
        self.lease = Lease(mirror, holder, lease_seconds)
        self._uid = uid
        self._serial = 0
        self._sync_seconds = sync_seconds
        self._older: deque[dict[str, Commit]] = deque(maxlen=2)
        self._older_at = time.monotonic()
        self._last: tuple[str, Commit] | None = None
        self._usable: set[str] = set()

    def claim(self, check: Callable[[], None]) -> Commit | None:
        """Take the lease, and return the commit to go on from. `check` may raise to end a wait."""
        self.mirror.require_free(self._uid)  # first, so as not to stop another run by claiming its lease
        self.lease.claim(check)
        self.mirror.require_free(self._uid)
        self._last = next(self.mirror.commits(), None)
        self._usable = self._last[1].pieces if self._last else set()
        if self._sync_seconds and self._last and not self._older:
            self._older.append(dict(list(self.mirror.commits())[-2:]))
        return self._last[1] if self._last else None

    def publish(self, snapshot: Snapshot, on_piece: Callable[[], None] = lambda: None) -> None:
        """Upload what the mirror lacks, then the commit; only then is anything deleted."""
        store, home = self.mirror.store, self.mirror.name
        self.lease.confirm()
        self._serial += 1
        prefix = f"{self.lease.epoch}-{self._serial:08d}"
        stored = set(store.names(f"{home}/data"))
        self._usable &= stored - self.mirror.damaged
        segments = [segment for file in snapshot.files.values() for segment in file]
        for segment in segments:
            if segment.piece not in self._usable:
                segment.piece = None
        if not all(segment.piece or segment.source for segment in segments):
            # This snapshot no longer holds their bytes, but the next one reads them again.
            raise MirrorError(f"The mirror {store.url} has lost some of this run's files.")
        by_digest = {piece_digest(piece): piece for piece in self._usable}
        for segment in segments:
            if not segment.piece:
                self._upload(segment, prefix, by_digest)
                on_piece()
        files = {name: [(segment.piece, segment.length) for segment in file] for name, file in snapshot.files.items()}
        commit = snapshot.commit.model_copy(update={"files": files})
        self.lease.confirm()
        store.write(f"{home}/commits/{prefix}.json", seal(commit.model_dump()).encode())
        self.lease.confirm()
        kept = dict([(f"{prefix}.json", commit), *([self._last] if self._last else [])])
        if self._sync_seconds and (not self._older or time.monotonic() - self._older_at > self._sync_seconds):
            self._older.append({f"{prefix}.json": commit})
            self._older_at = time.monotonic()
        kept |= {name: older for commits in self._older for name, older in commits.items()}
        self._last, self._usable = (f"{prefix}.json", commit), commit.pieces
        self._prune(kept, stored, prefix)

    def _upload(self, segment: Segment, prefix: str, by_digest: dict[str, str]) -> None:
        data = segment.read()
        digest = hashlib.sha256(data).hexdigest()
        if digest not in by_digest:
            self.mirror.store.write(f"{self.mirror.name}/data/{prefix}-{digest}", data)
            by_digest[digest] = f"{prefix}-{digest}"
            self._usable.add(by_digest[digest])
        segment.piece, segment.length = by_digest[digest], len(data)
        segment.source = None

    def _prune(self, kept: dict[str, Commit], stored: set[str], prefix: str) -> None:
        store, home = self.mirror.store, self.mirror.name
        unused = stored.difference(*(commit.pieces for commit in kept.values()))
        for folder, names in (("commits", set(store.names(f"{home}/commits")) - kept.keys()), ("data", unused)):
            keys = (f"{home}/{folder}/{name}" for name in sorted(names) if name[:8].isdecimal() and name < prefix)
            store.delete(keys, emptying=bool(self._sync_seconds))
