"""RAM (PSS) of all processes, disk use and the cost of a checkpoint, with small and large stores that are full."""

import argparse
import math
import tempfile
import time
from statistics import fmean, median
from typing import Any

import psutil

from benchmarks.disk import folder_bytes
from benchmarks.filling import FULL_FRAMES, fill, opened, record_play
from benchmarks.process_tree import running
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqnflow.launch import create_run, plan_run

BUDGET_MB = 1.5e9 / 2**20
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "atari-100k": (FULL_FRAMES, {"replay.capacity": 100_000}),
    "atari-1m": (FULL_FRAMES, {"replay.capacity": 1_000_000}),
    "vector-10m": ("cartpole", {"replay.capacity": 10_000_000, "replay.prioritized": {}}),
}
_CHECKPOINTS = 16
_STEPS_BETWEEN = 1024  # 16 of these take Atari's unfinished shards once from empty to full


def measure_store(run: Run) -> dict[str, float]:
    """Fill the window; for frames, fill it a second time, to see that the disk gets no fuller."""
    process, found = psutil.Process(), {}
    with opened(run) as session:
        log, recording = session.trainer.log, record_play(session, 2048)
        for lap in ("full", "twice") if session.spec.env.pixels else ("full",):
            fill(log, recording, log.capacity)
            session.checkpoint()
            session.checkpoint()  # shards go when neither kept checkpoint needs them
            found[f"disk MB, {lap}"] = folder_bytes(run.replay_path, "c.*") / 2**20
        seconds, cpu_seconds, written = [], [], []
        for _ in range(_CHECKPOINTS):
            fill(log, recording, _STEPS_BETWEEN)
            start, cpu, before = time.perf_counter(), time.process_time(), process.io_counters().write_bytes
            session.checkpoint()
            seconds.append(time.perf_counter() - start)
            cpu_seconds.append(time.process_time() - cpu)
            written.append(process.io_counters().write_bytes - before)
    found |= {"checkpoint ms": 1000 * median(seconds), "checkpoint CPU ms": 1000 * median(cpu_seconds)}
    return found | {"checkpoint MB": fmean(written) / 2**20}


def measure_training(workspace: Workspace, run: Run) -> dict[str, float]:
    """The whole default pipeline, with Prefect's embedded server and the MLflow tracker."""
    peak, training = 0.0, []
    with running(workspace.home, "resume", run.name) as command:
        while command.alive:
            pss = command.usage().pss_mb
            peak = max(peak, pss)
            status = run.status()
            if status["stop_steps"] // 2 <= status["step"] < status["stop_steps"]:
                training.append(pss)
            time.sleep(0.1)
        command.finish()
    status = run.status()
    return {"steps stored": status["replay"]["size"], "RAM MB, training": median(training), "RAM MB, peak": peak}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="bench memory", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=12_000, help="how long to train on each store")
    options = parser.parse_args(arguments)
    short = {"device": "cpu", "replay.prefill": 0, "stop.steps": options.steps, "eval.max_episode_steps": 200}
    short["train.epoch_steps"] = options.steps // 4
    peaks = {}
    for case in options.cases:
        spec, overrides = CASES[case]
        with tempfile.TemporaryDirectory() as folder:
            workspace = Workspace(folder)
            run = create_run(workspace, spec, case, short | overrides)
            found = measure_store(run) | measure_training(workspace, run)
            plan = plan_run(workspace, spec, overrides | {"device": "cpu", "stop.steps": 10**8})
        found |= {"RAM MB, planned": plan.ram_bytes / 2**20, "disk MB, planned": plan.disk_bytes / 2**20}
        print(case, *(f"  {key:<18}{value:14,.1f}" for key, value in found.items()), sep="\n", flush=True)
        peaks[case] = found["RAM MB, peak"]
    atari = [peak for case, peak in peaks.items() if case.startswith("atari")]
    spread = max(atari) / min(atari) - 1 if len(atari) > 1 else math.nan
    print(f"Highest peak: {max(peaks.values()):,.0f} MB of {BUDGET_MB:,.0f}. Between Atari's capacities: {spread:.1%}.")
    return int(max(peaks.values()) > BUDGET_MB or spread > 0.1)
