"""Faults of the simulator, the learner and the disk: a clear message, and nothing lost."""

import logging
import shutil
import subprocess
import sys

import psutil
import pytest

from dqn_core.diagnostics.watches import MemoryWatch
from dqn_core.runs.workspace import Workspace
from dqn_core.session.verify import verify
from dqnflow.launch import create_run, plan_run
from tests.support.children import Child, copy_of, outcome_of
from tests.support.faults import FAULTY, fault
from tests.support.runs import TINY, UNSCALED, finish, opened, train

RUN = TINY | FAULTY | UNSCALED  # scaling would clip the huge observation that is to make training diverge


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome_of(train(Workspace(tmp_path_factory.mktemp("unbroken")), "cartpole", RUN))


def assert_failed_at(run, step, cause, output):
    status = run.status()
    assert (status["state"], status["step"]) == ("failed", step)
    assert cause in status["reason"]
    assert cause in output
    assert f"dqnflow resume {run.name}" in output
    assert verify(run)["problems"] == []


@pytest.mark.parametrize(
    ("do", "within", "cause"),
    [
        ("raise", "train_epoch", "ConnectionError: the licence server is gone"),
        ("raise", "evaluate", "ConnectionError: the licence server is gone"),
        ("exit", "train_epoch", "step failed with SystemExit"),
        ("nan", "train_epoch", "NaN"),
        ("nan reward", "train_epoch", "reward is NaN"),
        ("shape", "train_epoch", "shape"),
        ("huge", "train_epoch", "Training diverged"),
    ],
)
def test_a_failing_simulator_or_loss_leaves_the_last_good_checkpoint(workspace, unbroken, do, within, cause):
    run = create_run(workspace, "cartpole", "run", RUN)
    output = Child(run, env=fault(do, within=within, after=110 if within == "train_epoch" else 1, again=True)).wait(1)
    assert_failed_at(run, 209 if within == "train_epoch" and do != "huge" else 200, cause, output.output)
    assert outcome_of(finish(run)) == unbroken


def test_a_rename_that_fails_twice_is_tried_again(workspace, unbroken):
    run = create_run(workspace, "cartpole", "run", RUN)
    Child(run, env=fault("deny", file=r"000003.manifest\.json$", again=1)).wait(0)
    assert (workspace.home / "denied").read_text() == "xx"
    assert outcome_of(run) == unbroken


@pytest.mark.parametrize("file", [r"000003.manifest\.json$", r"observation.c\.0\.2\.0$"])
def test_a_rename_that_fails_for_good_leaves_the_earlier_checkpoint(workspace, unbroken, file):
    run = create_run(workspace, "cartpole", "run", RUN)
    output = Child(run, env=fault("deny", file=file, again=True)).wait(1).output
    assert_failed_at(run, 100, "in use by another process", output)
    assert outcome_of(finish(run)) == unbroken


def test_a_shard_that_cannot_be_deleted_yet_goes_later(workspace, unbroken):
    run = create_run(workspace, "cartpole", "run", RUN)
    # The first time is its rename into place.
    Child(run, env=fault("deny", file=r"reward.c\.0\.0$", after=2)).wait(0)
    assert (workspace.home / "denied").read_text() == "x"
    assert not (run.replay_path / "reward" / "c.0.0").exists()
    assert outcome_of(run) == unbroken


@pytest.mark.skipif(sys.platform == "win32", reason="it needs RLIMIT_FSIZE")
def test_a_write_that_is_cut_short_leaves_the_earlier_checkpoint(workspace, unbroken):
    run = train(workspace, "cartpole", RUN | {"stop.steps": 200})
    output = Child(run, {"stop.steps": 600}, run.record_path.stat().st_size + 1000).wait(1).output
    assert_failed_at(run, 200, "File too large", output)
    assert outcome_of(finish(run)) == unbroken


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]
    if sys.platform != "linux" or not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not allowed here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("free_kb", [0, 80, 96, 120])
def test_a_full_disk_is_told_and_the_run_goes_on_once_there_is_room(workspace, small_disk, unbroken, free_kb):
    run = copy_of(train(workspace, "cartpole", RUN | {"stop.steps": 200}), small_disk)
    ballast = small_disk / "ballast"
    ballast.write_bytes(bytes(shutil.disk_usage(small_disk).free - free_kb * 1024))
    output = Child(run, {"stop.steps": 600}).wait(1).output
    assert "The disk is full" in output
    if free_kb:
        assert_failed_at(run, run.status()["step"], "The disk is full", output)
    ballast.unlink()
    assert outcome_of(finish(run, {"stop.steps": 600})) == unbroken


def test_plan_and_train_warn_when_the_store_will_not_fit(workspace, caplog):
    steps = shutil.disk_usage(workspace.home.parent).free
    overrides = RUN | {"replay.capacity": steps, "stop.steps": steps}
    assert any("MB of disk, but only" in warning for warning in plan_run(workspace, "cartpole", overrides).warnings)
    create_run(workspace, "cartpole", "small", RUN)
    assert "of disk" not in caplog.text
    create_run(workspace, "cartpole", "large", overrides)
    assert "MB of disk, but only" in caplog.text


def test_a_leaking_simulator_is_warned_of(workspace):
    overrides = RUN | {"train.log_every": 10, "stop.steps": 400, "pipeline.evaluate": None}
    leaking, sound = (create_run(workspace, "cartpole", name, overrides) for name in ("leaking", "sound"))
    output = Child(leaking, env=fault("leak", within="train_epoch", again=True)).wait(0).output
    assert "Memory keeps growing" in output
    assert "Memory" not in Child(sound).wait(0).output


@pytest.mark.parametrize(
    ("megabytes", "warnings"),
    [
        (lambda n: 500 + n / 4, 3),
        (lambda n: 500 + 400 * (n > 900), 0),
        (lambda n: 500 + 400 * (n % 7 == 0), 0),
        (lambda n: 500 + min(n, 100), 0),
    ],
    ids=["leak", "one step up", "peaks", "warm-up"],
)
def test_only_steady_growth_is_a_leak(caplog, megabytes, warnings):
    watch = MemoryWatch()
    with caplog.at_level(logging.WARNING):
        for number in range(4000):
            watch.add(number, megabytes(number))
    assert len(caplog.records) == warnings


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the bytes written")
def test_a_checkpoint_writes_only_what_is_new(workspace):
    overrides = {"env.id": "tests.support.faults:Static-v0", "replay.capacity": 4000, "replay.prefill": 4000}
    run = create_run(workspace, "cartpole", "run", TINY | overrides | {"stop.steps": 5000, "network.hidden": [1]})
    process = psutil.Process()
    with opened(run) as session:
        session.train_until(3100)
        session.checkpoint()
        stored = {path: path.stat().st_ino for path in (run.replay_path / "observation").glob("c.*")}
        session.train_until(3200)
        before = process.io_counters().write_chars
        session.checkpoint()
        written = process.io_counters().write_chars - before
    assert written < run.status()["replay"]["bytes"] / 10
    assert sum(path.stat().st_ino != inode for path, inode in stored.items()) == 1 < len(stored)
