"""The promise, through the real command: however a run is ended, it resumes to the unbroken run."""

import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from benchmarks.fingerprint import fingerprint, local_fingerprint, mlflow_client, mlflow_history
from dqn_core.policy.file import read_policy_file
from dqn_core.runs.run import Run
from dqnflow.launch import create_run
from tests.support.children import KILLED, contents
from tests.support.cli import ROOT, Cli, sets, wait_for
from tests.support.faults import FAULTY, fault
from tests.support.runs import TINY_SIZES, finish, history, train
from tests.support.serving import alive

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")

RUN = TINY_SIZES | FAULTY
RUN |= {"env.count": 2, "env.stack": 2, "replay.prioritized": {}, "train.overlap": True, "tracking.log_model": False}
ENDLESS = RUN | {"stop.steps": 10**9, "train.epoch_steps": 10**6, "train.checkpoint_seconds": 3600}
DESIGNED_METRICS = {
    *("episode/return", "episode/length", "episode/return_avg", "eval/return_mean", "eval/return_max"),
    *("eval/avg_max_q", "train/loss", "train/epsilon", "perf/steps_per_s", "system/rss_mb", "replay/bytes"),
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, prefect_server):
    cli = Cli(tmp_path_factory.mktemp("unbroken"), prefect_server.env)
    assert "Warning" not in cli("train", "cartpole", "--name", "run", *sets(RUN)).stderr
    return Run(cli.home / "runs" / "run")


def mlflow_run(run):
    return mlflow_client(run.path.parents[1]).get_run(run.tracking()["mlflow_run_id"])


def artifacts(run, folder):
    folder.mkdir()
    mlflow_client(run.path.parents[1]).download_artifacts(run.tracking()["mlflow_run_id"], "", str(folder))
    return {path.as_posix(): data for path, data in contents(folder).items()}


def test_mlflow_holds_the_whole_run_but_no_replay(unbroken, tmp_path):
    found, files, status = mlflow_run(unbroken), artifacts(unbroken, tmp_path / "files"), unbroken.status()
    assert (found.info.status, found.info.run_name) == ("FINISHED", "run")
    assert found.data.params.items() >= {("env.stack", "2"), ("env.count", "2"), ("machine.device", "cpu")}
    points = mlflow_history(unbroken)
    assert points.keys() >= DESIGNED_METRICS
    assert points["episode/return"] == history(unbroken, "episode/return")
    assert [step for step, _ in points["train/epsilon"]] == list(range(50, 601, 50))
    assert files.keys() == {
        *("spec.yaml", "versions.json", "curve.png", "gifs/gif-000000600.gif"),
        *("checkpoints/best.safetensors", "checkpoints/last.safetensors"),
    }
    assert yaml.safe_load(files["spec.yaml"])["replay"]["capacity"] == 300
    assert {"torch", "prefect", "mlflow", "zarr"} <= yaml.safe_load(files["versions.json"]).keys()
    assert (files["curve.png"][:4], files["gifs/gif-000000600.gif"][:4]) == (b"\x89PNG", b"GIF8")
    assert read_policy_file(tmp_path / "files/checkpoints/last.safetensors").sha256 == status["weights_sha256"]
    assert read_policy_file(tmp_path / "files/checkpoints/best.safetensors").step == status["best"]["step"]


@pytest.mark.system
def test_killed_in_every_kind_of_place_it_ends_as_the_unbroken_run(cli, unbroken):
    run, plain = Run(cli.home / "runs" / "run"), cli.env

    def dies(switch, *arguments):
        cli.env = plain | switch
        cli(*(arguments or ("resume", "run")), code=KILLED)  # it returns when the tracker has gone too
        assert run.status()["state"] == "crashed"
        return run.status()["step"]

    in_turn = sets(RUN | {"train.threads": 1})  # so that a kill within a stage finds training at that stage's step
    assert dies(fault("kill", within="prefill", after=50), "train", "cartpole", "--name", "run", *in_turn) == 0
    assert (mlflow_run(run).info.status, mlflow_run(run).data.tags["dqnflow.state"]) == ("FAILED", "crashed")
    assert dies(fault("kill", within="evaluate", after=5)) == 200
    assert dies(fault("kill", within="train_epoch", after=150)) == 200
    assert max(step for points in mlflow_history(run).values() for step, _ in points) == 200
    assert dies(fault("kill", within="restore", after=100)) == 200
    assert dies(fault("kill", file=r"manifest\.json$")) == 200
    assert dies(fault("kill", within="render_gif", after=5)) == 600
    cli.env = plain
    cli("resume", "run")
    assert fingerprint(run) == fingerprint(unbroken)


@pytest.mark.system
def test_killed_in_the_middle_of_the_mlflow_flush_no_point_is_doubled_or_missing(cli, workspace, unbroken):
    run, plain = train(workspace, "cartpole", RUN, "run"), cli.env
    cli.env = plain | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/support/mlflow_kill")])}
    cli("resume", "run", code=KILLED)
    expected = fingerprint(unbroken)
    assert 0 < len(mlflow_history(run)["episode/return"]) < len(expected["MLflow history"]["episode/return"])
    cli.env = plain
    cli("resume", "run")
    assert fingerprint(run) == expected


def training(run, process):
    """Wait until the process has got beyond its checkpoint, in an epoch."""

    def journal_bytes():
        assert process.poll() is None, process.communicate()
        return run.journal_path.stat().st_size if run.journal_path.exists() else 0

    start = journal_bytes()
    wait_for(lambda: journal_bytes() > start + 16_000, 900)
    return process


@pytest.mark.system
def test_ctrl_c_sigterm_and_stop_each_leave_a_checkpoint_in_mid_epoch(cli, workspace):
    run, steps = Run(cli.home / "runs" / "run"), [100]
    requests = [
        lambda process: os.killpg(process.pid, signal.SIGINT),
        lambda process: process.terminate(),
        lambda _: cli("stop", "run"),
    ]
    for request in requests:
        arguments = ("resume", "run") if run.path.exists() else ("train", "cartpole", "--name", "run", *sets(ENDLESS))
        process = training(run, cli.start(*arguments, start_new_session=True))
        request(process)
        _, errors = process.communicate(timeout=120)
        assert (process.returncode, run.status()["state"]) == (0, "stopped"), errors
        assert "Traceback" not in errors
        assert run.status()["step"] > steps[-1]
        steps.append(run.status()["step"])
    end = {"stop.steps": steps[-1] + 100}
    unbroken = create_run(workspace, "cartpole", None, ENDLESS)  # with the same schedules, which follow that length
    assert local_fingerprint(finish(run, end)) == local_fingerprint(finish(unbroken, end))


@pytest.mark.system
def test_a_live_run_is_left_alone_and_a_killed_one_leaves_no_process(tmp_path):
    cli, run = Cli(tmp_path), Run(tmp_path / "runs" / "run")
    try:
        process = training(run, cli.start("train", "cartpole", "--name", "run", *sets(ENDLESS | {"env.workers": 1})))
        process.send_signal(signal.SIGSTOP)  # it holds the run all the same, and leaves the cores to the others
        assert cli.json("status", "run")["state"] == "running"
        assert f"already running, in process {process.pid}" in cli("resume", "run", code=2).stderr
        assert "dqnflow resume run" in cli("train", "cartpole", "--name", "run", code=2).stderr
        assert "already running" in cli("rm", "run", code=2).stderr
        children = psutil.Process(process.pid).children(recursive=True)
        assert len(children) >= 3, "Prefect's server, the tracker and the simulator's worker"
    finally:
        cli.kill_all()
    wait_for(lambda: not alive(children))
    assert cli.json("status", "run")["state"] == "crashed"
    assert "agent.gamma cannot change" in cli("resume", "run", "--set", "agent.gamma=0.5", code=2).stderr
    cli("rm", "run")
    assert not run.path.exists()


def test_a_copied_and_then_moved_workspace_resumes_and_shows_its_artifacts(unbroken, tmp_path, prefect_server):
    original = contents(unbroken.path.parents[1] / "mlruns" / "artifacts")
    home = Path(shutil.copytree(unbroken.path.parents[1], tmp_path / "copied"))
    Cli(home, prefect_server.env)("resume", "run", "--set", "stop.steps=800")
    assert contents(unbroken.path.parents[1] / "mlruns" / "artifacts") == original
    home = home.rename(tmp_path / "moved ü 100%")
    Cli(home, prefect_server.env)("resume", "run")
    run = Run(home / "runs" / "run")
    found = mlflow_run(run)
    assert found.info.run_id == unbroken.tracking()["mlflow_run_id"]
    assert (found.data.params["stop.steps"], found.data.tags["dqnflow.changed.stop.steps"][:3]) == ("600", "800")
    assert [step for step, _ in mlflow_history(run)["eval/return_mean"]] == [200, 400, 600, 800]
    assert {"gifs/gif-000000600.gif", "gifs/gif-000000800.gif"} <= artifacts(run, tmp_path / "files").keys()
    assert not (tmp_path / "copied").exists()
