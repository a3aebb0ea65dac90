"""The best policy, when a resume changes how policies are scored."""

import pytest

from dqn_core.planning.amend import amend
from tests.support.runs import TINY, finish, history, interrupted, train
from tests.support.toys import COUNTER

LONG = {"env": {"id": COUNTER, "kwargs": {"lengths": [50]}}}
SCORED = TINY | {"stop.steps": 200, "train.epoch_steps": 150, "eval.max_episode_steps": 50}


@pytest.mark.parametrize(
    ("key", "steps"), [("eval.max_episode_steps", 300), ("pipeline.evaluate.with.max_episode_steps", 200)]
)
def test_the_best_policy_is_scored_again_under_new_rules(workspace, key, steps):
    run = train(workspace, LONG, SCORED)
    before, points = run.status()["best"], history(run, "eval/return_mean")
    assert before["return_mean"] == 50
    status = finish(run, {key: 10, "stop.steps": steps}).status()
    assert (status["best"]["return_mean"], status["eval_return"]) == (10, 10)
    assert history(run, "eval/return_mean")[: len(points)] == [points[0], (200, 10)], "the present score is replaced"


def test_an_earlier_best_stays_if_it_is_still_the_best_however_often_the_run_is_killed(workspace):
    pipeline = {"pipeline.evaluate.every": 150, "pipeline.evaluate.needs": []}
    run = train(workspace, LONG, SCORED | pipeline)
    assert run.status()["best"] == {"step": 150, "return_mean": 50}
    amend(run, {"eval.max_episode_steps": 10})
    assert interrupted(run) > 0
    assert run.status()["best"] == {"step": 150, "return_mean": 10}


def test_keys_that_change_no_score_leave_the_best_alone(workspace):
    run = train(workspace, LONG, SCORED)
    best = run.status()["best"]
    assert finish(run, {"env.on_error": "restart", "env.log_info": ["is_success"]}).status()["best"] == best
