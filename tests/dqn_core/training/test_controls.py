import logging

import pytest
from PIL import Image

from dqn_core.diagnostics.watches import ValueWatch
from dqn_core.policy.file import read_policy_file
from dqn_core.spec.agent import AgentSpec
from dqnflow.launch import create_run
from tests.support.runs import TINY, finish, history, interrupted, train
from tests.support.toys import COUNTER

FIVES = {"env": {"id": COUNTER, "kwargs": {"lengths": [5], "rewards": [2]}}}  # every episode earns 10


@pytest.mark.parametrize(
    ("rule", "value", "step"),
    [
        ("steps", 123, 123),
        ("episodes", 7, 35),
        ("episode_return", 10, 5),
        ("average_return", 10, 15),
        ("average_length", 5, 15),
        ("eval_return", 10, 200),
    ],
)
def test_a_stop_rule_ends_the_run_and_is_named(workspace, rule, value, step):
    status = train(workspace, FIVES, {**TINY, "stop.window": 3, f"stop.{rule}": value}).status()
    assert (status["state"], status["step"], status["reason"]) == ("finished", step, f"reached stop.{rule} = {value}")
    assert status["eval_return"] == 10


def test_wall_time_alone_can_end_a_run(workspace):
    assert (
        "stop.seconds" in train(workspace, FIVES, {**TINY, "stop": {"steps": None, "seconds": 0.2}}).status()["reason"]
    )


def test_a_rule_that_is_not_met_waits_and_a_lifted_one_lets_go(workspace):
    run = train(workspace, FIVES, {**TINY, "stop.average_return": 10.1, "stop.episodes": 4})
    assert run.status()["step"] == 20
    assert finish(run, {"stop.episodes": None}).status()["step"] == 600


@pytest.mark.parametrize(
    ("rules", "steps"),
    [
        ({"steps": 250}, [250, 500]),
        ({"episodes": 50}, [250, 500]),
        ({"episode_return": 10, "keep": 3}, [590, 595, 600]),
        ({"eval_return": 10}, [200, 400, 600]),
        ({"average_return": 11}, []),
    ],
)
def test_save_rules_keep_agents(workspace, rules, steps):
    run = train(workspace, FIVES, {**TINY, "save": rules})
    assert sorted(read_policy_file(path).step for path in run.policies_path.glob("step-*")) == steps
    assert all(run.policy_path(str(step)).exists() for step in steps)
    assert all(run.policy_path("_".join(str(step))) == run.policy_path(str(step)) for step in steps)


def test_the_best_policy_is_the_best_evaluated(workspace):
    run = train(workspace, "cartpole", {**TINY, "train.epoch_steps": 50, "eval.epsilon": 1})
    step, score = max(history(run, "eval/return_mean"), key=lambda point: point[::-1])
    assert step < 600
    assert run.status()["best"] == {"step": step, "return_mean": score}
    assert read_policy_file(run.policy_path("best")).step == step


@pytest.mark.parametrize("preset", ["moving-dot", "pendulum-td3"])
def test_diagnostics_cover_every_layer(workspace, preset):
    run = train(workspace, preset, {**TINY, "diagnostics.every": 400, "env.count": 2})
    found = {name: value for name, step, value in history(run) if name.startswith("diagnostics/") and step == 400}
    layers = [name for name, array in read_policy_file(run.policy_path()).weights.items() if array.ndim > 1]
    for layer in layers:
        assert found[f"diagnostics/grad_norm/{layer}"] > 0
        assert 0 < found[f"diagnostics/update_ratio/{layer}"] < 0.5
    assert found["diagnostics/td_error/max"] > found["diagnostics/td_error/mean"] > 0
    dead = [value for name, value in found.items() if "dead_units" in name]
    assert dead
    assert all(0 <= share < 1 for share in dead)
    assert Image.open(run.artifacts_path / "diagnostics" / "histograms-000000400.png").width > 500


def test_values_beyond_the_rewards_get_one_warning(caplog):
    watch = ValueWatch(AgentSpec(gamma=0.9, clip_rewards=True), (0, 0))
    watch.add(10.0, (0, 30))
    assert not caplog.records
    for _ in range(2):
        watch.add(25.0, (0, 30))
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "between 0 and 10" in caplog.text


def test_a_diverging_run_is_told_so(workspace, caplog):
    train(workspace, "cartpole", {**TINY, "optimizer.lr": 3, "agent.gamma": 0.5, "agent.target.period": 1})
    assert "passed what the rewards allow" in caplog.text


def test_saturated_atoms_get_a_warning(caplog):
    watch = ValueWatch(AgentSpec(loss="c51"), (0, 0))
    watch.add(-9.0, (-1, 0))
    assert not caplog.records
    watch.add(-9.99, (-1, 0))
    assert "agent.v_min and agent.v_max" in caplog.text


def test_epochs_are_shorter_near_the_goal_wherever_the_run_is_cut(workspace):
    plain = TINY | {"stop.window": 2, "train.epoch_steps": 300}
    runs = [
        train(workspace, "cartpole", plain | {"train.near_goal": {"average_return": average, "epoch_steps": 200}})
        for average in (1000, 1)
    ]
    assert [[step for step, _ in history(run, "eval/return_mean")] for run in runs] == [
        [300, 600],
        [200, 300, 400, 600],
    ]
    assert runs[0].status()["weights_sha256"] == runs[1].status()["weights_sha256"]
    broken = create_run(workspace, runs[1].record()["spec"])
    interrupted(broken)
    assert history(broken) == history(runs[1])
