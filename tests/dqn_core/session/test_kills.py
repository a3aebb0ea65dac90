"""SIGKILL and stop requests at chosen places, in real processes."""

import itertools
import os
import signal
import sys
import time

import numpy as np
import psutil
import pytest

from dqn_core.errors import Stopped
from dqn_core.planning.amend import amend
from dqn_core.processes.stopping import StopControl
from dqn_core.replay import Outcome, ReplayLog, Sampler
from dqn_core.session.verify import verify
from dqnflow.launch import create_run
from tests.support.children import KILLED, Child, contents, copy_of, outcome_of
from tests.support.cli import wait_for
from tests.support.faults import FAULTY, fault
from tests.support.runs import TINY, finish, history, opened, train
from tests.support.serving import alive

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")

RUN = TINY | FAULTY


def test_a_kill_before_any_rename_or_delete_of_a_checkpoint_changes_nothing(workspace, tmp_path):
    short = {"replay.capacity": 128, "replay.prefill": 64, "stop.steps": 200, "pipeline.evaluate": None}
    base = train(workspace, "cartpole", RUN | short | {"replay.prioritized": {}, "train.epoch_steps": 100})
    amend(base, {"stop.steps": 230})
    expected = outcome_of(finish(copy_of(base, tmp_path / "unbroken")))
    steps = set()
    for number in itertools.count(1):
        run = copy_of(base, tmp_path / str(number))
        if Child(run, env=fault("kill", file=".", after=number)).wait().code != KILLED:
            break
        steps.add(run.checkpoints.latest().step)
        assert verify(run)["problems"] == [], number
        assert outcome_of(finish(run)) == expected, number
        assert not list(run.path.rglob("*.tmp"))
    assert number > 25
    assert steps == {200, 230}


def test_a_kill_before_the_first_checkpoint_starts_over(workspace):
    run = create_run(workspace, "cartpole", "killed", RUN)
    Child(run, env=fault("kill", file="manifest")).wait(KILLED)
    assert (run.status()["state"], run.checkpoints.latest()) == ("crashed", None)
    assert outcome_of(finish(run)) == outcome_of(train(workspace, "cartpole", RUN))


def test_replay_that_ran_ahead_of_the_checkpoint_is_taken_back(workspace):
    overrides = RUN | {"replay.capacity": 100, "train.epoch_steps": 250, "stop.steps": 250}
    run = train(workspace, "cartpole", overrides)
    with opened(run) as session:
        before = session.trainer.log.columns["observation"].read(np.zeros(1, int), np.arange(150, 250))
    written = contents(run.replay_path)
    Child(run, {"stop.steps": 500}, env=fault("kill", within="train_epoch", after=40)).wait(KILLED)
    assert contents(run.replay_path) != written
    with opened(run) as session:
        log = session.trainer.log
        assert log.window == range(150, 250)
        assert (log.columns["observation"].read(np.zeros(1, int), np.arange(150, 250)) == before).all()


def test_exploration_goes_on_and_prefill_is_not_repeated(workspace):
    overrides = {"agent.epsilon": {"start": 1.0, "end": 0.1, "steps": 1000}, "replay.prefill": 100}
    overrides = RUN | overrides | {"train.epoch_steps": 500, "stop.steps": 700}
    run, unbroken = create_run(workspace, "cartpole", "killed", overrides), train(workspace, "cartpole", overrides)
    Child(run, env=fault("kill", within="train_epoch", after=420)).wait(KILLED)
    assert run.status()["step"] == 500
    Child(run, env=fault("kill", within="prefill")).wait(0)
    assert dict(history(run, "train/epsilon"))[500] == pytest.approx(0.55)
    assert outcome_of(run) == outcome_of(unbroken)


def test_a_finished_stage_is_not_repeated_and_none_is_skipped(workspace):
    note = {"task": "tests.support.faults:note_step", "needs": ["evaluate"]}
    run = create_run(workspace, "cartpole", "killed", RUN | {"pipeline.note": note})
    Child(run, env=fault("kill", within="evaluate")).wait(KILLED)
    Child(run, env=fault("kill", within="train_epoch")).wait(KILLED)
    Child(run).wait(0)
    assert (run.artifacts_path / "steps.txt").read_text().split() == ["200", "400", "600"]
    assert history(run, "noted") == [(200, 200), (400, 400), (600, 600)]


@pytest.mark.parametrize("game", ["Breakout", "Qbert"])
def test_sticky_atari_goes_on_byte_for_byte_in_a_new_process(workspace, tmp_path, game):
    overrides = {"env.id": f"ALE/{game}-v5", "env.count": 2, "replay.capacity": 1000, "replay.prefill": 1200}
    overrides |= {"pipeline.evaluate": None, "train.epoch_steps": 1300, "stop.steps": 1300, "eval.q_states": 0}
    run = create_run(workspace, "atari", game, TINY | overrides)
    with opened(run) as session:
        session.train_until(300)
        assert all(session.trainer.state()["collector"]["lengths"]), "both games are under way"
        session.checkpoint()
        moved = copy_of(run, tmp_path / "elsewhere")
        session.train_until(1300)
        session.checkpoint()
    assert "deterministic" not in Child(moved).wait(0).output
    expected, found = outcome_of(run), outcome_of(moved)
    assert found["replay"]["window"] == "[300, 1300]"
    assert found["updates"] > 0
    assert found | {"stages": {}} == expected, "only the moved run went through the pipeline"


def test_a_simulator_that_is_not_deterministic_has_its_episode_cut(workspace):
    run = create_run(workspace, "cartpole", "noisy", RUN | {"env.kwargs.noise": 1e-3, "replay.capacity": 1000})
    with opened(run) as session:
        session.train_until(3)
        session.checkpoint()
    assert "The simulator is not deterministic" in Child(run).wait(0).output
    assert (run.status()["state"], run.status()["step"], verify(run)["ok"]) == ("finished", 600, True)
    with ReplayLog.open(run.replay_path) as log:
        stream, rows = np.zeros(1, int), np.arange(4)
        assert log.columns["episode"].read(stream, rows).tolist() == [0, 0, 0, 1]
        assert (log.columns["outcome"].read(stream, rows) == Outcome.NONE).all()
        assert Sampler(log, n_step=3, gamma=0.5).load(np.array([2])).discount.tolist() == [0.5]
    assert history(run, "episode/length")[0][0] == 3 + history(run, "episode/length")[0][1]


def test_a_simulator_that_raises_while_its_episode_is_repeated_starts_a_new_one_only_if_asked(workspace):
    run = train(workspace, "cartpole", RUN)
    raising = fault("raise", within="restore", after=5)
    assert "the licence server is gone" in Child(run, {"stop.steps": 700}, env=raising).wait(1).output
    outcome = Child(run, {"env.on_error": "restart"}, env=raising).wait(0)
    assert "did not come back to where they were" in outcome.output
    assert run.status()["step"] == 700


@pytest.mark.parametrize(("stage", "how"), [("evaluate", "SIGINT"), ("evaluate", "file"), ("restore", "SIGTERM")])
def test_a_stop_inside_the_simulator_is_no_failure(workspace, stage, how):
    run = train(workspace, "cartpole", RUN | {"stop.steps": 200})
    child = Child(run, {"stop.steps": 600}, env=fault("hang", within=stage))
    wait_for((workspace.home / "hanging").exists)
    run.stop_path.touch() if how == "file" else child.send(getattr(signal, how))
    assert "wind down" not in child.wait(0).output
    assert run.status()["state"] == "stopped"
    assert outcome_of(finish(run)) == outcome_of(train(workspace, "cartpole", RUN))


def test_a_stage_that_swallows_the_stop_is_not_taken_for_done(workspace):
    control = StopControl(create_run(workspace, "cartpole", "run", RUN).stop_path)

    def stage():
        with control.signals(), control.interruptible():
            try:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(60)
            except Exception:
                return

    with pytest.raises(Stopped, match="SIGTERM"):
        stage()


def test_a_spent_budget_does_not_hold_off_the_deadline_of_a_stop(workspace):
    control = StopControl(create_run(workspace, "cartpole", "run", RUN).stop_path, budget_seconds=0)
    control.note_progress()
    with control.listening():
        wait_for(lambda: control.reason)
        assert control.seconds_left() is None
        os.kill(os.getpid(), signal.SIGTERM)
        assert wait_for(control.seconds_left) <= 9


def test_a_worker_whose_simulator_hangs_does_not_outlive_a_kill(workspace):
    run = create_run(workspace, "cartpole", "stuck", RUN | {"env.workers": 1})
    child = Child(run, env=fault("hang", within="step"))
    wait_for((workspace.home / "hanging").exists)
    helpers = psutil.Process(run.recorded_pid()).children()
    assert any("envs.worker" in " ".join(helper.cmdline()) for helper in helpers)
    child.send(signal.SIGKILL)
    child.wait(KILLED)
    wait_for(lambda: not alive(helpers))


def test_a_second_ctrl_c_exits_at_once_and_the_run_resumes(workspace):
    run = create_run(workspace, "cartpole", "stuck", RUN)
    child = Child(run, env=fault("hang", within="train_epoch", after=150))
    wait_for((workspace.home / "hanging").exists)
    child.send(signal.SIGINT)
    wait_for(lambda: "Press Ctrl-C again" in child.output)
    child.send(signal.SIGINT)
    assert "dqnflow resume stuck" in child.wait(130).output
    assert (run.status()["state"], run.status()["step"]) == ("stopped", 200)
    assert outcome_of(finish(run)) == outcome_of(train(workspace, "cartpole", RUN))


def test_a_stop_ends_the_process_even_if_the_simulator_hangs(workspace):
    run = create_run(workspace, "cartpole", "stuck", RUN)
    child = Child(run, env=fault("hang", within="train_epoch", after=30))
    wait_for((workspace.home / "hanging").exists)
    child.send(signal.SIGTERM)
    child.wait(0)
    assert run.status()["state"] == "stopped"
    assert 100 < run.status()["step"] < 130
    assert outcome_of(finish(run)) == outcome_of(train(workspace, "cartpole", RUN))
