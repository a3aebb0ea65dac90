import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from dqn_core.errors import InputError
from dqn_core.policy.policy import Policy
from dqn_core.policy.trajectories import evaluate_and_save
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.evaluation import EvalSpec
from tests.support.own_code import SHORT
from tests.support.own_networks import stored, untrained
from tests.support.recorded import read
from tests.support.runs import train


class Turns(gym.Env):
    """Only the action whose turn it is is legal. The last of the four never has one."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return np.float32([0]), {}

    def step(self, action):
        self.turn += 1
        return np.float32([self.turn]), 1.0, self.turn == 3, False, {}

    def action_masks(self):
        return (np.arange(4) == self.turn) & (self.turn < 3)


gym.register("Turns-v0", Turns)
ENV = {"id": "Turns-v0", "action_mask": True}
MASKS = np.eye(4, dtype=int)[:3]


@pytest.mark.parametrize("name", ["out.csv", "out.npz"])
@pytest.mark.parametrize("spec", [{"env": ENV}, {}])
def test_saved_masks_are_read_back(workspace, tmp_path, name, spec):
    evaluate_and_save(untrained({"env": ENV}), EvalSpec(episodes=2), 0, tmp_path / name)
    run = train(workspace, spec, SHORT | {"init.replay": str(tmp_path / name), "init.offline": True})
    batch, spaces = stored(run), Policy.load(run.policy_path()).spaces
    assert (spaces.masked, spaces.action) == (True, Discrete(4))
    np.testing.assert_array_equal(batch.observation["observation.action_mask"][:, 0], [*MASKS] * 2)
    np.testing.assert_array_equal(batch.next_observation["observation.action_mask"][:, 0], [*MASKS[1:], [0] * 4] * 2)


def test_a_run_without_masks_is_no_source_for_one_with_them(workspace):
    train(workspace, {"env": ENV}, SHORT | {"stop.steps": 6}, "masked")
    settings = SHORT | {"init.offline": True, "stop.steps": 6}
    plain = train(workspace, {"env": {"id": "Turns-v0"}}, settings | {"init.replay": "masked"}, "plain")
    assert stored(plain).action.tolist() == [0, 1, 2] * 2
    with pytest.raises(InputError, match=r"'plain' stored no masks, which env\.action_mask needs"):
        train(workspace, {"env": ENV}, settings | {"init.replay": "plain"})


@pytest.fixture
def saved(tmp_path):
    def save(**changes):
        arrays = {"obs": [0, 1, 2], "next_obs": [1, 2, 3], "actions": [0, 1, 2], "rewards": [1] * 3, "dones": [0, 0, 1]}
        np.savez(tmp_path / "data.npz", **arrays | changes)
        return tmp_path / "data.npz"

    return save


def test_next_masks_are_those_of_the_rows_that_follow(saved):
    found = read(saved(action_masks=MASKS), EnvSpec(**ENV))
    assert found["next_observation.action_mask"][:2] == MASKS[1:].tolist()
    assert read(saved(action_masks=MASKS, next_obs=[7, 2, 3]), EnvSpec(**ENV))["action"] == [1, 2]


def test_a_run_without_masks_ignores_them(saved):
    assert "observation.action_mask" not in read(saved(action_masks=MASKS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "no 'action_masks' array, which env.action_mask needs"),
        ({"action_mask": MASKS[[0, 2, 2]]}, "row 1 of 'actions' is 1, which that row's mask forbids"),
        ({"action_mask": MASKS, "next_action_mask": 0 * MASKS}, "row 0 .* no legal action, but is not terminal"),
    ],
)
def test_masks_that_are_missing_or_contradict_the_data_are_refused(saved, changes, message):
    with pytest.raises(InputError, match=message):
        read(saved(**changes), EnvSpec(**ENV))
