"""Bytes per transition, and the time to sample a batch against a NumPy gather, on seven Atari games."""

import argparse
import statistics
import tempfile
import time

import numpy as np

from benchmarks.disk import folder_bytes
from benchmarks.recordings import GAMES, fill, record
from dqn_core.replay import Sampler

BATCH = 32


def median_ms(*jobs, repeats=400):
    """The jobs take turns, so that a noisy machine slows them alike."""
    times = [[] for _ in jobs]
    for _ in range(repeats):
        for job, own in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own) for own in times]


def measure(game, played_steps, steps):
    played, rng = record(game, played_steps), np.random.default_rng(0)
    frames = np.resize(np.stack([frame for frame, _, _ in played]), (steps, 84, 84))
    with tempfile.TemporaryDirectory() as path, fill(path, played, steps) as log:
        size = folder_bytes(path)
        sampler = Sampler(log, stack=4)
        ours, gather = median_ms(
            lambda: sampler.sample(BATCH, rng), lambda: frames[rng.integers(steps - 5, size=(BATCH, 1)) + np.arange(5)]
        )
    return size / steps, ours, gather


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--played", type=int, default=10_000, help="steps of random play per game")
    parser.add_argument("--steps", type=int, default=100_000, help="size of the store, filled by repeating them")
    options = parser.parse_args(arguments)
    print("| Game | Bytes per transition | Batch, ms | NumPy gather, ms | Ratio |\n|---|---|---|---|---|")
    rows = []
    for game in (*GAMES, "Mean"):
        rows.append(np.mean(rows, 0) if game == "Mean" else measure(game, options.played, options.steps))
        size, ours, gather = rows[-1]
        print(f"| {game} | {size:.0f} | {ours:.2f} | {gather:.3f} | {ours / gather:.1f} |", flush=True)
