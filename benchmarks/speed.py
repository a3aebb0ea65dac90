"""Training steps per second against Stable-Baselines3, SBX and RLtools, on the same network, batch and update ratio.

All take turns on the same machine within a minute of each other. Both sides act greedily 99% of the time,
as they do for most of a real run.
"""

import argparse
import os
import statistics
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.contestants import ours, peer, rltools, started
from dqn_core.training.machine import has_bf16

_ZOO_CARTPOLE = {
    "network": {"hidden": [256, 256], "layer_norm": False, "dueling": False, "normalize": False},
    "agent": {"double": False, "loss": "huber", "n_step": 1, "return_scale": None, "target": {"period": 256}},
    "optimizer": {"lr": 2.3e-3, "max_grad_norm": 10, "lr_scale": {"end": 1}},
    "train": {"batch_size": 64, "steps_per_update": 2, "round_steps": 256},
}


def pong():
    precisions = ["bf16", "fp32"] if has_bf16("cpu") else ["fp32"]
    field = {f"dqnflow, {precision}": ours("atari-zoo", {"train.precision": precision}) for precision in precisions}
    return field | {"SB3, 1 env": peer("pong", 1), "SB3, 4 envs": peer("pong", 4)}


def _small(task, preset, recipe, envs):
    return {
        "dqnflow": ours(preset, recipe | {"env.count": envs}),
        "dqnflow, with `train.overlap`": ours(preset, recipe | {"env.count": envs, "train.overlap": True}),
        "SB3, 1 thread": peer(task, envs, threads=1),
        "SB3, all threads": peer(task, envs),
        "SBX": peer(task, envs, library="sbx"),
    }


def _actor_critic(width, batch, rate):
    return {
        "network": {"hidden": [width, width], "layer_norm": False, "normalize": False},
        "agent": {"n_step": 1, "return_scale": None, "target": {"tau": 0.005}},
        "optimizer": {"lr": rate, "lr_scale": {"end": 1}},
        "train": {"batch_size": batch, "steps_per_update": 1, "round_steps": 64},
    }


def pendulum(kind):
    return _small(kind, f"pendulum-{kind}", _actor_critic(64, 128, 1e-3), 8)


def hopper():
    recipe = _actor_critic(256, 256, 3e-4) | {"env.id": "Hopper-v5", "agent.sac.initial_temperature": 1}
    return _small("hopper", "pendulum-sac", recipe, 8)


def _on_rltools_recipe(name):
    return ours(str(Path(__file__).with_name("pendulum") / f"{name}.yaml"), {})


def rltools_sac():
    return {"dqnflow": _on_rltools_recipe("sac"), "RLtools": rltools("sac")}


def rltools_ppo():
    field = {"dqnflow": _on_rltools_recipe("ppo"), "dqnflow, as a plant": _on_rltools_recipe("plant")}
    return field | {"RLtools": rltools("ppo"), "SB3": peer("ppo", 4, threads=1)}


ON_ONE_CORE = {"rltools-sac": rltools_sac, "rltools-ppo": rltools_ppo}
CONTESTS = {
    **ON_ONE_CORE,
    "pong": pong,
    "cartpole": partial(_small, "cartpole", "cartpole", _ZOO_CARTPOLE, 8),
    **{task: partial(pendulum, task) for task in ("td3", "sac")},
    "hopper": hopper,
}
TARGETS = {
    "rltools-sac": [("dqnflow", "RLtools", 1)],
    "rltools-ppo": [("dqnflow", "RLtools", 0.7), ("dqnflow", "SB3", 3), ("dqnflow, as a plant", "RLtools", 3)],
    "hopper": [("dqnflow", "SB3", 3), ("dqnflow", "SBX", 1)],
    "pong": [("dqnflow, fp32", "SB3", 2.2)],
}
"""By task: one of ours, how the names of its rivals begin, and the ratio to the best of those that it should reach."""


def _best(medians, rival):
    return max((speed for name, speed in medians.items() if name.startswith(rival)), default=None)


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    parser.add_argument("--seconds", type=float, default=15, help="length of one stretch")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)
    if not has_bf16("cpu"):
        print("This CPU has no bf16 instructions, so bf16 is left out.")
    for task in options.tasks:
        with ExitStack() as stack:
            field = {name: stack.enter_context(started(*recipe)) for name, recipe in CONTESTS[task]().items()}
            for contestant in field.values() if task in ON_ONE_CORE else ():
                contestant.pin(max(os.sched_getaffinity(0)))
            turns = [{n: c.steps_per_second(options.seconds) for n, c in field.items()} for _ in range(options.repeats)]
        medians = {name: statistics.median(turn[name] for turn in turns) for name in field}
        rival = "SB3" if _best(medians, "SB3") else "RLtools"
        best = _best(medians, rival)
        print(f"\n| {task} | Steps/s in each turn | Median | Against {rival}'s best |\n|---|---|---|---|")
        for name, median in medians.items():
            each = ", ".join(f"{turn[name]:,.0f}" for turn in turns)
            print(f"| {name} | {each} | {median:,.0f} | {median / best:.2f}× |", flush=True)
        for name, rival, target in TARGETS.get(task, ()):
            print(
                f"{name} against {rival}: {medians[name] / _best(medians, rival):.2f}× (target {target}×)", flush=True
            )
