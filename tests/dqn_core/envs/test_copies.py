"""Simulators whose copies are not independent, and wrappers around vectors."""

import gymnasium as gym
import numpy as np
import pytest

from dqn_core.envs.vector import Members
from dqn_core.errors import InputError
from dqn_core.policy.evaluation import evaluate
from dqn_core.policy.policy import Policy
from dqnflow.launch import plan_run
from tests.support.plants import LEVEL, ONE_ENGINE
from tests.support.runs import TINY, train

SEEDED_ONCE = "tests.support.plants:SeededOnce-v0"


def test_copies_that_drive_one_engine_are_refused_unless_each_has_a_process(workspace):
    with pytest.raises(InputError, match=r"stepping one moved another.* env.workers: 2"):
        plan_run(workspace, "cartpole", {"env": {"id": ONE_ENGINE, "count": 2}})
    for env in ({"id": ONE_ENGINE, "workers": 2}, {"id": LEVEL}, {"id": SEEDED_ONCE}):
        assert plan_run(workspace, "cartpole", {"env": env | {"count": 2}}).spec.env.count == 2


@pytest.mark.parametrize(("env", "different"), [(SEEDED_ONCE, 6), (LEVEL, 1)])
def test_copies_that_ignore_their_seeds_do_not_count_one_episode_several_times(workspace, caplog, env, different):
    run = train(workspace, "cartpole", TINY | {"env": {"id": env, "count": 4}, "stop.steps": 128})
    policy = Policy.load(run.policy_path("last"))
    returns = evaluate(policy, policy.spec.eval.model_copy(update={"episodes": 6}), 0).returns
    assert (len(returns), len(set(returns))) == (6, different)
    assert ("plays the same episodes" in caplog.text) == (different > 1)


def test_a_vectors_masks_are_found_through_its_wrappers():
    vector = gym.make_vec("CartPole-v1", 2)
    vector.action_masks = lambda: np.eye(2, dtype=bool)
    members = Members(gym.wrappers.vector.ClipReward(vector, -1, 1))
    members.reset(0)
    assert [env.first[1]["action_mask"].tolist() for env in members.envs] == [[True, False], [False, True]]
