"""What the example plants' policies cost with no setting of the learner, beside their classical controllers.

Each result is appended to a file as it arrives, and is not run again. `--commands` times whole commands instead.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from filelock import Timeout
from scipy.linalg import solve_discrete_are
from scipy.signal import cont2discrete

from benchmarks.defaults import Results, cpu_seconds, present_commit
from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.episodes import Episodes
from dqn_core.own_code.references import allow_imports_from
from dqn_core.policy.policy import Policy
from dqn_core.processes.stopping import StopControl
from dqn_core.runs.workspace import Workspace
from dqn_core.session.session import Session
from dqn_core.spec.reading.load import parse_overrides
from dqn_core.spec.reading.yaml_text import read_yaml
from dqn_core.stages.local import drive
from dqn_tasks.stages import BuiltInTasks
from dqnflow.launch import create_run

EXAMPLES = Path(__file__).parents[1] / "examples"
EPISODES = 100
_FIRST_EPISODE_SEED = 1_000_000


class Row(NamedTuple):
    spec: Path
    goal: str
    is_met: Callable[[dict], bool]
    """Takes a result of `measure`."""
    shown: tuple[str, ...] = ()
    """The figures that the table shows beside the costs."""


def beats_the_pid(name):
    return Row(EXAMPLES / f"plants/{name}.yaml", "costs no more than the self-tuned PID", lambda r: r["over pid"] <= 1)


ROWS = {
    "motor": Row(
        EXAMPLES / "motor/motor.yaml",
        "costs a fifth less than the PID, with at most 1.25 times its worst steady-state error",
        lambda r: r["over pid"] <= 0.8 and r["steady-state error over pid"] <= 1.25,
        ("steady-state error over pid",),
    ),
    "quadruple_tank": Row(
        EXAMPLES / "plants/quadruple_tank.yaml",
        "costs less than the PI and at most 5% more than the LQR, never overflows, and ends within 0.05 cm",
        lambda r: r["over pi"] < 1 and r["over lqr"] <= 1.05 and not r["failures"] and r["final error"] <= 0.05,
        ("final error", "failures"),
    ),
    "cart": Row(
        EXAMPLES / "plants/cart.yaml",
        "costs no more than the LQR, and never falls",
        lambda r: r["over lqr"] <= 1 and not r["failures"],
        ("failures",),
    ),
    "water_tank": Row(
        EXAMPLES / "plants/water_tank.yaml",
        "always ends within 0.1",
        lambda r: r["final error"] <= 0.1,
        ("final error",),
    ),
    "linear": Row(
        EXAMPLES / "plants/linear.yaml", "is within 3% of the Riccati solution", lambda r: r["over riccati"] <= 1.03
    ),
    **{name: beats_the_pid(name) for name in ("servo", "dead_time", "reactor")},
}


def riccati_cost(plant, first_states):
    """The least mean cost of endless episodes from these states. A step pays for its input and the state after it."""
    a, b = np.array(plant.state_space.A, float), np.array(plant.state_space.B, float)
    a, b, *_ = cont2discrete((a, b, np.eye(len(a)), 0 * b), plant.sample_time)
    q, r = (np.diag([plant.reward.weights.get(name, 0.0) for name in names]) for names in (plant.states, plant.inputs))
    return float(np.einsum("ei,ij,ej->e", first_states, solve_discrete_are(a, b, q, r) - q, first_states).mean())


def own_figures(policy, seed):
    """What the trial does not report: each error at the episodes' end, and a linear plant's cost over the least."""
    plant, controller = policy.spec.env.plant, policy.controller()
    batch, first = PlantBatch(plant), _FIRST_EPISODE_SEED + seed * EPISODES
    episodes = Episodes(batch, range(first, first + EPISODES))

    def signals(names):
        return episodes.signals[:, [batch.signal_names.index(name) for name in names]]

    first_states = signals(plant.states)
    controller.reset(episodes=EPISODES)
    while episodes.running.any():
        episodes.step(controller.step(episodes.measured))
    if plant.errors:
        return {"final error": float(np.abs(signals(plant.errors)).max())}
    return {"over riccati": -episodes.returns.mean() / riccati_cost(plant, first_states)}


def measure(spec, overrides):
    """Train, and compare the policy with the baselines of the spec's own trial."""
    allow_imports_from(spec.parent)
    stages = {"train": {"task": "train_epoch"}, "trial": read_yaml(spec).data["pipeline"]["trial"]}
    overrides = {"train.threads": 1, "pipeline": stages, "pipeline.trial.with.episodes": EPISODES} | overrides
    with tempfile.TemporaryDirectory() as folder:
        start = cpu_seconds()
        run = create_run(Workspace(Path(folder)), spec, None, overrides, spec.parent)
        with run.hold(), Session(run, StopControl(run.stop_path)) as session:
            drive(session, BuiltInTasks(session))
            result = {"steps": session.step, "cpu_seconds": cpu_seconds() - start}
        trial = run.status()["stages"]["trial"]["outputs"]
        result |= {"cost": -trial["return_mean"], "failures": trial["terminated"]}
        for name, other in trial["baselines"].items():
            result[f"over {name}"] = trial["return_mean"] / other["return_mean"]
            if trial.get("steady_state_error_max") and other["steady_state_error_max"]:
                ratio = trial["steady_state_error_max"] / other["steady_state_error_max"]
                result[f"steady-state error over {name}"] = ratio
        return result | own_figures(Policy.load(run.policy_path()), overrides["seed"])


def table(results, trials):
    lines = ["| Plant | Goal | By seed | Met | CPU s |", "|---" * 5 + "|"]
    for name in dict.fromkeys(trial["row"] for trial in trials):
        row, found = ROWS[name], [results.newest(trial) for trial in trials if trial["row"] == name]
        if found := list(filter(None, found)):
            keys = [*(key for key in found[0] if key.startswith("over ")), *row.shown]
            figures = (f"{key}: {', '.join(f'{result[key]:.3g}' for result in found)}" for key in keys)
            met, seconds = sum(map(row.is_met, found)), median(result["cpu_seconds"] for result in found)
            lines.append(f"| {name} | {row.goal} | {'<br>'.join(figures)} | {met} of {len(found)} | {seconds:.0f} |")
    return "\n".join(lines)


def command_seconds(python, spec):
    """The wall time of `dqnflow train` from the spec's folder, in a new workspace and with nothing compiled yet."""
    with tempfile.TemporaryDirectory() as home:
        command = [Path(python).with_name("dqnflow"), "train", spec.name, "--home", home]
        environment, start = os.environ | {"DQNFLOW_CACHE": f"{home}/cache"}, time.monotonic()
        subprocess.run(command, cwd=spec.parent, env=environment, check=True, capture_output=True)
        return time.monotonic() - start


def time_commands(specs, earlier):
    unit = earlier and command_seconds(earlier / ".venv/bin/python", earlier / "examples/motor/motor.yaml")
    if unit:
        print(f"{earlier / 'examples/motor'}: {unit:.1f} s", flush=True)
    for spec in specs:
        seconds = command_seconds(sys.executable, spec)
        print(f"{spec}: {seconds:.1f} s" + (f", {seconds / unit:.2f} of that" if unit else ""), flush=True)


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--results", type=Path, default=Path("runs/controllers.jsonl"), help="the file of results")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="add to each row's spec")
    parser.add_argument("--commands", nargs="*", type=Path, metavar="SPEC", help="time the rows' commands, and these")
    parser.add_argument("--earlier", type=Path, help="with --commands: an installed checkout, whose motor goes first")
    options = parser.parse_args(arguments)
    if options.commands is not None:
        specs = [*(ROWS[name].spec for name in options.rows), *(spec.resolve() for spec in options.commands)]
        time_commands(specs, options.earlier and options.earlier.resolve())
        return 0
    results, overrides = Results(options.results), parse_overrides(options.set)
    torch.set_num_threads(1)
    trials = [
        {"row": name, "library": "dqnflow", "settings": overrides, "seed": seed}
        for name in options.rows
        for seed in options.seeds
    ]
    for trial in trials:
        with suppress(Timeout), results.claim(trial):
            if not results.newest(trial):
                found = measure(ROWS[trial["row"]].spec, overrides | {"seed": trial["seed"]})
                results.add(trial | found | {"commit": present_commit()})
    print(table(results, trials))
    return 0
