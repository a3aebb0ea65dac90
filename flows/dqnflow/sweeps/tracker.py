"""A sweep's handle on the process that keeps its parent run in MLflow."""

import logging
from collections.abc import Callable

from dqn_core.processes.helper import Helper
from dqn_core.retrying import wait_for
from dqn_core.sweeps.sweep import Sweep

logger = logging.getLogger(__name__)

_START_SECONDS = 300.0
_END_SECONDS = 30.0


class SweepTracker:
    """If the sweep is killed, that process marks the parent run as failed."""

    def __init__(self, sweep: Sweep) -> None:
        self._helper = Helper("dqnflow.sweeps.tracker_process", sweep.workspace.home, sweep.name)
        self._answer: dict[str, str] = {}
        self._helper.relay(self._answer.update)
        self.tell = self._helper.send
        """It takes the sweep's state and its reason. `running` says that there is something new on disk."""

    def wait_for_id(self, is_stopped: Callable[[], bool]) -> str | None:
        """The parent run's id, or None if MLflow is down."""
        wait_for(lambda: self._answer or self._helper.incoming.closed or is_stopped(), _START_SECONDS)
        if "id" not in self._answer and not is_stopped():
            cause = self._answer.get("error", "no answer")
            logger.warning("MLflow cannot be written (%s). The sweep goes on with no parent run.", cause)
        return self._answer.get("id")

    def close(self) -> None:
        self._helper.end(_END_SECONDS)
