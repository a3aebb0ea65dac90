"""Live training processes that take turns: each trains for a stretch, and is then suspended."""

import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.process_tree import running, sets
from dqn_core.cores import available_cores

PREFILL = 2000
_GREEDY = {"device": "cpu", "replay.prefill": PREFILL, "agent.epsilon": {"start": 0.01, "end": 0.01}}

# The run's own journal is written in blocks, so this variant of the command also prints each step count.
_REPORTING_CLI = """
from dqn_core.training.monitor import Monitor
from dqnflow.cli import main

def log_and_print(monitor, log=Monitor.log_if_due):
    log(monitor)
    print(monitor._trainer.step, file=report, flush=True)

report = open("steps.txt", "w")
Monitor.log_if_due = log_and_print
main()
"""


def ours(preset, overrides):
    """The real command, with Prefect, MLflow and a checkpoint each minute."""
    settings = {**_GREEDY, **overrides, "stop.steps": 10**8, "train.epoch_steps": 10**8}
    return ("-c", _REPORTING_CLI), ("train", preset, "--name", "timed", *sets(settings))


def peer(task, envs, threads=None, library="stable_baselines3"):
    numbers = (envs, threads or available_cores(), PREFILL)
    return (str(Path(__file__).with_name("peer.py")),), (library, task, *map(str, numbers))


def rltools(kind):
    return (str(Path(__file__).with_name("rltools_peer.py")),), (kind, str(PREFILL))


class Contestant:
    def __init__(self, command, folder):
        self._command, self._folder = command, folder

    def warm_up(self):
        """Get past the prefill, and past the start of MLflow's tracker, which happens once in a run."""
        self._next_count(PREFILL + 300)
        if self._command.children():
            links = self._folder / "runs" / "timed" / "tracking.json"
            self._command.wait_until(lambda: links.exists() and "mlflow_run_id" in links.read_text())
            time.sleep(5)
        self._signal("suspend")

    def pin(self, core):
        """Hold every thread of the command and of its children to one core (Linux)."""
        for process in (self._command.process, *self._command.children()):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, [core])

    def steps_per_second(self, seconds):
        self._signal("resume")
        first, start = self._next_count()
        time.sleep(seconds)
        last, end = self._next_count()
        self._signal("suspend")
        return (last - first) / (end - start)

    def _signal(self, what):
        for process in (self._command.process, *self._command.children()):
            getattr(process, what)()

    def _next_count(self, least=0):
        """Wait for the next step count to be printed, and return it with its time."""
        floor = max(self._count(), least)
        self._command.wait_until(lambda: self._count() > floor, pause=0.005)
        return self._count(), time.perf_counter()

    def _count(self):
        path = self._folder / "steps.txt"
        lines = path.read_text()[-40:].split("\n") if path.exists() else []
        return int(lines[-2]) if len(lines) > 2 else 0


@contextmanager
def started(program, arguments):
    paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])  # for the plant's module
    options = {"program": program, "env": {"PYTHONPATH": os.pathsep.join(paths)}}
    with tempfile.TemporaryDirectory() as folder, running(Path(folder), *arguments, **options) as command:
        contestant = Contestant(command, Path(folder))
        contestant.warm_up()
        yield contestant
