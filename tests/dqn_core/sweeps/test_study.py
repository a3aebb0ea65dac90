import math
from statistics import median

import pytest

from dqn_core.errors import InputError
from dqn_core.spec.reading.load import load_spec
from dqn_core.sweeps.objective import StudyObjective
from dqn_core.sweeps.ranges import parse_ranges
from dqn_core.sweeps.study import MILESTONES, Strategy, Study
from dqn_core.sweeps.sweep import Sweep

RANGES = ("lr=log:1e-5..1", "n=int:1..9", "shape=[1],[1, 2]")


def open_study(workspace, ranges=RANGES, seeds=1, objective=None, overrides=None, name="s", **strategy):
    spec = load_spec({"env": {"id": "CartPole-v1"}, "stop": {"steps": 2000}}, overrides)
    objective = objective or StudyObjective()
    study = Study(Sweep(workspace, name), spec, parse_ranges(ranges), seeds, objective, Strategy(**strategy))
    study.load()
    return study


def flat(score, length=MILESTONES):
    return [score] * length


def told(study, *curves):
    study.tell(trial := study.ask(), curves)
    return trial


def distance(trial):
    return abs(math.log10(trial.values["lr"]) + 4)


@pytest.mark.parametrize(("direction", "sign"), [("maximize", -1), ("minimize", 1)])
def test_later_trials_close_in_on_the_best_values(workspace, direction, sign):
    study = open_study(workspace, RANGES[:1], objective=StudyObjective(direction=direction), prune=False)
    for _ in range(30):
        study.tell(trial := study.ask(), [flat(sign * distance(trial))])
    assert median(map(distance, study.trials[15:])) < 0.75  # half of what random values give
    assert study.best is min(study.trials, key=distance)


def test_later_trials_avoid_the_values_that_failed(workspace):
    study = open_study(workspace, RANGES[:1], prune=False)
    for _ in range(30):
        if (trial := study.ask()).values["lr"] > 1e-4:  # four fifths of the range
            trial.state = "failed"
        else:
            study.tell(trial, [flat(0)])
    assert sum(trial.state == "failed" for trial in study.trials[15:]) < 8


def test_a_study_that_is_opened_anew_for_each_trial_tries_the_same_values(workspace):
    unbroken = open_study(workspace, name="unbroken")
    for _ in range(9):
        broken = open_study(workspace, RANGES[::-1])
        for study in (unbroken, broken):
            study.tell(trial := study.ask(), [flat(-distance(trial))])
        broken.save()
    assert open_study(workspace).trials == unbroken.trials
    assert {trial.state for trial in unbroken.trials} == {"finished", "pruned"}
    assert {type(trial.values["n"]) for trial in unbroken.trials} == {int}


def test_no_combination_is_tried_twice(workspace):
    study = open_study(workspace, ["n=int:1..3", "double=true,false"], startup_trials=1, prune=False)
    values = [told(study, flat(-number)).values for number in range(int(study.size))]
    assert sorted((each["n"], each["double"]) for each in values) == [(n, d) for n in (1, 2, 3) for d in (False, True)]


@pytest.mark.parametrize(
    ("curves", "options", "state", "reason"),
    [
        ([flat(4, 4), []], {}, "running", None),
        ([flat(4, 9), []], {}, "pruned", "at step 500, over one seed"),
        ([flat(4, 9), []], {"prune_after": 750}, "pruned", "at step 800, over one seed"),
        ([flat(4, 9), []], {"prune": False}, "running", None),
        ([flat(4, 9), []], {"startup_trials": 4}, "running", None),
        ([flat(6, 9), []], {}, "running", None),  # behind the mean of both seeds, but ahead on its own
        ([flat(6), flat(13, 6)], {}, "pruned", "at step 500, over 2 seeds"),
        ([flat(4, 9), flat(17, 9)], {}, "running", None),
        ([[*flat(None, 19), 4], []], {}, "pruned", "at step 2,000, over one seed"),
        ([[*flat(None, 19), 6], [*flat(None, 19), 0]], {}, "finished", None),
    ],
)
@pytest.mark.parametrize(("direction", "sign"), [("maximize", 1), ("minimize", -1)])
def test_a_trial_is_pruned_behind_the_median_of_the_same_seeds(
    workspace, curves, options, state, reason, direction, sign
):
    study = open_study(
        workspace, seeds=2, objective=StudyObjective(direction=direction), **{"startup_trials": 3} | options
    )
    for score in (1, 5, 7):
        assert told(study, flat(sign * score), flat(sign * (score + 10))).score == sign * (score + 5)
    trial = told(study, *([score and sign * score for score in curve] for curve in curves))
    assert (trial.state, trial.reason) == (state, reason and f"it was behind the median {reason}")
    assert study.best is study.trials[2]


def test_how_late_a_trial_is_looked_at_does_not_change_its_record(workspace):
    study = open_study(workspace, startup_trials=1)
    told(study, flat(5))
    early, late = told(study, flat(4, 5)), told(study, [*flat(4, 5), *flat(9, 15)])
    assert (early.state, early.curves) == (late.state, late.curves) == ("pruned", [flat(4, 5)])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ranges": RANGES[:2]}, "--range"),
        ({"seeds": 2}, "--seeds"),
        ({"objective": StudyObjective(direction="minimize")}, "score"),
        ({"overrides": {"stop.steps": 3000}}, "stop.steps"),
    ],
)
def test_scores_of_another_question_are_not_mixed_in(workspace, changes, cause):
    told(study := open_study(workspace), flat(1))
    study.save()
    assert open_study(workspace, overrides={"device": "cpu"}, prune=False).trials == study.trials
    with pytest.raises(InputError, match=f"exists with another {cause}"):
        open_study(workspace, **changes)
