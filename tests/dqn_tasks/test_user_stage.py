from dqn_tasks.user_stage import _as_outputs


def test_an_output_that_cannot_be_kept_costs_none_of_the_others(caplog):
    returned = {"score": 1.5, "figure": object(), "huge": "x" * 2**20, "passed": True}
    assert _as_outputs(returned, "mine") == {"score": 1.5, "passed": True}
    assert "under 'figure'" in caplog.text
    assert "under 'huge'" in caplog.text
