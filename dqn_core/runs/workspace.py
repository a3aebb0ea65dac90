"""The folder that holds a user's runs, MLflow's data and Prefect's state."""

import os
import re
import shutil
import uuid
from datetime import datetime
from pathlib import Path

from dqn_core.errors import InputError, suggest
from dqn_core.own_code.references import allow_imports_from, refuse_imports_from
from dqn_core.runs.documents import Json, write_document
from dqn_core.runs.files import rename, sync_folder, writing
from dqn_core.runs.run import Run, new_record
from dqn_core.text.foreign import why_not_a_policy

SWEEP_RECORD = "sweep.json"

_NAME = re.compile(r"\w([\w.=+-]{0,118}[\w=+-])?")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def check_name(name: str) -> str:
    """Refuse a name that is no folder name on some system, or that could lead out of `runs/`."""
    if not _NAME.fullmatch(name) or _WINDOWS_DEVICE.fullmatch(name) or len(name.encode()) > 200:
        raise InputError(
            f"'{name}' cannot name a run. Use up to 120 letters, digits and _ . = + -, "
            "starting with a letter or a digit, and not a name that Windows reserves."
        )
    return name


class Workspace:
    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        self.home = Path(home or os.environ.get("DQNFLOW_HOME") or ".").expanduser().resolve()
        if self.home.exists() and not self.home.is_dir():
            raise InputError(f"The workspace {self.home} is a file, not a folder.")
        self.runs_path = self.home / "runs"
        self.sweeps_path = self.home / "sweeps"
        self.mlruns_path = self.home / "mlruns"
        self.prefect_path = self.home / ".prefect"
        allow_imports_from(Path.cwd(), self.home)
        refuse_imports_from(self.runs_path, self.mlruns_path)

    def names(self) -> list[str]:
        return sorted(path.name for path in self.runs_path.glob("[!.]*") if _is_run(path))

    def sweep_names(self) -> list[str]:
        return sorted(path.parent.name for path in self.sweeps_path.glob(f"*/{SWEEP_RECORD}"))

    def has(self, name: str) -> bool:
        return _is_run(self.runs_path / check_name(name))

    def run(self, name: str) -> Run:
        if not (_NAME.fullmatch(name) and self.has(name)) and (cause := why_not_a_policy(name)):
            raise InputError(cause)
        if not self.has(name):
            if name in self.sweep_names():
                raise InputError(
                    f"'{name}' is a sweep, not a run. `dqnflow compare {name}` scores it, `dqnflow ls` lists its "
                    "runs, and repeating the command that started it goes on with it."
                )
            raise InputError(f"There is no run '{name}' in {self.runs_path}.{suggest(name, self.names())}")
        return Run(self.runs_path / name)

    def require_free(self, name: str) -> None:
        if name in self.sweep_names():
            raise InputError(f"'{name}' is the name of a sweep. Give the run another.")
        # Asked first: a run that appears between two looks must not be taken for some other folder.
        if not (self.runs_path / check_name(name)).exists():
            return
        if self.has(name):
            raise InputError(
                f"Run '{name}' already exists, and is left as it is. Go on with `dqnflow resume {name}`, "
                "or choose another name."
            )
        raise InputError(f"{self.runs_path / name} exists and is not a run. Choose another name.")

    def new_name(self, stem: str) -> str:
        stem = re.sub(r"[^\w-]+", "-", stem).strip("-")[:40] or "run"
        return f"{stem}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"

    def create(self, name: str, spec: Json, spaces: Json) -> Run:
        """Create a run's folder atomically, so that only one of two processes that want a name gets it."""
        self.require_free(name)
        record = new_record(spec, spaces)
        draft = Run(self.runs_path / f".{record['uid']}")
        try:
            write_document(draft.record_path, record)
            with writing(self.runs_path / name):
                try:
                    rename(draft.path, self.runs_path / name)
                except OSError:
                    self.require_free(name)
                    raise
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
        sync_folder(self.runs_path)
        return Run(self.runs_path / name)

    def remove(self, name: str) -> None:
        run = self.run(name)
        with writing(run.path):
            # The tracker of a killed process may still be at work, and would write into the folder again.
            with run.hold(), run.tracker_lock():
                run.record_path.unlink(missing_ok=True)
                shutil.rmtree(run.checkpoints.path, ignore_errors=True)
            shutil.rmtree(run.path.resolve())
            run.path.unlink(missing_ok=True)  # if it was a link to another disk


def _is_run(path: Path) -> bool:
    run = Run(path)
    return run.record_path.exists() or bool(run.checkpoints.committed())
