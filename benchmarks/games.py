"""The seven games of the 2013 DQN paper: a table of the finished runs in a workspace, scored on fresh games.

It trains nothing. docs/results.md has the sweep that makes the runs.
"""

import argparse
import math
from pathlib import Path

from benchmarks.disk import folder_bytes
from benchmarks.process_tree import evaluation
from dqn_core.runs.journal import read_journal
from dqn_core.runs.workspace import Workspace

PAPER = {
    "BeamRider": 4092,
    "Breakout": 168,
    "Enduro": 470,
    "Pong": 20,
    "Qbert": 1952,
    "Seaquest": 1805,  # transcriptions differ, and this is the higher
    "SpaceInvaders": 581,
}
EPISODES = 30
COLUMNS = ("Game", "Paper", "Best (at step)", "Last", "Steps", "Core-minutes", "Seed", "Training RAM, MB", "Disk, MB")


def row(home, run, game):
    status, path = run.status(), run.journal_path
    best = score(home, run, "best")
    last = best if best["step"] == status["step"] else score(home, run, "last")
    ram = max(entry.metrics.get("system/rss_mb", 0) for entry in read_journal(path, path.stat().st_size))
    spec = run.record()["spec"]
    cores = run.checkpoints.latest().manifest["machine"]["cores"]
    if spec["train"]["threads"]:  # a share of the machine, which its workers may overflow
        cores = max(cores, spec["env"]["workers"] + 1)
    return (
        game,
        f"{PAPER[game]:,}",
        f"{mean_and_error(best)} ({best['step']:,})",
        mean_and_error(last),
        f"{status['step']:,}",
        f"{status['seconds'] / 60 * cores:.0f}",
        str(spec["seed"]),
        f"{ram:,.0f}",
        f"{folder_bytes(run.path) / 2**20:,.0f}",
    )


def score(home, run, checkpoint):
    return evaluation(home, run.name, f"--episodes={EPISODES}", "--epsilon=0.05", f"--checkpoint={checkpoint}")


def mean_and_error(result):
    return f"{result['return_mean']:,.1f} ± {result['return_std'] / math.sqrt(EPISODES - 1):,.1f}"


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, default=Path(), help="the sweep's workspace")
    parser.add_argument("--sweep", default="seven", help="its name")
    parser.add_argument("--games", nargs="+", choices=PAPER, default=list(PAPER), help="score only these")
    options = parser.parse_args(arguments)
    home = options.home.resolve()
    workspace = Workspace(home)
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for game in options.games:
        name = f"{options.sweep}-{game}NoFrameskip-v4"
        finished = workspace.has(name) and workspace.run(name).status()["state"] == "finished"
        cells = row(home, workspace.run(name), game) if finished else (game, f"{PAPER[game]:,}", "no finished run")
        print(f"| {' | '.join(cells)} |", flush=True)
