"""RLtools on Gymnasium's Pendulum, for `bench speed`. It prints its step count as it goes.

RLtools compiles itself with g++ at its first use, and its MKL cannot share a process with torch.
"""

import sys

import gymnasium as gym
import rltools


def pendulum():
    """The simulator as RLtools' README builds it. Its actors need actions in −1..1."""
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1", disable_env_checker=True), -1, 1)
    env.reset(seed=0)
    return env


def build(kind, prefill):
    """Return the trainer, and the steps that each of its own takes."""
    common = {"enable_evaluation": False, "interface_name": "dqnflow_speed", "STEP_LIMIT": 10**7}
    if kind == "sac":
        return rltools.SAC(pendulum, N_WARMUP_STEPS=prefill, REPLAY_BUFFER_CAP=100_000, **common), 1
    rollout = {"N_ENVIRONMENTS": 4, "ON_POLICY_RUNNER_STEPS_PER_ENV": 1024, "BATCH_SIZE": 256, "N_EPOCHS": 2}
    return rltools.PPO(pendulum, **rollout, **common), 4096


def train(kind, prefill):
    module, stride = build(kind, prefill)
    state, steps = module.State(0), 0
    with open("steps.txt", "w") as report:
        while not state.step():
            steps += stride
            if steps % 128 == 0:
                print(steps, file=report, flush=True)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
