import pytest

from benchmarks.chaos import Chaos, project


@pytest.mark.system
def test_a_short_chaos_run_equals_the_unbroken_one(workspace, prefect_server):
    chaos = Chaos(workspace, prefect_server.env, project(workspace.home, 2400))
    assert chaos.unleash(kills=3, seed=1) == []
    assert chaos.kills["at work"] + chaos.kills["in start-up"] == 3
    assert chaos.kills["at work"] > 0
