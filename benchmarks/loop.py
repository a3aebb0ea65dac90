"""The training loop alone, on any device: its speed and where a step's time goes. It needs only dqn_core.

With --no-learner the updates and the target network are left out, which shows how fast the simulators
and the sampler could feed a GPU. For example: --no-learner --cores 1 2, or --set device=cuda.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from dqn_core.planning.plan import make_plan
from dqn_core.processes.stopping import StopControl
from dqn_core.runs.workspace import Workspace
from dqn_core.session.session import Session
from dqn_core.spec.defaults import likely_defaults
from dqn_core.spec.reading.load import load_spec, parse_overrides

PRESETS = {path.stem: path for path in (Path(__file__).parents[1] / "flows/dqnflow/presets").glob("*.yaml")}
_PREFILL = 2048
# So small a cache that nearly every batch is read from disk and decompressed, as in a full store.
_BASE = {"replay": {"prefill": _PREFILL, "cache_mb": 1}, "agent.epsilon": {"start": 0.01, "end": 0.01}}


def leave_out_the_learner(trainer):
    algorithm = trainer.algorithm
    algorithm.prepare = lambda batch: batch
    trainer.learner.learn = lambda *_: None
    algorithm.act = lambda inputs, step, rng: rng.integers(2, size=len(inputs["observation"]))
    algorithm.value = lambda inputs, step: np.zeros(len(inputs["observation"]))


def measure(preset, overrides, seconds, no_learner):
    with tempfile.TemporaryDirectory() as home:
        workspace = Workspace(home)
        spec = load_spec(
            preset,
            {**_BASE, "eval.q_states": 0, "stop.steps": 10**9, **overrides},
            presets=PRESETS,
            defaults=likely_defaults,
        )
        plan = make_plan(spec, workspace)
        run = workspace.create("timed", plan.spec.to_json(), plan.spaces.to_json())
        with Session(run, StopControl(run.stop_path)) as session:
            if no_learner:
                leave_out_the_learner(session.trainer)
            session.train_until(_PREFILL + 8 * spec.round_steps)
            clock, first, start = session.trainer.clock, session.step, time.perf_counter()
            before = dict(clock.parts)
            while time.perf_counter() - start < seconds:
                session.train_until(session.step + spec.round_steps)
            session.trainer.learner.state()  # waits for a GPU to finish
            steps, elapsed = session.step - first, time.perf_counter() - start
            spent = {part: total - before[part] for part, total in clock.parts.items() if total > before[part]}
            split = ", ".join(f"{part} {1000 * total / steps:.3f}" for part, total in spent.items())
            machine = session.machine
            print(
                f"{preset} on {machine.hardware}, {machine.precision}, {machine.cores} cores: "
                f"{steps / elapsed:,.0f} steps/s; ms per step: {split}"
            )


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset", nargs="?", default="atari-zoo")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--no-learner", action="store_true")
    parser.add_argument("--cores", type=int, nargs="+", help="pin to this many cores in turn, a worker on each (Linux)")
    options = parser.parse_args(arguments)
    if not options.cores:
        measure(options.preset, parse_overrides(options.set), options.seconds, options.no_learner)
        return
    allowed = sorted(os.sched_getaffinity(0))
    for cores in options.cores:
        os.sched_setaffinity(0, allowed[:cores])
        command = [sys.executable, "-m", "benchmarks", "loop", options.preset, f"--seconds={options.seconds}"]
        settings = [f"env.workers={cores if cores > 1 else 0}", *options.set]
        subprocess.check_call([*command, *(f"--set={s}" for s in settings), *["--no-learner"] * options.no_learner])
