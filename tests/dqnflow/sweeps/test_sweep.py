import json
import signal
import sys
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from dqn_core.errors import InputError
from dqn_core.processes.stopping import BUDGET_SPENT
from dqn_core.runs.workspace import Workspace
from dqn_core.sweeps.sweep import SWEEP_STOPPED, Sweep
from dqnflow.cli import app
from dqnflow.sweeps import driver, local
from dqnflow.sweeps.driver import run_sweep
from dqnflow.sweeps.members import Request, prepare
from dqnflow.sweeps.tracker import SweepTracker
from tests.support.cli import Cli, sets, wait_for
from tests.support.mirrors import Machine, stop_at
from tests.support.runs import TINY, train
from tests.support.serving import alive

SPEC = TINY | {"tracking.log_model": False}


def sweep(workspace, seeds=(0, 1), overrides=None, **options):
    options = {"spec": "cartpole", "grid": {"seed": seeds}, "name": "s", **options}
    return run_sweep(workspace, Request(overrides=SPEC | {"stop.steps": 200} | (overrides or {}), **options))


def command_of(process):
    with suppress(psutil.NoSuchProcess):  # a stage's process may have just ended
        return process.cmdline()
    return []


def threads_of(workspace):
    return [workspace.run(name).record()["spec"]["train"]["threads"] for name in workspace.names()]


@pytest.mark.parametrize(
    ("jobs", "own", "threads", "most"), [(None, None, None, 4), (2, None, 2, 4), (9, None, 1, 4), (4, 3, 3, 3)]
)
def test_runs_share_the_cores(workspace, children, jobs, own, threads, most):
    result = sweep(workspace, range(5), {"train.threads": own, "stop.steps": 10}, jobs=jobs)
    assert result["state"] == "finished"
    assert threads_of(workspace) == [threads] * 5
    assert children.most_threads == most


@pytest.mark.parametrize(("jobs", "asked", "workers"), [(1, "auto", 2), (2, "auto", 1), (3, "auto", 0), (3, 2, 2)])
def test_automatic_workers_are_half_of_a_runs_share(workspace, children, monkeypatch, jobs, asked, workers):
    monkeypatch.setattr("dqn_core.spec.env.available_cores", lambda: 4)
    monkeypatch.setattr(Machine, "resume", lambda *_: None)
    sweep(workspace, range(3), {"env.count": 2, "env.workers": asked}, jobs=jobs)
    assert [workspace.run(name).record()["spec"]["env"]["workers"] for name in workspace.names()] == [workers] * 3


def test_a_second_call_takes_up_only_what_is_unfinished_new_or_extended(workspace, children):
    children.hooks["s-seed=1"] = stop_at(100)
    assert [run["state"] for run in sweep(workspace, jobs=2)["runs"]] == ["finished", "stopped"]
    children.started.clear()
    assert sweep(workspace, (2, 1, 0))["state"] == "finished"
    assert children.started == ["s-seed=2", "s-seed=1"]
    assert threads_of(workspace) == [2, 2, None]
    for expected in (["s-seed=0", "s-seed=1"], []):
        children.started.clear()
        assert [run["step"] for run in sweep(workspace, overrides={"stop.steps": 300})["runs"]] == [300, 300]
        assert children.started == expected
    with pytest.raises(InputError, match=r"'s-seed=0' exists with another agent\.gamma"):
        sweep(workspace, overrides={"agent.gamma": 0.5})


@pytest.mark.parametrize(("limit", "code"), [(0, 0), (2, 3)])
def test_a_sweep_exits_with_3_if_a_run_fails_its_requirements(workspace, children, monkeypatch, capsys, limit, code):
    monkeypatch.setattr("dqn_core.control.trials.plot.SignalPlot.draw", lambda *_: None)
    overrides = sets(SPEC | {"stop.steps": 10, "pipeline.trial": {"task": "simulate", "at": "end"}})
    grid = f"pipeline.trial.with.requirements=reward.min > -1,reward.min > {limit}"
    arguments = ["sweep", "cartpole", "--grid", grid, *overrides, "--home", str(workspace.home)]
    assert app(arguments, standalone_mode=False) == code
    text = capsys.readouterr().out
    assert ("reward.min > 2 holds in 0 of" in text) == ("In all, 1 of 2 runs failed." in text) == bool(code)


def test_the_parent_run_in_mlflow_has_the_verdict_of_the_last_call(workspace, children):
    from dqn_tasks.tracking.mlflow_store import MlflowStore

    sweep(workspace, (0,))

    def parent_after(*news):
        with closing(SweepTracker(Sweep(workspace, "s"))) as tracker:
            parent = tracker.wait_for_id(lambda: False)
            tracker.tell(*news)
        found = MlflowStore(workspace).client.get_run(parent)
        return found.info.status, found.data.tags.get("dqnflow.result"), found.data.tags.get("dqnflow.verdict")

    assert parent_after("finished", None, False, "Too slow") == ("FAILED", "requirements FAILED", "Too slow.")
    assert parent_after("finished") == ("FINISHED", None, None)


def test_a_third_call_undoes_what_the_second_changed(workspace, children):
    for overrides, step in (({}, 100), ({"stop.steps": 900, "optimizer.lr": 0.5}, 150)):
        children.hooks["s-seed=0"] = stop_at(step)
        assert sweep(workspace, (0,), {"train.checkpoint_seconds": 1e-9, **overrides})["state"] == "stopped"
    assert [run["step"] for run in sweep(workspace, (0,))["runs"]] == [200]
    assert workspace.run("s-seed=0").record()["spec"]["optimizer"]["lr"] != 0.5


def test_other_episodes_keep_an_evaluation_by_steps_that_is_still_asked_for(workspace, children):
    for episodes, steps in ((2, 200), (3, 300)):
        sweep(workspace, (0,), {"eval.episodes": episodes, "eval.steps": 50, "stop.steps": steps})
    stored = workspace.run("s-seed=0").record()["spec"]["eval"]
    assert (stored["episodes"], stored["steps"]) == (3, 50)


@pytest.mark.parametrize("overrides", [{"optimizer.lr": 1e-4}, {"stop.steps": 100}])
def test_a_finished_run_keeps_the_settings_that_it_trained_with(workspace, children, overrides):
    sweep(workspace, (0,))
    record = workspace.run("s-seed=0").record()
    with pytest.raises(InputError, match=f"'s-seed=0' has finished with another {next(iter(overrides))}"):
        sweep(workspace, (0, 1), overrides)
    assert (workspace.names(), workspace.run("s-seed=0").record()) == (["s-seed=0"], record)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"agent.target.tau": [0.1, 0.2]}}, "is varied, but has no effect"),
        ({"grid": {"env.kwargs.password": ["swordfish"]}}, "holds a secret"),
        ({"overrides": {"env.kwargs.password": "swordfish"}}, "holds a secret"),
    ],
)
def test_a_sweep_over_an_idle_key_or_with_a_secret_is_refused(workspace, children, options, message):
    with pytest.raises(InputError, match=message) as refusal:
        sweep(workspace, **options)
    assert "swordfish" not in str(refusal.value)


def test_a_raised_limit_is_taken_by_a_sweep_in_which_a_run_has_met_another(workspace, children):
    sweep(workspace, (0,), {"stop.episodes": 1000})
    weights = workspace.run("s-seed=0").status()["weights_sha256"]
    runs = sweep(workspace, (0, 1), {"stop.episodes": 2000})["runs"]
    assert [(run["state"], run["step"]) for run in runs] == [("finished", 200)] * 2
    assert runs[0]["weights_sha256"] == weights


def test_without_a_name_the_same_command_is_the_same_sweep(workspace, children):
    names = [sweep(workspace, seeds, {"stop.steps": 10}, name=None)["name"] for seeds in ((0, 1), (1, 0), (2,))]
    assert names[0] == names[1] != names[2]
    assert len(children.started) == 3


def test_a_mirrored_sweep_goes_on_in_an_empty_workspace(workspace, children, tmp_path):
    mirrored = {"storage.mirror": str(tmp_path / "drive")}
    children.hooks["s-seed=1"] = stop_at(100)
    sweep(workspace, overrides=mirrored)
    result = sweep(other := Workspace(tmp_path / "other"), overrides=mirrored)
    assert result["state"] == "finished"
    assert other.names() == ["s-seed=1"]
    assert Sweep(other, "s").record()["uid"] == Sweep(workspace, "s").record()["uid"]
    unbroken = train(workspace, "cartpole", SPEC | {"stop.steps": 200, "seed": 1})
    assert result["runs"][1]["weights_sha256"] == unbroken.status()["weights_sha256"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grid": {"agent.gamma": [0.9, 7]}}, r"The run with agent.gamma=7: .*must be less"),
        ({"grid": {"env.id": ["CartPole-v1", "Nowhere-v0"]}}, "The run with env.id=Nowhere-v0"),
        ({"grid": {"sead": [1]}}, "Did you mean 'seed'"),
        ({"grid": {"optimizer.lr": [0.001, "1e-3"]}}, "the same as"),
        ({"name": "../out"}, "cannot name"),
        ({"name": "s" * 49}, "up to 48"),
        ({"jobs": 0}, "1 or more"),
        ({"pool": "gpus"}, "need storage.mirror"),
    ],
)
def test_a_bad_sweep_creates_nothing(workspace, options, cause):
    with pytest.raises(InputError, match=cause):
        sweep(workspace, **options)
    assert not workspace.home.exists()


def test_a_sweep_takes_over_no_other_run_and_runs_once_at_a_time(workspace, children):
    train(workspace, "cartpole", SPEC | {"stop.steps": 10}, "s-seed=1")
    with pytest.raises(InputError, match="is not of this sweep"):
        sweep(workspace)
    with Sweep(workspace, "t").hold(), pytest.raises(InputError, match="already running"):
        sweep(workspace, name="t")
    assert children.started == []


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.system
def test_a_real_sweep_from_an_empty_workspace_through_ctrl_c_to_a_comparison(workspace, cli, tmp_path):
    from mlflow import MlflowClient

    spec = SPEC | {"pipeline.hold": {"task": "tests.support.cluster:hold", "needs": ["evaluate"]}}
    command = ["sweep", "cartpole", "--grid", "seed=0,1", "-j", 2, "--name", "s", *sets(spec), "--json"]
    alone = Cli(workspace.home, {"HOLD_FILE": str(tmp_path / "held")})  # with no server of the test's
    try:
        process = alone.start(*command)
        wait_for(lambda: (tmp_path / "held").exists() or process.poll() is not None, 900)
        family = psutil.Process(process.pid).children(recursive=True)
        assert sum("dqnflow.orchestration.prefect_process" in command_of(member) for member in family) == 1
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate(timeout=300)
    finally:
        alone.kill_all()
    first = json.loads(stdout)
    assert (process.returncode, first["state"], first["reason"]) == (0, "stopped", "Ctrl-C was pressed"), stderr
    assert max(run["step"] for run in first["runs"]) == 400
    wait_for(lambda: not alive(family))

    result = json.loads(cli(*command, timeout=900).stdout)
    assert (result["state"], result["mlflow_run_id"]) == ("finished", first["mlflow_run_id"])
    mlflow = MlflowClient(f"sqlite:///{workspace.mlruns_path / 'mlflow.db'}")
    runs = mlflow.search_runs([mlflow.get_experiment_by_name("dqnflow").experiment_id])
    assert sorted((run.info.run_name, run.info.status, run.data.tags.get("mlflow.parentRunId")) for run in runs) == [
        ("s", "FINISHED", None),
        *((f"s-seed={seed}", "FINISHED", result["mlflow_run_id"]) for seed in (0, 1)),
    ]
    unbroken = [train(Workspace(tmp_path / "u"), "cartpole", spec | {"seed": seed}).status() for seed in (0, 1)]
    assert [run["weights_sha256"] for run in result["runs"]] == [run["weights_sha256"] for run in unbroken]

    (row,) = cli.json("compare", "s", "-o", "out/table.csv", "-o", "curves.png")["rows"]
    assert row["score"]["mean"] == sum(run["eval_return"] for run in unbroken) / 2
    assert "s-seed=0 s-seed=1" in (workspace.home / "out/table.csv").read_text()
    assert (workspace.home / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "ends in .csv" in cli("compare", "s", "-o", "table.xlsx", code=2).stderr


def test_a_run_that_outlasts_a_spent_budget_is_asked_to_stop_before_it_is_given_up(monkeypatch):
    clock = mock.Mock(**{"monotonic.side_effect": lambda: 20 * clock.sleep.call_count})
    monkeypatch.setattr(driver, "time", clock)
    stop, asked = driver.SweepStop(30), []
    executor, queue = (
        mock.Mock(jobs=1, cancel=lambda _, reason: asked.append(reason)),
        mock.Mock(**{"review.return_value": {}}),
    )
    queue.peek.return_value.name = "run"
    executor.collect.side_effect = lambda: {"run": None} if SWEEP_STOPPED in asked else {}
    driver.supervise(nullcontext(executor), queue, mock.Mock(), stop)
    assert (asked, stop.first_reason) == ([BUDGET_SPENT, SWEEP_STOPPED], BUDGET_SPENT)


def test_a_child_process_that_fails_says_why(workspace, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", "unused")
    folder, (member,) = prepare(workspace, Request(spec="cartpole", overrides=SPEC, grid={"train.threads": [1]}))
    deleted = replace(member, name="gone", status=SimpleNamespace(remote=None))
    with folder.hold(), local.LocalExecutor(folder, [deleted], 1) as executor:
        executor.start(deleted, {})
        assert wait_for(executor.collect, 300)["gone"].startswith("There is no run 'gone'")
    assert "Traceback" not in (folder.logs_path / "gone.log").read_text()


def test_the_flow_reports_a_failed_run_and_finishes_the_others(workspace, prefect_server, children, monkeypatch):
    from prefect import settings

    from dqnflow.orchestration.outbox import Outbox
    from dqnflow.sweeps.flows import sweep_flow

    server = {settings.PREFECT_API_URL: prefect_server.url, settings.PREFECT_API_AUTH_STRING: prefect_server.auth}
    monkeypatch.setenv("DQNFLOW_HOME", str(workspace.home))
    form = {"name": "f", "overrides": SPEC, "return_state": True}
    with settings.temporary_settings(server), Outbox():
        state = sweep_flow("cartpole", variants=[{"optimizer.lr": 1e30}, {}], **form)
        refused = sweep_flow("cartpole", **form)
    assert (state.name, state.message) == ("Failed", "Sweep 'f': 1 of 2 runs are finished. Failed: f-lr=1e+30.")
    assert workspace.run("f-base").status()["state"] == "finished"
    assert (refused.name, refused.message[:20]) == ("Failed", "A sweep needs a grid")


def test_a_run_cannot_take_a_sweeps_name_nor_be_taken_for_it(workspace, children):
    sweep(workspace, seeds=[0])
    with pytest.raises(InputError, match="name of a sweep"):
        train(workspace, "cartpole", SPEC, "s")
    with pytest.raises(InputError, match="dqnflow compare s"):
        workspace.run("s")
    assert workspace.names() == ["s-seed=0"]
