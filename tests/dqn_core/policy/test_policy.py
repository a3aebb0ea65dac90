import numpy as np
import pytest

import dqnflow
from dqn_core.errors import InputError
from tests.support.own_code import OBSERVATIONS, SHORT, batched, noise_spec, sample_batch
from tests.support.own_networks import untrained
from tests.support.runs import train

PIXELS = {"size": [12, 10], "crop": {"offset": [2, 1], "size": [30, 33]}}


@pytest.mark.parametrize(("name", "env"), [("vector", {}), ("dict", {}), ("channels_first", {"pixels": PIXELS})])
def test_act_keeps_the_stack_that_predict_takes(name, env):
    policy, space = untrained(noise_spec(name, "uneven", stack=3, **env)), OBSERVATIONS[name]
    space.seed(0)
    a, b, c, d = (space.sample() for _ in range(4))
    acted = [policy.act(observation) for observation in (a, b, c, d)]
    policy.reset()
    acted.append(policy.act(b))
    stacks = [(a, a, a), (a, a, b), (a, b, c), (b, c, d), (b, b, b)]
    np.testing.assert_allclose(acted, policy.predict(batched([batched(list(s)) for s in stacks])), atol=1e-4)
    assert len(np.unique(acted, axis=0)) == 5


@pytest.mark.parametrize("observation", ["vector", "tuple", "discrete", "grey"])
@pytest.mark.parametrize("action", ["from_five", "uneven"])
def test_an_empty_batch_gives_no_actions(observation, action):
    policy, one = untrained(noise_spec(observation, action)), sample_batch(OBSERVATIONS[observation], 1)
    none = tuple(part[:0] for part in one) if isinstance(one, tuple) else one[:0]
    assert policy.predict(none).shape == (0, *policy.spaces.action.shape)


def test_read_only_and_reversed_arrays_are_taken_and_left_as_they_are():
    policy, batch = untrained(noise_spec("grey", "uneven")), sample_batch(OBSERVATIONS["grey"], 4)
    before = batch.copy()
    batch.flags.writeable = False
    np.testing.assert_allclose(policy.predict(batch[::-1])[::-1], policy.predict(batch), atol=1e-4)
    np.testing.assert_array_equal(batch, before)


@pytest.mark.parametrize(
    ("name", "env", "call", "observation", "message"),
    [
        ("vector", {}, "act", np.zeros(4), r"shape \(4,\), but the policy takes \(3\)"),
        ("vector", {}, "predict", np.zeros(3), r"takes \(batch, 3\)"),
        ("vector", {"stack": 2}, "predict", np.zeros((5, 3)), r"takes \(batch, 2, 3\)"),
        ("vector", {}, "act", [0, np.nan, 0], "NaN"),
        ("vector", {}, "act", [None] * 3, "not numbers"),
        ("discrete", {}, "act", 2, "outside Discrete"),
        ("multi_discrete", {}, "act", [1, 1, 1], r"takes \(2, 2\)"),
        ("dict", {}, "act", {"arm": 0}, "has no 'camera'"),
        ("tuple", {}, "act", (0,), "does not fit"),
        ("vector", {}, "act", (np.zeros(3), {}), "all that a simulator's reset or step returned"),
        ("vector", {}, "predict", None, "takes an observation, but got None"),
        ("grey", {}, "act", np.full((40, 36), 0.5), "uint8 cannot store"),
        ("grey", {"pixels": PIXELS}, "act", np.zeros((20, 20)), "too small for env.pixels.crop"),
    ],
)
def test_an_observation_that_does_not_fit_is_refused(name, env, call, observation, message):
    with pytest.raises(InputError, match=message):
        getattr(untrained(noise_spec(name, **env)), call)(observation)


def test_parts_of_different_lengths_are_refused():
    with pytest.raises(InputError, match="different numbers of rows"):
        untrained(noise_spec("tuple")).predict((np.zeros(2), np.zeros((3, 2))))


def test_load_policy_takes_a_name_a_saved_step_or_a_file_and_plays(workspace):
    run = train(workspace, noise_spec(action="uneven"), {**SHORT, "save.steps": 24}, "run")
    batch = sample_batch(OBSERVATIONS["vector"], 3)
    last, early = (dqnflow.load_policy("run", which, home=workspace.home) for which in ("last", 24))
    np.testing.assert_array_equal(dqnflow.load_policy(run.policy_path("last")).predict(batch), last.predict(batch))
    assert not np.array_equal(early.predict(batch), last.predict(batch))
    env = last.make_env()
    assert env.step(last.act(env.reset(seed=0)[0]))[0] in env.observation_space
    with pytest.raises(InputError, match="Choose from: best, last, 24, 48"):
        dqnflow.load_policy("run", 25, home=workspace.home)
