"""Training speed from a store of incompressible frames that is larger than RAM, against one in the page cache."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.filling import FULL_FRAMES, fill, opened
from benchmarks.process_tree import running
from dqn_core.envs.simulator import Step
from dqn_core.replay import Outcome
from dqn_core.runs.journal import read_journal
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqnflow.launch import create_run

TARGET = 0.7
_FRAME_BYTES = 84 * 84
_CACHED_BYTES = 2e9
_EPISODE_STEPS = 1000
_WARM_UP_SECONDS = 6
_EVICT_EVERY_SECONDS = 1.0


class Speed(NamedTuple):
    steps_per_s: float
    disk_mb_per_s: float
    rss_mb: float


def noise_run(workspace: Workspace, name: str, size: float) -> Run:
    capacity = int(size / _FRAME_BYTES)
    overrides = {"device": "cpu", "replay.capacity": capacity, "replay.prefill": 0, "agent.epsilon.steps": 1}
    overrides |= {"stop.steps": 10**9, "train.log_every": 256, "eval.q_states": 0}
    run = create_run(workspace, FULL_FRAMES, name, overrides)
    frames = np.random.default_rng(0).integers(0, 256, (_EPISODE_STEPS, 84, 84), np.uint8)
    recording = [Step({"observation": frame}, 0.0, Outcome.NONE, None) for frame in frames]
    recording[-1] = recording[-1]._replace(outcome=Outcome.TERMINATED, last_observation=recording[0].observation)
    with opened(run) as session:
        fill(session.trainer.log, recording, capacity)
        session.checkpoint()
    return run


def evict(run: Run) -> None:
    for path in run.replay_path.rglob("c.*"):
        with suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(run: Run, seconds: float, evicting: list[bool]) -> list[Speed]:
    """Train with the real command and emulator, for `seconds` in each phase."""
    phases = []
    with running(run.path.parents[1], "resume", run.name) as command:
        command.wait_until(lambda: "prefect_flow_run_id" in run.tracking())
        time.sleep(_WARM_UP_SECONDS)
        for evicts in evicting:
            if evicts:  # the first time is slow, since the whole cache goes
                evict(run)
            start, read = time.time(), command.process.io_counters().read_bytes
            while time.time() < start + seconds:
                time.sleep(_EVICT_EVERY_SECONDS)
                if evicts:
                    evict(run)
            disk = (command.process.io_counters().read_bytes - read) / 2**20 / (time.time() - start)
            phases.append((start, time.time(), disk, command.usage().rss_mb))
        command.process.terminate()
        command.finish()
    entries = read_journal(run.journal_path, run.journal_path.stat().st_size)
    marks = [(entry.timestamp_ms / 1000, entry.step) for entry in entries if "perf/steps_per_s" in entry.metrics]
    speeds = []
    for start, end, disk, rss in phases:
        first, *_, last = (mark for mark in marks if start <= mark[0] <= end)
        speeds.append(Speed((last[1] - first[1]) / (last[0] - first[0]), disk, rss))
    return speeds


def main(arguments: list[str]) -> int:
    ram = psutil.virtual_memory().total
    parser = argparse.ArgumentParser(prog="bench cold", description=__doc__)
    parser.add_argument("--gb", type=float, default=1.1 * ram / 1e9, help="the store's size; default: 1.1 × RAM")
    parser.add_argument("--seconds", type=float, default=20, help="how long each speed is measured")
    parser.add_argument("--folder", type=Path, default=tempfile.gettempdir(), help="a folder on the disk to test")
    options = parser.parse_args(arguments)
    size = options.gb * 1e9
    if sys.platform != "linux":
        parser.error("it evicts files from the page cache, which needs Linux")
    if shutil.disk_usage(options.folder).free < 1.05 * size:
        parser.error(f"{options.folder} has no room for {options.gb:.1f} GB. Lower --gb, and read the evicted figure.")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        workspace = Workspace(folder)
        (cached,) = measure(noise_run(workspace, "cached", min(size, _CACHED_BYTES, ram / 4)), options.seconds, [False])
        workspace.remove("cached")
        large, evicted = measure(noise_run(workspace, "large", size), options.seconds, [False, True])
    print(f"A store of {options.gb:.1f} GB, with {ram / 1e9:.1f} GB of RAM.")
    for name, speed in (("cached", cached), ("large", large), ("large, evicted every second", evicted)):
        print(
            f"{name:<28}{speed.steps_per_s:7,.0f} steps/s {speed.steps_per_s / cached.steps_per_s:5.0%} "
            f"{speed.disk_mb_per_s:7,.0f} MB/s from disk {speed.rss_mb:7,.0f} MB of RAM"
        )
    return int((large if size > ram else evicted).steps_per_s < TARGET * cached.steps_per_s)
