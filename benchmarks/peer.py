"""Stable-Baselines3 or SBX on one of the recipes of `bench speed`. It prints its step count after each round."""

import importlib
import sys

import ale_py  # noqa: F401  registers the games
import numpy as np
import torch
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack


def build(library, task, envs, prefill):
    common = {"buffer_size": 100_000, "learning_starts": prefill, "device": "cpu", "seed": 0}
    greedy = {"exploration_initial_eps": 0.01, "exploration_final_eps": 0.01}
    if task == "pong":
        env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", envs), 4)
        return library.DQN("CnnPolicy", env, 1e-4, train_freq=4 // envs, target_update_interval=1000, **common | greedy)
    if task == "cartpole":
        rounds = {"batch_size": 64, "train_freq": 256 // envs, "gradient_steps": 128, "target_update_interval": 256}
        network = {"policy_kwargs": {"net_arch": [256, 256]}}
        return library.DQN("MlpPolicy", make_vec_env("CartPole-v1", envs), 2.3e-3, **network | rounds | common | greedy)
    if task == "ppo":
        network = {"net_arch": [64, 64], "activation_fn": torch.nn.ReLU, "log_std_init": float(np.log(0.5))}
        options = {"n_steps": 1024, "batch_size": 256, "n_epochs": 2, "ent_coef": 0.01, "policy_kwargs": network}
        return library.PPO("MlpPolicy", make_vec_env("Pendulum-v1", envs), 1e-3, device="cpu", seed=0, **options)
    if task == "hopper":  # the library's defaults are 256×256, batch 256 and a rate of 3e-4
        return library.SAC(
            "MlpPolicy", make_vec_env("Hopper-v5", envs), train_freq=64 // envs, gradient_steps=64, **common
        )
    options = {"batch_size": 128, "train_freq": 64 // envs, "gradient_steps": 64, "gamma": 0.98, **common}
    options |= {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))} if task == "td3" else {}
    env, network = make_vec_env("Pendulum-v1", envs), {"net_arch": [64, 64]}
    return getattr(library, task.upper())("MlpPolicy", env, learning_rate=1e-3, policy_kwargs=network, **options)


def train(library, task, envs, threads, prefill):
    torch.set_num_threads(threads)
    model = build(importlib.import_module(library), task, envs, prefill)

    def train_and_print(*arguments, train=model.train, **options):
        train(*arguments, **options)
        print(model.num_timesteps, file=report, flush=True)

    with open("steps.txt", "w") as report:
        model.train = train_and_print
        model.learn(10**7)


if __name__ == "__main__":
    train(*sys.argv[1:3], *map(int, sys.argv[3:]))
