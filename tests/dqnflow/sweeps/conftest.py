import logging
from functools import partial
from unittest import mock

import pytest

from dqn_core.errors import CardTaken, RunError
from dqn_core.runs.workspace import Workspace
from dqnflow.sweeps import driver, local, tuning
from dqnflow.sweeps.run_process import CARD_TAKEN
from tests.support.mirrors import Machine

CORES = 4


class InProcess:
    """Stands in for `Child`, so that what the sweep decides can be tested in milliseconds."""

    def __init__(self):
        self.started, self.live, self.most_threads, self.hooks = [], {}, 0, {}
        self.deaths = []
        """The next processes die at once, and leave their runs in these states."""

    def start(self, module, env, log_path):
        child = mock.Mock(stop_reason=None)
        child.send.side_effect = partial(self._begin, child)
        return child

    def _begin(self, child, order):
        workspace, name = Workspace(order["home"]), order["name"]
        self.started.append(name)
        self.live[name] = (workspace.has(name) and workspace.run(name).record()["spec"]["train"]["threads"]) or CORES
        self.most_threads = max(self.most_threads, sum(self.live.values()))

        def close(grace_seconds=0):
            del self.live[name]
            if self.deaths:
                workspace.run(name).set_state(self.deaths.pop(0))
                return -9
            try:
                Machine(workspace).resume(order["overrides"], self.hooks.pop(name, None), name, order["mirror"])
            except (CardTaken, RunError) as error:
                child.listen.call_args.args[0]((logging.ERROR, str(error)))
                return CARD_TAKEN if isinstance(error, CardTaken) else 1
            return 0

        child.close = close


@pytest.fixture
def children(monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", "unused")
    monkeypatch.setattr(local, "Child", fake := InProcess())
    monkeypatch.setattr(local, "CAN_FORK", False)
    monkeypatch.setattr(local, "available_cores", lambda: CORES)
    monkeypatch.setattr(local.LocalExecutor, "poll_seconds", 0)
    for module in (driver, tuning):
        monkeypatch.setattr(module, "SweepTracker", mock.Mock(**{"return_value.wait_for_id.return_value": None}))
    return fake
