import numpy as np

from dqn_core.algorithms.prefetcher import make_sampler
from dqnflow.launch import create_run
from tests.support.runs import PLAIN, TINY, history, opened, train
from tests.support.toys import COUNTER


def everything_stored(workspace, overrides):
    run = create_run(workspace, {"env": {"id": COUNTER}}, None, {**TINY, **PLAIN, **overrides})
    with opened(run) as session:
        session.train_until(60)
        session.checkpoint()
        sampler = make_sampler(session.trainer.spec, session.trainer.log)
        return run, sampler.load(np.array(sampler.ready))


def test_autoreset_joins_no_two_episodes(workspace):
    run, batch = everything_stored(workspace, {"env.count": 2, "env.kwargs": {"lengths": [3, 5], "truncate": True}})
    assert (batch.next_observation["observation"] - batch.observation["observation"] == 1).all()
    assert (batch.discount > 0).all()
    assert sorted(length for _, length in history(run, "episode/length")) == [3] * 10 + [5] * 6


def test_the_learner_sees_clipped_lives_and_the_log_sees_whole_games(workspace):
    game = {"lengths": [3], "rewards": [5, 30, 10], "lose_life_at": 2}
    overrides = {"env.kwargs": game, "agent": {"clip_rewards": True, "life_loss": True, "gamma": 0.5}}
    run, batch = everything_stored(workspace, overrides)
    assert batch.reward[:3].tolist() == [1, 1, 1]
    assert batch.discount[:3].tolist() == [0.5, 0, 0]
    assert history(run, "episode/return")[:2] == [(3, 45), (6, 45)]


def test_the_actor_sees_the_stacks_that_are_sampled_later(workspace):
    overrides = {**TINY, **PLAIN, "env": {"count": 2, "stack": 4, "kwargs": {"lengths": [3, 5]}}, "replay.prefill": 0}
    run = create_run(workspace, {"env": {"id": COUNTER}, "agent": {"epsilon": {"start": 0, "end": 0}}}, None, overrides)
    with opened(run) as session:
        agent, act, seen = session.trainer.algorithm, session.trainer.algorithm.act, []
        agent.act = lambda inputs, *rest: (seen.extend(inputs["observation"].numpy().copy()), act(inputs, *rest))[1]
        session.train_until(40)
        sampled = make_sampler(session.trainer.spec, session.trainer.log).load(np.arange(38))
        np.testing.assert_array_equal(sampled.observation["observation"], seen[:38])


def test_updates_keep_their_ratio_whatever_the_number_of_environments(workspace):
    for count in (1, 3, 8):
        status = train(workspace, "cartpole", {**TINY, "env.count": count, "train.round_steps": 24}).status()
        assert (status["step"], status["updates"], status["replay"]["size"]) == (600, (576 - 100) // 4, 300)


def test_the_loop_yields_an_event_for_each_step_and_goes_on_where_it_was_left(workspace):
    overrides = {**TINY, "env": {"count": 2, "kwargs": {"lengths": [3]}}, "train.round_steps": 4}
    with opened(create_run(workspace, {"env": {"id": COUNTER}}, None, overrides)) as session:
        events = [next(session.trainer.run(100)), *session.trainer.run(8)]
    assert [(event.step, event.ends_round) for event in events] == [(2, False), (4, True), (6, False), (8, True)]
    assert [[episode[:3] for episode in event.episodes] for event in events] == [[], [], [(5, 3, 3), (6, 3, 3)], []]
