"""A sweep's handle on the process that keeps its parent run in MLflow."""

import logging
from collections.abc import Callable

from dqn_core.processes.child import Child
from dqn_core.retrying import wait_for
from dqn_core.sweeps.sweep import Sweep

logger = logging.getLogger(__name__)

_START_SECONDS = 300.0
_END_SECONDS = 30.0


class SweepTracker:
    """Keeps the sweep's parent run in MLflow from another process, which marks it as failed if the sweep is killed."""

    def __init__(self, sweep: Sweep) -> None:
        self._child = Child.start("dqnflow.sweeps.tracker_process", sweep.workspace.home, sweep.name)
        self._answer: dict[str, str] = {}
        self._child.listen(self._answer.update)

    def tell(self, state: tuple[str, str | None]) -> None:
        """Send the sweep's state and its reason. `running` says that there is something new on disk."""
        self._child.send(state)

    def wait_for_id(self, is_stopped: Callable[[], bool]) -> str | None:
        """The parent run's id, or None if MLflow is down."""
        wait_for(lambda: self._answer or self._child.incoming.closed or is_stopped(), _START_SECONDS)
        if "id" not in self._answer and not is_stopped():
            cause = self._answer.get("error", "no answer")
            logger.warning("MLflow cannot be written (%s). The sweep goes on with no parent run.", cause)
        return self._answer.get("id")

    def close(self) -> None:
        self._child.close(_END_SECONDS)
