"""Mirroring a run from background threads, so that training never waits for the network."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import replace

from dqn_core.errors import CorruptError, InputError, Stopped, StorageError
from dqn_core.mirror.commits import Mirror
from dqn_core.mirror.lease import RENEWALS_PER_TERM, LeaseGone, LeaseLost, holder_name
from dqn_core.mirror.pull import catch_up, mirror_is_ahead
from dqn_core.mirror.snapshot import Snapshot, Snapshots
from dqn_core.mirror.store import MirrorError
from dqn_core.mirror.writer import Writer
from dqn_core.processes.stopping import StopControl
from dqn_core.retrying import wait_with_notices
from dqn_core.runs.checkpoints import Checkpoint
from dqn_core.runs.documents import Json, read_document, write_document
from dqn_core.runs.run import Run, State

logger = logging.getLogger(__name__)

RETRY_SECONDS = 2.0
LAST_TRIES_SECONDS = 20.0
STALLED_SECONDS = 120.0


class Uploader:
    """Sends a run's checkpoints to its mirror, and only the newest if they come faster than they upload.

    The caller holds the run's lock. `pace` is the storage section's `interval_seconds` and `sync_seconds`.
    """

    def __init__(
        self, run: Run, mirror: Mirror, lease_seconds: float, control: StopControl, pace: tuple[float, float] = (0, 0)
    ) -> None:
        run.require_self_contained()
        self.replaced = False
        """Whether the run was stopped because the mirror belongs to another process now."""
        self._run = run
        self._mirror = mirror
        self._control = control
        self._inodes_path = run.path / "mirror" / "folders.json"
        self._inodes: Json = {}
        """The inode of each folder that the run was mirrored to, by which a resume knows an unmounted drive."""
        with suppress(CorruptError):
            self._inodes = read_document(self._inodes_path)
        mirror.store.expect_drive(self._inodes.get(mirror.store.url), mirror.name)
        self._writer = Writer(mirror, run.record()["uid"], holder_name(run), lease_seconds, pace[1])
        self._interval, self._due = pace[0], time.monotonic()
        self._snapshots = Snapshots(run)
        self._newest: Snapshot | None = None
        self._published: Snapshot | None = None
        self._claimed = self._failing = self._closing = self._snapshot_failed = False
        self._progress_at = time.monotonic()
        self._wake = threading.Event()
        self._ended = threading.Event()
        self._uploading = threading.Thread(target=self._upload, name="dqnflow-mirror", daemon=True)
        self._renewing = threading.Thread(target=self._renew, name="dqnflow-lease", daemon=True)
        self._uploading.start()
        self._renewing.start()

    def connect(self) -> None:
        """Claim the mirror, and pull from it if it is ahead. One that is down is tried again in the background."""
        try:
            self._mirror.require_answer()
            self._writer.claim(self._control.check)
        except LeaseLost as error:
            raise InputError(f"Run '{self._run.name}' was not started: {error}.") from None
        except MirrorError as error:
            self._warn(error)
            return
        self._note_claim()
        catch_up(self._run, self._mirror, self._control.check)

    def add(self, checkpoint: Checkpoint) -> None:
        """Have a checkpoint uploaded. Call this before training goes on."""
        if self.replaced:
            return
        try:
            self._newest = self._snapshots.take(checkpoint)
        except OSError as error:
            if not self._snapshot_failed:
                logger.warning("The checkpoint at step %s is not mirrored: %s.", f"{checkpoint.step:,}", error)
            self._snapshot_failed = True
        else:
            self._snapshot_failed = False
            self._wake.set()

    def close(self, state: State, reason: str | None) -> None:
        """Send the last checkpoint and the run's outcome, for as long as there is time and the upload advances."""
        if self._newest and not self._snapshot_failed:
            outcome = self._newest.commit.model_copy(update={"state": state, "reason": reason})
            self._newest = replace(self._newest, commit=outcome)
        self._closing, self._progress_at = True, time.monotonic()
        self._wake.set()
        try:
            wait_with_notices("the mirror to take the last checkpoint", lambda: not self._is_worth_waiting())
        finally:
            self._ended.set()
            self._snapshots.clear()
        if not self.replaced and (self._snapshot_failed or self._newest is not self._published):
            logger.warning(
                "The mirror does not have this run's last checkpoint. It is safe here, and `dqnflow resume %s` "
                "sends the rest.",
                self._run.name,
            )

    def _is_worth_waiting(self) -> bool:
        left = self._control.seconds_left()
        patience = LAST_TRIES_SECONDS if self._failing else STALLED_SECONDS
        has_time = left is None or left > 0.5
        return self._uploading.is_alive() and has_time and time.monotonic() - self._progress_at < patience

    def _upload(self) -> None:
        while not self._ended.is_set():
            self._wake.clear()
            is_last, snapshot = self._closing, self._newest
            if not is_last and (early := self._due - time.monotonic()) > 0:
                self._wake.wait(early)
            elif snapshot and snapshot is not self._published:
                try:
                    self._publish(snapshot)
                except Stopped:
                    break
                except (LeaseLost, InputError) as error:
                    self._stop_as_replaced(error)
                except (MirrorError, CorruptError, OSError) as error:
                    self._claimed &= not isinstance(error, LeaseGone)
                    if not self._ended.is_set():
                        self._warn(error)
                    self._ended.wait(RETRY_SECONDS)
            elif is_last:
                break
            else:
                self._wake.wait()
        self._ended.set()
        self._renewing.join()
        if self._writer.lease.epoch:
            with suppress(MirrorError):  # then it expires
                self._writer.lease.release()

    def _publish(self, snapshot: Snapshot) -> None:
        if not self._claimed:
            theirs = self._writer.claim(self._require_running)
            if theirs and mirror_is_ahead(self._mirror, theirs, snapshot.commit):
                raise LeaseLost(f"its mirror is further on, at step {theirs.step:,}")
            self._note_claim()
        commit = snapshot.commit.model_copy(update={"tracking": self._run.tracking()})
        self._writer.publish(replace(snapshot, commit=commit), self._note_progress)
        self._published, self._due = snapshot, time.monotonic() + self._interval
        if self._failing:
            logger.info("The mirror can be written again, and has step %s.", f"{commit.step:,}")
        self._failing = False

    def _note_claim(self) -> None:
        store = self._mirror.store
        if (inode := store.inode()) is not None:
            store.expect_drive(inode, self._mirror.name)
            self._inodes[store.url] = inode
            with suppress(StorageError):  # a full disk is for the next checkpoint to report
                write_document(self._inodes_path, self._inodes)
        self._claimed = True

    def _renew(self) -> None:
        lease = self._writer.lease
        while not self._ended.wait(lease.seconds / RENEWALS_PER_TERM):
            try:
                if self._claimed:
                    lease.renew()
            except LeaseLost as error:
                self._stop_as_replaced(error)
            except MirrorError as error:
                self._warn(error)

    def _require_running(self) -> None:
        if self._ended.is_set():
            raise Stopped

    def _note_progress(self) -> None:
        self._progress_at = time.monotonic()
        self._require_running()

    def _stop_as_replaced(self, cause: Exception) -> None:
        if not self.replaced:
            self.replaced = True
            logger.warning("Run '%s' stops here: %s.", self._run.name, str(cause).rstrip("."))
            self._control.request(str(cause) if isinstance(cause, LeaseLost) else "its mirror is not its own")
        self._ended.set()
        self._wake.set()

    def _warn(self, error: Exception) -> None:
        if not self._failing:
            logger.warning("%s Training goes on, and its checkpoints will follow.", error)
        self._failing = True
