from tests.support.runs import TINY, train


def mixed_outputs(context):
    return {"score": 1.5, "figure": object(), "huge": "x" * 2**20, "passed": True}


def test_an_output_that_cannot_be_kept_costs_none_of_the_others(workspace, caplog):
    run = train(workspace, "cartpole", TINY | {"pipeline.mine": {"task": f"{__name__}:mixed_outputs", "at": "end"}})
    assert run.status()["stages"]["mine"]["outputs"] == {"score": 1.5, "passed": True}
    assert "under 'figure'" in caplog.text
    assert "under 'huge'" in caplog.text
