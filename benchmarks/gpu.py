"""All that a GPU must show, within ten minutes: exact resume, a stage, speed, and CartPole and Pong learned.

It needs only the libraries of `dqn_core`, so it runs from a bare checkout, without Prefect or MLflow.
"""

import argparse
import logging
import math
import os
import re
import sys
import tempfile
import time
import traceback
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import torch

from benchmarks import plain_dqn
from dqn_core.cores import available_cores
from dqn_core.diagnostics.probe import average_max_q
from dqn_core.planning.plan import make_plan
from dqn_core.policy.evaluation import evaluate
from dqn_core.policy.policy import Policy
from dqn_core.processes.stopping import StopControl
from dqn_core.runs.workspace import Workspace
from dqn_core.seeds import fresh_seed
from dqn_core.session.session import Session
from dqn_core.spec.defaults import likely_defaults
from dqn_core.spec.evaluation import EvalSpec
from dqn_core.spec.reading.load import load_spec
from dqn_core.stages.local import drive

ROOT = Path(__file__).resolve().parents[1]
PRESETS = {path.stem: path for path in (ROOT / "flows/dqnflow/presets").glob("*.yaml")}
_SHORT = {"replay.prefill": 128, "train.overlap": True, "train.round_steps": 32, "train.batch_size": 16}
_DOT = {"env": {"id": "MovingDot-v0", "count": 8, "stack": 2, "pixels": {}}, "network": {"conv": "mnih2013"}}
_PENDULUM = {"env": {"id": "Pendulum-v1"}}
_PPO = {"agent.kind": "ppo", "replay.prefill": 0, "train.overlap": False, "train.round_steps": 64}
_GREEDY = {"agent.epsilon": {"start": 0.1, "end": 0.1}}
_RAINBOW = {"agent.loss": "c51", "network": {"dueling": True, "noisy": 0.5}, "replay.prioritized": {}}
ALGORITHMS = {
    "dqn": (_DOT, _GREEDY | {"optimizer.kind": "rmsprop"}),
    "qr-dqn": ("cartpole", _GREEDY | {"agent.loss": "quantile"}),
    "rainbow": (_DOT, _GREEDY | _RAINBOW),
    "munchausen-iqn": ("cartpole", _GREEDY | {"agent.loss": "iqn", "agent.munchausen": {}, "agent.double": False}),
    **{kind: (f"pendulum-{kind}", {}) for kind in ("ddpg", "td3", "sac")},
    "ppo": (_PENDULUM, _PPO),
    "ppo on pixels": (_DOT, _PPO),
    "recurrent dqn": ({"env": {"id": "CartPole-v1"}}, _GREEDY | {"network.recurrent": {}}),
    "recurrent sac": (_PENDULUM, {"agent.kind": "sac", "network.recurrent": {}}),
    "recurrent ppo": (_PENDULUM, _PPO | {"network.recurrent": {}}),
}
_TRAINING = {"train": {"task": "train_epoch"}}
_EVALUATED = _TRAINING | {"evaluate": {"task": "evaluate", "needs": ["train"]}}
_TRAINING_ENDS = 510  # seconds from the start, which leaves time to score Pong


def create(home, source, overrides, pipeline=_TRAINING):
    spec = load_spec(source, overrides | {"pipeline": pipeline}, presets=PRESETS, defaults=likely_defaults)
    workspace = Workspace(home)
    plan = make_plan(spec, workspace)
    return workspace.create(workspace.new_name("run"), plan.spec.to_json(), plan.spaces.to_json())


@contextmanager
def opened(run):
    with run.hold(), Session(run, StopControl(run.stop_path)) as session:
        yield session


def resumes_exactly(home, device, name):
    """The resumed run captures its programs at other steps than the unbroken one. A third has no CUDA graphs."""
    source, overrides = ALGORITHMS[name]
    schedules = {"optimizer.lr_scale": {"end": 0.1, "steps": 400}}
    hashes, without_graphs = [], [("torch", [480])] * device.startswith("cuda")
    for kernels, stops in [*without_graphs, ("auto", [480]), ("auto", [296, 480])]:
        run = create(home, source, _SHORT | overrides | schedules | {"device": device, "train.kernels": kernels})
        for step in stops:
            with opened(run) as session:
                initial = session.policy_file().sha256
                session.train_until(step)
                session.checkpoint()
                final = session.policy_file().sha256
        hashes.append(final[:8])
    machine = session.machine
    return len(set(hashes)) == 1 and final != initial, f"{machine.kernels}, {machine.precision}, {' '.join(hashes)}"


class Notices(logging.Handler):
    """Keeps the notices that hold `phrase`, those of stages' processes included."""

    def __init__(self, phrase):
        super().__init__()
        self.messages = []
        self._phrase = phrase

    def emit(self, record):
        if self._phrase in record.getMessage():
            self.messages.append(record.getMessage())


@contextmanager
def noting(phrase):
    logger, notices = logging.getLogger("dqn_core"), Notices(phrase)
    level = logger.level
    logger.addHandler(notices)
    logger.setLevel(logging.INFO)
    try:
        yield notices.messages
    finally:
        logger.removeHandler(notices)
        logger.setLevel(level)


def run_pipeline(run, processes):
    """Take a run through its stages, as the command does. Return its last metrics and its status."""
    from dqn_tasks.stages import BuiltInTasks

    processes.start()
    with opened(run) as session:
        drive(session, BuiltInTasks(session, processes))
    return session.metrics.latest, run.status()


def evaluates_in_a_stage(home, device, processes):
    """A network for pixels is evaluated in another process while training holds the card."""
    overrides = {"device": device, "train.epoch_steps": 240, "stop.steps": 480}
    overrides |= {"eval": {"episodes": 2, "max_episode_steps": 50, "q_states": 64}}
    run = create(home, _DOT, _SHORT | overrides, _EVALUATED)
    with noting("runs on the CPU") as moved:
        metrics, _ = run_pipeline(run, processes)
    found = metrics["eval/avg_max_q"]
    expected = average_max_q(run.probe_path, Policy.load(run.checkpoints.latest().policy_path))
    figures = f"mean max Q {found:.7f} on {'cpu' if moved else device}, against {expected:.7f} on the CPU"
    return math.isclose(found, expected, rel_tol=1e-5, abs_tol=1e-6), ". ".join([figures, *moved[:1]])


def learns_cartpole(home, device, processes, seconds):
    """The preset with its evaluations, and then its speed on the CPU, which a small network may suit better."""
    overrides = {"device": device, "stop": {"eval_return": 475, "seconds": seconds}}
    _, status = run_pipeline(create(home, "cartpole", overrides, _EVALUATED), processes)
    speeds = []
    for each in dict.fromkeys([device, "cpu"]):
        with opened(create(home, "cartpole", {"device": each})) as session:
            session.train_until(1500)
            speeds.append(f"{train_for(session, seconds / 15):,.0f} steps/s on {each}")
    score = status["eval_return"]
    return score >= 475, f"{score:.0f} after {status['step']:,} steps; {', '.join(speeds)}"


def train_for(session, seconds, enough=lambda: False):
    """Return the steps per second."""
    first, start = session.step, time.perf_counter()
    while time.perf_counter() - start < seconds and not enough() and not session.phase_finished():
        session.train_until(session.step + 512)
    return (session.step - first) / (time.perf_counter() - start)


def is_fast(home, device, seconds, prefill):
    """Both have the Nature network, batches of 32, an update per 4 steps, and act greedily."""
    overrides = {"env": {"id": "PongNoFrameskip-v4", "count": "auto", "workers": "auto"}, "device": device}
    overrides |= {"replay.prefill": prefill, "agent.epsilon": {"start": 0.01, "end": 0.01}}
    overrides |= {"replay.cache_mb": 4}  # so that nearly all samples come from disk, as in a long run
    with opened(create(home, "atari-zoo", overrides)) as session:
        session.train_until(prefill + 500)
        ours = train_for(session, seconds)
    torch.set_num_threads(available_cores())
    # cuDNN at its fastest, where ours must repeat itself
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=False, allow_tf32=True):
        plain = plain_dqn.steps_per_second(device, seconds)
    return ours >= 5 * plain, f"{ours:,.0f} steps/s against {plain:,.0f}: {ours / plain:.1f}×, of a target of 5×"


def learns_pong(home, device, seconds, deadline, episodes):
    start = time.perf_counter()
    with opened(create(home, "pong", {"device": device, "stop.eval_return": None})) as session:
        seconds = min(seconds, deadline - time.perf_counter())
        speed = train_for(session, seconds, lambda: (session.scores.average_return or 0) >= 18)
        trained = time.perf_counter() - start
        policy = Policy(session.spec, session.spaces, session.policy_file().weights, session.machine.device)
    options = EvalSpec(episodes=episodes, epsilon=0.001, max_episode_steps=5000)
    score = evaluate(policy, options, fresh_seed()).return_mean
    return score >= 18, f"{score:+.1f} after {session.step:,} steps and {trained:.0f} s, at {speed:,.0f} steps/s"


def use_this_checkout():
    """Let this process, and those of simulators and stages, import the project where it is not installed."""
    folders = [str(ROOT), str(ROOT / "tasks")]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


def report(name, check, device, is_judged):
    """Run one check and print its line. Return whether it failed."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, noting("CUDA graph") as fallbacks:
        try:
            passed, figures = check(Path(folder), device)
            verdict = "ran" if not is_judged else "ok" if passed else "FAILED"
        except Exception:  # the others may still tell something
            verdict, figures = "FAILED", traceback.format_exc()
    if fallbacks:
        verdict, figures = "FAILED", f"{figures}. {fallbacks[0]}"
    print(f"{verdict:<7}{name}: {figures} ({time.perf_counter() - start:.0f} s)", flush=True)
    return verdict == "FAILED"


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--speed-seconds", type=float, default=15)
    parser.add_argument("--cartpole-seconds", type=float, default=60)
    parser.add_argument("--pong-seconds", type=float, default=240)
    parser.add_argument("--short", action="store_true", help="Train for a tenth as long, and judge no speed or score.")
    parser.add_argument("--only", default="", metavar="REGEX", help="Run the checks whose names match.")
    options = parser.parse_args(arguments)
    deadline, share = time.perf_counter() + _TRAINING_ENDS, 0.1 if options.short else 1
    (warnings := logging.StreamHandler()).setLevel(logging.WARNING)
    logging.basicConfig(handlers=[warnings])
    use_this_checkout()
    from dqn_core.processes.stage_pool import StageProcesses

    with closing(StageProcesses("dqn_tasks.stages")) as processes:
        exact = {f"{name} resumes exactly": partial(resumes_exactly, name=name) for name in ALGORITHMS}
        exact["evaluation stage"] = partial(evaluates_in_a_stage, processes=processes)
        timed = {
            "CartPole": partial(learns_cartpole, processes=processes, seconds=share * options.cartpole_seconds),
            "speed": partial(is_fast, seconds=share * options.speed_seconds, prefill=round(share * 20_000)),
            "Pong": partial(
                learns_pong, seconds=share * options.pong_seconds, deadline=deadline, episodes=round(share * 10)
            ),
        }
        failures = [
            report(name, check, options.device, is_judged=name in exact or not options.short)
            for name, check in (exact | timed).items()
            if re.search(options.only, name)
        ]
    return int(any(failures))
