"""The replay alone, against Stable-Baselines3's buffer and, if it is installed, TorchRL's memory map."""

import argparse
import importlib.util
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.disk import folder_bytes
from benchmarks.recordings import FRAME, record
from benchmarks.sampler import BATCH, median_ms
from dqn_core.replay import Field, ReplayLog, Sampler

STACK = 4


class Ours:
    raw_bytes = 0

    def __init__(self, folder, capacity, frames):
        self._log = ReplayLog.create(folder, observation=FRAME, action=Field((), "int64"), capacity=capacity)
        self._sampler, self._frames = Sampler(self._log, stack=STACK), frames
        self._rng = np.random.default_rng(0)

    def add(self, at):
        self._log.add(self._frames[at], 0, 0.0)

    def sample(self, cold=False):
        steps = self._sampler.draw(BATCH, self._rng)
        if cold:
            self._sampler.advise(steps)
        self._sampler.load(steps)

    def save(self):
        self._log.commit()


class StableBaselines:
    raw_bytes = 2 * STACK * FRAME.nbytes

    def __init__(self, folder, capacity, frames):
        from gymnasium.spaces import Box, Discrete
        from stable_baselines3.common.buffers import ReplayBuffer

        self._buffer = ReplayBuffer(capacity, Box(0, 255, (STACK, 84, 84), np.uint8), Discrete(6), "cpu")
        self._folder, self._frames, self._zero = folder, frames, np.zeros(1)

    def add(self, at):
        before, after = (self._frames[None, start : start + STACK] for start in (at, at + 1))
        self._buffer.add(before, after, self._zero, self._zero, self._zero, [{}])

    def sample(self, cold=False):
        self._buffer.sample(BATCH)

    def save(self):
        with (self._folder / "buffer.pkl").open("wb") as file:  # as its `save_replay_buffer` does
            pickle.dump(self._buffer, file, pickle.HIGHEST_PROTOCOL)
            os.fsync(file.fileno())


class OursInStableBaselines(StableBaselines):
    raw_bytes = 0

    def __init__(self, folder, capacity, frames):
        from gymnasium.spaces import Box, Discrete

        from dqn_core.sb3 import DiskReplayBuffer

        self._buffer = DiskReplayBuffer(capacity, Box(0, 255, (STACK, 84, 84), np.uint8), Discrete(6), folder=folder)
        self._folder, self._frames, self._zero = folder, frames, np.zeros(1)

    def save(self):
        super().save()
        (self._folder / "buffer.pkl").unlink()  # or the store would count twice


class TorchRl:
    """One frame per row, and five consecutive rows per sample: its most frugal layout."""

    raw_bytes = FRAME.nbytes

    def __init__(self, folder, capacity, frames):
        import torch
        from tensordict import TensorDict
        from torchrl.data import LazyMemmapStorage, ReplayBuffer

        self._buffer = ReplayBuffer(storage=LazyMemmapStorage(capacity, scratch_dir=folder))
        self._rows = TensorDict({"frame": torch.from_numpy(frames), "reward": torch.zeros(len(frames))}, len(frames))
        self._torch = torch

    def add(self, at):
        if at % 8 == 0:  # a step of eight environments
            self._buffer.extend(self._rows[at : at + 8])

    def sample(self, cold=False):
        starts = self._torch.randint(len(self._buffer) - STACK, (BATCH, 1))
        self._buffer[(starts + self._torch.arange(STACK + 1)).flatten()]

    def save(self):
        os.sync()


KINDS = {
    "dqnflow": (Ours, "dqn_core"),
    "DiskReplayBuffer": (OursInStableBaselines, "stable_baselines3"),
    "SB3": (StableBaselines, "stable_baselines3"),
    "TorchRL": (TorchRl, "torchrl"),
}


def evict(folder):
    """Drop a folder's files from the page cache, and from this process's memory maps."""
    import ctypes

    page_out = 21
    for mapping in psutil.Process().memory_maps(grouped=False):
        if mapping.path.startswith(str(folder)):
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), page_out)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(kind, capacity, frames_path):
    frames, folder = np.load(frames_path), Path(frames_path).with_name("store")
    folder.mkdir()
    store = KINDS[kind][0](folder, capacity, frames)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    for number in range(capacity):
        store.add(number % (len(frames) - 8))
    rate = capacity / (time.perf_counter() - start)
    (warm,) = median_ms(store.sample, repeats=200)
    ram = psutil.Process().memory_info().rss - before
    start = time.perf_counter()
    store.save()
    save_seconds = time.perf_counter() - start
    cold = []
    for _ in range(5 if kind != "SB3" and sys.platform == "linux" else 0):
        evict(folder)
        cold += median_ms(lambda: store.sample(cold=True), repeats=1)
    disk = folder_bytes(folder)
    shown = f"{np.median(cold):.1f}" if cold else "in RAM"
    return [f"{rate:,.0f}", f"{warm:.2f}", shown, f"{ram / 2**20:,.0f}", f"{disk / 2**20:,.0f}", f"{save_seconds:.2f}"]


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacities", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.one:
        print(json.dumps(measure(options.one[0], int(options.one[1]), options.one[2])))
        return
    print("| Store | Transitions | Adds/s | Warm batch, ms | Cold batch, ms | RAM, MB | Disk, MB | Save, s |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        frames = Path(folder, "frames.npy")
        np.save(frames, np.stack([frame for frame, _, _ in record("Pong", 4008)]))
        for capacity in options.capacities:
            for kind, (store, module) in KINDS.items():
                if not importlib.util.find_spec(module):
                    cells = ["not installed"]
                elif (needed := store.raw_bytes * capacity) > 0.8 * psutil.virtual_memory().available:
                    cells = [f"not run: it needs {needed / 2**30:.0f} GB of RAM"]
                else:  # in a process of its own, so that its memory is its own
                    command = [sys.executable, "-m", "benchmarks", "buffers", "--one", kind, str(capacity), frames]
                    cells = json.loads(subprocess.check_output(command).splitlines()[-1])
                    shutil.rmtree(Path(folder, "store"))
                print(f"| {kind} | {capacity:,} | {' | '.join(cells)} |", flush=True)
