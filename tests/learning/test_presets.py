"""The presets reach the scores in docs/results.md."""

import pytest

from dqn_core.policy.evaluation import evaluate
from dqn_core.policy.policy import Policy
from dqn_core.seeds import fresh_seed
from dqn_core.spec.evaluation import EvalSpec
from tests.support.cli import ROOT
from tests.support.runs import NO_REPORTS, train

pytestmark = pytest.mark.learning

ONE_CORE = {"device": "cpu", "train.threads": 1}


def score(workspace, preset, episodes, overrides):
    """A new run's best checkpoint, on the episodes that `dqnflow eval` plays."""
    run = train(workspace, preset, NO_REPORTS | overrides)
    result = evaluate(Policy.load(run.policy_path()), EvalSpec(episodes=episodes), fresh_seed())
    print(f"{preset} {overrides}: {result.return_mean:.1f} at step {run.status()['best']['step']:,}")
    return result


def five_seeds(workspace, preset):
    return [score(workspace, preset, 30, ONE_CORE | {"seed": seed}) for seed in range(10, 15)]


def test_cartpole(workspace):
    means = [score(workspace, "cartpole", 20, {"seed": seed}).return_mean for seed in range(10, 15)]
    assert sum(mean >= 475 for mean in means) >= 4, means


@pytest.mark.parametrize(
    ("preset", "bar"),
    [("mountaincar", -110), ("acrobot", -90), ("pendulum-ddpg", -200), ("pendulum-td3", -200), ("pendulum-sac", -200)],
)
def test_four_seeds_of_five_reach_the_bar(workspace, preset, bar):
    means = [result.return_mean for result in five_seeds(workspace, preset)]
    assert sum(mean >= bar for mean in means) >= 4, means


@pytest.mark.parametrize(("preset", "episodes", "bar"), [("taxi", 100, 7), ("lunarlander", 30, 200)])
def test_four_untuned_seeds_of_five_reach_the_bar(workspace, preset, episodes, bar):
    means = [score(workspace, preset, episodes, ONE_CORE | {"seed": seed}).return_mean for seed in range(5)]
    assert sum(mean >= bar for mean in means) >= 4, means


def test_driving_finishes_nine_episodes_in_ten(workspace):
    finished = [sum(result.truncated) for result in five_seeds(workspace, "driving")]
    assert sum(count >= 27 for count in finished) >= 4, finished


def test_pong(workspace):
    assert score(workspace, "pong", 10, {}).return_mean >= 18


def test_the_2013_recipe_learns_the_moving_dot(workspace):
    shorter = {"agent.epsilon.steps": 10_000, "stop.steps": 20_000, "train.epoch_steps": 5000, "eval.steps": 1000}
    dot = {"env.id": "MovingDot-v0", "env.pixels.crop": None}
    assert score(workspace, "atari-2013", 20, dot | shorter).return_mean > 40


def test_rainbow_learns_the_moving_dot(workspace):
    shortened = {
        "env": {"id": "MovingDot-v0", "count": 8},
        "replay": {"prefill": 6_000, "prioritized": {"beta": {"steps": 20_000}}},
        "agent.target.period": 2_000,
        # The dot covers a few pixels of a black frame, which Atari's scaling and rate are too faint for.
        "network.pixel_scale": 16,
        "optimizer.lr": 3e-4,
        "train.epoch_steps": 2_000,
        "eval": {"episodes": 8, "q_states": 0},
        "stop.steps": 20_000,
    }
    # Standing still scores 0 and random play about 0.
    assert score(workspace, "atari-rainbow", 30, ONE_CORE | shortened).return_mean > 30


def test_a_narrow_btr_learns_the_moving_dot(workspace):
    narrowed = {
        "env": {"id": "MovingDot-v0", "count": 8, "workers": 0, "stack": 1, "pixels": {"size": [42, 42]}},
        "network": {"impala": {"channels": [8, 16, 16]}, "hidden": [128], "pixel_scale": 64},
        "agent": {"target": {"period": 500}, "epsilon": {"after": 2000, "steps": 8000, "end": 0.05}},
        "optimizer.lr": 5e-4,
        "replay": {"capacity": 20_000, "prefill": 2000},
        "train": {"batch_size": 32, "steps_per_update": 4, "epoch_steps": 4000},
        "eval": {"episodes": 8, "q_states": 0},
        "stop.steps": 20_000,
    }
    assert score(workspace, "atari-btr", 30, ONE_CORE | narrowed).return_mean > 30


def test_the_curriculum_example_passes_its_own_gate(workspace):
    example = ROOT / "examples/curriculum/curriculum.yaml"
    run = train(workspace, example, {"pipeline.register": None, "device": "cpu"})
    assert run.status()["stages"]["export"]["state"] == "done"
