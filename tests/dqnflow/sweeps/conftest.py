from unittest import mock

import pytest

from dqn_core.errors import CardTaken, RunError
from dqnflow.sweeps import driver, local, tuning
from tests.support.mirrors import Machine


class InProcess:
    """Stands in for the child processes, so that what the sweep decides can be tested in milliseconds."""

    def __init__(self):
        self.started, self.live, self.most_threads, self.hooks = [], {}, 0, {}

    def __call__(self, sweep, name, order, threads, env):
        child = mock.Mock(threads=threads, **{"found_card_taken.return_value": False})
        self.started.append(name)
        self.live[name] = threads
        self.most_threads = max(self.most_threads, sum(self.live.values()))

        def outcome():
            del self.live[name]
            try:
                Machine(sweep.workspace).resume(order["overrides"], self.hooks.pop(name, None), name, order["mirror"])
            except (CardTaken, RunError) as error:
                child.found_card_taken.return_value = isinstance(error, CardTaken)
                return str(error)

        child.outcome = outcome
        return child


@pytest.fixture
def children(monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", "unused")
    monkeypatch.setattr(local, "_Child", fake := InProcess())
    monkeypatch.setattr(local, "available_cores", lambda: 4)
    monkeypatch.setattr(local.LocalExecutor, "poll_seconds", 0)
    for module in (driver, tuning):
        monkeypatch.setattr(module, "SweepTracker", mock.Mock(**{"return_value.wait_for_id.return_value": None}))
    return fake
