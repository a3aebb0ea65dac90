"""One sweep's folder, `sweeps/NAME/`. Its runs are ordinary ones, in `runs/`. A study is a sweep too."""

from contextlib import AbstractContextManager

from dqn_core.errors import InputError
from dqn_core.runs.documents import Json, read_document
from dqn_core.runs.files import take_lock
from dqn_core.runs.migrations import migrate_sweep_record
from dqn_core.runs.workspace import SWEEP_RECORD, Workspace, check_name
from dqn_core.sweeps.grid import MAX_NAME

SWEEP_STOPPED = "its sweep was stopped"
PRUNED = "its trial was pruned"


class Sweep:
    def __init__(self, workspace: Workspace, name: str) -> None:
        if len(check_name(name).encode()) > MAX_NAME:
            raise InputError(f"A sweep's name starts those of its runs, and can have up to {MAX_NAME} characters.")
        self.workspace = workspace
        self.name = name
        self.path = workspace.sweeps_path / name
        self.record_path = self.path / SWEEP_RECORD
        self.study_path = self.path / "study.json"
        self.best_path = self.path / "best.yaml"
        self.flow_runs_path = self.path / "flow-runs.json"
        self.logs_path = self.path / "logs"

    def record(self) -> Json:
        """The sweep's `uid`, `created`, `experiment` and `runs`. A run has its `values`, first `spec` and `mirror`."""
        return migrate_sweep_record(read_document(self.record_path)) if self.record_path.exists() else {"runs": {}}

    def hold(self) -> AbstractContextManager[object]:
        return take_lock(self.path / "lock", f"Sweep '{self.name}' is already running in this workspace.")
