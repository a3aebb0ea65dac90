"""Finding damage by checksum, and the newest checkpoint that has none."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from dqn_core.errors import CorruptError, DqnflowError
from dqn_core.policy.file import read_policy_file
from dqn_core.replay import ReplayLog
from dqn_core.replay.layout import Layout
from dqn_core.runs.checkpoints import MANIFEST, POLICY, Checkpoint, open_checkpoint
from dqn_core.runs.documents import Json, read_bytes, read_document, unseal
from dqn_core.runs.journal import journal_is_intact
from dqn_core.runs.run import Run

logger = logging.getLogger(__name__)


def file_sha256(path: Path) -> str:
    return hashlib.sha256(read_bytes(path)).hexdigest()


def _inspect(run: Run, folder: Path) -> tuple[Checkpoint | None, list[str]]:
    """A checkpoint, and the damage to the files that training from it would read."""
    try:
        checkpoint = open_checkpoint(folder)
        replay = checkpoint.manifest["replay"]
        return checkpoint, [*checkpoint.problems(), *ReplayLog.problems(run.replay_path, replay)]
    except CorruptError as error:
        return None, [str(error)]
    except DqnflowError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        return None, [f"{folder / MANIFEST} was not written by dqnflow ({error!r})."]


def _check_zarr_metadata(path: Path) -> None:
    """Check replay's `zarr.json` files, which only other zarr readers need. Every checkpoint writes them again."""
    file = path / "zarr.json"
    try:
        description = unseal(json.dumps(json.loads(read_bytes(file))["attributes"]), file)["description"]
        for name in sorted(set(description["columns"]) & {column.name for column in path.iterdir()}):
            file = path / name / "zarr.json"
            stored = json.loads(read_bytes(file))
            layout = Layout.from_json(description["columns"][name])
            if stored != layout.zarr_metadata(description["streams"], stored["shape"][1]):
                raise ValueError("it does not describe its array")
    except DqnflowError:
        raise
    except (LookupError, TypeError, ValueError):
        raise CorruptError(f"{file} is damaged. The next checkpoint writes it again.") from None


def choose_checkpoint(run: Run) -> Checkpoint | None:
    """The newest intact checkpoint, or None if the run never had one. Nothing on disk is changed."""
    with suppress(CorruptError):  # all that matters here is a newer format
        _check_zarr_metadata(run.replay_path)
    found: list[str] = []
    for folder in run.checkpoints.committed():
        checkpoint, problems = _inspect(run, folder)
        if checkpoint and not problems:
            if found:
                logger.warning(
                    "%s Falling back to the earlier checkpoint, at step %s.", found[0], f"{checkpoint.step:,}"
                )
            return checkpoint
        found += problems
    if not found and run.journal_path.exists() and run.journal_path.stat().st_size:
        found.append(f"The checkpoints in {run.checkpoints.path} are missing.")
    if found:
        policies = (path for folder in run.checkpoints.folders() if _is_policy(path := folder / POLICY))
        weights = next(policies, None)
        way_out = f", or keep what was learned by starting a new run with `--set init.weights={weights}`"
        raise CorruptError(
            f"{' '.join(list(dict.fromkeys(found))[:3])} No checkpoint of '{run.name}' is intact, so it was not "
            f"resumed, and nothing was changed. Restore the file from a copy{way_out if weights else ''}."
        )
    return None


def verify(run: Run) -> Json:
    """Check everything that has a checksum. `resumable_step` is None if no checkpoint is intact."""
    problems = list(_failure(read_document, run.record_path))
    resumable = None
    for folder in run.checkpoints.committed():
        checkpoint, found = _inspect(run, folder)
        if checkpoint and resumable is None and not found:
            resumable = checkpoint.step
        found += _side_problems(run, checkpoint) if checkpoint else []
        if (folder / MANIFEST).exists():  # else a live run has pruned it meanwhile
            problems += found
    if run.checkpoints.committed():
        problems += _failure(_check_zarr_metadata, run.replay_path)
    else:
        problems += _failure(choose_checkpoint, run)
    return {
        "name": run.name,
        "ok": not problems,
        "problems": list(dict.fromkeys(problems)),
        "resumable_step": resumable,
    }


def _side_problems(run: Run, checkpoint: Checkpoint) -> Iterator[str]:
    """The damage that does not stop a resume."""
    manifest = checkpoint.manifest
    if not journal_is_intact(run.journal_path, manifest["journal"]):
        yield f"{run.journal_path} is damaged: its checksum does not match."
    if manifest["probe_sha256"] and not (
        run.probe_path.exists() and file_sha256(run.probe_path) == manifest["probe_sha256"]
    ):
        yield f"{run.probe_path} is damaged: its checksum does not match."
    for which in ("best", *map(str, manifest["saved"])):
        yield from _failure(read_policy_file, run.policy_path(which, checkpoint))
    for step in manifest["pending"]:
        yield from _failure(read_policy_file, run.saved_policy_path(step, "pending"))


def _is_policy(path: Path) -> bool:
    return not any(_failure(read_policy_file, path))


def _failure(check: Callable[..., object], subject: object) -> Iterator[str]:
    try:
        check(subject)
    except CorruptError as error:
        yield str(error)
