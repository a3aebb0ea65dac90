"""Simulators made of functions, wrappers, and networks of the user's own."""

import logging

import numpy as np
import pytest
from PIL import Image

from dqn_core.errors import InputError, SimulatorError
from dqn_core.policy.policy import Policy
from tests.support.own_code import COUNTER, HERE, SHORT, noise_spec
from tests.support.own_networks import NETWORKS, stored, untrained
from tests.support.runs import finish, history, train

WITH_GIF = {key: value for key, value in SHORT.items() if key != "pipeline.gif"}


def values(run, metric):
    return {value for _, value in history(run, metric)}


def test_functions_keep_a_state_for_each_environment(workspace):
    run = train(workspace, {"env": {"functions": COUNTER, "count": 2, "kwargs": {"start": 2}}}, SHORT)
    batch = stored(run)
    assert batch.observation["observation"].ravel().tolist() == [2, 2, 3, 3, 4, 4] * 8
    assert batch.next_observation["observation"].ravel().tolist() == [3, 3, 4, 4, 5, 5] * 8
    assert batch.discount.tolist() == [1, 1, 1, 1, 0, 0] * 8
    np.testing.assert_array_equal(batch.reward, batch.action)


def test_a_function_that_returns_too_little_is_told_what_to_return(workspace):
    with pytest.raises(SimulatorError, match=r"must return the tuple \(observation, reward, done, state\)"):
        train(workspace, {"env": {"functions": {**COUNTER, "step": f"{HERE}:forgetful_step"}}}, SHORT)


def test_a_misspelt_function_is_refused(workspace):
    with pytest.raises(InputError, match=r"env\.functions\.step: .* Did you mean 'count_step'"):
        train(workspace, {"env": {"functions": {**COUNTER, "step": f"{HERE}:count_stepp"}}}, SHORT)


def test_a_render_function_makes_the_gif(workspace):
    run = train(workspace, {"env": {"functions": {**COUNTER, "render": f"{HERE}:count_render"}}}, WITH_GIF)
    with Image.open(next(run.artifacts_path.glob("gifs/*.gif"))) as gif:
        assert gif.n_frames == 5


@pytest.mark.parametrize(
    ("env", "notice"),
    [
        ({"functions": COUNTER}, "cannot render"),
        ({"id": f"{HERE}:Noise-v0"}, "cannot render"),
        ({"id": f"{HERE}:Faulty-v0", "kwargs": {"fault": "blank"}}, "cannot render"),
        ({"id": f"{HERE}:Faulty-v0", "kwargs": {"fault": "no_screen"}}, "there is no screen"),
    ],
)
def test_an_env_that_cannot_render_skips_the_gif_with_a_notice(workspace, caplog, env, notice):
    with caplog.at_level(logging.WARNING):
        run = train(workspace, {"env": env}, WITH_GIF)
    assert run.status()["state"] == "finished"
    assert notice in caplog.text
    assert not list(run.artifacts_path.glob("gifs/*"))


def test_the_cap_on_steps_truncates_without_making_a_state_terminal(workspace):
    run = train(workspace, {"env": {"functions": COUNTER, "max_episode_steps": 3}}, SHORT)
    assert values(run, "episode/length") == values(run, "eval/length_mean") == {3}
    batch = stored(run)
    assert batch.discount.all()
    assert batch.next_observation["observation"].ravel().tolist() == [1, 2, 3] * 16


@pytest.mark.parametrize(("cap", "length"), [(None, 10), (4, 4), (15, 15)])
def test_the_cap_replaces_the_ids_own_limit(workspace, cap, length):
    run = train(workspace, {"env": {"id": f"{HERE}:Faulty-v0", "max_episode_steps": cap}}, SHORT)
    assert values(run, "episode/length") == {length}


def test_wrappers_apply_in_order_to_training_and_evaluation(workspace):
    wrappers = [{"name": f"{HERE}:Offset", "kwargs": {"by": 3}}, f"{HERE}:Double"]
    run = train(workspace, {"env": {"id": f"{HERE}:Faulty-v0", "wrappers": wrappers}}, SHORT)
    assert values(run, "episode/return") == values(run, "eval/return_mean") == {10 * (1 + 3) * 2}


def test_a_wrapper_can_change_the_spaces():
    policy = untrained(noise_spec("tuple", wrappers=["gymnasium.wrappers:FlattenObservation"]))
    assert policy.spaces.observation.shape == (5,)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.wrappers": [f"{NETWORKS}:Features"]}, "must be a subclass of Wrapper"),
        ({"env.wrappers": [{"name": f"{HERE}:Offset", "kwargs": {"bye": 1}}]}, "unexpected keyword argument 'bye'"),
        ({"network.module": f"{HERE}:Offset"}, "must be a subclass of Module"),
        ({"network.module": f"{NETWORKS}:Features", "network.kwargs": {"depth": 1}}, "network.module: .*'depth'"),
    ],
)
def test_code_that_does_not_fit_is_refused(workspace, overrides, message):
    with pytest.raises(InputError, match=message):
        train(workspace, noise_spec(), SHORT | overrides)
    assert workspace.names() == []


@pytest.mark.parametrize(("observation", "action"), [("channels_last", "discrete"), ("tuple", "uneven")])
def test_an_own_module_with_dropout_and_batch_norm_is_trained_and_resumes_exactly(workspace, observation, action):
    spec = noise_spec(observation, action)
    own = {**SHORT, "network.module": f"{NETWORKS}:Features", "network.kwargs": {"width": 3}}
    run, halves = train(workspace, spec, own), train(workspace, spec, {**own, "stop.steps": 35})
    assert finish(halves, {"stop.steps": 48}).status()["weights_sha256"] == run.status()["weights_sha256"]
    before, after = (p.network.state_dict() for p in (untrained(spec, own), Policy.load(run.policy_path("last"))))
    layers = [name for name in after if name.endswith("module.layers.0.weight")]
    assert layers
    assert all(len(after[name]) == 3 and not after[name].equal(before[name]) for name in layers)
