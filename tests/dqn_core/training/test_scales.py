"""With the defaults, learning does not depend on the units of rewards or observations."""

import gymnasium as gym
import numpy as np
import pytest

from dqn_core.policy.policy import Policy
from tests.support.runs import NO_REPORTS, TINY, finish, history, train
from tests.support.toys import RECALL


class OtherUnits(gym.Wrapper):
    def __init__(self, env, reward=1.0, factor=1.0, shift=0.0):
        super().__init__(env)
        self.reward, self.factor, self.shift = reward, factor, shift
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return np.float32(observation * self.factor + self.shift), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return np.float32(observation * self.factor + self.shift), reward * self.reward, *rest


def in_units(env, **units):
    return {"env": env | {"wrappers": [{"name": "tests.dqn_core.training.test_scales:OtherUnits", "kwargs": units}]}}


@pytest.mark.parametrize("continuous", [False, True], ids=["dqn", "sac"])
@pytest.mark.parametrize(("reward", "factor", "shift"), [(1000, 0.001, 5), (0.001, 1000, -30_000)])
def test_a_task_is_learned_in_any_units_and_reported_in_them(workspace, continuous, reward, factor, shift):
    env = {"id": RECALL, "count": 4, "kwargs": {"continuous": continuous}}
    short = {"replay.prefill": 200, "stop.steps": 800, "train.log_every": 200, "network.hidden": [32, 32]}
    run = train(workspace, in_units(env, reward=reward, factor=factor, shift=shift), NO_REPORTS | short)
    assert 0.85 <= history(run, "eval/return_mean")[-1][1] / reward <= 1.001  # chance earns 0.5 at most
    for key in ("episode/q0", "eval/avg_max_q", "train/q_mean"):
        assert 0.1 < history(run, key)[-1][1] / reward < 1.1


@pytest.mark.parametrize(("simulator", "kind"), [("CartPole-v1", "dqn"), ("Pendulum-v1", "td3")])
def test_units_that_round_alike_give_the_same_weights_even_after_a_resume(workspace, simulator, kind):
    def weights(run):
        found = Policy.load(run.policy_path("last")).network.named_parameters()
        return {name: parameter.tolist() for name, parameter in found}

    settings = TINY | {"agent.kind": kind, "stop.steps": 300, "train.kernels": "torch"}
    plain = train(workspace, in_units({"id": simulator}), settings)
    scaled = train(workspace, in_units({"id": simulator}, reward=1024, factor=1 / 512), settings | {"stop.steps": 170})
    assert weights(scaled) != weights(plain)
    assert weights(finish(scaled, {"stop.steps": 300})) == weights(plain)


def test_the_unit_of_rewards_is_the_spread_of_the_discounted_returns(workspace):
    env = {"id": "tests.support.toys:Counter-v0", "count": 2, "kwargs": {"lengths": [2], "rewards": [4, -10]}}
    run = train(workspace, {"env": env}, TINY | {"agent": {"gamma": 0.5, "return_scale": 2}, "stop.steps": 64})
    # The running returns are 4 and 0.5 × 4 − 10 in turn, which lie 6 from their mean.
    assert Policy.load(run.policy_path("last")).network.preprocess.reward_unit == pytest.approx(6 / 2)
