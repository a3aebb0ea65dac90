"""Stages in processes of their own, beside training."""

import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from dqn_core.errors import RunError
from dqn_core.processes.stage_pool import StageProcesses
from dqn_core.session.verify import verify
from dqnflow.launch import create_run
from tests.support import faults, plants
from tests.support.children import KILLED, Child, outcome_of, resume_with_processes
from tests.support.cli import ROOT, wait_for
from tests.support.faults import FAULTY
from tests.support.hooks import HOOKS, calls_of
from tests.support.own_networks import stored
from tests.support.plants import CAMERA, LEVEL, ONE_ENGINE
from tests.support.runs import TINY, finish, history, interrupted, train
from tests.support.serving import alive

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")

TWO_CORES = TINY | {"train.threads": 2}
ECHO = f"{HOOKS}:echo"


def pids_of(run):
    return list(map(int, (run.artifacts_path / "pids").read_text().split()))


def wait_until_gone(pids):
    def processes():
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                yield psutil.Process(pid)

    wait_for(lambda: not alive(processes()), 20)


@pytest.mark.parametrize("more", [{}, {"stop.eval_return": 10, "save.eval_return": 0}, {"train.threads": 1}])
def test_beside_training_and_in_turn_the_results_are_bit_identical(workspace, processes, more):
    stages = {
        "pipeline.gif": {"task": "render_gif", "every": 300},
        "pipeline.mine": {"task": ECHO, "needs": ["evaluate"], "background": True, "when": "evaluate.step > 100"},
        "pipeline.old": {"task": ECHO, "every": 500},
    }
    overrides = TWO_CORES | FAULTY | stages | {"train.epoch_steps": 100, "eval.epsilon": 0.3} | more
    in_turn, beside = (train(workspace, "cartpole", overrides, processes=way) for way in (None, processes))
    assert outcome_of(beside) == outcome_of(in_turn)
    assert [call | {"pid": 0} for call in calls_of(beside)] == [call | {"pid": 0} for call in calls_of(in_turn)]
    assert all((call["pid"] == os.getpid()) == (call["stage"] == "old") for call in calls_of(beside))
    assert not list(beside.results_path.iterdir())
    assert len(list(beside.policies_path.glob("pending-*"))) <= 1


def test_open_jobs_survive_a_stop_after_any_checkpoint(workspace, processes):
    overrides = TWO_CORES | {"train.epoch_steps": 100}
    broken = create_run(workspace, "cartpole", None, overrides)
    interrupted(broken, processes)
    assert outcome_of(broken) == outcome_of(train(workspace, "cartpole", overrides))
    assert verify(broken)["ok"]


@pytest.mark.parametrize("exclusive", [False, True])
def test_evaluation_leaves_a_process_wide_engine_alone(workspace, processes, exclusive):
    env = {"id": ONE_ENGINE, "kwargs": {"exclusive": exclusive}}
    run = train(workspace, {"env": env}, TWO_CORES | {"replay.capacity": 1000}, processes=processes)
    batch = stored(run)
    assert (batch.next_observation["observation"] - batch.observation["observation"] == 1).all()
    assert {length for _, length in history(run, "episode/length") + history(run, "eval/length_mean")} == {30}


def test_a_gif_spoils_neither_replay_nor_the_next_evaluation(workspace, processes):
    gif = {"pipeline.gif": {"task": "render_gif", "every": 200}, "replay.capacity": 1000}
    run = train(workspace, {"env": {"id": CAMERA}}, TWO_CORES | gif, processes=processes)
    assert stored(run).observation["observation"].all()
    assert history(run, "eval/return_mean") == [(200, 10), (400, 10), (600, 10)]
    with Image.open(run.artifacts_path / "gifs" / "gif-000000600.gif") as image:
        assert np.array(image.convert("RGB")).min() == 200


def test_training_goes_on_beside_a_background_stage(workspace, processes):
    slow = {"task": f"{HOOKS}:sees_training_pass", "at": "start", "with": {"step": 400}}
    stage = slow | {"background": True, "timeout_seconds": 60}
    run = train(workspace, "cartpole", TWO_CORES | {"pipeline.slow": stage}, processes=processes)
    assert [(call["step"], call["score"]) for call in calls_of(run)] == [(100, None)]


def test_a_stage_that_lags_finds_the_saved_policies_of_its_own_step(workspace, processes):
    slow = {"task": f"{HOOKS}:sees_training_pass", "at": "start", "with": {"step": 400}, "background": True}
    mine = {"task": f"{HOOKS}:takes_its_saved_policy", "background": True}
    overrides = TWO_CORES | {"save": {"steps": 100, "keep": 1}, "pipeline.slow": slow, "pipeline.mine": mine}
    run = train(workspace, "cartpole", overrides, processes=processes)
    assert run.status()["stages"]["mine"] == {"state": "done", "outputs": {"seconds": True}}


def test_what_a_stage_sets_on_the_simulators_module_reaches_evaluation(workspace, processes, monkeypatch):
    monkeypatch.setattr(plants, "GAIN", 1.0)
    overrides = TWO_CORES | {"pipeline.calibrate": {"task": f"{HOOKS}:calibrate", "at": "start"}}
    run = train(workspace, {"env": {"id": LEVEL}}, overrides, processes=processes)
    assert run.status()["eval_return"] == history(run, "episode/return")[-1][1] == 21


def test_combinations_run_side_by_side(workspace, processes):
    grid = {"task": f"{HOOKS}:meet", "at": "end", "for_each": {"seed": [1, 2]}, "with": {"count": 2}}
    run = train(
        workspace, "cartpole", TWO_CORES | {"pipeline.grid": grid | {"timeout_seconds": 60}}, processes=processes
    )
    assert run.status()["stages"]["grid"] == {"state": "done", "outputs": [{}, {}]}


@pytest.mark.parametrize("short_of", ["cores", "RAM"])
def test_without_room_they_take_turns(workspace, processes, monkeypatch, short_of):
    if short_of == "RAM":
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 20, total=1 << 40))
    slow = {"task": f"{HOOKS}:sees_training_pass", "at": "start", "with": {"step": 200}, "background": True}
    overrides = TINY | {
        "train.threads": 1 if short_of == "cores" else 2,
        "pipeline.slow": slow | {"timeout_seconds": 1},
    }
    with pytest.raises(RunError, match="no progress for 1 s"):
        train(workspace, "cartpole", overrides, "run", processes)
    assert workspace.run("run").status()["step"] == 100


def test_a_fan_out_of_evaluations_gives_a_list_and_gates_on_every_combination(workspace, processes):
    grid = {"task": "evaluate", "at": "end", "for_each": {"env.kwargs.level": [1, 2], "env.kwargs.length": [3, 5]}}
    ship = {"task": ECHO, "at": "end", "when": "grid.return_mean < 10"}
    stages = {"pipeline.grid": grid, "pipeline.ship": ship}
    run = train(workspace, {"env": {"id": LEVEL}}, TWO_CORES | stages, processes=processes)
    found = run.status()["stages"]
    assert [outputs["return_mean"] for outputs in found["grid"]["outputs"]] == [3, 5, 6, 10]
    assert found["ship"]["reason"].endswith("is 10 in combination 3")
    assert history(run, "grid/return_mean/2") == [(600, 6)]


def test_a_kill_within_a_fan_out_repeats_only_the_unfinished_combinations(workspace):
    grid = {"task": f"{HOOKS}:level_of", "at": "end", "for_each": {"env.kwargs.level": [1, 2, 3, 4]}}
    overrides = TINY | {"train.threads": 1, "pipeline.grid": grid | {"with": {"dies_at": 3}}}
    run = create_run(workspace, {"env": {"id": LEVEL}}, "run", overrides)
    Child(run, work=resume_with_processes).wait(KILLED)
    assert finish(run).status()["stages"]["grid"]["outputs"] == [{"level": level} for level in (1, 2, 3, 4)]
    assert [call["kwargs"]["level"] for call in calls_of(run)] == [1, 2, 3, 4]
    assert history(run, "level/1") == [(600, 2)]


@pytest.mark.parametrize(
    ("how", "message"),
    [("exit", "died, with exit code 3"), ("kill", "ended by SIGKILL"), ("hang", "no progress for 1 s")],
)
def test_a_process_that_dies_or_hangs_fails_its_stage_and_leaves_nothing_behind(workspace, processes, how, message):
    stage = {"task": f"{HOOKS}:breaks", "every": 400, "background": True, "with": {"how": how}}
    overrides = TWO_CORES | {"pipeline.mine": stage | {"timeout_seconds": 1 if how == "hang" else None}}
    with pytest.raises(RunError, match=f"'mine'.* {message}"):
        train(workspace, "cartpole", overrides, "run", processes)
    run = workspace.run("run")
    assert run.status()["stages"]["mine"]["state"] == run.status()["state"] == "failed"
    finish(run, {"pipeline.mine.on_failure": "continue"}, processes)
    assert (run.status()["state"], run.status()["stages"]["mine"]["state"]) == ("finished", "failed")
    wait_until_gone(pids_of(run))


def test_an_evaluation_that_hangs_fails_and_a_resume_ends_as_the_unbroken_run(
    workspace, processes, monkeypatch, tmp_path
):
    overrides = TWO_CORES | FAULTY
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(faults, "_fault", {"do": "hang", "within": "evaluate", "after": 5})
        with pytest.raises(RunError, match="Stage 'evaluate' made no progress"):
            train(workspace, "cartpole", overrides | {"pipeline.evaluate.timeout_seconds": 1}, "run", processes)
    resumed = finish(workspace.run("run"), {"pipeline.evaluate.timeout_seconds": None}, processes)
    assert outcome_of(resumed) == outcome_of(train(workspace, "cartpole", overrides))


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_stage_that_hangs_does_not_outlive_the_run(workspace, name):
    stage = {"task": f"{HOOKS}:breaks", "at": "end", "background": True, "with": {"how": "hang"}}
    run = create_run(workspace, "cartpole", "run", TWO_CORES | {"pipeline.mine": stage})
    child = Child(run, work=resume_with_processes)
    wait_for(lambda: (run.artifacts_path / "pids").exists() and pids_of(run))
    family = [process.pid for process in psutil.Process(run.recorded_pid()).children(recursive=True)]
    child.send(getattr(signal, name))
    child.wait(KILLED if name == "SIGKILL" else 0)
    assert set(pids_of(run)) < set(family)
    wait_until_gone(family)


def test_without_fork_each_stage_starts_from_nothing(workspace):
    overrides = TWO_CORES | {"stop.steps": 200}
    with closing(StageProcesses("dqn_tasks.stages", forks=False)) as processes:
        run = train(workspace, "cartpole", overrides, processes=processes)
    assert outcome_of(run) == outcome_of(train(workspace, "cartpole", overrides))


SCRIPT = """
import os, sys, threading
import gymnasium as gym
from dqn_core.runs.workspace import Workspace
from dqn_core.processes.stage_pool import StageProcesses
from tests.support.plants import Level
from tests.support.runs import TINY, train

class Mine(Level):
    def step(self, action):
        return super().step(action)[0], float(os.getpid() != PID), True, False, {}

def mine(context):
    return {"apart": os.getpid() != PID}

PID, lock, processes = os.getpid(), threading.Lock(), StageProcesses("dqn_tasks.stages")
gym.register("Sent-v0", Mine)
gym.register("Unsent-v0", lambda: lock and Mine())
stage = {"task": "__main__:mine", "at": "end", "background": True}
for name in ("Sent-v0", "Unsent-v0"):
    run = train(Workspace(sys.argv[1]), {"env": {"id": name}}, TINY | {"pipeline.mine": stage}, processes=processes)
    print(run.status()["eval_return"], run.status()["stages"]["mine"]["outputs"])
"""


def test_what_a_script_defines_is_sent_along_or_else_runs_in_turn(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["1.0 {'apart': True}", "0.0 {'apart': False}"], done.stderr
    assert "Stage 'evaluate' shares the training process" in done.stderr
