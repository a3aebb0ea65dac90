"""A sensor's glitch leaves the running statistics, and so the learning, as they would be without it."""

import gymnasium as gym
import numpy as np
import pytest

from dqn_core.networks.running import RunningStatistics
from dqn_core.policy.policy import Policy
from dqn_core.replay import Field, ReplayLog
from dqn_core.training.glitches import GlitchFilter
from tests.support.runs import NO_REPORTS, history, train
from tests.support.toys import RECALL

NOISE = np.random.default_rng(0).normal(size=640).astype(np.float32)
STEPS = np.arange(640)


class Glitch(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        if self.np_random.random() < 0.01:
            return np.full_like(observation, 1e30), -3e38, *rest
        return observation, reward, *rest


@pytest.mark.parametrize("kind", ["dqn", "ppo"])
def test_a_task_is_learned_in_spite_of_glitches(workspace, caplog, kind):
    env = {"id": RECALL, "count": 4, "wrappers": [{"name": f"{__name__}:Glitch"}]}
    short = {"stop.steps": 1024, "train.round_steps": 128, "network.hidden": [32, 32], "train.kernels": "torch"}
    short |= {"agent.kind": kind, "train.epoch_steps": 1024, "eval.episodes": 20, "replay.prefill": 128}
    run = train(workspace, {"env": env}, NO_REPORTS | short | {"pipeline.evaluate.set": {"env": {"wrappers": []}}})
    assert history(run, "eval/return_mean")[-1][1] == 1
    preprocess = Policy.load(run.policy_path("last")).network.preprocess
    assert preprocess.reward_unit < 1
    assert preprocess.statistics["observation"].std.max() < 1
    assert caplog.text.count("observation[0] is 1e+30 at replay's step") == 1
    assert caplog.text.count("reward is -3e+38 at replay's step") == 1


def filtered(folder, values):
    """Count the values as observations, round by round. Return their spread, and what is left of them as rewards."""
    log = ReplayLog.create(folder / "log", observation=Field((), "float32"), action=Field((), "int64"), capacity=1000)
    for value in values:
        log.add(value, 0, value, False)
    statistics, glitches, rewards = RunningStatistics(()), GlitchFilter(log), [np.zeros(1)]
    for rows in STEPS.reshape(-1, 32):
        statistics.add(glitches.observations("observation", 0 * rows, rows, statistics))
        rewards.append(glitches.rewards(0 * rows, rows, np.abs(np.concatenate(rewards)).max()))
    log.close()
    return float(statistics.std), np.concatenate(rewards[1:])


@pytest.mark.parametrize(
    ("offset", "where", "wild"),
    [(0, [0], 65_535), (0, [300, 301], -9999), (1e5, [3, 400], 0), (0, STEPS[::4], 3e38)],
    ids=["first", "sentinel", "dropout", "no echo"],
)
def test_wild_readings_do_not_widen_the_spread(tmp_path, offset, where, wild):
    values = NOISE + offset
    values[where] = wild
    assert filtered(tmp_path, values)[0] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    "values",
    [NOISE * 1e20, np.where(STEPS == 500, 1e6, 0), np.where(STEPS % 8 == 0, 5e3, NOISE), NOISE + 1e6 * (STEPS >= 320)],
    ids=["large units", "rare prize", "pulses", "new level"],
)
def test_a_real_signal_counts_in_full(tmp_path, values):
    values = values.astype(np.float32)
    spread, rewards = filtered(tmp_path, values)
    assert spread == pytest.approx(values.astype(float).std(), rel=1e-4)
    assert rewards.tolist() == values.tolist()
