"""The time of one update and of preparing its batch, on one thread in fp32, with each kind of kernel in turn."""

import argparse
import statistics
import time
from dataclasses import replace

import numpy as np
import torch

from dqn_core.algorithms import Transitions
from dqn_core.algorithms.build import build_algorithm, build_network, make_setup
from dqn_core.envs.factory import EnvFactory
from dqn_core.replay import Batch
from dqn_core.training.machine import _keep_freed_memory
from dqnflow.launch import read_spec


def timings(spec, kernels):
    """Yield, turn after turn, the milliseconds of `prepare` and of an update."""
    spaces = EnvFactory(spec.env).spaces()
    setup, network = replace(make_setup(spec, spaces), kernels=kernels), build_network(spec, spaces)
    algorithm = build_algorithm(network, setup)
    stack_bytes = spec.env.stack * spaces.observation.sample().nbytes
    group = min(int(spec.round_steps / spec.train.steps_per_update), (2 << 20) // stack_bytes // spec.train.batch_size)
    rows = group * spec.train.batch_size  # as many as training loads at once
    frames = np.array([[[spaces.observation.sample() for _ in range(rows)] for _ in range(spec.env.stack)]] * 2)
    before, after = ({"observation": stacks.swapaxes(0, 1)} for stacks in frames)
    actions, ones = np.array([spaces.action.sample() for _ in range(rows)]), np.ones(rows, np.float32)
    sampled = Batch(before, actions, ones, ones / 2, after)
    while True:
        times = []
        for _ in range(5):
            start = time.thread_time()
            loaded = Transitions.of(sampled, np.arange(rows), None, network.preprocess, setup)
            batches = algorithm.prepare(loaded).split(spec.train.batch_size)
            middle = time.thread_time()
            for batch in batches:
                algorithm.update(batch, 0)
            times.append((middle - start, time.thread_time() - middle))
        yield np.median(times, 0) * 1000 / group


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["cartpole", "pendulum-td3", "pong", "atari-zoo"])
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    _keep_freed_memory()
    for preset in parser.parse_args(arguments).presets:
        timers = {kernels: timings(read_spec(preset), kernels) for kernels in ("torch", "native")}
        turns = [{kernels: next(timer) for kernels, timer in timers.items()} for _ in range(8)]
        for kernels in timers:
            prepare, update = map(statistics.median, zip(*(turn[kernels] for turn in turns[1:]), strict=True))
            print(f"{preset}, {kernels}: prepare {prepare:.2f} + update {update:.2f} = {prepare + update:.2f} ms")
