"""A user's own algorithm: what it gets for free, and what is refused before a run exists."""

import pytest

from dqn_core.errors import InputError, RunError
from dqnflow.launch import create_run, read_spec
from tests.support.children import copy_of
from tests.support.own_algorithms import ALGORITHMS
from tests.support.runs import TINY, finish, history, opened, train


def using(name, **more):
    return {**TINY, "agent.kind": f"{ALGORITHMS}:{name}", **more}


def fingerprint(run):
    return run.status()["weights_sha256"], history(run)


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
        ("Frozen", {}, "sets capture, but .* then differed"),
        ("FrozenUntilLater", {}, "sets capture, but .* then differed"),
        ("Unseeded", {}, "is not reproducible"),
        ("CountsInPrepare", {}, "prepare of .* changes its state"),
        ("Broadcasts", {}, r"the shape \(8, 1\), but must have \(8,\)"),
        ("ActsOutOfRange", {}, r"not all integers in Discrete\(2\)"),
        ("Misspells", {}, r"no attribute 'rewards' \(line \d+ of .*own_algorithms.py, in td_target\)"),
        ("ReturnsAModule", {}, "must return a PolicyNetwork"),
        ("Penalised", {"agent.options.wieght": 1}, "agent.options.wieght: unknown key. Did you mean 'weight'"),
        ("Penalised", {"agent.options.weight": "much"}, "agent.options.weight: must be a valid number"),
        ("GreedyTd3", {}, "agent.double is for dqn"),
        ("GreedyTd3", {"agent.double": False}, "cannot take the actions Discrete"),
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
        ("TrainsACopy", "changed no weight of the network"),
        ("IdleOptimizer", "self.optimizers['aux'] never took a step"),
        ("MisspeltOverride", "perhaps it is to be td_target"),
    ],
)
def test_what_would_silently_do_nothing_is_pointed_out(workspace, caplog, name, doubt):
    create_run(workspace, "cartpole", "sound", using("OnTheBase"))
    assert "In a trial" not in caplog.text
    create_run(workspace, "cartpole", "run", using(name))
    assert doubt in caplog.text


def test_a_class_without_priorities_samples_uniformly_after_a_warning(workspace, caplog):
    run = train(workspace, "cartpole", using("OnTheBase", **{"replay.prioritized": {}}))
    assert caplog.text.count("replay.prioritized will sample uniformly") == 1
    with opened(run) as session:
        priorities = session.trainer.prefetcher.priorities.state()["leaves"]
    assert priorities[priorities > 0] == pytest.approx(1, rel=0.01)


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
        ("cartpole", {"agent.munchausen": {}}, "munchausen averages over all of them"),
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
