import json
import shutil
import signal
import sys

import psutil
import pytest
import yaml

from dqn_core.errors import InputError
from dqn_core.processes.signals import STOP_SIGNALS
from dqn_core.runs.workspace import Workspace
from dqn_core.sweeps.objective import StudyObjective
from dqn_core.sweeps.ranges import parse_ranges
from dqn_core.sweeps.study import Strategy, Study
from dqn_core.sweeps.sweep import PRUNED, Sweep
from dqnflow.cli import app
from dqnflow.sweeps import local
from dqnflow.sweeps.driver import run_sweep
from dqnflow.sweeps.members import Request
from dqnflow.sweeps.tuning import TuneRequest, run_tune
from tests.support.cli import sets, wait_for
from tests.support.mirrors import stop_at
from tests.support.runs import TINY, train
from tests.support.serving import alive

X = "pipeline.measure.with.x"
CARTPOLE = {"env": {"id": "CartPole-v1"}}
SPEC = TINY | {
    "tracking.log_model": False,
    "stop.steps": 120,
    "pipeline.evaluate": None,
    "pipeline.measure": {"task": "tests.support.tuning:measure", "needs": ["train"]},
}


def tune(workspace, ranges=(f"{X}=0..10",), score="measure.quality", overrides=None, **options):
    options = {"spec": CARTPOLE, "name": "s", "trials": 2, "seeds": 1, "objective": StudyObjective(score), **options}
    return run_tune(workspace, TuneRequest(ranges=parse_ranges(ranges), overrides=SPEC | (overrides or {}), **options))


def states(result):
    return [trial["state"] for trial in result["trials"]]


def test_the_command_finds_the_lowest_mean_and_writes_a_spec_that_trains_alike(workspace, children, in_process):
    command = ["tune", "cartpole", "--range", f"{X}=3,1", "--seeds", 2, "--minimize", "quality", *sets(SPEC)]
    result = json.loads(in_process(*command, "--set", "seed=4", "--json", "-o", workspace.home / "best.yaml"))
    best = result["best"]
    assert (result["state"], states(result), result["seeds"]) == ("finished", ["finished"] * 2, [4, 5])
    assert (best["values"], best["scores"], best["score"]) == ({X: 1}, [0.6, 0.5], 0.55)
    assert best["file"] == str(workspace.home / "best.yaml")
    again = train(workspace, best["file"]).status()
    assert again["weights_sha256"] == workspace.run(best["runs"][0]).status()["weights_sha256"]
    assert again["stages"]["measure"]["outputs"] == {"quality": 0.6}
    assert f"The best is trial {best['number']}." in in_process(*command, "--set", "seed=4", "--trials", 9)
    assert len(children.started) == 4
    rows = json.loads(in_process("compare", result["name"], "--metric", "quality", "--json"))["rows"]
    assert [row["score"]["mean"] for row in rows] == [trial["score"] for trial in result["trials"]]


@pytest.mark.parametrize(("goal", "code", "word"), [("--maximize", 0, "PASSED"), ("--minimize", 3, "FAILED")])
def test_a_study_is_judged_by_the_requirements_of_its_best_trial(
    workspace, children, monkeypatch, capsys, goal, code, word
):
    monkeypatch.setattr("dqn_core.control.trials.plot.SignalPlot.draw", lambda *_: None)
    trial = {"task": "simulate", "at": "end", "with": {"requirements": "reward.min > 0"}}
    overrides = sets(SPEC | {"stop.steps": 10, "pipeline.trial": trial})
    rewards = "env.kwargs.sutton_barto_reward=true,false"  # 0 or −1, against always 1
    arguments = ["tune", "cartpole", "--name", "s", "--seeds", "1", "--range", rewards, goal, "trial.return_mean"]
    assert app([*arguments, *overrides, "--home", str(workspace.home)], standalone_mode=False) == code
    text = capsys.readouterr().out
    assert f"s: finished, requirements {word}" in text
    assert ("-seed=0: 'trial' failed: reward.min > 0 holds in 0 of" in text) == ("that met them" in text) == bool(code)


def test_a_verdict_outlasts_changes_to_the_runs_of_a_trial(workspace, children, monkeypatch, in_process):
    monkeypatch.setattr("dqn_core.control.trials.plot.SignalPlot.draw", lambda *_: None)
    trial = {"task": "simulate", "at": "end", "with": {"requirements": "reward.min > 5"}}
    options = {"trials": 1, "overrides": {"stop.steps": 10, "pipeline.trial": trial}}
    first = tune(workspace, **options)
    (name,) = first["best"]["runs"]
    assert (first["passed"], first["verdict"].startswith(f"{name}: 'trial' failed: reward.min > 5")) == (False, True)
    looser = "pipeline.trial.with.requirements=reward.min > 0"
    assert json.loads(in_process("resume", name, "--set", looser, "--no-services", "--json"))["passed"]
    assert tune(workspace, **options) == first
    shutil.rmtree(workspace.run(name).path)
    assert tune(workspace, **options) == first


@pytest.mark.parametrize("number", STOP_SIGNALS[-3:])
def test_a_signal_starts_no_further_run(workspace, children, monkeypatch, number):
    start = local.LocalExecutor.start
    monkeypatch.setattr(local.LocalExecutor, "start", lambda *given: (start(*given), signal.raise_signal(number)))
    result = tune(workspace, seeds=2)
    assert (result["state"], states(result), children.started) == ("stopped", ["stopped"], ["s-000-seed=0"])
    assert ("Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name) in result["reason"]


def test_kills_and_added_trials_give_the_study_that_one_call_gives(workspace, children, tmp_path, monkeypatch):
    options = {
        "seeds": 2,
        "strategy": Strategy(startup_trials=1),
        "objective": StudyObjective("measure.quality", "minimize"),
    }
    unbroken = tune(Workspace(tmp_path / "unbroken"), trials=3, **options)
    assert set(states(unbroken)) == {"finished", "pruned"}
    assert all(len(trial["runs"]) == 1 for trial in unbroken["trials"] if trial["state"] == "pruned")
    started, children.started = children.started, []
    save = Study.save

    def kill_after_each_change(study):
        before = study.sweep.study_path.exists() and study.sweep.study_path.read_bytes()
        save(study)
        if study.sweep.study_path.read_bytes() != before:
            raise SystemExit

    monkeypatch.setattr(Study, "save", kill_after_each_change)
    kills = 0
    for trials in (2, 3):
        while True:
            try:
                result = tune(workspace, trials=trials, **options)
                break
            except SystemExit:
                kills += 1
    assert kills > 6
    assert (result["trials"], children.started) == (unbroken["trials"], started)
    assert (
        Sweep(workspace, "s").best_path.read_text()
        == Sweep(Workspace(tmp_path / "unbroken"), "s").best_path.read_text()
    )


def test_a_stopped_run_and_a_spent_budget_leave_the_rest_to_the_next_call(workspace, children):
    assert (tune(workspace, budget_seconds=1e-9)["reason"], children.started) == ("its time budget is spent", [])
    children.hooks["s-000-seed=0"] = stop_at(100)
    assert states(tune(workspace, jobs=2)) == ["stopped", "finished"]
    assert states(tune(workspace)) == ["finished", "finished"]
    assert children.started == ["s-000-seed=0", "s-001-seed=0", "s-000-seed=0"]


@pytest.mark.parametrize(
    ("ranges", "cause"),
    [
        ([f"{X}=1,100"], "x is too large"),
        (["optimizer.lr=1e-3,1e30"], "diverged"),
        (["env.count=1,2", "agent.n_step=200,1"], "replay.capacity must be at least 402"),
    ],
)
def test_a_trial_that_fails_does_not_end_the_study_and_is_not_repeated(workspace, children, ranges, cause):
    options = {"overrides": {"stop.steps": 200}, "trials": 4}
    result = tune(workspace, ranges, **options)
    (failed,) = (trial for trial in result["trials"] if trial["state"] == "failed")
    assert (result["state"], failed["score"]) == ("finished", None)
    assert cause in failed["reason"]
    children.started.clear()
    assert (tune(workspace, ranges, **options), children.started) == (result, [])


def test_a_failed_trial_trains_no_further_seed_and_a_study_without_a_score_fails(workspace, children):
    result = tune(workspace, [f"{X}=100..200"], trials=1, seeds=2)
    assert children.started == ["s-000-seed=0"]
    assert (result["state"], result["reason"], result["best"]) == ("failed", "no trial has a score", None)


@pytest.mark.parametrize(
    ("state", "times", "first", "second"),
    [("running", 1, "finished", "finished"), ("running", 2, "failed", "failed"), ("stopped", 1, "stopped", "finished")],
)
def test_a_process_that_dies_is_tried_again(workspace, children, state, times, first, second):
    """One that leaves its run as `running` has crashed. One that leaves it `stopped` could not even start."""
    children.deaths = [state] * times
    assert [states(tune(workspace, trials=1)) for _ in range(2)] == [[first], [second]]


def test_a_wrong_name_of_an_own_output_costs_one_run_which_still_counts(workspace, children):
    with pytest.raises(InputError, match="Did you mean 'quality'"):
        tune(workspace, score="measure.qualty")
    assert children.started == ["s-000-seed=0"]
    assert states(tune(workspace)) == ["finished"] * 2
    assert children.started == ["s-000-seed=0", "s-001-seed=0"]


def test_a_built_in_metric_that_a_run_never_reached_fails_only_its_trial(workspace, children):
    result = tune(workspace, ["diagnostics.every=112,null"], "diagnostics/td_error/mean")
    assert (states(result), result["best"]["values"]) == (["failed", "finished"], {"diagnostics.every": 112})


def test_an_edit_to_the_spec_does_not_reach_later_trials(workspace, children, tmp_path):
    (path := tmp_path / "spec.yaml").write_text("extends: cartpole")
    children.hooks["s-000-seed=0"] = lambda *_: path.write_text("{extends: cartpole, agent: {gamma: 0.5}}")
    with pytest.raises(InputError, match=r"agent\.gamma changed during the study"):
        tune(workspace, spec=path)
    path.write_text("extends: cartpole")
    assert (states(tune(workspace, spec=path)), len(children.started)) == (["finished"] * 2, 2)


def test_runs_in_a_mirror_count_only_if_they_have_the_trials_values(workspace, children, tmp_path):
    options = {"overrides": {"storage.mirror": str(tmp_path / "drive")}, "ranges": ["optimizer.lr=1e-4..1e-3"]}
    first = tune(workspace, **options)
    assert (tune(Workspace(tmp_path / "second"), **options)["trials"], len(children.started)) == (first["trials"], 2)
    with pytest.raises(InputError, match="exists with other settings"):
        tune(Workspace(tmp_path / "third"), **options | {"ranges": ["optimizer.lr=1e-3..1e-2"]})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ranges": []}, "needs a range"),
        ({"ranges": ["optimizer.lrr=0.1..0.2"]}, "Did you mean '(optimizer.)?lr'"),
        ({"ranges": ["agent.gamma=0.9..1.5"]}, "agent.gamma=1.5"),
        ({"ranges": ["env.id=CartPole-v1,Nowhere-v0"]}, "env.id=Nowhere-v0"),
        ({"ranges": ["seed=0..9"]}, "--seeds"),
        ({"ranges": ["storage.mirror=a,b"]}, "cannot be tuned"),
        ({"ranges": ["stop.steps=1..9"]}, "both in --range and in --set"),
        ({"score": "train.epsiodes"}, "Did you mean 'episodes'"),
        ({"trials": 0}, "--trials must be 1 or more"),
        ({"trials": 400, "seeds": 3}, "1,200 runs"),
        ({"name": "../out"}, "cannot name"),
        ({"pool": "gpus"}, "need storage.mirror"),
    ],
)
def test_a_bad_study_creates_nothing(workspace, options, cause):
    with pytest.raises(InputError, match=cause):
        tune(workspace, **options)
    assert not workspace.home.exists()


def test_without_optuna_the_extra_is_named(workspace, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(InputError, match="extra 'tune'"):
        tune(workspace)


def test_a_sweep_and_a_study_cannot_share_a_name(workspace, children):
    sweep = {"spec": "cartpole", "grid": {"seed": [0]}, "overrides": SPEC}
    run_sweep(workspace, Request(name="grid", **sweep))
    tune(workspace, trials=1)
    with pytest.raises(InputError, match="name of a sweep"):
        tune(workspace, name="grid")
    with pytest.raises(InputError, match="name of a study"):
        run_sweep(workspace, Request(name="s", **sweep))


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
@pytest.mark.system
def test_a_real_study_is_killed_goes_on_prunes_and_nests_in_mlflow(workspace, cli, tmp_path):
    from mlflow import MlflowClient

    spec = SPEC | {"stop.steps": 400, "pipeline.hold": {"task": "tests.support.tuning:hold", "needs": ["measure"]}}
    options = ["--range", f"{X}=1,2", "--maximize", "quality", "--seeds", 1, "--startup-trials", 1, "--name", "s"]
    command = ["tune", "cartpole", *options, *sets(spec)]
    cli.env |= {"HOLD_RUN": "s-000-seed=0", "HOLD_FILE": str(held := tmp_path / "held")}
    process = cli.start(*command)
    wait_for(lambda: held.exists() or process.poll() is not None, 900)
    assert process.poll() is None, process.communicate()[1]
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    wait_for(lambda: not alive(family))
    assert workspace.run("s-000-seed=0").status()["state"] == "stopped"

    cli.env["HOLD_RUN"] = "s-001-seed=0"  # so the second trial ends only if it is pruned
    result = cli.json(*command)
    assert [(trial["values"][X], trial["state"]) for trial in result["trials"]] == [(2, "finished"), (1, "pruned")]
    pruned = workspace.run("s-001-seed=0").status()
    assert (pruned["state"], pruned["reason"], pruned["step"]) == ("stopped", PRUNED, 200)
    mlflow = MlflowClient(f"sqlite:///{workspace.mlruns_path / 'mlflow.db'}")
    parent = mlflow.get_run(result["mlflow_run_id"])
    runs = mlflow.search_runs([parent.info.experiment_id])
    assert sorted((run.info.run_name, run.info.status, run.data.tags.get("mlflow.parentRunId")) for run in runs) == [
        ("s", "FINISHED", None),
        *((f"s-00{number}-seed=0", "FINISHED", parent.info.run_id) for number in (0, 1)),
    ]
    assert [(at.step, at.value) for at in mlflow.get_metric_history(parent.info.run_id, "trial/score")] == [(0, 2)]
    with open(mlflow.download_artifacts(parent.info.run_id, "best.yaml", tmp_path)) as file:
        assert yaml.safe_load(file)["pipeline"]["measure"]["with"] == {"x": 2}


def test_a_range_over_a_key_that_no_run_reads_is_refused(workspace):
    with pytest.raises(InputError, match="is varied, but has no effect"):
        tune(workspace, ["agent.target.tau=0.1..0.2"])
