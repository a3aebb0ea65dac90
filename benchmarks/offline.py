"""What behaviour cloning and conservative Q-learning gain over their plain agents, on one controller's log."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from dqn_core.policy.evaluation import evaluate
from dqn_core.policy.policy import Policy
from dqn_core.processes.stopping import StopControl
from dqn_core.runs.workspace import Workspace
from dqn_core.session.session import Session
from dqn_core.spec.evaluation import EvalSpec
from dqn_core.stages.local import drive
from dqn_tasks.stages import BuiltInTasks
from dqnflow.launch import create_run


class Problem(NamedTuple):
    env_id: str
    controller: Callable
    key: str
    """The key that makes the agent cautious."""


def balance(observation, rng):
    """Push the cart under the pole, and never try anything else."""
    return int(observation @ [0.05, 0.3, 5, 1] > 0)


def swing_up(observation, rng):
    """Pump in energy, and catch the pendulum near the top with a PD law. The torque has a little noise."""
    cos, sin, speed = observation
    energy = speed**2 / 2 + 15 * (cos - 1)
    torque = -10 * np.arctan2(sin, cos) - 2 * speed if cos > 0.85 else -0.1 * energy * speed
    return np.float32([np.clip(torque + rng.normal(0, 0.1), -2, 2)])


PROBLEMS = {
    "cartpole": Problem("CartPole-v1", balance, "agent.conservative"),
    "pendulum": Problem("Pendulum-v1", swing_up, "agent.behavior_cloning"),
}
LOGGED_STEPS = 10_000
SETTINGS = {
    "device": "cpu",
    "init.offline": True,
    "train": {"steps_per_update": 1, "threads": 1},
    "pipeline": {"train": {"task": "train_epoch"}},
}


def record(env_id, controller, steps, seed, path):
    """Save that many steps, and return the mean return of the episodes that ended."""
    env, rng, rows = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id)), np.random.default_rng(seed), []
    observation, _ = env.reset(seed=seed)
    for _ in range(steps):
        action = controller(observation, rng)
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, following, terminated, truncated))
        observation = env.reset()[0] if terminated or truncated else following
    names = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
    np.savez(path, **dict(zip(names, zip(*rows, strict=True), strict=True)))
    return fmean(env.return_queue)


def learn(folder, spec, settings, episodes):
    """The mean return of the last policy. No evaluation picks a best one, which would take a simulator."""
    run = create_run(Workspace(folder), spec, None, SETTINGS | settings)
    with run.hold(), Session(run, StopControl(run.stop_path)) as session:
        drive(session, BuiltInTasks(session))
    policy = Policy.load(run.policy_path("last"))
    return evaluate(policy, EvalSpec(episodes=episodes), 10_000 + settings["seed"]).return_mean


def compare(problem, seed, folder, *, rows=LOGGED_STEPS, updates=5_000, episodes=20):
    """The mean returns of the logged controller, of the defaults, and of those without the problem's key."""
    scores = {"the log": record(problem.env_id, problem.controller, rows, seed, folder / "log.npz")}
    settings = {"seed": seed, "init.replay": str(folder / "log.npz"), "stop.steps": updates}
    for name, changes in (("cautious", {}), ("plain", {problem.key: None})):
        scores[name] = learn(folder, {"env": {"id": problem.env_id}}, settings | changes, episodes)
    return scores


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=list(PROBLEMS), default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    options = parser.parse_args(arguments)
    for problem in options.problems:
        for seed in options.seeds:
            start = time.process_time()
            with tempfile.TemporaryDirectory() as folder:
                scores = compare(PROBLEMS[problem], seed, Path(folder))
            shown = ", ".join(f"{name} {score:.0f}" for name, score in scores.items())
            print(f"{problem}, seed {seed}: {shown}; {time.process_time() - start:.0f} s of CPU", flush=True)
