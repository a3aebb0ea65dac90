"""Where the wall time of the real command goes, how long training waits for stages, and the peak of its memory."""

import argparse
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from benchmarks.contestants import peer, started
from benchmarks.process_tree import evaluation, running
from dqn_core.runs.journal import read_journal
from dqn_core.runs.workspace import Workspace


def measure(home, name, preset, arguments):
    launch = time.perf_counter()
    with running(home, "train", preset, "--name", name, *arguments) as command:
        peak = command.peak_pss_mb(pause=0.5)
    wall, run = time.perf_counter() - launch, Workspace(home).run(name)
    entries = list(read_journal(run.journal_path, run.journal_path.stat().st_size))
    last = {key[5:-2]: value for entry in entries for key, value in entry.metrics.items() if key.startswith("time/")}
    episodes = [entry.timestamp_ms / 1000 for entry in entries if "episode/return" in entry.metrics]
    speeds = [entry.timestamp_ms / 1000 for entry in entries if "perf/steps_per_s" in entry.metrics]
    training = max(episodes + speeds) - min(episodes + speeds)
    beside = last["update"] if run.record()["spec"]["train"]["overlap"] else 0
    added = sum(seconds for part, seconds in last.items() if part != "total") - beside
    print(f"{name}: {wall:.1f} s to step {run.status()['step']:,}, best {run.status()['best']['return_mean']:.1f}")
    print("  " + ", ".join(f"{part} {seconds:.1f}" for part, seconds in last.items()))
    print(f"  The main thread's parts add up to {added / wall:.1%} of the wall time.")
    print(f"  First step to last: {training:.1f} s, {last['stages'] / training:.1%} of it waiting for stages.")
    print(f"  Highest PSS of all processes: {peak:,.0f} MB.", flush=True)
    print(f"  Before the first step and after the last: {wall - training:.1f} s.")
    return wall


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="cartpole")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--home", type=Path, help="keep the runs in this workspace")
    parser.add_argument("--against-sb3", action="store_true", help="give the time in steps of its CartPole recipe")
    options = parser.parse_args(arguments)
    rivalry = started(*peer("cartpole", 8, threads=1)) if options.against_sb3 else nullcontext()
    with tempfile.TemporaryDirectory() as folder, rivalry as rival:
        home, after = (options.home or Path(folder)).resolve(), rival and rival.steps_per_second(4)
        for seed in options.seeds:
            settings = [f"--set={setting}" for setting in (f"seed={seed}", *options.set)]
            wall = measure(home, name := f"{Path(options.preset).stem}-{seed}", options.preset, settings)
            if rival:
                before, after = after, rival.steps_per_second(4)
                score = evaluation(home, name, "--episodes=20")["return_mean"]
                steps = f"{wall * (before + after) / 2:,.0f} steps of SB3 (target 15,000)"
                print(f"  {steps}. 20 fresh episodes: {score:.1f} (target 475).", flush=True)
