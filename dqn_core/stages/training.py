"""All that the stages know of training. `Session` provides it."""

from typing import Protocol

from dqn_core.processes.stopping import StopControl
from dqn_core.runs.checkpoints import Checkpoint
from dqn_core.runs.run import Run
from dqn_core.session.metrics import MetricLog
from dqn_core.session.phase import Position
from dqn_core.session.stage_state import StageState
from dqn_core.spec.model import Spec
from dqn_core.training.clock import Clock
from dqn_core.training.machine import Machine
from dqn_core.training.saved_policies import SavedPolicies


class Training(Protocol):
    """The stages assign to none of these attributes, and training never calls the stages."""

    run: Run
    spec: Spec
    machine: Machine
    sees_images: bool
    control: StopControl
    clock: Clock
    metrics: MetricLog
    saved_policies: SavedPolicies
    stage_state: StageState

    @property
    def last_checkpoint(self) -> Checkpoint: ...

    def position(self) -> Position: ...

    def begin_phase(self) -> None: ...

    def add_evaluation(self, step: int, score: float) -> None: ...

    def forget_evaluations(self, *, rescore_best: bool) -> int | None: ...

    def keep_stage_state(self, state: StageState) -> None: ...

    def checkpoint(self) -> Checkpoint: ...

    def report_progress(self, stage: str) -> None: ...
