"""`agent.n_step_scale`: returns that shorten as a run goes on."""

import pytest

from dqn_core.networks.memory import SELECTION
from dqnflow.launch import create_run
from tests.support.runs import TINY, UNSCALED, cut_at, fingerprint, finish, history, opened, train
from tests.support.toys import COUNTER

ENDLESS = {"env": {"id": COUNTER, "kwargs": {"lengths": [10_000]}}}
SHORTENING = (
    TINY
    | UNSCALED
    | {"agent.gamma": 0.5, "agent.n_step": 4, "agent.n_step_scale": {"end": 0, "after": 100, "steps": 200}}
)
RECURRENT = {"network.recurrent": {"size": 4}, "train.sequence_length": 4, "train.kernels": "torch"}


def batch_at(session, step):
    session.train_until(step)
    return session.trainer.experience.batches()[-1]


def sums_in(batch):
    """Each kind of transition, as its reward, its discount and the steps that it spans."""
    spans = (batch.next_inputs["observation"] - batch.inputs["observation"]).ravel()
    return set(zip(batch.reward.tolist(), batch.discount.tolist(), spans.tolist(), strict=True))


def test_reward_discount_and_next_observation_shorten_together_down_to_one_step(workspace):
    with opened(create_run(workspace, ENDLESS, None, SHORTENING)) as session:
        found = [sums_in(batch_at(session, step)) for step in (120, 168, 216, 264, 400)]
    assert found == [{(1.875, 0.0625, 4)}, {(1.75, 0.125, 3)}, {(1.5, 0.25, 2)}, {(1, 0.5, 1)}, {(1, 0.5, 1)}]


def test_the_length_is_logged_only_where_it_varies(workspace):
    overrides = SHORTENING | {"stop.steps": 300, "train.log_every": 100}
    assert history(train(workspace, ENDLESS, overrides), "train/n_step") == [(100, 4), (200, 2), (300, 1)]
    assert not history(train(workspace, ENDLESS, overrides | {"agent.n_step_scale": {}}), "train/n_step")


def test_a_recurrent_network_bootstraps_from_where_the_shorter_sum_ends(workspace):
    with opened(create_run(workspace, ENDLESS, None, SHORTENING | RECURRENT)) as session:
        for step, steps in ((120, 4), (216, 2)):
            batch = batch_at(session, step)
            now, following = (inputs[SELECTION].argmax(-1) for inputs in (batch.inputs, batch.next_inputs))
            assert ((following - now).unique().tolist(), batch.discount.unique().tolist()) == ([steps], [0.5**steps])


def test_a_phase_that_sets_the_start_begins_the_schedule_again(workspace):
    again = {"agent.n_step_scale": {"start": 0.75, "after": 0}}
    phases = {
        "first": {"task": "train_epoch", "until": {"steps": 400}},
        "second": {"task": "train_epoch", "needs": ["first"], "set": again},
    }
    run = train(workspace, ENDLESS | {"pipeline": phases}, SHORTENING | {"stop.steps": 424, "replay.prioritized": {}})
    with opened(run) as session:
        assert sums_in(session.trainer.experience.batches()[-1]) == {(1.75, 0.125, 3)}


@pytest.mark.parametrize("overrides", [{"replay.prioritized": {}, "train.overlap": True}, RECURRENT])
def test_a_resume_is_exact_while_the_sums_shorten(workspace, overrides):
    spec, overrides = {"env": {"id": "CartPole-v1"}}, SHORTENING | overrides | {"stop.steps": 280}
    broken = cut_at(create_run(workspace, spec, None, overrides), (126, 130, 140, 176, 180), lost=6)
    assert fingerprint(finish(broken)) == fingerprint(train(workspace, spec, overrides))
