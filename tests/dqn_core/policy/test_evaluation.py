import io

import numpy as np
import pytest
from PIL import Image, ImageSequence

from dqn_core.diagnostics.curve import Curve, EvenSample
from dqn_core.diagnostics.probe import average_max_q
from dqn_core.policy.evaluation import evaluate, step_limit
from dqn_core.policy.gif import GifWriter, record_gif
from dqn_core.policy.policy import Policy
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.evaluation import EvalSpec, GifSpec
from tests.support.runs import TINY, history, train
from tests.support.toys import COUNTER


def policy_of(run):
    return Policy.load(run.policy_path("last"))


def test_evaluation_by_episodes_and_by_steps(workspace):
    spec = {"env": {"id": COUNTER, "count": 2, "kwargs": {"lengths": [7], "rewards": [5]}}}
    policy = policy_of(train(workspace, spec, {**TINY, "agent.clip_rewards": True}))
    assert evaluate(policy, EvalSpec(episodes=5), 0).returns == [35] * 5
    assert evaluate(policy, EvalSpec(steps=24), 0).to_json()["lengths"] == [7] * 3
    for options in (EvalSpec(steps=4), EvalSpec(episodes=1, max_episode_steps=4)):
        assert vars(evaluate(policy, options, 0)) == {
            "returns": [20],
            "lengths": [4],
            "truncated": [True],
            "logged": {},
        }


def test_the_default_limit_cuts_no_episode_before_the_end_that_the_spec_gives_it():
    plant = {"ode": "a:b", "states": ["x"], "inputs": {"u": {"min": 0, "max": 1}}, "reward": {"weights": {"x": 1}}}
    long_plant = EnvSpec(plant=plant | {"sample_time": 0.001, "duration": 150})
    assert step_limit(long_plant, EvalSpec()) == 150_000
    assert step_limit(EnvSpec(id=COUNTER, max_episode_steps=200_000), EvalSpec()) == 200_000
    assert step_limit(EnvSpec(id=COUNTER), EvalSpec()) == 100_000
    assert step_limit(long_plant, EvalSpec(max_episode_steps=7)) == 7


def test_evaluation_has_its_own_epsilon_and_a_fixed_set_of_states(workspace):
    run = train(workspace, "cartpole", TINY)
    policy = policy_of(run)
    for epsilon, is_greedy in ((0, True), (1, False)):
        agrees = []
        evaluate(
            policy,
            EvalSpec(epsilon=epsilon),
            0,
            lambda t, a=agrees: a.append(policy.act(t.observation["observation"]) == t.action),
        )
        assert all(agrees) == is_greedy
    with np.load(run.probe_path) as probe:
        assert sum(len(probe[key]) for key in probe.files) == 16
    assert history(run, "eval/avg_max_q")[-1] == (600, pytest.approx(average_max_q(run.probe_path, policy)))


def test_a_gif_holds_exactly_its_frames():
    rng, frames = np.random.default_rng(0), np.zeros((6, 30, 20, 3), np.uint8)
    for index in (1, 2, 4):  # frames 3 and 5 repeat the one before
        frames[index:, index * 4 : index * 4 + 9, 3 : 3 + index] = rng.integers(0, 256, 3)
    file = io.BytesIO()
    writer = GifWriter(file, GifSpec())
    for frame in frames:
        writer.add(frame)
    writer.finish()
    enlarged = frames.repeat(8, 1).repeat(8, 2)
    np.testing.assert_array_equal(
        [np.array(f.convert("RGB")) for f in ImageSequence.Iterator(Image.open(file))], enlarged
    )


def test_a_gif_that_is_cut_says_so(workspace, tmp_path, caplog):
    policy = policy_of(train(workspace, "moving-dot", {**TINY, "stop.steps": 8}))
    whole = record_gif(policy, tmp_path / "whole.gif", GifSpec(stride=10), EvalSpec(), 0)
    assert (whole.steps, whole.cut, Image.open(whole.path).n_frames, Image.open(whole.path).size) == (
        100,
        False,
        11,
        (160, 210),
    )
    cut = record_gif(policy, tmp_path / "cut.gif", GifSpec(max_frames=5), EvalSpec(), 0)
    assert (cut.cut, Image.open(cut.path).n_frames) == (True, 5)
    assert "cut after 5 frames" in caplog.text


def test_the_curve_keeps_a_bounded_even_sample(tmp_path):
    curve, sample = Curve("a $name"), EvenSample()
    for step in range(50_001):
        curve.add(step, {"episode/return": step, "other": 0})
        sample.add(step, step)
    steps = [step for step, _ in sample.points]
    assert (steps[0], steps[-1], len(set(np.diff(steps[:-1])))) == (0, 50_000, 1)
    assert 1000 <= len(steps) <= 2000
    curve.draw(tmp_path / "curve.png")
    assert Image.open(tmp_path / "curve.png").size == (800, 650)
