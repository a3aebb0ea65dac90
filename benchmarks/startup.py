"""What a tiny run costs, alone and in a sweep, in units of `python -c "import torch"`.

The commands take turns in one workspace, which a first run has used. Each figure is the median of the turns' ratios.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.process_tree import running

_TINY = ("cartpole", "--set=stop.steps=1064")


class Cost(NamedTuple):
    wall: float
    cpu: float
    """Of the command and all the processes that it has waited for. Windows reports none."""


def cost_of(home, *arguments, **options):
    start, before = time.perf_counter(), os.times()
    with running(home, *arguments, **options) as command:
        command.finish()
    return Cost(time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4]))


def sweep_cpu(home, name, runs):
    seeds = ",".join(map(str, range(runs)))
    return cost_of(home, "sweep", *_TINY, f"--grid=seed={seeds}", f"--name={name}-{runs}", "-j2").cpu


def turn(home, number, further_runs):
    """By row of the table, its seconds and those of the imports before and after it."""
    rows = {
        "A run of 1,064 steps, wall time (target 3.5)": lambda: cost_of(home, "train", *_TINY).wall,
        "The same with --no-services (target 1.8)": lambda: cost_of(home, "train", *_TINY, "--no-services").wall,
        "Each further run of a sweep, CPU time (target 2)": lambda: (
            (sweep_cpu(home, f"turn{number}", 2 + further_runs) - sweep_cpu(home, f"turn{number}", 2)) / further_runs
        ),
    }
    found, after = {}, cost_of(home, "import torch", program=("-c",))
    for title, measure in rows.items():
        seconds, before, after = measure(), after, cost_of(home, "import torch", program=("-c",))
        found[title] = seconds, (before.cpu + after.cpu if "CPU" in title else before.wall + after.wall) / 2
    return found


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument(
        "--further-runs", type=int, default=4, help="a sweep of two is compared with one so much longer"
    )
    options = parser.parse_args(arguments)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode, as torch does
    with tempfile.TemporaryDirectory() as folder:
        cost_of(home := Path(folder), "train", *_TINY)
        turns = [turn(home, number, options.further_runs) for number in range(options.turns)]
    for title in turns[0]:
        seconds, units = zip(*(each[title] for each in turns), strict=True)
        ratios = [own / unit for own, unit in zip(seconds, units, strict=True)]
        print(f"{title}: {median(ratios):.2f} imports, from {min(ratios):.2f} to {max(ratios):.2f}")
        print(f"  {median(seconds):.1f} s, against {median(units):.1f} s for the import")
