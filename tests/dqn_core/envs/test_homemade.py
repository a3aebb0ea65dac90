"""Simulators as their authors wrote them, and the keys that adapt them."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from dqn_core.diagnostics.env_check import check_env
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError, SimulatorError
from dqn_core.policy.gif import record_gif
from dqn_core.policy.policy import Policy
from dqn_core.spec.reading.load import load_spec
from tests.support.own_networks import stored, untrained
from tests.support.rough import ROUGH, Ladder, rough
from tests.support.runs import TINY, history, train

QUICK = TINY | {"stop.steps": 200}


@pytest.mark.parametrize(
    ("way", "remedy"),
    [("old_signature", "seed=None"), ("old_reset", r"\(observation, info\)"), ("old_step", "terminated, truncated")],
)
def test_the_old_gym_api_is_named_with_what_to_change(workspace, way, remedy):
    spec = rough("Homemade", {"max_episode_steps": 5}, way=way)
    for attempt in (lambda: train(workspace, spec, QUICK), lambda: check_env(load_spec(spec).env, 10)):
        with pytest.raises(InputError, match=f"Homemade-v0' has the old Gym API.*{remedy}"):
            attempt()
    assert workspace.names() == []


def test_tensors_with_gradients_are_accepted(workspace):
    run = train(workspace, rough("Homemade", way="tensors"), QUICK)
    assert stored(run).next_observation["observation"][:7, 0, 0].tolist() == [1, 2, 3, 4, 5, 6, 7]
    policy = Policy.load(run.policy_path())
    assert policy.act(policy.make_env().reset()[0]) in (0, 1)


def test_the_message_about_an_unusable_part_gives_the_line_that_leaves_it_out(workspace):
    with pytest.raises(InputError, match=r"`env: \{leave_out: \[notes.mission\]\}`"):
        train(workspace, rough("Homemade", way="text"), QUICK)
    with pytest.raises(InputError, match=r"no part 'notes\.mision'. Did you mean 'mission'"):
        train(workspace, rough("Homemade", {"leave_out": "notes.mision"}, way="text"), QUICK)
    run = train(workspace, rough("Homemade", {"leave_out": ["notes.mission"]}, way="text"), QUICK)
    assert set(stored(run).observation) == {"observation.seen", "observation.notes.page"}
    assert Policy.load(run.policy_path()).act({"seen": [0, 0], "notes": {"mission": "go", "page": 0}}) in (0, 1)


def test_a_tuple_arrives_as_one_and_a_list_as_a_list():
    size = {"shape": {"$tuple": [64, {"$tuple": [1]}]}, "plain": [2, 3]}
    env = EnvFactory(load_spec(rough("Homemade", way=None, size=size)).env)()
    assert env.unwrapped.size == {"shape": (64, (1,)), "plain": [2, 3]}


def test_an_id_that_a_function_registers_is_found_once_the_spec_names_that(workspace):
    with pytest.raises(InputError, match=f'register: "{ROUGH}:register_late"') as refusal:
        EnvFactory(load_spec({"env": {"id": f"{ROUGH}:Pong-v5"}}).env)
    assert "ALE" not in str(refusal.value)
    run = train(workspace, {"env": {"id": "Late-v0", "register": f"{ROUGH}:register_late"}}, QUICK)
    assert run.status()["episodes"] == 200 // 7


def test_info_is_logged_for_each_episode_and_as_the_evaluations_mean(workspace, caplog):
    keys = ["is_success", "costs.fuel", "label", "is_sucess"]
    run = train(workspace, rough("Ladder", {"log_info": keys}), QUICK | {"eval.epsilon": 1, "eval.episodes": 40})
    last_actions = stored(run).action[6::7].tolist()
    assert [value for _, value in history(run, "episode/is_success")] == last_actions
    assert 0.2 < history(run, "eval/is_success")[-1][1] < 0.8
    assert history(run, "eval/costs.fuel") == [(200, 7)]
    assert "'label' is 'text', which is not one number" in caplog.text
    assert "'is_sucess' is not in its info. Did you mean 'is_success'?" in caplog.text
    with pytest.raises(InputError, match="built-in metric"):
        load_spec(rough("Ladder", {"log_info": ["length"]}))


def test_a_wrong_value_is_shown_with_its_element():
    spaces = Spaces(
        gym.spaces.Dict(a=gym.spaces.MultiDiscrete([2, 3]), b=gym.spaces.Box(0, 1, (2, 2))), gym.spaces.Discrete(2)
    )
    with pytest.raises(SimulatorError, match=r"observation.a holds a value outside .*: element \[1\] is 7"):
        spaces.split({"a": [0, 7], "b": np.zeros((2, 2))})
    with pytest.raises(SimulatorError, match=r"element \[1, 0\] is inf"):
        spaces.split({"a": [0, 1], "b": [[0, 0], [np.inf, 0]]})
    (warning,) = check_env(load_spec(rough("Barometer", bound=500, spread=0)).env, 5).warnings
    assert "element [0] is 1000.0, outside -500 to 500" in warning


def test_a_tiny_frame_is_enlarged_and_stays_sharp(tmp_path):
    policy = untrained(rough("Ladder"))
    record_gif(policy, tmp_path / "a.gif", policy.spec.gif, policy.spec.eval, 0)
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.size, gif.n_frames, gif.convert("RGB").getcolors()) == ((250, 250), 7, [(62_500, (30, 30, 30))])


def test_a_simulator_is_handed_over_as_it_was_registered():
    gym.register("Wrapped-v0", Ladder, additional_wrappers=(gym.wrappers.ClipReward.wrapper_spec(max_reward=0.5),))
    wrapped = EnvFactory(load_spec({"env": {"id": "Wrapped-v0"}}).env)()
    wrapped.reset()
    assert wrapped.step(1)[1] == 0.5
    assert pickle.loads(pickle.dumps(EnvFactory(load_spec(rough("Ladder", length=3)).env)())).length == 3
