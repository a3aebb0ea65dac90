"""What `train` and `resume` return."""

import dataclasses
from pathlib import Path
from typing import Self

from dqn_core.errors import DqnflowError
from dqn_core.runs.run import Run
from dqnflow.api.text import status_report


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunResult:
    """How a run stands at its last checkpoint. A notebook shows it with the run's plots."""

    name: str
    state: str
    """Either `finished`, or `stopped` if the run was interrupted or ran out of its time budget."""
    reason: str | None
    step: int
    updates: int
    episodes: int
    eval_return: float | None
    """The mean return of the latest evaluation."""
    best_return: float | None
    """The mean return of the best evaluation."""
    weights_sha256: str | None
    mlflow_run_id: str | None
    path: Path
    passed: bool | None = None
    """Whether the finished run has met the requirements of its trials. None if it has none, or is not finished."""
    verdict: str | None = None
    """A sentence on why it has passed or failed."""

    @classmethod
    def of(cls, run: Run) -> Self:
        status = run.status()
        status |= {"best_return": status["best"] and status["best"]["return_mean"], "path": run.path}
        return cls(**{field.name: status[field.name] for field in dataclasses.fields(cls)})

    def _repr_html_(self) -> str | None:
        """The run's status and plots, unless it has since been deleted or has trained on."""
        try:
            status = Run(self.path).status()
        except DqnflowError:
            return None
        return status_report(status)._repr_html_() if status["step"] == self.step else None
