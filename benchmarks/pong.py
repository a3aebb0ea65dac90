"""The wall time from `dqnflow train pong` to a score of +18, and what share of it is not training.

Machines differ, so the time is also given as the steps that Stable-Baselines3 makes meanwhile on Pong,
at the mean of its speeds just before and just after the run.
"""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.contestants import peer, started
from benchmarks.process_tree import evaluation, running
from dqn_core.runs.journal import read_journal
from dqn_core.runs.workspace import Workspace


def train(home, name, seed):
    """Return the time of the launch, and the CPU seconds of Prefect's server and MLflow's tracker."""
    launch, services = time.time(), {}
    with running(home, "train", "pong", "--name", name, "--set", f"seed={seed}") as command:
        while command.alive:
            for child in command.children():
                with suppress(psutil.Error):
                    if child.name() in ("tracker_process", "prefect_process"):
                        services[child.pid] = sum(child.cpu_times()[:2])
            time.sleep(0.5)
        command.finish()
    return launch, sum(services.values())


def evaluation_lines(entries, launch, rival_speed):
    """A line for each evaluation in the journal, with its time since the launch."""
    for entry in entries:
        if (score := entry.metrics.get("eval/return_mean")) is not None:
            seconds = entry.timestamp_ms / 1000 - launch
            steps = seconds * rival_speed
            yield f"  {score:+.1f} at step {entry.step:,}, after {seconds:.0f} s or {steps:,.0f} steps of SB3"


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--home", type=Path, help="keep the runs in this workspace")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder, started(*peer("pong", 4)) as rival:
        home, after = (options.home or Path(folder)).resolve(), rival.steps_per_second(10)
        for seed in options.seeds:
            name = f"pong-{seed}"
            launch, services = train(home, name, seed)
            wall, before, after = time.time() - launch, after, rival.steps_per_second(10)
            path = Workspace(home).run(name).journal_path
            entries = list(read_journal(path, path.stat().st_size))
            print(f"Seed {seed}; SB3 made {before:.0f} steps/s before it, and {after:.0f} after")
            print(*evaluation_lines(entries, launch, (before + after) / 2), sep="\n")
            last = {key: value for entry in entries for key, value in entry.metrics.items()}
            split = ", ".join(f"{key[5:-2]} {value:.1f}" for key, value in last.items() if key.startswith("time/"))
            print(f"  Seconds: {split}; whole command {wall:.0f}; CPU of the two services {services:.1f}")
            print(f"  Last training games {last['episode/return_avg']:+.1f}", end=", ")
            print(f"10 fresh games {evaluation(home, name, '--episodes=10')['return_mean']:+.1f}", flush=True)
