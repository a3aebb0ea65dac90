"""Kill the real command at seeded random moments, resume it each time, and compare with the unbroken run."""

import argparse
import itertools
import math
import os
import random
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.fingerprint import fingerprint
from benchmarks.process_tree import Command, kill, running, sets
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.session.verify import verify
from dqnflow.orchestration.prefect_link import EmbeddedServer

RUN = {
    "device": "cpu",
    "env.count": 3,
    "env.stack": 2,
    "network.hidden": [32],
    "replay": {"capacity": 900, "prefill": 1200, "prioritized": {}},
    "train": {"batch_size": 16, "steps_per_update": 6, "overlap": True, "log_every": 250, "checkpoint_seconds": 0.5},
    "eval": {"episodes": 3, "epsilon": 0.05, "max_episode_steps": 200},
    "gif.max_frames": 8,
    "tracking.log_model": False,
}
"""CartPole, with much to restore: several environments, stacks, n-step returns, priorities and a moving window."""

_PHASES = ("clone", "easy", "hard")
_START_UP_SHARE = 0.15
_AIMED_SHARE = 0.4  # of the other kills: those that wait for a phase's end, or for a stage's process
_LIVES_PER_RUN = 12
_KILLS_AT_THE_END = 1  # the last wait for MLflow outlasts most lives, and would use up the kills


def project(folder: Path, steps: int) -> dict[str, Any]:
    """`RUN` in three phases, the first from recorded data, with a fan-out and two gates, one of which stays shut."""
    rng, rows = np.random.default_rng(0), 300
    states = rng.normal(0, 0.05, (rows + 1, 4)).astype(np.float32)
    logged = {"actions": rng.integers(2, size=rows), "rewards": np.ones(rows), "terminated": rng.random(rows) < 0.05}
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "log.npz", observations=states[:-1], next_observations=states[1:], **logged)
    easy = {"env.kwargs.sutton_barto_reward": True, "agent.epsilon": {"start": 1, "steps": steps // 4}}
    pipeline = {
        "log": {"task": "import_data", "with": {"file": "log.npz"}},
        "clone": {"task": "train_epoch", "needs": "log", "set": {"init.offline": True}, "until": {"steps": steps // 6}},
        "easy": {"task": "train_epoch", "needs": "clone", "set": easy, "until": {"episodes": steps // 100}},
        "hard": {"task": "train_epoch", "needs": "easy", "until": {"steps": steps // 2}},
        "evaluate": {"task": "evaluate"},
        "gif": {"task": "render_gif", "every": steps // 3},
        "trial": {
            "task": "evaluate",
            "at": "end",
            "for_each": {"eval.epsilon": [0, 0.5], "env.max_episode_steps": [20, 200]},
            "with": {"checkpoint": "best", "episodes": 30},
        },
        "export": {"task": "export", "at": "end", "when": "trial.return_mean > 5"},
        "never": {"task": "report", "at": "end", "when": "trial.return_mean > 500"},
    }
    return {"pipeline": pipeline, **RUN, "train.epoch_steps": steps // 6}


def _is_at_a_boundary(run: Run) -> bool:
    """Whether its last checkpoint is that of a phase's end."""
    checkpoint = run.checkpoints.latest()
    stages = checkpoint.manifest["summary"]["stages"] if checkpoint else {}
    ended = (stages[name]["outputs"] for name in _PHASES[:-1] if stages.get(name, {}).get("state") == "done")
    return any(checkpoint and outputs["last_step"] == checkpoint.step for outputs in ended)


def _runs_a_stage(command: Command) -> bool:
    with suppress(psutil.Error):
        return any(process.name() == "stage_pool" for process in command.children())
    return False


class Life(NamedTuple):
    killed: bool
    start_up: float
    work: float


class Chaos:
    """Moments are counted in the command's CPU time, so they fall alike on an idle and on a busy machine."""

    def __init__(self, workspace: Workspace, env: Mapping[str, str], overrides: Mapping[str, Any]) -> None:
        self.kills: Counter[str] = Counter()
        self._workspace = workspace
        self._env = env
        self._overrides = overrides

    def unleash(self, kills: int, seed: int, *, jobs: int = 1) -> list[str]:
        """Return what differs from the unbroken run. `jobs` runs are tormented side by side."""
        unbroken = self._live("unbroken", [])
        expected = fingerprint(self._workspace.run("unbroken"))
        points = sum(map(len, expected["MLflow history"].values()))
        print(f"Unbroken: {expected['step']:,} steps, {expected['updates']:,} updates, {points:,} points.", flush=True)

        def job(number: int) -> list[str]:
            rng, left, differences = random.Random(f"{seed} {number}"), len(range(number, kills, jobs)), []
            names = (f"killed-{number}-{index}" for index in itertools.count())
            while left:  # a run that gets to its end is compared, and a new one takes its place
                name = next(names)
                killed = self._torment(name, left, unbroken, rng)
                run = self._workspace.run(name)
                found = fingerprint(run)
                wrong = [key for key in expected if found[key] != expected[key]] + verify(run)["problems"]
                print(f"Killed {killed} times: {'DIFFERS in ' + ', '.join(wrong) if wrong else 'equal'}.", flush=True)
                left, differences = left - killed, differences + wrong
            return differences

        with ThreadPoolExecutor(jobs) as pool:
            return [difference for differences in pool.map(job, range(jobs)) for difference in differences]

    def _torment(self, name: str, most: int, unbroken: Life, rng: random.Random) -> int:
        """Take a run to its end, and return how often it was killed."""
        trackers: list[psutil.Process] = []
        at_the_end = 0
        for killed in itertools.count():
            # A long tail, so that some lives outlast the longest stage.
            moment: dict[str, Any] = {"in_work": rng.expovariate(_LIVES_PER_RUN / unbroken.work)}
            if rng.random() < _START_UP_SHARE:
                moment = {"in_start_up": rng.uniform(0, unbroken.start_up)}
            elif rng.random() < _AIMED_SHARE:
                moment = {"aim": rng.choice(["boundary", "stage"]), "in_work": rng.uniform(0, 0.02)}
            at_the_end += self._workspace.has(name) and self._workspace.run(name).recorded_state()[0] == "finished"
            moment = moment if killed < most and at_the_end <= _KILLS_AT_THE_END else {}
            if not self._live(name, trackers, with_tracker=rng.random() < 0.5, **moment).killed:
                break
        psutil.wait_procs(trackers, timeout=60)
        return killed

    def _live(
        self,
        name: str,
        trackers: list[psutil.Process],
        in_start_up: float = math.inf,
        in_work: float = math.inf,
        with_tracker: bool = False,
        aim: str | None = None,
    ) -> Life:
        """Train or resume, until the end or one of the two moments. Work begins when the flow run does.

        With `aim`, `in_work` counts from when the run is next at a phase's end, or a stage has a process.
        """
        workspace = self._workspace

        def flow_run() -> object:
            return workspace.run(name).tracking().get("prefect_flow_run_id") if workspace.has(name) else None

        def is_in_sight() -> bool:
            return _runs_a_stage(command) if aim == "stage" else _is_at_a_boundary(workspace.run(name))

        earlier, began, now, start = flow_run(), math.inf, 0.0, time.monotonic()
        new = ["train", "cartpole", "--name", name, *sets(self._overrides)]
        with running(workspace.home, *(["resume", name] if workspace.has(name) else new), env=self._env) as command:
            while command.alive:
                with suppress(psutil.Error):  # a little wall time lets a moment fall into the wait for MLflow too
                    now = sum(command.process.cpu_times()[:2]) + (time.monotonic() - start) / 20
                if began == math.inf and flow_run() != earlier:
                    began = now
                if aim and began < math.inf and is_in_sight():
                    aim, in_work = None, now - began + in_work
                if now >= min(in_start_up, math.inf if aim else began + in_work):
                    in_stage = _runs_a_stage(command)
                    trackers += command.children()
                    kill([command.process, *(trackers if with_tracker else [])])
                    if command.process.wait() == 0:
                        break
                    self._count(name, began < math.inf, with_tracker, in_stage)
                    return Life(True, began, now - began)
                time.sleep(0.04)
            command.finish()
        return Life(False, began, now - began)

    def _count(self, name: str, working: bool, with_tracker: bool, in_stage: bool) -> None:
        self.kills["at work" if working else "in start-up"] += 1
        self.kills["together with the MLflow tracker"] += with_tracker
        if working:
            run = self._workspace.run(name)
            torn = run.checkpoints.folders() != run.checkpoints.committed() or any(run.path.rglob("*.tmp"))
            self.kills["that left a file or a checkpoint half written"] += torn
            self.kills["at a phase's end"] += _is_at_a_boundary(run)
            self.kills["within a stage's process"] += in_stage


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="bench chaos", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--jobs", type=int, default=2, help="runs that are killed side by side")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder, closing(EmbeddedServer(Workspace(folder))) as server:
        env = {"PREFECT_API_URL": server.wait_for_url(), "PREFECT_API_AUTH_STRING": server.auth}
        env["PREFECT_HOME"] = os.path.join(folder, "prefect-client")
        chaos = Chaos(Workspace(folder), env, project(Path(folder), options.steps))
        differences = chaos.unleash(options.kills, options.seed, jobs=options.jobs)
    print(f"{options.kills} kills:", ", ".join(f"{count} {kind}" for kind, count in sorted(chaos.kills.items())) + ".")
    print("Some runs DIFFER from the unbroken one." if differences else "Every run equals the unbroken one.")
    return int(bool(differences))
