import math

import pytest

from dqn_core.errors import InputError
from dqn_core.runs.journal import Entry
from dqn_core.spec.reading.load import load_spec
from dqn_core.sweeps.objective import NoScore, StudyObjective, UnknownScore
from dqn_core.sweeps.run_status import RunStatus

MILESTONES = [10, 20, 30, 40]


def curve(objective, points=(), state="finished", **stages):
    status = RunStatus(state, None, {"spec": {"pipeline": stages}}, {"stages": stages})
    entries = [Entry(step, 0, {"m": value, "decoy": 99.0}, 0) for step, value in points]
    return objective.curve(status, entries, MILESTONES)


@pytest.mark.parametrize(
    ("direction", "score", "expected"),
    [
        ("maximize", "last", [None, 1, 1, 3]),
        ("maximize", "best", [None, 5, 5, 5]),
        ("minimize", "best", [None, 1, 1, 1]),
        ("maximize", "mean", [None, 3, 3, 3]),
    ],
)
def test_a_metric_is_scored_at_each_milestone_and_at_the_end(direction, score, expected):
    assert curve(StudyObjective("m", direction, score), [(15, 5), (20, 1), (45, 3)]) == expected


def test_a_milestone_counts_once_the_metric_has_reached_it_or_the_run_has_finished():
    points = [(10, 1), (25, 2)]
    assert curve(StudyObjective("m"), points, "running") == [1, 1]
    assert curve(StudyObjective("m"), points) == [1, 1, 2, 2]
    assert curve(StudyObjective("m"), [(40, 2)], "running") == [None] * 3


def test_a_later_point_of_a_step_replaces_the_earlier():
    assert curve(StudyObjective("m", score="best"), [(10, 1), (40, 9), (40, 2)])[-1] == 2


def test_an_output_is_scored_at_the_end_and_averaged_over_combinations():
    nested = {"state": "done", "outputs": {"pid": {"cost": 2}}}
    assert curve(StudyObjective("test.pid.cost"), test=nested) == [None, None, None, 2]
    assert curve(StudyObjective("test.pid.cost"), state="running", test=nested) == []
    assert curve(StudyObjective("test.ok"), test={"state": "done", "outputs": [{"ok": True}, {"ok": False}]})[-1] == 0.5


@pytest.mark.parametrize(
    ("name", "record", "kind", "cause"),
    [
        ("m", {}, NoScore, "not a finite number"),
        ("decoi", {}, UnknownScore, "Did you mean 'decoy'"),
        ("test.cost", {"state": "done", "outputs": {"cost": None}}, NoScore, "is None"),
        ("test.cost", {"state": "skipped", "reason": "a gate was shut"}, NoScore, "a gate was shut"),
        ("test.cots", {"state": "done", "outputs": {"cost": 1}}, UnknownScore, "Did you mean 'cost'"),
    ],
)
def test_a_run_without_a_number_has_no_score(name, record, kind, cause):
    with pytest.raises(NoScore, match=cause) as raised:
        curve(StudyObjective(name), [(10, 1), (20, math.nan)], test=record)
    assert raised.type is kind


WIDE = {"pipeline.wide": {"task": "evaluate", "at": "end", "for_each": {"eval.epsilon": [0, 1]}}}
SIMULATED = {"pipeline.trial": {"task": "simulate", "at": "end"}}
OWN = {"pipeline.measure": {"task": "module:function"}}


def check(name, overrides, score="last"):
    StudyObjective(name, score=score).check([load_spec({"env": {"id": "CartPole-v1"}}, overrides)])


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("eval/retrun_mean", {}, "Did you mean 'eval/return_mean'"),
        ("eval.return_mean", {}, "Did you mean 'evaluate'"),
        ("eval/return_mean", {"pipeline.evaluate": None}, "neither a metric"),
        ("evaluate.return", {}, "Did you mean 'return_"),
        ("gif.file", {}, "no such number"),
        ("wide/return_mean", WIDE, "Did you mean 'wide/return_mean/"),
        ("train/los", {}, "no such metric"),
        ("trial.overshoot_max", SIMULATED, "no such number"),
        ("mesure.cost", OWN, "Did you mean 'measure'"),
    ],
)
def test_a_name_that_no_run_can_have_is_refused(name, overrides, cause):
    with pytest.raises(InputError, match=cause):
        check(name, overrides)


def test_names_that_a_run_may_have_pass_but_an_output_has_no_best_value():
    for name in ("episode/return_avg", "time/total_s", "wide/return_min/1", "wide.return_min", "train.episodes"):
        check(name, WIDE)
    options = {"step_response": {"signal": "speed", "reference": "target"}, "baselines": {"pid": {"kp": 1}}}
    for name in (
        "trial.overshoot_max",
        "trial/settling_time_max",
        "trial.baselines.pid.policy_advantage",
        "trial/pid/return_mean",
    ):
        check(name, SIMULATED | {"pipeline.trial.with": options})
    for name in ("episode/is_success", "eval/is_success", "evaluate.is_success"):
        check(name, {"env.log_info": ["is_success"]})
    for name in ("measure.anything", "anything"):
        check(name, OWN)
    with pytest.raises(InputError, match="has one value"):
        check("evaluate.return_mean", {}, "best")
