"""Hindsight replay, against values worked out by hand. A walk takes 4 steps of one unit, and γ is a half."""

import numpy as np
import pytest

from dqn_core.algorithms import DQN, Experience
from dqn_core.errors import InputError
from dqn_core.policy.evaluation import evaluate
from dqn_core.policy.policy import Policy
from dqn_core.replay import Field, ReplayLog
from dqn_core.replay.futures import last_rows, next_values
from dqn_core.spec.evaluation import EvalSpec
from dqnflow.launch import create_run, plan_run
from tests.support.children import copy_of
from tests.support.goals import FAR, walk
from tests.support.runs import TINY, cut_at, finish, history, opened, train

ACHIEVED, DESIRED, STEPS = (f"observation.{key}" for key in ("achieved_goal", "desired_goal", "observation"))
HINDSIGHT = TINY | {"replay.hindsight": {}, "train.kernels": "torch"}
BY_HAND = HINDSIGHT | {
    "agent": {"kind": "sac", "gamma": 0.5, "n_step": 1, "return_scale": None},
    "network.normalize": False,
    "env.kwargs.box": True,
    "env.count": 2,
    "replay.hindsight": {"share": 1},
    "train.batch_size": 256,
    "train.steps_per_update": 8,
}


def batch_of(workspace, env, overrides=None, steps=112):
    """The last batch that was drawn before that step."""
    with opened(create_run(workspace, {"env": env}, None, BY_HAND | (overrides or {}))) as session:
        session.train_until(steps)
        return session.trainer.experience.batches()[-1]


def outcomes(batch):
    """Each kind of transition as (steps so far, steps to the goal): (reward, discount, steps that it spans)."""
    now, following = ({k: v.flatten(1)[:, -1] for k, v in each.items()} for each in (batch.inputs, batch.next_inputs))
    assert now[DESIRED].equal(following[DESIRED])
    columns = (now[STEPS], now[DESIRED] - now[ACHIEVED], batch.reward, batch.discount, following[STEPS] - now[STEPS])
    rows = set(zip(*(column.round(decimals=4).tolist() for column in columns), strict=True))
    found = {row[:2]: row[2:] for row in rows}
    assert len(found) == len(rows)
    return found


def for_each_future(outcome, length=4):
    return {(t, away): outcome(t, away) for t in range(length) for away in range(1, length - t + 1)}


GOES_ON = for_each_future(lambda t, away: (0 if away == 1 else -1, 0.5, 1))
ENDS = for_each_future(lambda t, away: (0, 0, 1) if away == 1 else (-1, 0.5, 1))


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (walk("WithTerminated"), GOES_ON),
        (walk("WithTerminated", ends=True), ENDS),
        (walk(goal=2), GOES_ON),  # its episodes pass their goals
        (walk(goal=4, ends=True), ENDS),
        (walk(ends=True), ENDS),  # no episode has succeeded yet
        (walk("Unimplemented", ends=True), ENDS),
        (walk("OneAtATime", ends=True), ENDS),
        (walk("Dense"), for_each_future(lambda t, away: (1 - away, 0.5, 1))),
        (walk("Dense", goal=4, ends=True), for_each_future(lambda t, away: (1 - away, 0.5 * (away > 1), 1))),
        (walk("WithCost", goal=2), for_each_future(lambda t, away: (-(away > 1) - (t + 1) / 8, 0.5, 1))),
        (walk(goal=2, wrappers=["Doubled"]), for_each_future(lambda t, away: (-2 * (away > 1), 0.5, 1))),
        (walk(goal=2, crash_at=4), GOES_ON | {(3, 1): (-5, 0, 1)}),
        (walk("WithTerminated", ends=True, crash_at=4), ENDS | {(3, 1): (-5, 0, 1)}),
        (walk("Vector", ends=True), ENDS),
        (walk("MovingGoal"), for_each_future(lambda t, away: (-(away > 1) - (t + 1) / 8, 0.5, 1))),
    ],
)
def test_one_step_gets_the_reward_and_the_ending_of_its_new_goal(workspace, env, expected):
    assert outcomes(batch_of(workspace, env)) == expected


def test_three_steps_end_at_the_new_goal(workspace):
    by_distance = {1: (0, 0, 1), 2: (-1, 0, 2), 3: (-1.5, 0, 3), 4: (-1.75, 0.125, 3)}
    batch = batch_of(workspace, walk(ends=True), {"agent.n_step": 3})
    assert outcomes(batch) == for_each_future(lambda t, away: by_distance[away])


def test_three_steps_go_past_a_goal_that_ends_nothing_and_stop_at_the_time_limit(workspace):
    assert outcomes(batch_of(workspace, walk("WithTerminated"), {"agent.n_step": 3})) == {
        **{(t, 1): (-0.75, 0.125, 3) for t in (0, 1)},
        **{(t, 2): (-1.25, 0.125, 3) for t in (0, 1)},
        **{(t, 3): (-1.5, 0.125, 3) for t in (0, 1)},
        (0, 4): (-1.75, 0.125, 3),
        (2, 1): (-0.5, 0.25, 2),
        (2, 2): (-1, 0.25, 2),
        (3, 1): (0, 0.5, 1),
    }


def test_every_frame_of_a_stack_shows_the_new_goal_and_a_fifth_keep_the_real_one(workspace):
    batch = batch_of(workspace, walk(), {"env.stack": 3, "replay.hindsight.share": 0.8})
    goals = np.concatenate([batch.inputs[DESIRED], batch.next_inputs[DESIRED]], 1)[:, :, 0]
    assert goals.shape == (256, 6)
    assert (goals == goals[:, :1]).all()
    assert 0.12 < (goals[:, 0] >= FAR).mean() < 0.28
    assert outcomes(batch)[2, FAR - 2] == (-1, 0.5, 1)


def test_an_unfinished_episode_that_is_longer_than_the_window_gives_its_own_later_goals(workspace):
    small = {"replay.capacity": 40, "replay.cache_mb": 0, "train.steps_per_update": 16}
    found = outcomes(batch_of(workspace, walk(length=1000, goal=2000), small, steps=400))
    # The batch was drawn after 192 steps of each environment, of which the window holds 20.
    assert {t for t, _ in found} == set(range(172, 191))
    assert {t + away for t, away in found} <= set(range(173, 192))
    assert max(t + away for t, away in found) == 191


def test_the_future_of_a_row_is_found_in_episodes_of_any_length(tmp_path):
    lengths, field = [[1, 70, 2, 33], [64, 1, 1, 9]], Field((), "int64")
    with ReplayLog.create(tmp_path, observation=field, action=field, capacity=500, streams=2, cache_bytes=0) as log:
        for stream, own in enumerate(lengths):
            for number, length in enumerate(own):
                for step in range(length):
                    log.add(step, 0, 0, stream=stream)
                if (stream, number) != (1, 3):
                    log.end_episode(length, stream=stream)
        for stream, expected in enumerate([[0, *[70] * 70, 72, 72, *[105] * 33], [*[63] * 64, 64, 65, *[73] * 8]]):
            rows, streams = np.arange(len(expected)), np.full(len(expected), stream)
            assert last_rows(log, streams, rows).tolist() == expected
            following = next_values(log, "observation", streams, rows)
            assert (following == log.columns["observation"].read(streams, rows) + 1).all()


def test_running_statistics_cover_the_new_goals_and_their_rewards(workspace):
    overrides = BY_HAND | {"network.normalize": "running", "agent.return_scale": 1}
    with opened(create_run(workspace, {"env": walk("Bonus")}, None, overrides)) as session:
        session.train_until(112)
        batch, statistics = session.trainer.experience.batches()[-1], session.trainer.network.preprocess.statistics
    achieved, desired = statistics[ACHIEVED], statistics[DESIRED]
    # Achieved goals average 1.5 beyond their starts, and desired ones 100.
    assert desired.mean.item() == pytest.approx(achieved.mean.item() + (FAR - 1.5) / 2)
    goals, places = (
        x * each.std + each.mean for x, each in ((batch.inputs[DESIRED], desired), (batch.inputs[ACHIEVED], achieved))
    )
    assert set((goals - places).round(decimals=2).flatten().tolist()) == {1, 2, 3, 4}
    assert batch.inputs[DESIRED].abs().max() < 2
    assert set(batch.reward.tolist()) == {0, 5}  # a success is worth 1,000, and a fifth of that is the unit


def test_a_wrapper_may_bring_its_own_compute_reward(workspace):
    batch = batch_of(workspace, walk(wrappers=["ShrunkWithReward"]))
    away = (10 * (batch.inputs[DESIRED] - batch.inputs[ACHIEVED])).round().flatten()
    assert batch.reward.tolist() == ((away == 1).float() - 1).tolist()


def test_a_phase_relabels_all_of_replay_by_its_own_simulator(workspace):
    phases = {
        "pipeline.train.until.steps": 128,
        "pipeline.exact": {
            "task": "train_epoch",
            "needs": ["train"],
            "set": {"env.kwargs": {"tolerance": 0.5, "goal": 4}},
        },
    }
    with opened(
        create_run(workspace, {"env": walk(goal=5, ends=True, tolerance=1.5)}, None, BY_HAND | phases)
    ) as session:
        session.begin_phase()
        session.train_until(128)
        assert outcomes(session.trainer.experience.batches()[-1])[0, 2] == (0, 0, 1)
        session.begin_phase()
        session.train_until(160)
        assert outcomes(session.trainer.experience.batches()[-1]) == ENDS


def test_an_offline_run_relabels_the_replay_of_another(workspace):
    first = train(workspace, {"env": walk(ends=True)}, BY_HAND | {"replay.hindsight": None, "stop.steps": 40})
    assert outcomes(batch_of(workspace, walk(ends=True), {"init": {"replay": first.name, "offline": True}}, 16)) == ENDS


class OwnTarget(DQN):
    def td_target(self, batch):
        self.log_metric("hits", (batch.reward == 0).float())
        return super().td_target(batch)


@pytest.mark.parametrize(
    "overrides",
    [
        {"agent.kind": f"{__name__}:OwnTarget", "agent.n_step": 3, "env.stack": 2, "replay.prioritized": {}},
        {"agent.kind": "ddpg", "env.kwargs.box": True, "train.overlap": True},
        {"agent.kind": "td3", "env.kwargs.box": True, "env.workers": 1, "replay.cache_mb": 0},
    ],
)
def test_a_resume_at_any_step_is_exact(workspace, tmp_path, overrides):
    short = {"env.count": 2, "stop.steps": 200, "replay.capacity": 60, "replay.prefill": 40, "pipeline.evaluate": None}
    broken = create_run(workspace, {"env": walk(goal=9, length=11)}, None, HINDSIGHT | short | overrides)
    unbroken = copy_of(broken, tmp_path / "unbroken")
    cut_at(broken, (48, 102, 126), lost=20)
    finish(unbroken, {"env.workers": 0})
    assert (finish(broken).status()["weights_sha256"], history(broken)) == (
        unbroken.status()["weights_sha256"],
        history(unbroken),
    )
    assert history(broken, "train/loss")


@pytest.mark.parametrize(
    ("env", "rate"),
    [
        (walk(goal=4, reports=True), 1),
        (walk(goal=3, reports=True), 0),  # it has walked on
        (walk(goal=3, ends=True), 1),
        (walk("WithCost", goal=4), 1),
        (walk(), 0),
        (walk("Dense", goal=4), None),
    ],
)
def test_evaluation_reports_how_many_episodes_end_in_success(workspace, env, rate):
    run = train(workspace, {"env": env}, HINDSIGHT | {"stop.steps": 16})
    assert [value for _, value in history(run, "eval/success_rate")] == ([] if rate is None else [rate])
    assert evaluate(Policy.load(run.policy_path()), EvalSpec(episodes=3), 0).to_json().get("success_rate") == rate


class Empty(Experience):
    draw = batches = state = load_state = lambda *_: None


class OtherExperience(DQN):
    experience_class = Empty


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        ({"id": "CartPole-v1"}, {}, "has no such achieved_goal"),
        (walk(), {"env.leave_out": ["desired_goal"]}, "has no such desired_goal"),
        (walk("NoReward"), {}, "has no method compute_reward"),
        (walk(wrappers=["Shrunk"]), {}, "has a wrapper that changes the achieved_goal"),
        (walk(wrappers=["DoubledInStep"]), {}, "gave a reward of -2 where its compute_reward gives -1"),
        (walk("Faulty", fault="ignores the goal"), {}, "the same compute_reward for every goal"),
        (walk("Faulty", fault="multiplies"), {}, r"info\['cost'\] changes what a goal is worth"),
        (walk("Faulty", fault="overrides"), {}, r"info\['crashed'\] changes what a goal is worth"),
        (walk("Faulty", fault="reads success"), {}, "is true only of the real goal"),
        (walk(), {"agent.kind": f"{__name__}:OtherExperience"}, "learns from other experience"),
        (walk(), {"agent.kind": "ppo"}, "does not suit ppo"),
        (walk(), {"network.recurrent": {}}, "network.recurrent"),
    ],
)
def test_what_relabelling_would_falsify_is_refused(workspace, env, overrides, message):
    with pytest.raises(InputError, match=message) as refusal:
        plan_run(workspace, {"env": env}, {"replay.hindsight": {}} | overrides)
    assert "replay.hindsight" in str(refusal.value)


@pytest.mark.parametrize(("kind", "is_slow"), [("Walk", False), ("WithCost", False), ("OneAtATime", True)])
def test_a_plan_warns_of_a_compute_reward_that_takes_no_batches(workspace, kind, is_slow):
    warnings = plan_run(workspace, {"env": walk(kind)}, HINDSIGHT).warnings
    assert any("one pair of goals at a time" in warning for warning in warnings) == is_slow
