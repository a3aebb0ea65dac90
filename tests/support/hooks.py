"""Stages that a user might write."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np

HOOKS = __name__


def note(context, **arguments):
    """Append what it was given to a file, and log a point."""
    seen = {"stage": context.stage, "step": context.step, "run": context.run_name, "arguments": arguments}
    seen |= {"score": context.metrics.get("eval/return_mean"), "action": int(context.policy().act([0.0] * 4))}
    with (context.artifacts / "notes.jsonl").open("a") as file:
        print(json.dumps(seen), file=file)
    context.log_metric("mine/step", context.step)


def flaky(context, failures):
    attempts = context.artifacts / "attempts"
    count = len(attempts.read_text()) + 1 if attempts.exists() else 1
    attempts.write_text("x" * count)
    context.log_metric("mine/attempt", count)
    if count <= failures:
        raise ConnectionError(f"attempt {count} went wrong")


def gate(context):
    """Hold the run here until the test lets it through."""
    (context.artifacts / "waiting").touch()
    while not (context.artifacts / "open").exists():
        time.sleep(0.05)


def calls_of(run):
    """What `echo` has noted."""
    path = run.artifacts_path / "calls.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def echo(context, **outputs):
    """Note the call, and return the arguments."""
    seen = {"stage": context.stage, "step": context.step, "inputs": context.inputs, "pid": os.getpid()}
    seen |= {"kwargs": context.spec.env.kwargs, "score": context.metrics.get("eval/return_mean")}
    with (context.artifacts / "calls.jsonl").open("a") as file:
        print(json.dumps(seen), file=file)
    return outputs


def level_of(context, dies_at=None):
    """Kills the training process, the first time that it meets that level."""
    level, marker = context.spec.env.kwargs["level"], context.artifacts / "died"
    if level == dies_at and not marker.exists():
        marker.touch()
        os.kill(json.loads((context.artifacts.parent / "status.json").read_text())["pid"], signal.SIGKILL)
        time.sleep(60)
    context.log_metric("level", level)
    return echo(context, level=np.float32(level))


def returns(context, what):
    return {"text": "done", "object": {"x": object()}, "arrays": {"x": np.arange(2), "y": np.nan, "$array": 1}}[what]


def meet(context, count):
    """It ends only once `count` calls are under way together."""
    (context.artifacts / f"here-{os.getpid()}").touch()
    while len(list(context.artifacts.glob("here-*"))) < count:
        time.sleep(0.02)


def sees_training_pass(context, step):
    """It ends only once a checkpoint has passed that step."""
    from dqn_core.runs.run import Run

    while Run(context.artifacts.parent).checkpoints.latest().step < step:
        time.sleep(0.02)
    return echo(context)


def breaks(context, how, times=1000):
    """It starts a helper of its own, and notes both pids."""
    path = context.artifacts / "pids"
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    with path.open("a") as file:
        print(os.getpid(), helper.pid, file=file)
    if len(path.read_text().splitlines()) > times:
        return {"attempts": times + 1}
    if how == "hang":
        ctypes.PyDLL(None).sleep(600)  # it keeps the GIL, as a stuck extension would
    os._exit(3) if how == "exit" else os.kill(os.getpid(), signal.SIGKILL)


def tests_the_policy(context, checkpoint):
    context.policy(checkpoint)
    return {"ok": True}


def calibrate(context):
    from tests.support import plants

    plants.GAIN = 3.0


def takes_its_saved_policy(context):
    context.policy(context.step)
    return {"seconds": context.metrics["time/total_s"] > 0}
