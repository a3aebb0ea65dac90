import sys

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from minari.data_collector import EpisodeBuffer

from dqn_core.errors import InputError
from dqn_core.policy.policy import Policy
from tests.support.own_code import SHORT
from tests.support.own_networks import stored
from tests.support.recorded import read
from tests.support.runs import train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def test_a_data_set_is_replayed_step_for_step(workspace):
    env, episodes, seen = gym.make("CartPole-v1", max_episode_steps=12), [], []
    for seed in range(4):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            action = 0 if seed % 2 else len(steps) % 2
            observation, reward, terminated, truncated, _ = env.step(action)
            seen.append((observations[-1], observation, terminated))
            observations.append(observation)
            steps.append((action, reward, terminated, truncated))
        columns = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
        episodes.append(EpisodeBuffer(observations=observations, **{name: list(values) for name, values in columns}))
    minari.create_dataset_from_buffers("bench/pole-v0", episodes, env)
    settings = {"init.replay": "minari:bench/pole-v0", "init.offline": True}
    batch = stored(train(workspace, {"env": {"id": "CartPole-v1"}}, SHORT | settings))
    before, after, terminated = map(np.array, zip(*seen, strict=True))
    assert 0 < terminated.sum() < 4
    np.testing.assert_array_equal(batch.observation["observation"][:, 0], before)
    np.testing.assert_array_equal(batch.next_observation["observation"][:, 0], after)
    np.testing.assert_array_equal(batch.discount, ~terminated)


def create(rewards=(1.0, 2.0)):
    episode = EpisodeBuffer(
        observations={"cell": np.arange(3), "speed": np.zeros((3, 1), np.float32), "mission": ["go"] * 3},
        actions=np.array([0, 1]),
        rewards=list(rewards),
        terminations=[False, False],
        truncations=[False, True],
        infos={"action_mask": np.int8([[1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]])},
    )
    seen = Dict(cell=Discrete(9), speed=Box(-1, 1, (1,)), mission=Text(5))
    minari.create_dataset_from_buffers("rooms-v1", [episode], observation_space=seen, action_space=Discrete(4))


@pytest.mark.parametrize("masked", [False, True])
def test_without_a_simulator_its_own_spaces_are_the_runs(workspace, masked):
    create()
    settings = {"init.replay": "minari:rooms-v1", "init.offline": True, "env.action_mask": masked}
    run = train(workspace, {}, SHORT | settings)
    spaces, following = Policy.load(run.policy_path()).spaces, stored(run).next_observation
    assert (spaces.observation, spaces.action) == (Dict(cell=Discrete(9), speed=Box(-1, 1, (1,))), Discrete(4))
    assert following["observation.cell"].ravel().tolist() == [1, 2]
    assert spaces.masked == masked
    if masked:
        assert following["observation.action_mask"][:, 0].tolist() == [[0, 1, 1, 0], [0, 0, 0, 1]]


@pytest.mark.parametrize("lengths", [(6, 5, 6), (5, 6, 6), (6, 6, 7)])
def test_an_episode_with_the_wrong_number_of_observations_is_named(lengths):
    steps = {"actions": np.arange(5) % 2, "rewards": np.ones(5), "terminations": np.zeros(5, bool)}
    episodes = [
        EpisodeBuffer(observations=np.ones((length, 1), np.float32), truncations=np.arange(5) == 4, **steps)
        for length in lengths
    ]
    minari.create_dataset_from_buffers("cut-v0", episodes, observation_space=Box(0, 9, (1,)), action_space=Discrete(2))
    (wrong,) = (number for number, length in enumerate(lengths) if length != 6)
    with pytest.raises(InputError, match=f"episode {wrong} has 5 rewards, .* needs 6 rows, but has {lengths[wrong]}"):
        read("minari:cut-v0")


def test_a_bad_value_or_a_missing_data_set_is_named():
    create(rewards=(1.0, np.nan))
    with pytest.raises(InputError, match="row 1 of 'rewards' in episode 0 holds NaN"):
        read("minari:rooms-v1")
    with pytest.raises(InputError, match=r"minari download room-v1.*Did you mean 'rooms-v1'"):
        read("minari:room-v1")


@pytest.mark.parametrize(("module", "file", "extra"), [("minari", "minari:a-v0", "minari"), ("h5py", "a.h5", "hdf5")])
def test_a_missing_library_names_its_extra(monkeypatch, module, file, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"extra '{extra}'"):
        read(file)
