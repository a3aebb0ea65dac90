"""`simulate`, as a stage and as a command."""

import json
import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.io import loadmat

import dqnflow
from dqn_core.control.trials.plot import SignalPlot, thinned
from dqn_core.control.trials.scenario import simulate_scenario
from dqn_core.control.trials.signal_files import signal_file
from dqn_core.errors import InputError, SimulatorError
from dqn_core.planning import stage_checks
from dqn_core.policy.file import read_policy_file
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.task_arguments import STEP_FIGURES, Simulate
from dqn_core.spec.tasks import TASKS
from dqnflow.launch import create_run
from tests.support.hooks import HOOKS
from tests.support.loops import DT, LOOPS
from tests.support.runs import TINY, finish, history, interrupted, train

LAG = TINY | {"env.id": f"{LOOPS}:Lag-v0", "eval.max_episode_steps": 1000, "stop.steps": 200, "train.epoch_steps": 150}
SPEED = {"signal": "speed", "reference": "target"}


def trial(for_each=None, **arguments):
    return {"pipeline.trial": {"task": "simulate", "at": "end", "for_each": for_each or {}, "with": arguments}}


def gate(name, when):
    return {f"pipeline.{name}": {"task": f"{HOOKS}:echo", "at": "end", "when": when}}


def outputs(run):
    return run.status()["stages"]["trial"]["outputs"]


@pytest.fixture
def no_plots(monkeypatch):
    """Each takes half a second."""
    monkeypatch.setattr(SignalPlot, "draw", lambda *_: None)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("simulated"))


@pytest.fixture
def workspace(home):
    return home


@pytest.fixture(scope="module")
def run(home, processes):
    baselines = {"mine": f"{LOOPS}:Pi", "pid": {"kp": 4, "ki": 4}}
    stages = trial({"env.kwargs.load": [0, 0.5], "env.kwargs.noise": [0.01]}, baselines=baselines, step_response=SPEED)
    stages |= gate("settled", "trial.settling_time_max < 1000") | gate("pid", "trial.baselines.pid.overshoot_max < 5")
    return train(home, "pendulum-td3", LAG | stages, "lag", processes)


def test_the_outputs_are_one_mapping_over_all_scenarios_for_the_policy_alone(run):
    found = outputs(run)
    assert found.keys() == {*TASKS["simulate"].outputs, *STEP_FIGURES, "step_responses", "responses"}
    scenarios, best = found["scenarios"], read_policy_file(run.policy_path("best"))
    assert [each["settings"]["env.kwargs.load"] for each in scenarios] == [0, 0.5]
    assert (found["step"], found["weights_sha256"], found["episodes"]) == (best.step, best.sha256, 4)
    rows = pd.concat(pd.read_csv(run.artifacts_path / each["signals"]) for each in scenarios)
    returns = rows.groupby(["controller", "scenario", "episode"]).reward.sum()
    assert (found["return_mean"], found["return_min"]) == pytest.approx((returns.policy.mean(), returns.policy.min()))
    assert found["baselines"]["mine"]["policy_advantage"] == pytest.approx(returns.policy.mean() - returns.mine.mean())
    assert found["steady_state_error_max"] == max(each["steady_state_error_max"] for each in scenarios)
    assert history(run, "trial/pid/return_mean") == [(200, pytest.approx(returns.pid.mean()))]

    noise = rows.pivot(index=["episode", "time"], columns=["controller", "scenario"], values="noise")
    assert noise.shape == (2 * 121, 6)
    assert (noise.nunique(axis=1) == 1).all()
    assert noise.iloc[:, 0].nunique() == len(noise)


def test_a_response_that_never_settles_fails_its_gate(run):
    stages = run.status()["stages"]
    assert stages["settled"]["reason"].endswith("settling_time_max is null")
    assert stages["pid"]["state"] == "done"
    assert 0 < outputs(run)["baselines"]["pid"]["settling_time_max"] < 4


def test_there_is_one_report_and_it_holds_the_plots(run):
    (report,) = run.artifacts_path.glob("simulations/trial-*/*.html")
    page = report.read_text()
    assert report == run.artifacts_path / outputs(run)["file"]
    assert page.count('src="data:image/png;base64,iVBOR') == page.count("src=") == 2
    assert "Scenario 1: load = 0.5, noise = 0.01" in page
    assert "<td>reached in 0 of 4</td>" in page
    assert len(pd.read_csv(report.with_name("stepinfo-1.csv"))) == 6


@pytest.mark.usefixtures("no_plots")
def test_the_command_repeats_the_stage(run, in_process, tmp_path):
    found, stage = json.loads(in_process("simulate", "lag", "--json", "-o", tmp_path / "all.mat")), outputs(run)
    assert [found[key] for key in ("return_mean", "step", "baselines")] == [
        stage[key] for key in ("return_mean", "step", "baselines")
    ]
    structs, rows = (
        loadmat(tmp_path / "all.mat", simplify_cells=True),
        pd.read_csv(run.artifacts_path / stage["scenarios"][1]["signals"]),
    )
    assert len([name for name in structs if not name.startswith("__")]) == 12
    np.testing.assert_allclose(structs["pid_1_1"]["speed"], rows.query("controller == 'pid' and episode == 1").speed)
    other = json.loads(in_process("simulate", "lag", "--json", "--seed", 1, "--baseline", "mine=null"))
    assert other["baselines"].keys() == {"pid"}
    assert other["baselines"]["pid"]["return_mean"] != found["baselines"]["pid"]["return_mean"]


@pytest.mark.usefixtures("no_plots")
def test_the_command_takes_a_grid_and_controllers_of_any_form(run, in_process, tmp_path):
    baselines = [f"{LOOPS}:constant", f"half={{kind: '{LOOPS}:constant', value: 0.5}}", f"bang={LOOPS}:Resettable"]
    arguments = ["simulate", "lag", "--episodes", 1, "-o", tmp_path, *(f"--baseline={each}" for each in baselines)]
    arguments += ["--grid", "env.kwargs.damping=null,0.3", "--step-response", "speed:1"]
    lag, swinging = json.loads(in_process(*arguments, "--json"))["scenarios"]
    assert swinging["overshoot_max"] == pytest.approx(100 * math.exp(-0.3 * math.pi / math.sqrt(0.91)), abs=0.3)
    assert lag["baselines"]["constant"]["rise_time_max"] == pytest.approx(math.log(9), abs=1e-3)
    assert lag["baselines"]["constant"]["settling_time_max"] == pytest.approx(math.log(50), abs=1e-3)
    assert lag["baselines"]["half"]["steady_state_error_max"] == pytest.approx(0.5, abs=2e-3)
    bang = pd.read_csv(tmp_path / "scenario-0.csv").query("controller == 'bang'").set_index("time").action
    assert (bang[0], bang[1]) == (4, 0)
    text = in_process(*arguments, "--set", "env.kwargs.signals_at_reset=false", "--baseline=bang=null")
    assert "Scenario 1: damping = 0.3" in text
    assert str(tmp_path / "report.html") in text
    assert pd.read_csv(tmp_path / "scenario-0.csv").time[0] == DT


@pytest.mark.usefixtures("no_plots")
def test_the_command_takes_null_for_the_format(run, in_process, tmp_path):
    found = json.loads(in_process("simulate", "lag", "--json", "--episodes", 1, "--format", "null", "-o", tmp_path))
    assert [each["signals"] for each in found["scenarios"]] == [None, None]
    assert not list(tmp_path.glob("scenario-*"))


def test_a_simulator_without_signals_and_a_run_without_the_stage(workspace, in_process):
    run = train(workspace, "cartpole", TINY | {"stop.steps": 120}, "pole")
    found = json.loads(in_process("simulate", "pole", "--json"))
    rows = pd.read_csv(found["scenarios"][0]["signals"]).query("episode == 0")
    observations = [f"observation_{n}" for n in range(4)]
    assert list(rows) == ["controller", "scenario", "episode", "time", *observations, "action", "reward"]
    policy = dqnflow.load_policy(run.name, home=workspace.home)
    np.testing.assert_array_equal(policy.predict(rows[observations][:-1].to_numpy()), rows.action[:-1])
    assert "overshoot_max" not in found
    assert "simulate" not in run.record()["spec"]["pipeline"]


@pytest.mark.usefixtures("no_plots")
def test_masks_reach_every_controller_and_a_failing_simulator_says_which_one_played(workspace, in_process):
    doors = {"env.id": f"{LOOPS}:Doors-v0", "env.action_mask": True, "stop.steps": 120}
    found = outputs(
        train(workspace, "cartpole", TINY | doors | trial(baselines={"a": f"{LOOPS}:first_legal"}), "doors")
    )
    assert found["return_min"] == found["baselines"]["a"]["return_min"] == 20
    with pytest.raises(SimulatorError, match=r"Scenario 0, blind, episode 0: .*that door is shut .*Doors-v0"):
        in_process("simulate", "doors", "--baseline", f"blind={LOOPS}:constant")


@pytest.mark.usefixtures("no_plots")
def test_resumes_change_no_output(workspace):
    stages = LAG | trial({"seed": [1, 2]}, baselines={"pid": {"kp": 1} | SPEED}) | {"env.kwargs.noise": 0.1}
    resumed = create_run(workspace, "pendulum-td3", None, stages)
    interrupted(resumed)
    assert outputs(resumed) == outputs(train(workspace, "pendulum-td3", stages))
    assert len({each["baselines"]["pid"]["return_mean"] for each in outputs(resumed)["scenarios"]}) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step_response": SPEED | {"signal": "sped"}}, "no signal 'sped'. Did you mean 'speed'"),
        ({"step_response": {"signal": "speed"}}, "with.step_response: reference: is missing"),
        ({"plot": ["volts"]}, "plot: there is no signal 'volts'"),
        ({"baselines": {"pid": {"kpp": 1}}}, "pid: kpp: unknown key. Did you mean 'kp'"),
        ({"baselines": {"pid": "pid"}}, "needs its gains"),
        ({"baselines": {"pid": {"kp": 1}}}, "needs a signal and a reference"),
        ({"baselines": {"pid": {"kp": 1, "signal": "noise", "reference": 0}}}, "no signal 'noise'"),
        ({"baselines": {"lqr": "lqr"}}, "needs the model of an env.plant"),
        ({"baselines": {"policy": "lqr"}}, "cannot name a baseline"),
        ({"baselines": {"a": "mpc"}}, "must be pid, lqr or your own"),
        ({"baselines": {"a": f"{LOOPS}:Pie"}}, "has no 'Pie'"),
        ({"baselines": {"a": f"{LOOPS}:broken"}}, "baselines.a failed with ZeroDivisionError"),
        ({"baselines": {"a": {"kind": f"{LOOPS}:constant", "value": [1, 2]}}}, "not an action of Box"),
    ],
)
def test_what_cannot_work_is_refused_before_training(workspace, arguments, message):
    with pytest.raises(InputError, match=f"pipeline.trial.*{message}"):
        create_run(workspace, "pendulum-td3", "refused", LAG | trial(**arguments))
    assert not (workspace.runs_path / "refused").exists()


def test_a_gate_on_a_missing_figure_is_refused_and_others_get_no_warning(workspace, caplog):
    def warnings(stages):
        caplog.clear()
        create_run(workspace, "pendulum-td3", None, LAG | stages)
        return caplog.text

    export = {"pipeline.export": {"task": "export", "at": "end", "needs": ["trial"]}}
    fine = trial({"seed": [1, 2]}, step_response=SPEED) | gate("g", "trial.scenarios.1.overshoot_max < 5")
    assert warnings(fine | export) == warnings({})
    assert warnings(trial(checkpoint="last") | export) == warnings({})  # the export takes what the trial played
    with pytest.raises(InputError, match=r"no output 'overshoot_max'\. Give it"):
        warnings(trial() | gate("g", "trial.overshoot_max < 5"))


@pytest.mark.usefixtures("no_plots")
def test_memory_does_not_grow_with_the_episodes(run, tmp_path):
    policy = dqnflow.load_policy(run.policy_path("best"))
    policy.act = lambda *_: np.zeros(1, np.float32)

    def peak(episodes):
        options = Simulate.model_validate(
            {"episodes": episodes, "step_response": SPEED, "requirements": "speed.max > 9"}
        )
        tracemalloc.start()
        with signal_file(tmp_path / "signals.mat") as write:
            simulate_scenario(policy.spec, policy, policy.spec.env, options, 0, {}, tmp_path, write)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)  # imports
    assert peak(30) < peak(3) + 50_000  # keeping them would take 170,000 bytes more


def test_a_long_signal_is_thinned_without_losing_a_spike():
    values = np.zeros(100_003)
    values[[17, 50_001, 100_002]] = 5, -7, 1
    time, kept = thinned(np.arange(len(values)), values)
    assert len(kept) < 4100
    assert {t: value for t, value in zip(time, kept, strict=True) if value} == {17: 5, 50_001: -7, 100_002: 1}


@pytest.mark.parametrize("task", ["evaluate", "simulate"])
@pytest.mark.parametrize("name", ["eval", "episode", "time", "perf", "system", "replay", "diagnostics"])
def test_a_stage_cannot_log_among_the_built_in_metrics(workspace, name, task):
    with pytest.raises(InputError, match=f"pipeline.{name}: .*'{name}/' holds built-in metrics"):
        create_run(workspace, "cartpole", None, TINY | {f"pipeline.{name}": {"task": task, "at": "end"}})


def test_the_main_evaluation_may_be_named_eval_and_a_stored_run_keeps_its_names(workspace, monkeypatch):
    second = {"task": "evaluate", "at": "end"}
    create_run(workspace, "cartpole", None, TINY | {"pipeline.evaluate": None, "pipeline.eval": second})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(stage_checks, "BUILT_IN_PREFIXES", ())
        run = train(workspace, "cartpole", TINY | {"pipeline.eval": second, "stop.steps": 120})
    assert finish(run, {"stop.steps": 140}).status()["step"] == 140
    with pytest.raises(InputError, match=r"pipeline\.time: "):
        finish(run, {"pipeline.time": second})
