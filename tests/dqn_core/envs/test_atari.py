import gymnasium as gym
import numpy as np
import pytest

from dqn_core.algorithms.build import build_network
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pixels import shrink
from dqn_core.errors import InputError
from dqn_core.networks.tensors import weights_of
from dqn_core.policy.evaluation import evaluate
from dqn_core.policy.policy import Policy
from dqn_core.spec.env import EnvSpec, Pixels
from dqn_core.spec.reading.load import load_spec
from dqnflow.presets import PRESETS


def game(env_id, **atari):
    env = EnvFactory(EnvSpec(id=env_id, pixels={}, atari={"noop_max": 0, **atari}))()
    env.reset(seed=0)
    return env, env.unwrapped.ale


@pytest.mark.parametrize(
    ("env_id", "frames", "sticky"),
    [
        ("ALE/Pong-v5", 40, 0.25),
        ("PongNoFrameskip-v4", 40, 0),
        ("Pong-v4", 40, 0),
        ("BreakoutDeterministic-v4", 40, 0),
        ("SpaceInvadersDeterministic-v4", 30, 0),
    ],
)
def test_frames_are_skipped_once_and_the_id_decides_stickiness(env_id, frames, sticky, caplog):
    env, ale = game(env_id)
    start = ale.getEpisodeFrameNumber()
    for _ in range(10):
        observation, *_ = env.step(0)
    assert (ale.getEpisodeFrameNumber() - start, ale.getFloat("repeat_action_probability")) == (frames, sticky)
    assert (observation.shape, observation.dtype) == ((84, 84), np.uint8)
    assert ("no longer has" in caplog.text) == ("Deterministic" in env_id)


def test_frames_and_rewards_match_gymnasiums_preprocessing():
    ours, _ = game("SpaceInvadersNoFrameskip-v4")
    theirs = gym.wrappers.AtariPreprocessing(gym.make("SpaceInvadersNoFrameskip-v4"), noop_max=0)
    theirs.reset(seed=0)
    rewards = []
    for action in np.random.default_rng(0).integers(0, 6, 250):
        (frame, reward, *_), (expected_frame, expected_reward, *_) = ours.step(action), theirs.step(action)
        np.testing.assert_array_equal(frame, expected_frame)
        assert reward == expected_reward
        rewards.append(reward)
    assert max(rewards) > 1


def test_no_op_starts_vary_and_stickiness_can_be_set():
    env, ale = game("ALE/Pong-v5", noop_max=30, sticky=0)
    starts = {(env.reset(), ale.getEpisodeFrameNumber())[1] for _ in range(12)}
    assert len(starts) > 5
    assert max(starts) - min(starts) < 30
    assert ale.getFloat("repeat_action_probability") == 0


def test_fire_serves_every_life_of_one_game():
    env, _ = game("BreakoutNoFrameskip-v4", fire=True, max_frames=8000)
    lives_lost, terminated, truncated = 0, False, False
    while not (terminated or truncated):
        _, _, terminated, truncated, info = env.step(0)
        lives_lost += info["life_lost"]
    assert (lives_lost, terminated, truncated) == (5, True, False)


def test_a_policy_that_never_fires_stops_at_the_frame_cap():
    overrides = {"env.id": "BreakoutNoFrameskip-v4", "env.atari.max_frames": 600, "eval": {"episodes": 1, "epsilon": 0}}
    spec = load_spec("atari-2015", overrides, presets=PRESETS)
    spaces = EnvFactory(spec.env).spaces()
    weights = {name: np.zeros_like(array) for name, array in weights_of(build_network(spec, spaces)).items()}
    result = evaluate(Policy(spec, spaces, weights), spec.eval, seed=0)
    assert (result.returns, result.truncated) == ([0], [True])
    assert 140 <= result.lengths[0] <= 150


def test_a_crop_keeps_its_rectangle():
    frame = np.zeros((210, 160, 3), np.uint8)
    frame[34:194, 10:] = 200
    assert (shrink(frame, Pixels(crop={"offset": [34, 10], "size": [160, 150]})) == 200).all()
    assert shrink(frame, Pixels(size=[42, 30], grayscale=False)).shape == (42, 30, 3)
    with pytest.raises(InputError, match="outside the 210×160 frame"):
        EnvFactory(EnvSpec(id="MovingDot-v0", pixels={"crop": {"offset": [60, 0], "size": [160, 160]}}))()


def test_moving_dot():
    env = EnvFactory(EnvSpec(id="MovingDot-v0"))()
    frame, _ = env.reset(seed=0)
    assert (frame.shape, set(np.unique(frame)), env.action_space.n) == ((210, 160, 3), {0, 255}, 5)
    env.unwrapped.position = (50, 20)
    assert [env.step(action)[1] for action in (0, 1, 2, 3, 4)] == [0, -1, 1, 1, -1]
    assert [env.step(0)[3] for _ in range(95)] == [False] * 94 + [True]
