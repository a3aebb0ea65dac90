"""The extra memory that it takes to record a very long episode as a GIF."""

import argparse
import tempfile
from pathlib import Path

import psutil

from benchmarks.filling import opened
from dqn_core.policy.gif import record_gif
from dqn_core.policy.policy import Policy
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.evaluation import EvalSpec, GifSpec
from dqnflow.launch import create_run

BUDGET_MB = 200


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="bench video", description=__doc__)
    parser.add_argument("--steps", type=int, default=27_000)
    steps = parser.parse_args(arguments).steps
    with tempfile.TemporaryDirectory() as folder:
        with opened(
            create_run(Workspace(folder), "moving-dot", "video", {"device": "cpu", "env.max_episode_steps": steps})
        ) as session:
            policy = Policy.load(session.last_checkpoint.policy_path)
        process = psutil.Process()
        before = peak = process.memory_info().rss

        def watch(_: object) -> None:
            nonlocal peak
            peak = max(peak, process.memory_info().rss)

        playing = EvalSpec(epsilon=1)
        recording = record_gif(policy, Path(folder, "long.gif"), GifSpec(max_frames=steps), playing, 0, watch)
    extra = (peak - before) / 2**20
    print(f"{recording.frames:,} frames of 210×160 took {extra:.0f} MB of extra RAM.")
    return int(extra > BUDGET_MB)
