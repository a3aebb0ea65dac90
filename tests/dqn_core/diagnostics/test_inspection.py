import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from PIL import Image

from dqn_core.diagnostics import replay_stats
from dqn_core.diagnostics.inspection import inspect_run, network_inputs
from dqn_core.diagnostics.replay_figure import Sample, draw_replay_figure
from dqn_core.envs.spaces import MASK
from dqn_core.errors import InputError
from dqn_core.policy.file import read_policy_file
from dqn_core.policy.policy import Policy
from dqn_core.replay import Field, Outcome, ReplayLog
from dqnflow.launch import create_run
from tests.support.own_code import SHORT, noise_spec
from tests.support.own_networks import stored
from tests.support.runs import opened, train


def test_counts_cover_the_window_and_nothing_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(replay_stats, "BLOCK_BYTES", 24)
    steps = [  # for two streams in turn: action, reward, outcome, whether the episode ends
        (9, 9.0, Outcome.TERMINATED, True),
        (9, 9.0, Outcome.NONE, True),
        (1, 0.1, Outcome.NONE, True),
        (1, -0.0, Outcome.LIFE_LOST, False),
        (2, -1.0, Outcome.TERMINATED, True),
        (1, 0.0, Outcome.NONE, False),
        (2, 0.1, Outcome.NONE, False),
        (-1, 0.1, Outcome.NONE, True),
    ]
    number = Field((), "int64")
    with ReplayLog.create(tmp_path, observation=number, action=number, capacity=6, streams=2) as log:
        for index, (*step, ends) in enumerate(steps):
            log.add(0, *step, stream=index % 2)
            if ends:
                log.end_episode(0, stream=index % 2)
        found = replay_stats.replay_stats(log, Discrete(11, start=-1))
    assert found["rewards"]["counts"] == {"-1": 1, "0": 2, "0.1": 3}
    assert found["rewards"]["mean"] == pytest.approx(-0.7 / 6)
    assert found["actions"] == {"counts": {"-1": 1, "1": 3, "2": 2}}
    assert found["episode_ends"] == {"terminated": 1, "truncated": 2, "lives_lost": 1}


@pytest.mark.parametrize("space", [MultiDiscrete([2, 3]), MultiBinary(2)])
def test_an_action_of_several_elements_is_counted_as_one(tmp_path, space):
    field = Field((2,), space.dtype.name)
    with ReplayLog.create(tmp_path, observation=Field((), "uint8"), action=field, capacity=9) as log:
        for action in ([1, 0], [0, 1], [1, 0]):
            log.add(0, action, 0)
        assert replay_stats.replay_stats(log, space)["actions"] == {"counts": {"0,1": 1, "1,0": 2}}


def test_continuous_rewards_and_actions_get_histograms(tmp_path, monkeypatch):
    monkeypatch.setattr(replay_stats, "BLOCK_BYTES", 64)
    with ReplayLog.create(tmp_path, observation=Field((), "uint8"), action=Field((2,), "float32"), capacity=99) as log:
        for step in range(30):
            log.add(0, [step / 3 + 0.1, 180], step)
        found = replay_stats.replay_stats(log, Box(np.float32([0, -180]), np.float32([10, 180])))
    assert found["rewards"]["histogram"] == [3] * 10
    assert found["rewards"]["edges"] == pytest.approx(np.linspace(0, 29, 11))
    assert found["actions"]["histograms"] == [[3] * 10, [0] * 9 + [30]]
    assert found["actions"]["min"] == pytest.approx([0.1, 180])


@pytest.mark.parametrize("name", ["channels_last", "channels_first"])
def test_frames_are_shown_in_order_after_the_networks_own_scaling(workspace, name):
    scaling = {"pixel_offset": 87, "pixel_scale": 255, "motion_scale": None}
    run = train(workspace, noise_spec(name, stack=2), {**SHORT, "network": scaling, "stop.steps": 8})
    policy, batch = Policy.load(run.policy_path()), stored(run, stack=2)
    frames = batch.observation["observation"]
    frames = frames if name == "channels_last" else np.moveaxis(frames, 2, -1)
    shown = network_inputs(policy.spec, policy.spaces, batch, {})["observation"]
    np.testing.assert_allclose(shown.values, (frames - 87.0) / 255, atol=1e-6)


def test_masks_are_shown_and_inputs_are_scaled_by_the_runs_running_statistics(workspace, tmp_path):
    taxi = train(workspace, {"env": {"id": "Taxi-v4", "action_mask": True}}, SHORT)
    assert inspect_run(taxi, tmp_path / "sheet.png", 0)["steps"] == 48
    policy, batch = Policy.load(taxi.policy_path()), stored(taxi)
    shown = network_inputs(policy.spec, policy.spaces, batch, {})[MASK]
    np.testing.assert_array_equal(shown.values, batch.observation[MASK][:, -1])

    run = train(workspace, "cartpole", SHORT | {"network.normalize": "running"})
    policy, batch = Policy.load(run.policy_path()), stored(run)
    shown = network_inputs(policy.spec, policy.spaces, batch, read_policy_file(run.policy_path()).weights)
    assert batch.observation["observation"][..., 0].std() < 0.2 < 0.5 < shown["observation"].values[:, 0].std()


def test_a_live_run_of_images_matrices_and_vectors_is_drawn_and_its_replay_left_alone(workspace, tmp_path):
    run = train(workspace, noise_spec("everything", "uneven", stack=2), SHORT)
    with opened(run):
        before = {path: path.read_bytes() for path in run.replay_path.rglob("*") if path.is_file()}
        found = inspect_run(run, tmp_path / "sheet.png", 0)
        assert {path: path.read_bytes() for path in before} == before
    ends = found["episode_ends"]
    assert (found["steps"], ends["terminated"] + ends["truncated"]) == (48, run.status()["episodes"])
    with Image.open(found["path"]) as sheet:
        assert sheet.height > sheet.width == 1200


def test_dollar_signs_in_a_parts_name_are_no_mathematics(tmp_path):
    parts = {
        r"$\nosuch$": Sample("image", np.zeros((1, 1, 4, 4, 1))),
        **{name: Sample("vector", np.ones((1, 2))) for name in (r"$_$", "plain")},
    }
    stats = {"steps": 1, "rewards": {"counts": {"0": 1}}, "actions": {"counts": {"0": 1}}, "episode_ends": {"cut": 0}}
    draw_replay_figure(tmp_path / "sheet.png", "$^$", parts, ["caption"], stats)
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.width == 1200


def test_a_run_without_steps_is_refused(workspace, tmp_path):
    run = create_run(workspace, noise_spec(), "new", SHORT)
    with pytest.raises(InputError, match="no checkpoint yet"):
        inspect_run(run, tmp_path / "sheet.png", 0)
    with opened(run), pytest.raises(InputError, match="no transitions yet"):
        inspect_run(run, tmp_path / "sheet.png", 0)
