"""A user's own algorithm: what it gets for free, and what is refused before a run exists."""

import pdb
import sys

import pytest
import torch

from dqn_core.errors import InputError, RunError
from dqnflow.launch import create_run, read_spec
from tests.support import own_algorithms
from tests.support.children import copy_of
from tests.support.own_algorithms import ALGORITHMS
from tests.support.runs import TINY, fingerprint, finish, history, opened, train


def using(name, **more):
    return {**TINY, "agent.kind": f"{ALGORITHMS}:{name}", **more}


@pytest.mark.parametrize(
    "more", [{}, {"agent": {"double": False, "munchausen": {}}, "train.overlap": True}, {"agent.loss": "iqn"}]
)
@pytest.mark.parametrize(("name", "kernels"), [("Unchanged", "torch"), ("UnchangedAndCaptured", "auto")])
def test_a_subclass_that_changes_nothing_gives_the_weights_of_dqn(workspace, more, name, kernels):
    more = more | {"train.kernels": kernels}
    ours, theirs = (train(workspace, "cartpole", overrides) for overrides in (TINY | more, using(name, **more)))
    assert ours.status()["weights_sha256"] == theirs.status()["weights_sha256"]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *("Penalised", "Augmented", "OnTheBase", "CapturedOnTheBase", "Plain"),
        *("GreedyTd3", "MeanSac", "DrawsAtEpisodeEnds", "WithDropout"),
    ],
)
def test_it_resumes_exactly_wherever_it_is_cut(workspace, tmp_path, name, overlap):
    preset = {"GreedyTd3": "pendulum-td3", "MeanSac": "pendulum-sac"}.get(name, "cartpole")
    overrides = using(name, **{"env.count": 2, "train.overlap": overlap, "stop.steps": 300, "diagnostics.every": 250})
    overrides |= {"replay.prioritized": {}} if name == "Plain" else {"diagnostics.every": None}
    broken = create_run(workspace, preset, None, overrides)
    unbroken = copy_of(broken, tmp_path / "unbroken")
    for step in (50, 104, 160, 166):
        with opened(broken) as session:
            session.train_until(step)
            session.checkpoint()
            session.train_until(step + 20)
    assert fingerprint(finish(broken)) == fingerprint(finish(unbroken))


def test_its_options_and_metrics_follow_python_values(workspace):
    run = train(workspace, "cartpole", using("Penalised", **{"agent.options.weight": "1e-2"}))
    weights = [value for _, value in history(run, "train/weight")]
    assert weights == sorted(set(weights))
    assert 1 < weights[-1] < 0.01 * run.status()["updates"]


def test_a_subclass_inherits_its_parents_default_target():
    assert read_spec("pendulum-td3", using("GreedyTd3")).agent.target.kind == "soft"


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("NoUpdate", {}, "'.*:NoUpdate' lacks the method update"),
        ("NoAct", {}, "lacks the method act"),
        ("not_a_class", {}, "must be a class"),
        ("Penalized", {}, "Did you mean 'Penalised'"),
        ("ForgetsItsTarget", {}, "ForgetsItsTarget' does not survive a save and a load: self.target"),
        ("ForgetsItsOptimizer", {}, "a load: self.optimizers then"),
        ("ForgetsACounter", {}, "a load: self.count then"),
        ("ForgetsWhatItDrew", {}, "a load: self.bonus then"),
        ("ReturnsNothing", {}, "td_target must return a tensor"),
        ("SavesADeque", {}, r"state\(\)\['recent'\]\[0\] is a deque"),
        ("Frozen", {}, "sets capture, but self.updates has changed"),
        ("FrozenUntilLater", {}, "sets capture, but self.updates has changed"),
        ("FrozenPeriod", {}, "sets capture, but self.updates has changed"),
        ("FrozenInAList", {}, "sets capture, but .* then differed"),
        ("MinimizesWithTorch", {}, "no attribute 'minimize'.* Use dqn_core.algorithms.Optimizer"),
        ("StepsWithTorch", {}, "cannot step a torch.optim optimiser.* Use dqn_core.algorithms.Optimizer"),
        ("MisspeltOverride", {}, "td_targets that nothing calls. Rename it to td_target"),
        ("TrainsACopy", {}, "trains self.network, but not the network that it is given"),
        ("OnTheBase", {"replay.prioritized": {}}, "returns no Update.priorities.* set replay.prioritized to null"),
        ("Unseeded", {}, "is not reproducible"),
        ("CountsInPrepare", {}, "prepare of .* changes its state"),
        ("Broadcasts", {}, r"the shape \(8, 1\), but must have \(8,\)"),
        ("ActsOutOfRange", {}, r"not all integers in Discrete\(2\)"),
        ("Misspells", {}, r"no attribute 'rewards' \(line \d+ of .*own_algorithms.py, in td_target\)"),
        ("ReturnsAModule", {}, "must return a PolicyNetwork"),
        ("Penalised", {"agent.options.wieght": 1}, "agent.options.wieght: unknown key. Did you mean 'weight'"),
        ("Penalised", {"agent.options.weight": "much"}, "agent.options.weight: must be a valid number"),
        ("GreedyTd3", {"agent.double": True}, "agent.double is for dqn"),
        ("GreedyTd3", {}, "cannot take the actions Discrete"),
    ],
)
def test_a_faulty_class_is_refused_by_name_before_a_run_exists(workspace, name, more, message):
    with pytest.raises(InputError, match=message):
        create_run(workspace, "cartpole", "run", using(name, **more))
    assert not workspace.runs_path.exists()


def test_a_later_failure_names_the_class_and_keeps_the_checkpoint(workspace):
    with pytest.raises(RunError, match=r"update of '.*:FailsLate' failed with ZeroDivisionError"):
        train(workspace, "cartpole", using("FailsLate", **{"train.overlap": True}), "run")
    assert [workspace.run("run").status()[key] for key in ("state", "step")] == ["failed", 200]


@pytest.mark.parametrize(
    ("name", "doubt"),
    [
        ("WaitsToLearn", "changed no weight of the network"),
        ("IdleOptimizer", "self.optimizers['aux'] never took a step"),
    ],
)
def test_what_would_silently_do_nothing_is_pointed_out(workspace, caplog, name, doubt):
    create_run(workspace, "cartpole", "sound", using("OnTheBase"))
    create_run(workspace, "cartpole", "helped", using("HasAHelper"))
    assert "In a trial" not in caplog.text
    create_run(workspace, "cartpole", "run", using(name))
    assert doubt in caplog.text


def test_a_batch_without_priorities_is_pointed_out_once(workspace, caplog):
    train(workspace, "cartpole", using("SkipsAnUpdate", **{"replay.prioritized": {}}))
    assert caplog.text.count("that batch gets equal ones") == 1


@pytest.mark.parametrize("attribute", ["_Penalty.weight", "QNetwork.scale", "self.shift"])
def test_a_frozen_value_that_changes_late_ends_the_run(workspace, attribute):
    overrides = using("FrozenForAWhile", **{"agent.options.changes": attribute.split(".")[1], "train.kernels": "torch"})
    run = create_run(workspace, "cartpole", "run", overrides)
    with pytest.raises(RunError, match=f"sets capture, but {attribute} has changed"):
        finish(run)
    assert "__getattribute__" not in vars(torch.nn.Module)


def test_a_class_that_waits_to_learn_is_not_refused_for_lack_of_priorities(workspace):
    run = train(
        workspace, "cartpole", using("WaitsAndIsCaptured", **{"replay.prioritized": {}, "train.kernels": "torch"})
    )
    assert run.status()["state"] == "finished"


@pytest.mark.parametrize("name", ["FollowsASchedule", "KeepsScratchValues"])
def test_changes_that_a_capture_follows_give_the_eager_result(workspace, monkeypatch, name):
    overrides = using(name, **{"train.kernels": "torch"})
    captured = train(workspace, "cartpole", overrides)
    monkeypatch.setattr(getattr(own_algorithms, name), "capture", False)
    assert fingerprint(captured) == fingerprint(train(workspace, "cartpole", overrides))


def test_an_index_out_of_range_ends_the_run_with_torchs_error(workspace):
    with pytest.raises(RunError, match="index 50 is out of bounds for dimension 1 with size 10"):
        train(workspace, "cartpole", using("OverrunsATable"))


def test_a_breakpoint_in_the_trial_is_announced(workspace, monkeypatch, caplog):
    stops = []
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setattr(pdb, "set_trace", lambda header="": stops.append((sys._getframe(1).f_code.co_name, header)))
    with caplog.at_level("INFO", "dqn_core"):
        run = create_run(workspace, "cartpole", "run", using("Breaks"))
    assert "Its breakpoints and prints fire in this trial too" in caplog.text
    ((place, header),) = set(stops)
    assert place == "td_target"
    assert "on random transitions, not your run" in header
    finish(run)
    assert stops[-1] == ("td_target", "")


def test_a_run_stores_the_defaults_of_its_options(workspace):
    run = create_run(workspace, "cartpole", "run", using("Penalised"))
    assert run.record()["spec"]["agent"]["options"] == {"weight": 0.1}


def test_a_fixed_temperature_is_not_taken_from_a_warm_start(workspace):
    train(workspace, "pendulum-sac", TINY, "first")
    fixed = {"init.weights": "first", "agent.sac": {"initial_temperature": 0.05, "learn_temperature": False}}
    assert history(train(workspace, "pendulum-sac", TINY | fixed), "train/temperature")[-1][1] == pytest.approx(0.05)
    with pytest.raises(InputError, match=r"target_entropy must be below 0\.693"):
        create_run(workspace, "pendulum-sac", None, {"agent.sac.target_entropy": 1})


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("cartpole", {"agent": {"munchausen": {}, "double": True}}, "munchausen averages over all of them"),
        ("cartpole", {"agent.options.weight": 1}, "agent.options is for your own class"),
        ("cartpole", {"agent.kind": "sca"}, "Did you mean 'sac'"),
        ("pendulum-sac", {"agent.munchausen": {}}, "agent.munchausen is for dqn, not sac"),
        ("pendulum-sac", {"agent.loss": "iqn"}, "'iqn' is for dqn, not sac"),
        ("pendulum-sac", {"network.noisy": 0.5}, "network.noisy is for dqn, not sac"),
        ("atari-btr", {"network.module": "mine:Encoder"}, "network.conv cannot be impala"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(preset, overrides, message):
    with pytest.raises(InputError, match=message):
        read_spec(preset, overrides)
