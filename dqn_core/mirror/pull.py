"""Bringing a run from its mirror into a workspace. Every piece is checked before anything local is replaced."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from dqn_core.errors import CorruptError, InputError, suggest
from dqn_core.mirror.commits import CONTENTS, JOURNAL, Commit, Mirror, piece_digest
from dqn_core.mirror.lease import holder_name, wait_until_free
from dqn_core.mirror.store import MirrorError
from dqn_core.runs.checkpoints import MANIFEST
from dqn_core.runs.documents import Json, write_document
from dqn_core.runs.files import atomic_file, rename, sync_folder, take_lock, writing
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace

logger = logging.getLogger(__name__)


def mirror_is_ahead(mirror: Mirror, theirs: Commit, ours: Commit) -> bool:
    """Whether the mirror's commit has come further than ours. Refuse if their settings have diverged."""
    positions = [(commit.step, commit.checkpoint, len(_changes(commit.run))) for commit in (theirs, ours)]
    ahead, behind = (theirs, ours) if positions[0] > positions[1] else (ours, theirs)
    if _changes(ahead.run)[: len(_changes(behind.run))] != _changes(behind.run):
        raise InputError(
            f"Run '{mirror.name}' was resumed with different settings here (now at step {ours.step:,}) and in its "
            f"mirror (step {theirs.step:,}), so neither replaces the other. To keep the mirror's, run `dqnflow rm "
            f"{mirror.name}`, then `dqnflow resume {mirror.name} --from {mirror.store.url}`. To keep this one, "
            "resume it with another storage.mirror."
        )
    return ahead is theirs


def _changes(record: Json) -> list[Json]:
    # One mirror may have a different path on each machine.
    return [change for change in record["changes"] if any(not key.startswith("storage.") for key in change["keys"])]


def catch_up(run: Run, mirror: Mirror, check: Callable[[], None] = lambda: None) -> None:
    """Replace a run's files with the mirror's, if that is ahead. The caller holds the run's lock."""
    latest = run.checkpoints.latest()
    ours = Commit.at(run, latest)
    draft = Run(run.path / "mirror" / "pull")
    problem = None
    for _, commit in mirror.commits():
        # A commit that was passed over for damage has settled whose settings count.
        if (problem and commit.checkpoint <= ours.checkpoint) or not mirror_is_ahead(mirror, commit, ours):
            break
        logger.info("Pulling run '%s' at step %s from %s.", run.name, f"{commit.step:,}", mirror.store.url)
        try:
            _download(mirror, commit, commit.files, draft.path, run.path, check)
            _swap(draft, run, commit)
            return
        except CorruptError as error:
            problem = error
            logger.warning("%s Falling back to an earlier checkpoint.", error)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
    if problem and not latest:
        raise CorruptError(f"{problem} No checkpoint of '{run.name}' in the mirror is intact.")


def pull(workspace: Workspace, mirror: Mirror) -> Run:
    """Bring the mirror's run into the workspace. A run that is new there appears complete or not at all."""
    name = mirror.name
    try:
        mirror.require_answer()
        latest = mirror.latest()
    except MirrorError as error:
        raise InputError(str(error)) from None
    if latest is None:
        raise InputError(f"There is no run '{name}' in {mirror.store.url}.{suggest(name, mirror.store.names(''))}")
    if workspace.has(name):
        run = workspace.run(name)
        with run.hold():
            run.require_self_contained()
            mirror.require_free(run.record()["uid"])
            wait_until_free(mirror, holder_name(run))
            catch_up(run, mirror)
        return run
    workspace.require_free(name)
    wait_until_free(mirror, None)
    # A fixed place, so that the next pull clears what a killed one left.
    draft = Run(workspace.runs_path / ".pulls" / name)
    refusal = f"Another process is pulling run '{name}' into this workspace."
    with take_lock(draft.path.with_name(f".{name}.lock"), refusal):
        try:
            shutil.rmtree(draft.path, ignore_errors=True)
            write_document(draft.record_path, latest.run | {"changes": []})
            catch_up(draft, mirror)
            if not draft.checkpoints.latest():
                _write_records(draft, latest)
            workspace.require_free(name)
            with writing(workspace.runs_path / name):
                rename(draft.path, workspace.runs_path / name)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
    sync_folder(workspace.runs_path)
    return workspace.run(name)


def pull_metrics(mirror: Mirror, commit: Commit, folder: Path) -> Run:
    """Download enough of a run to report on it: no replay and no weights."""
    run = Run(folder / mirror.name)
    names = [name for name in commit.files if name == JOURNAL or name.endswith(f"/{MANIFEST}")]
    _download(mirror, commit, names, run.path, run.path, lambda: None)
    _write_records(run, commit)
    return run


def _download(
    mirror: Mirror, commit: Commit, names: Iterable[str], target: Path, local: Path, check: Callable[[], None]
) -> None:
    """Assemble the named files in `target`. Pieces that the files in `local` hold already are copied from there."""
    shutil.rmtree(target, ignore_errors=True)
    for name in names:
        with atomic_file(target / name) as file:
            for piece, length in commit.files[name]:
                check()
                file.write(_read_local(local / name, file.tell(), length, piece) or mirror.read_piece(piece))
    for folder in {(target / name).parent for name in names}:
        sync_folder(folder)


def _read_local(path: Path, start: int, length: int, piece: str) -> bytes | None:
    with suppress(OSError), path.open("rb") as file:
        file.seek(start)
        if hashlib.sha256(data := file.read(length)).hexdigest() == piece_digest(piece):
            return data
    return None


def _swap(draft: Run, run: Run, commit: Commit) -> None:
    """Move the draft's files into the run.

    The old checkpoints go first and the new one comes last, so none ever lies beside another's replay. After a kill in
    between, the run has no checkpoint, and the next resume pulls again.
    """
    with writing(run.path):
        for folder in run.checkpoints.committed():
            (folder / MANIFEST).unlink()
        _write_records(run, commit)
        for name in CONTENTS:
            new, old = draft.path / name, run.path / name
            if name == "artifacts":  # no checkpoint depends on them, and the user may have added some
                if new.exists():
                    shutil.copytree(new, old, dirs_exist_ok=True)
                continue
            if old.is_dir():
                shutil.rmtree(old)
            if new.exists():
                rename(new, old)
        sync_folder(run.path)


def _write_records(run: Run, commit: Commit) -> None:
    write_document(run.record_path, commit.run)
    run.update_tracking(**(commit.tracking | run.tracking()))
    if commit.state == "running":
        run.set_state("stopped", "it was pulled from its mirror")
    else:
        run.set_state(commit.state, commit.reason)
