"""Tune the baselines of examples/motor for its cost, or record the PID's log."""

import argparse
import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize

from dqn_core.control.trials.scenario import Player
from dqn_core.envs.factory import EnvFactory
from dqn_core.own_code.references import allow_imports_from
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.load import load_spec

FOLDER = Path(__file__).parents[1] / "examples" / "motor"
FIRST_SEED = 1000
TUNING_EPISODES, LOGGED_EPISODES = 128, 20
LOGGED = ("time", "target", "speed", "current")

BASELINES: dict[str, tuple[list[float], Callable[..., dict[str, Any]]]] = {
    "pid": ([0.112, 1.12, 0.0004, 0.001], lambda kp, ki, kd, tf: {"kp": kp, "ki": ki, "kd": kd, "tf": tf}),
    "lqr": (
        [0.5, 0.15, 0.15, 0.005],
        lambda change, time, speed, current: {
            "weights": {"error": 1, "voltage_change": change},
            "integral_time": time,
            "sensor_noise": {"speed": speed, "current": current},
        },
    ),
}
"""For each, the numbers at which the search starts, and the options that such numbers stand for."""


def player(spec: Spec, baselines: dict[str, Any]) -> Player:
    options = spec.arguments_of("trial", spec.pipeline["trial"].arguments | {"baselines": baselines})
    factory = EnvFactory(spec.env)
    return Player(factory(), "motor", spec.env, factory.spaces(), options)


def cost(spec: Spec, name: str, options: dict[str, Any], episodes: int = TUNING_EPISODES) -> float:
    """Minus the mean return. Each episode draws another motor, and none that the trial plays."""
    trial, seeds = player(spec, {name: options}), list(range(FIRST_SEED, FIRST_SEED + episodes))
    played = trial.episodes(name, trial.controller(name), seeds, spec.eval.max_episode_steps)
    return -float(np.mean([episode.figures["return_mean"] for episode in played]))


def tune(spec: Spec, name: str) -> None:
    first, options = BASELINES[name]
    found = minimize(
        lambda logs: cost(spec, name, options(*np.exp(logs))),
        np.log(first),
        method="COBYQA",
        options={"initial_tr_radius": 0.3, "final_tr_radius": 0.02, "maxfev": 60},
    )
    print(f"{name}: {options(*(float(f'{value:.3g}') for value in np.exp(found.x)))} costs {found.fun:.2f}")


def record(spec: Spec) -> None:
    """What the PID's own logger would see: noisy readings, and its output."""
    plant = player(spec, spec.pipeline["trial"].arguments["baselines"])
    start = plant.baseline("pid")
    with (FOLDER / "pid_log.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["episode", *LOGGED, "voltage"])
        for episode in range(LOGGED_EPISODES):
            control = start()

            def logging(reading: Any, control: Any = control, episode: int = episode) -> Any:
                action, values = control(reading), {"time": reading.time, **reading.measured}
                writer.writerow([episode, *(f"{value:.2f}" for value in (*map(values.get, LOGGED), action[0]))])
                return action

            plant.play(lambda: logging, FIRST_SEED + episode, spec.eval.max_episode_steps)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=[*BASELINES, "log"])
    what = parser.parse_args(arguments).what
    allow_imports_from(FOLDER)
    spec = load_spec(FOLDER / "motor.yaml")
    record(spec) if what == "log" else tune(spec, what)
    return 0
