"""One run's folder: where its files are, who holds it, and how it stands. Nothing here imports torch."""

import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from dqn_core.errors import CorruptError, InputError, StorageError
from dqn_core.runs.checkpoints import Checkpoint, Checkpoints
from dqn_core.runs.documents import Json, read_document, write_document
from dqn_core.runs.files import TEMPORARY_SUFFIX, writing
from dqn_core.runs.migrations import migrate_run_record
from dqn_core.runs.signoff import run_verdict

State = Literal["running", "stopped", "finished", "failed", "crashed"]

EXPORTS, WITHDRAWN = "exports", "withdrawn"
"""The folders, among a run's artifacts, of shipped exports and of exports whose verdict has lapsed."""

CRASH_REASON = "its process ended without saying why"
UNSTARTED_REASON = "it has yet to start"

_RESERVE_BYTES = 64 << 10
_NO_SUMMARY: Json = {
    **dict.fromkeys(("step", "updates", "episodes", "seconds"), 0),
    **dict.fromkeys(("weights_sha256", "average_return", "eval_return", "best")),
    "replay": {"size": 0, "bytes": 0},
    "stages": {},
}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def new_record(spec: Json, spaces: Json) -> Json:
    return {"uid": uuid.uuid4().hex, "created": now(), "spec": spec, "spaces": spaces, "changes": [], "resolved": {}}


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.record_path = path / "run.json"
        self.replay_path = path / "replay"
        self.journal_path = path / "metrics.jsonl"
        self.probe_path = path / "probe.npz"
        self.policies_path = path / "policies"
        self.artifacts_path = path / "artifacts"
        self.results_path = path / "results"
        self.aliases_path = path / "aliases.json"
        self.stop_path = path / "stop"
        self._status_path = path / "status.json"
        self._tracking_path = path / "tracking.json"
        self._reserve_path = path / "reserve"

    @property
    def home(self) -> Path:
        """The folder of the run's workspace."""
        return self.path.parent.parent

    def record(self) -> Json:
        """The run's `uid`, `created`, `spec`, `spaces` and `changes`. Each checkpoint holds a spare copy."""
        try:
            return migrate_run_record(read_document(self.record_path))
        except CorruptError:
            if checkpoint := self.checkpoints.latest():
                return dict(checkpoint.manifest["run"])
            raise

    def tracking(self) -> Json:
        """Ids and links in other systems, such as `mlflow_run_id`. They can be found again if lost."""
        return _read_if_intact(self._tracking_path)

    def update_tracking(self, **links: str) -> None:
        with writing(self._tracking_path), self._tracking_lock():  # the tracker's process writes it too
            write_document(self._tracking_path, self.tracking() | links)

    def tracker_lock(self) -> FileLock:
        """The lock of the one process that copies this run to MLflow."""
        return FileLock(self.path / "tracker.lock")

    def delete_unfinished_files(self) -> None:
        """Delete what a kill left half written. The caller holds the run."""
        with suppress(OSError), self._tracking_lock():
            for path in self.path.rglob(f"*.*[0-9]{TEMPORARY_SUFFIX}"):
                path.unlink(missing_ok=True)

    def require_self_contained(self) -> None:
        """Refuse links that lead out of the folder: through them, a stranger's run could overwrite or upload
        any file of the user's."""
        root = self.path.resolve()
        for folder, folders, files in os.walk(root):
            for path in (Path(folder, name) for name in (*folders, *files)):
                if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
                    raise InputError(
                        f"{path} is a link that leads out of the run's folder. Replace it with a copy. To keep a "
                        f"run on another disk, move and link its whole folder, or {self.path.parent}."
                    )

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Be the only process that writes this run. The system frees the lock however the process ends."""
        try:
            held = self._lock().acquire(timeout=1)  # `status` takes it for a moment
        except Timeout:
            holder = _read_if_intact(self._status_path)
            raise InputError(
                f"Run '{self.name}' is already running, in process {holder.get('pid', '?')} on "
                f"{holder.get('host', 'this machine')}. `dqnflow stop {self.name}` stops it."
            ) from None
        except OSError as error:
            raise StorageError(f"Cannot lock {self.path / 'lock'}: {error.strerror or error}.") from error
        with held:
            self.stop_path.unlink(missing_ok=True)
            yield

    def is_held(self) -> bool:
        try:
            with self._lock().acquire(timeout=0.05, poll_interval=0.01):
                return False
        except Timeout:
            return True
        except OSError:  # a read-only copy
            return False

    def record_stop(self, reason: str) -> None:
        """Record that the run was stopped, unless it has recorded another end already."""
        if self.recorded_state()[0] == "running":
            self.set_state("stopped", reason)

    def set_state(self, state: State, reason: str | None = None, *, stage: str | None = None) -> None:
        """Record the state, and the `stage` that failed. Space is set aside, so that a full disk can be recorded."""
        status = {"state": state, "reason": reason, "since": now(), "pid": os.getpid(), "host": socket.gethostname()}
        with suppress(StorageError, OSError):
            self._reserve_path.unlink(missing_ok=True)
            write_document(self._status_path, status | {"stage": stage})
            if state == "running":
                self._reserve_path.write_bytes(bytes(_RESERVE_BYTES))

    def set_warning(self, warning: str | None) -> None:
        """Record a warning for `status` to show while the run is running."""
        with suppress(StorageError):
            write_document(self._status_path, _read_if_intact(self._status_path) | {"warning": warning}, durable=False)

    def recorded_state(self) -> tuple[State, str | None]:
        """The state and reason that were last set, whoever holds the run now."""
        stored = _read_if_intact(self._status_path)
        return stored.get("state", "running"), stored.get("reason")

    def recorded_pid(self) -> int | None:
        """The process that last set the state."""
        return _read_if_intact(self._status_path).get("pid")

    def status(self) -> Json:
        """What `dqnflow status --json` prints. Counts are those of the last checkpoint."""
        held = self.is_held()
        state, reason = self.recorded_state()
        if held:
            state, reason = "running", _read_if_intact(self._status_path).get("warning") if state == "running" else None
        elif state == "running":
            state, reason = "crashed", CRASH_REASON
        record, checkpoint = self.record(), self.checkpoints.latest()
        summary = checkpoint.manifest["summary"] if checkpoint else _NO_SUMMARY
        env, recorded = record["spec"]["env"], summary["stages"]
        stages = {name: recorded.get(name, {"state": "waiting", "outputs": {}}) for name in record["spec"]["pipeline"]}
        if state == "failed" and (failed := _read_if_intact(self._status_path).get("stage")) in stages:
            stages[failed] = {"state": "failed", "outputs": {}, "reason": reason}
        passed, verdict = run_verdict(stages) if state == "finished" else (None, None)
        return {
            "name": self.name,
            "state": state,
            "reason": reason,
            "passed": passed,
            "verdict": verdict,
            "env": _simulator_name(env),
            "created": record["created"],
            "stop_steps": record["spec"]["stop"]["steps"],
            "most_steps": record["spec"]["stop"]["steps"],
            "simulator_restarts": 0,
            **summary,
            "replay": {"path": str(self.replay_path), **summary["replay"]},
            "stages": stages,
            "mlflow_run_id": None,
            **self.tracking(),
            "changes": record["changes"],
            "path": str(self.path),
        }

    def saved_policy_path(self, step: int, kind: str = "step") -> Path:
        """The file of a saved policy, whose `kind` is `step`, `best` or `pending`."""
        return self.policies_path / f"{kind}-{step}.safetensors"

    def policy_path(self, which: str = "best", checkpoint: Checkpoint | None = None) -> Path:
        """The file of the `best` policy (the last, if none was evaluated), the `last`, or a saved step's."""
        checkpoint = checkpoint or self.checkpoints.latest()
        if checkpoint is None:
            raise InputError(f"Run '{self.name}' has no checkpoint yet.")
        which, best, saved = (which.lower(), checkpoint.manifest["summary"]["best"], checkpoint.manifest["saved"])
        if which in ("best", "last"):
            use_best = best and which == "best"
            return self.saved_policy_path(int(best["step"]), "best") if use_best else checkpoint.policy_path
        step = which.replace("_", "").replace(",", "")  # as specs write it, and as `status` prints it
        if step.isdecimal() and int(step) in saved:
            return self.saved_policy_path(int(step))
        choices = ", ".join(["best", "last", *map(str, saved)])
        raise InputError(f"Run '{self.name}' has no checkpoint '{which}'. Choose from: {choices}.")

    def _lock(self) -> FileLock:
        return FileLock(self.path / "lock")

    def _tracking_lock(self) -> FileLock:
        return FileLock(self.path / "tracking.lock")


def _simulator_name(env: Json) -> str | None:
    if env["plant"]:
        from dqn_core.spec.plant import Plant  # pydantic would slow every `status` down

        return Plant.model_validate(env["plant"]).name
    name: str | None = env["functions"]["step"] if env["functions"] else env.get("make") or env["id"]
    return name


def _read_if_intact(path: Path) -> Json:
    try:
        return read_document(path)
    except (CorruptError, StorageError):
        return {}
