"""A trial's requirements as a gate: what ships, what the run says of itself, and what a resume decides."""

import json
from unittest import mock

import pytest

import dqnflow
from dqn_core.control.trials.plot import SignalPlot
from dqn_core.errors import InputError
from dqn_core.stages.export_choice import choose_export
from dqn_core.sweeps.run_status import RunStatuses
from dqnflow import launch
from dqnflow.cli import app
from dqnflow.launch import Launcher, create_run
from tests.support.controllers import LOADED
from tests.support.gated import Project, exported
from tests.support.hooks import HOOKS
from tests.support.runs import NO_REPORTS, finish, interrupted, train

MET, MISSED = "reward.min > 0", "reward.min > 2"  # each step's reward is 1
EXPORT = {"task": "export", "at": "end", "with": {"format": "c"}}
ECHO = {"task": f"{HOOKS}:echo", "at": "end"}


@pytest.fixture
def spec(workspace, monkeypatch):
    monkeypatch.setattr(SignalPlot, "draw", lambda *_: None)
    project = Project(workspace)

    def make(*requirements, trial=None, **stages):
        judged = {"task": "simulate", "at": "end", "with": {"requirements": list(requirements)}} | (trial or {})
        found = project.spec(**{"trial": judged, "export": EXPORT} | stages)
        if not found["pipeline"]["export"]:
            del found["pipeline"]["export"]
        return found

    return make


def states(run):
    return {name: stage["state"] for name, stage in run.status()["stages"].items()}


def test_a_run_that_misses_one_requirement_ships_nothing_and_a_resume_decides_anew(workspace, spec, in_process):
    stages = {"after": ECHO | {"needs": ["trial"]}, "alarm": ECHO | {"when": "trial.passed == false"}}
    run = train(workspace, spec(MET, MISSED, **stages), name="toy")
    status = run.status()
    assert (status["state"], status["passed"], exported(run)) == ("finished", False, [])
    assert status["verdict"] == "'trial' failed: reward.min > 2 holds in 0 of 1 episode (worst: 1)"
    assert status["stages"]["export"]["conditions"] == [
        {"condition": "trial.passed == true", "value": False, "passed": False}
    ]
    assert states(run).items() >= {"export": "skipped", "after": "skipped", "alarm": "done"}.items()
    assert RunStatuses(workspace).of("toy", None).verdict == (False, status["verdict"])
    assert ["reward.min", ">", "2", "1", "0", "of", "1", "episode", "FAILED"] in map(
        str.split, in_process("status", "toy").splitlines()
    )
    assert "requirements FAILED" in in_process("ls")
    with pytest.raises(InputError, match=r"failed the gate.*reward\.min > 2"):
        choose_export(run, None, force=False)

    finish(run, {"pipeline.trial.with.requirements": [MET]})
    assert (run.status()["passed"], len(exported(run)), choose_export(run, None, force=False)[1]) == (True, 2, None)
    assert states(run).items() >= {"export": "done", "after": "done", "alarm": "skipped"}.items()
    finish(run, {"pipeline.after.when": ["trial.pass_rate > 0.5"]})
    assert [each["value"] for each in run.status()["stages"]["after"]["conditions"]] == [True, 1]
    finish(run, {"pipeline.trial.with.requirements": [MISSED]})
    assert (run.status()["passed"], exported(run), len(exported(run, "withdrawn"))) == (False, [], 2)


def test_a_trial_guards_the_export_command_of_a_run_that_has_no_stage_to_ship(workspace, spec):
    run = create_run(workspace, spec(MISSED, export=None))
    assert interrupted(run) > 1
    with pytest.raises(InputError, match=r"failed the gate of stage 'trial'.*reward\.min > 2"):
        choose_export(run, None, force=False)
    assert "reward.min > 2" in choose_export(run, None, force=True)[1]
    assert choose_export(finish(run, {"pipeline.trial.with.requirements": [MET]}), None, force=False) == ("best", None)


def test_a_trial_that_judged_nothing_has_not_passed(workspace, spec):
    last = {"checkpoint": "last", "requirements": MET}
    run = train(workspace, spec(trial={"when": "evaluate.return_mean > 100", "with": last}))
    assert (run.status()["passed"], exported(run)) == (False, [])
    assert run.status()["verdict"].startswith("'trial' has not judged the requirements: 'evaluate.return_mean > 100'")


def pid_on_a_lag(changes):
    """A run that only plays its PID, whose gain margin is about 14 dB."""
    pipeline = {"trial": {"task": "simulate", "at": "end", "with": {"episodes": 1}}, "export": EXPORT}
    controller = {"pid": {"u": {"kp": 1, "ki": 1}}, "authority": 0}
    short = {"stop.steps": 40, "replay.prefill": 40, "eval.episodes": 1, "env.plant.compile": False}
    given = {"env": {"plant": LOADED}, "agent": {"kind": "td3"}, "controller": controller, "pipeline": pipeline}
    return given, NO_REPORTS | short | {"train.kernels": "torch"} | changes


def test_a_when_on_margins_decides_the_shipment(workspace, monkeypatch):
    monkeypatch.setattr(SignalPlot, "draw", lambda *_: None)
    monkeypatch.setattr("dqn_core.control.trials.scenario.draw_bode", lambda *_: None)
    run = train(workspace, *pid_on_a_lag({"pipeline.export.when": "trial.margins.gain_db > 20"}))
    (condition,) = run.status()["stages"]["export"]["conditions"]
    assert (condition["value"], condition["passed"], exported(run)) == (pytest.approx(14, abs=0.5), False, [])
    assert len(exported(finish(run, {"pipeline.export.when": "trial.margins.gain_db > 6"}))) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {
                "controller": None,
                "env.wrappers": ["gymnasium.wrappers:RecordEpisodeStatistics"],
                "pipeline.trial.with.requirements": ["margins.delay > 0.1"],
            },
            "without env.wrappers",
        ),
        (
            {
                "pipeline.trial.with.baselines.mine": f"{HOOKS}:echo",
                "pipeline.export.when": "trial.baselines.mine.margins.stable == true",
            },
            "a baseline of your own has no margins",
        ),
    ],
)
def test_margins_that_can_never_exist_are_refused_before_the_run_exists(workspace, changes, message):
    given, overrides = pid_on_a_lag(changes)
    with pytest.raises(InputError, match=message):
        create_run(workspace, given, None, overrides)
    assert not workspace.names()


def test_the_commands_exit_with_3_and_the_api_says_why(workspace, spec, capsys, monkeypatch):
    monkeypatch.setattr(Launcher, "run", lambda _, run, overrides=None: finish(run, overrides))
    monkeypatch.setattr(launch, "SideProcesses", mock.Mock())
    (path := workspace.home / "toy.yaml").write_text(json.dumps(spec(MISSED)))
    assert app(["train", str(path), "--name", "toy", "--home", str(workspace.home)], standalone_mode=False) == 3
    assert "toy: finished, requirements FAILED" in capsys.readouterr().out
    run = workspace.run("toy")
    arguments = ["simulate", "toy", "--json", "--home", str(workspace.home)]
    assert app(arguments, standalone_mode=False) == 3
    assert json.loads(capsys.readouterr().out)["requirements"][0]["worst"] == 1
    assert not app([*arguments, "--requirement", MET], standalone_mode=False)
    assert run.status()["passed"] is False
    result = dqnflow.resume("toy", home=workspace.home)
    assert (result.state, result.passed, result.verdict) == ("finished", False, run.status()["verdict"])
    assert app(["resume", *arguments[1:]], standalone_mode=False) == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trial.with.requirements": ["rewart.min > 0"]}, "no signal 'rewart'. Did you mean 'reward'"),
        ({"trial.with.requirements": ["rewart.min > 0"], "trial.with.episodes": "${evaluate.episodes}"}, "'rewart'"),
        ({"trial.with.requirements": ["margins.gain_db > 6"]}, "need the model of an env.plant"),
        ({"export.when": "trial.margins.gain_db > 6"}, "need the model of an env.plant"),
        ({"trial.with.pass_rate": 99}, "such as 0.99 for 99%"),
        ({"trial.with.requirements": [], "trial.with.pass_rate": 0.9}, "pass_rate needs requirements"),
        ({"trial.with.requirements": [], "export.when": "trial.passed == true"}, "Give it `with: {requirements"),
        ({"export.at": None, "export.every": 48}, "whether or not that meets the requirements of 'trial'"),
        ({"export.with.checkpoint": "last"}, "must ship the policy that was tested"),
    ],
)
def test_what_would_ship_unjudged_is_refused_before_the_run_exists(workspace, spec, changes, message):
    with pytest.raises(InputError, match=message):
        create_run(workspace, spec(MET), None, {f"pipeline.{key}": value for key, value in changes.items()})
    assert not workspace.names()
