"""The time of one update and of preparing its batch, on one thread in fp32, with each kind of kernel in turn."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from dqn_core.envs.factory import EnvFactory
from dqn_core.replay import Batch
from dqn_core.spec.reading.load import load_spec
from dqn_core.training.machine import _keep_freed_memory

ROOT = Path(__file__).parents[1]


def contestant(spec, spaces, kernels):
    """A function from a batch to those of its updates, and one that makes an update."""
    if kernels == "release 1":
        from dqn_core.agents.build import build_agent
        from dqn_core.agents.networks import build_network

        agent = build_agent(spec, build_network(spec, spaces), torch.device("cpu"), torch.float32)
        return agent.prepare, agent.update
    from dqn_core.algorithms import Transitions
    from dqn_core.algorithms.build import build_algorithm, build_network, make_setup

    setup, network = replace(make_setup(spec, spaces), kernels=kernels), build_network(spec, spaces)
    algorithm = build_algorithm(network, setup)

    def prepare(batch):
        loaded = Transitions.of(batch, np.arange(len(batch.reward)), None, network.preprocess, setup)
        return algorithm.prepare(loaded).split(spec.train.batch_size)

    return prepare, algorithm.update


def serve(preset, kernels):
    """For each line of input, print the milliseconds of `prepare` and of an update."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    _keep_freed_memory()
    spec = load_spec(preset, presets={path.stem: path for path in Path("flows/dqnflow/presets").glob("*.yaml")})
    spaces = EnvFactory(spec.env).spaces()
    prepare, update = contestant(spec, spaces, kernels)
    stack_bytes = spec.env.stack * spaces.observation.sample().nbytes
    group = min(int(spec.round_steps / spec.train.steps_per_update), (2 << 20) // stack_bytes // spec.train.batch_size)
    rows = group * spec.train.batch_size  # as many as training loads at once
    frames = np.array([[[spaces.observation.sample() for _ in range(rows)] for _ in range(spec.env.stack)]] * 2)
    before, after = ({"observation": stacks.swapaxes(0, 1)} for stacks in frames)
    actions, ones = np.array([spaces.action.sample() for _ in range(rows)]), np.ones(rows, np.float32)
    for _ in sys.stdin:
        times = []
        for _ in range(5):
            start, batches, middle = (
                time.thread_time(),
                prepare(Batch(before, actions, ones, ones / 2, after)),
                time.thread_time(),
            )
            for batch in batches:
                update(batch, 0)
            times.append((middle - start, time.thread_time() - middle))
        print(*np.median(times, 0) * 1000 / group, flush=True)


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["cartpole", "pendulum-td3", "pong", "atari-zoo"])
    parser.add_argument("--release-1", type=Path, metavar="FOLDER", help="a checkout of release 1, to time as well")
    options = parser.parse_args(arguments)
    roots = {"torch": ROOT, "native": ROOT} | ({"release 1": options.release_1.resolve()} if options.release_1 else {})
    for preset in options.presets:
        servers = {
            kernels: subprocess.Popen(
                [sys.executable, "-P", __file__, preset, kernels],
                cwd=root,
                env=os.environ | {"PYTHONPATH": str(root)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for kernels, root in roots.items()
        }
        turns = {kernels: [] for kernels in servers}
        for _ in range(8):
            for kernels, server in servers.items():
                print(file=server.stdin, flush=True)
                turns[kernels].append(list(map(float, server.stdout.readline().split())))
        for kernels, server in servers.items():
            server.communicate()
            prepare, update = map(statistics.median, zip(*turns[kernels][1:], strict=True))
            print(f"{preset}, {kernels}: prepare {prepare:.2f} + update {update:.2f} = {prepare + update:.2f} ms")


if __name__ == "__main__":
    serve(*sys.argv[1:])
