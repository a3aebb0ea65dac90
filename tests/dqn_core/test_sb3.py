"""Our replay in Stable-Baselines3, against its own buffers."""

import gc
import platform
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import ale_py  # noqa: F401  registers the games
import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from dqn_core.errors import InputError
from dqn_core.sb3 import DiskReplayBuffer


class Noise(gym.Env):
    """Episodes that terminate or are cut, at random."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, end = self.np_random.random(2)
        return self.observation_space.sample(), reward, bool(end < 0.1), bool(end > 0.9), {}


def noise(space, count=3, wrapper=lambda env: env):
    return make_vec_env(lambda: wrapper(Noise(space)), count, seed=0)


def image(*shape):
    return gym.spaces.Box(0, 255, shape, np.uint8)


def collect(env, buffer, steps=150, algorithm=DQN, **options):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    options = {"buffer_size": 3000, "learning_starts": 10**6, "policy_kwargs": {"net_arch": [4]}} | options
    return algorithm(policy, env, replay_buffer_class=buffer, seed=0, device="cpu", **options).learn(steps)


def transitions(model, draws=4000):
    """Every one that the buffer gives."""
    batch = model.replay_buffer.sample(draws, model.get_vec_normalize_env())
    columns = [x for field in batch if field is not None for x in (field.values() if type(field) is dict else [field])]
    rows = torch.cat([column.flatten(1).double() for column in columns], 1).numpy().round(4)
    return {hash(row.tobytes()) for row in rows}, [(column.dtype, column.shape) for column in columns]


def assert_same_transitions(ours, theirs, missing):
    (found, forms), (wanted, wanted_forms) = transitions(ours), transitions(theirs)
    assert forms == wanted_forms
    assert found <= wanted
    assert len(wanted) - missing <= len(found)


@pytest.mark.parametrize(
    ("make", "depth"),
    [
        (lambda: noise(gym.spaces.Box(-1, 1, (3,))), 1),
        (lambda: noise(gym.spaces.Discrete(50)), 1),
        (lambda: noise(image(8, 9, 3)), 1),
        (lambda: VecNormalize(noise(gym.spaces.Box(-5, 1, (3,)))), 1),
        (lambda: VecFrameStack(noise(image(8, 9, 1)), 4), 4),
        (lambda: VecFrameStack(noise(image(8, 9, 3)), 2), 2),
        (lambda: noise(image(8, 9), wrapper=lambda env: gym.wrappers.FrameStackObservation(env, 4)), 4),
        (lambda: noise(gym.spaces.Dict({"a b": gym.spaces.Box(-1, 1, (2,)), "c": gym.spaces.Discrete(4)})), 1),
    ],
)
def test_it_gives_the_transitions_that_their_buffer_gives_also_after_a_reset_in_mid_episode(make, depth):
    own = DictReplayBuffer if isinstance(make().observation_space, gym.spaces.Dict) else ReplayBuffer
    ours, theirs = (collect(make(), buffer).learn(30) for buffer in (DiskReplayBuffer, own))
    assert (ours.replay_buffer.frame_stack, ours.replay_buffer.size()) == (depth, theirs.replay_buffer.size())
    assert_same_transitions(ours, theirs, missing=3)


def test_time_limits_are_no_ends_unless_that_is_asked_for():
    def dones(**options):
        env = make_vec_env("Pendulum-v1", 2, seed=0, env_kwargs={"max_episode_steps": 5})
        return collect(env, DiskReplayBuffer, 40, SAC, replay_buffer_kwargs=options).replay_buffer.sample(2000).dones

    assert not dones().any()
    assert dones(handle_timeout_termination=False).mean() == pytest.approx(0.2, abs=0.04)


def test_the_store_is_not_made_in_ram_and_that_of_a_killed_process_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("DQNFLOW_CACHE", str(tmp_path))
    in_ram = SimpleNamespace(mountpoint=tempfile.gettempdir(), fstype="tmpfs", opts="")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [in_ram])
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        (tmp_path / "replay" / f"dqnflow-replay-{platform.node()}-{ended.pid}-x").mkdir(parents=True)
    stores = [collect(noise(image(4)), DiskReplayBuffer, 3).replay_buffer for _ in range(2)]
    assert set((tmp_path / "replay").iterdir()) == {store.log.path for store in stores}


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize(
    "options",
    [
        {"replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.5}},
        {"replay_buffer_kwargs": {"n_steps": 3}, "gamma": 0.5},
        {"n_steps": 3, "gamma": 0.5},
    ],
)
def test_n_step_returns_are_theirs(options):
    models = [
        collect(noise(image(4)), DiskReplayBuffer, **options),
        collect(noise(image(4)), NStepReplayBuffer, replay_buffer_kwargs={"n_steps": 3, "gamma": 0.5}),
    ]
    ours, theirs = (
        {
            (*o.tolist(), round(r.item(), 4), ((1 - d) * g).item(), *n.tolist())
            for o, _, n, d, r, g in zip(*batch, strict=True)
        }
        for batch in (model.replay_buffer.sample(3000) for model in models)
    )
    assert ours <= theirs
    assert len(ours) >= len(theirs) - 9


def test_a_saved_buffer_outlives_its_folder_and_goes_on(tmp_path):
    def make():
        return VecFrameStack(noise(image(8, 9, 1)), 4)

    model = collect(make(), DiskReplayBuffer, replay_buffer_kwargs={"folder": tmp_path / "store"})
    before = transitions(model)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    del model
    gc.collect()
    assert not list((tmp_path / "store").iterdir())
    model = DQN.load(tmp_path / "model", make(), device="cpu")
    model.load_replay_buffer(tmp_path / "buffer")
    assert transitions(model) == before
    assert transitions(model.learn(30, reset_num_timesteps=False))[0] > before[0]


def test_the_window_moves_and_the_disk_levels_off():
    model = collect(noise(image(40, 40, 1), 1), DiskReplayBuffer, 1100, buffer_size=100, optimize_memory_usage=True)
    assert len(transitions(model, 2000)[0]) in (99, 100)
    assert model.replay_buffer.log.disk_bytes < 600 * 1600
    with pytest.warns(UserWarning, match="truncated"):
        model.learn(8)


def test_atari_frames_are_stored_once():
    ours, theirs = (
        collect(VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", 2, seed=0), 4), buffer, 80, buffer_size=200)
        for buffer in (DiskReplayBuffer, ReplayBuffer)
    )
    assert ours.replay_buffer.log.frame_bytes == 84 * 84 + 1
    assert transitions(ours, 100)[0] <= transitions(theirs, 900)[0]


def test_what_is_no_stack_is_refused():
    with pytest.raises(InputError, match="no stacks of 3 frames"):
        collect(noise(image(8, 9, 3)), DiskReplayBuffer, replay_buffer_kwargs={"frame_stack": 3})


def test_sac_learns_from_the_very_first_step():
    model = collect(make_vec_env("Pendulum-v1", seed=0), DiskReplayBuffer, 5, SAC, learning_starts=0, batch_size=4)
    assert model._n_updates == 5


def test_dqn_learns_cartpole():
    model = DQN(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 4, seed=0),
        2e-3,
        replay_buffer_class=DiskReplayBuffer,
        replay_buffer_kwargs={"n_steps": 3},
        policy_kwargs={"net_arch": [64, 64]},
        batch_size=64,
        train_freq=32,
        gradient_steps=32,
        target_update_interval=128,
        exploration_fraction=0.3,
        seed=0,
        device="cpu",
    )
    scores = [evaluate_policy(model, make_vec_env("CartPole-v1", 5, seed=1), 5)[0]]
    while max(scores) < 150 and len(scores) < 8:
        model.learn(4000, reset_num_timesteps=False)
        scores.append(evaluate_policy(model, make_vec_env("CartPole-v1", 5, seed=1), 5)[0])
    assert scores[0] < 100 < 150 <= max(scores), scores
