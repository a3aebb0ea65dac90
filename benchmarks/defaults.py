"""What minimal specs score with dqnflow's defaults, beside Stable-Baselines3's defaults on the same tasks and steps.

Each result is appended to a file as it arrives, and is not run again. Several processes may share the file.
"""

import argparse
import json
import os
import subprocess
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from statistics import fmean, median

import gymnasium as gym
import numpy as np
import torch
from filelock import FileLock, Timeout

from benchmarks.default_rows import ROWS
from benchmarks.offline import LOGGED_STEPS, PROBLEMS, record
from dqn_core.policy.policy import Policy
from dqn_core.processes.stopping import StopControl
from dqn_core.runs.workspace import Workspace
from dqn_core.session.session import Session
from dqn_core.spec.reading.load import parse_overrides
from dqn_core.stages.local import drive
from dqn_tasks.stages import BuiltInTasks
from dqnflow.launch import create_run, plan_run

EPISODES = 50
LIBRARIES = ("dqnflow", "sb3")
_FIRST_EPISODE_SEED = 1_000_000
_ON_ONE_CORE = {"device": "cpu", "train.threads": 1, "env.workers": 0, "pipeline.gif": None, "pipeline.report": None}
_COLUMNS = ("Task", "The spec also has", "Steps", "Goal", "dqnflow, by seed", "Met", "CPU s", "SB3, by seed", "CPU s")


class Results:
    """A file of JSON lines, each one seed of one row. A trial is the `row`, `library`, `settings` and `seed` of one."""

    def __init__(self, path):
        self._path = path.resolve()
        self._locks = self._path.with_name(f"{path.name}.locks")
        self._locks.mkdir(parents=True, exist_ok=True)

    def newest(self, trial):
        """The trial's latest result, or None."""
        with FileLock(self._locks / "file"):
            lines = self._path.read_text().splitlines() if self._path.exists() else []
        return next((result for result in map(json.loads, reversed(lines)) if result | trial == result), None)

    def add(self, result):
        with FileLock(self._locks / "file"), self._path.open("a") as file:
            file.write(json.dumps(result) + "\n")

    def claim(self, trial):
        """A lock on the trial, which raises `Timeout` if another process is running it."""
        return FileLock(self._locks / f"{trial['row']}-{trial['library']}-{trial['seed']}", timeout=0)


def trial_of(name, library, seed, overrides):
    return {"row": name, "library": library, "settings": ROWS[name].settings | overrides, "seed": seed}


def score(row, seed, act, reset=lambda: None):
    """The mean return or success rate of fresh episodes, which are the same for every agent of that seed."""
    figures = []
    with gym.make(row.env_id) as env:
        for episode in range(EPISODES):
            observation, _ = env.reset(seed=_FIRST_EPISODE_SEED + seed * EPISODES + episode)
            reset()
            total, ended = 0.0, False
            while not ended:
                observation, reward, terminated, truncated, info = env.step(act(observation))
                total, ended = total + float(reward), terminated or truncated
            figures.append(float(info["is_success"]) if row.has_goals else total)
    return fmean(figures)


def cpu_seconds():
    return sum(os.times()[:4])


def run_dqnflow(row, settings, seed):
    """Train in the current folder, and score the policy that `dqnflow eval` and `export` would take."""
    result = {"goal": row.goal}
    if row.log:
        controller, rng = PROBLEMS[row.log].controller, np.random.default_rng(seed)
        record(row.env_id, controller, LOGGED_STEPS, seed, settings["init.replay"])
        logged = score(row, seed, lambda observation: controller(observation, rng))
        result = {"goal": logged - abs(logged) / 10, "logged": logged}
    start = cpu_seconds()
    run = create_run(Workspace(Path.cwd()), {}, None, _ON_ONE_CORE | settings | {"seed": seed})
    with run.hold(), Session(run, StopControl(run.stop_path)) as session:
        drive(session, BuiltInTasks(session))
        result |= {"steps": session.step, "cpu_seconds": cpu_seconds() - start}
    policy = Policy.load(run.policy_path())
    return result | {"score": score(row, seed, policy.act, policy.reset)}


def run_sb3(row, settings, seed):
    """Train SB3's version of the algorithm that dqnflow takes, for as many steps. It has no recurrent networks."""
    import stable_baselines3 as sb3

    spec = plan_run(Workspace(Path.cwd()), {}, settings).spec
    start, env = cpu_seconds(), gym.make(row.env_id)
    options = {"replay_buffer_class": sb3.HerReplayBuffer} if row.has_goals else {}
    network = "MultiInputPolicy" if row.has_goals else "MlpPolicy"
    model = getattr(sb3, spec.agent.kind.upper())(network, env, seed=seed, device="cpu", **options)
    model.learn(spec.max_steps)
    result = {"goal": row.goal, "steps": model.num_timesteps, "cpu_seconds": cpu_seconds() - start}
    return result | {"score": score(row, seed, lambda seen: model.predict(seen, deterministic=True)[0][()])}


def measure(trial):
    run = run_sb3 if trial["library"] == "sb3" else run_dqnflow
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return trial | run(ROWS[trial["row"]], trial["settings"], trial["seed"])


def shown(row, value):
    text = f"{value:.0%}" if row.has_goals else f"{value:.2f}" if abs(value) <= 1 else f"{value:,.0f}"
    return text.replace("-", "−")


def verdict(row, results):
    """How a row's results stand against its goal: by their mean once MuJoCo has all, and else by a count of seeds."""
    if row.mujoco and len(results) >= len(row.seeds):
        mean = fmean(result["score"] for result in results)
        return f"{'yes' if mean >= row.goal else 'no'}, mean {shown(row, mean)}"
    return f"{sum(result['score'] >= result['goal'] for result in results)} of {len(results)}"


def table_row(row, ours, theirs):
    """The cells of one row. `ours` and `theirs` have a result or None for each seed."""

    def scores_and_time(results):
        if not any(results):
            return "not run", ""
        scores = "; ".join(shown(row, result["score"]) if result else "not run" for result in results)
        return scores, f"{median(result['cpu_seconds'] for result in results if result):,.0f}"

    done = list(filter(None, ours))
    keys = ("init.offline",) if row.log else (row.kind, row.section)
    goal = "the log's, less a tenth" if row.log else shown(row, row.goal)
    if row.log and done:
        goal += f": {'; '.join(shown(row, result['goal']) for result in done)}"
    scores, seconds = scores_and_time(ours)
    return (
        row.env_id.rpartition(":")[2],
        ", ".join(f"`{key}`" for key in keys if key),
        f"{row.steps:,}" if row.steps else f"unset ({done[0]['steps']:,})" if done else "unset",
        goal,
        scores,
        verdict(row, done) if done else "",
        seconds,
        *(("has no offline training", "") if row.log else scores_and_time(theirs)),
    )


def table(results, names, seeds, overrides):
    lines = [f"| {' | '.join(_COLUMNS)} |", "|---" * len(_COLUMNS) + "|"]
    for name in names:
        found = (
            [results.newest(trial_of(name, library, seed, overrides)) for seed in seeds or ROWS[name].seeds]
            for library in LIBRARIES
        )
        lines.append(f"| {' | '.join(table_row(ROWS[name], *found))} |")
    return "\n".join(lines)


def present_commit():
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip() or None


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--seeds", type=int, nargs="+", help="by default 0 to 4, and 0 to 2 for MuJoCo")
    parser.add_argument("--libraries", nargs="*", choices=LIBRARIES, default=LIBRARIES, help="with none, only print")
    parser.add_argument("--results", type=Path, default=Path("runs/defaults.jsonl"), help="the file of results")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="add to each row's spec")
    parser.add_argument("--again", action="store_true", help="also run what another commit has a result for")
    parser.add_argument("--commit", help="the commit to record, for a copy of the code that git does not know")
    options = parser.parse_args(arguments)
    results, overrides = Results(options.results), parse_overrides(options.set)
    commit = {"commit": options.commit or present_commit()}
    torch.set_num_threads(1)
    trials = [
        trial_of(name, library, seed, overrides)
        for library in options.libraries
        for name in options.rows
        for seed in options.seeds or ROWS[name].seeds
        if not (library == "sb3" and ROWS[name].log)
    ]
    for trial in trials:
        with suppress(Timeout), results.claim(trial):
            if not results.newest(trial | commit if options.again else trial):
                results.add(result := measure(trial) | commit)
                figures = f"{shown(ROWS[trial['row']], result['score'])} in {result['cpu_seconds']:.0f} s of CPU"
                print(f"{trial['row']}, {trial['library']}, seed {trial['seed']}: {figures}", flush=True)
    print(table(results, options.rows, options.seeds, overrides))
