import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from dqn_core.envs.spaces import Spaces, space_from_json
from dqn_core.errors import InputError, SimulatorError
from dqn_core.policy.policy import Policy
from tests.support.own_code import ACTIONS, OBSERVATIONS, SHORT, Noise, batched, noise_spec
from tests.support.own_networks import stored, untrained
from tests.support.runs import train


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_every_observation_space_trains_is_stored_exactly_and_is_acted_on(workspace, monkeypatch, name):
    monkeypatch.setattr(Noise, "seen", [])
    run = train(workspace, noise_spec(name, stack=2), {**SHORT, "pipeline.evaluate": None, "network.normalize": True})
    assert run.status()["updates"] > 0
    policy, seen, batch = Policy.load(run.policy_path()), Noise.seen[-48:], stored(run)
    for column, part in policy.spaces.parts.items():
        expected = part.pick(batched(seen))[: len(batch.reward)]
        np.testing.assert_array_equal(batch.observation[column][:, 0], expected, strict=True)
    assert policy.act(seen[0]) in ACTIONS["discrete"]


@pytest.mark.parametrize("name", ["tuple", "dict", "odd_keys", "multi_discrete"])
def test_every_part_reaches_the_network(name):
    policy, space = untrained(noise_spec(name)), OBSERVATIONS[name]
    space.seed(0)
    samples = [policy.spaces.split(space.sample()) for _ in range(20)]
    for column in policy.spaces.parts:
        varied = {key: np.stack([(s if key == column else samples[0])[key] for s in samples]) for key in samples[0]}
        assert np.ptp(policy.values({key: values[:, None] for key, values in varied.items()})) > 1e-6


def test_both_channel_orders_give_the_network_the_same_image():
    images = np.random.default_rng(0).integers(0, 256, (3, 2, 40, 36, 3), np.uint8)
    last, first = (untrained(noise_spec(name, stack=2)) for name in ("channels_last", "channels_first"))
    np.testing.assert_allclose(
        last.values({"observation": images}), first.values({"observation": images.transpose(0, 1, 4, 2, 3)}), 1e-5
    )


@pytest.mark.parametrize("name", ["from_five", "negative", "uneven", "scalar", "matrix"])
def test_actions_stay_in_their_space_and_cover_it(workspace, name):
    """`Noise` fails on any action outside its space, in training and in evaluation."""
    noisy = {"agent.noise.sigma": {"start": 3, "end": 3}}
    run, space = train(workspace, noise_spec(action=name), SHORT | noisy), ACTIONS[name]
    actions = stored(run).action
    if isinstance(space, Discrete):
        assert set(actions.tolist()) == set(range(space.start, space.start + space.n))
    else:
        np.testing.assert_array_equal([actions.min(0), actions.max(0)], [space.low, space.high])
    assert Policy.load(run.policy_path()).act(np.zeros(3)) in space


@pytest.mark.parametrize(
    ("observation", "action", "message"),
    [
        ("text", "discrete", "Text observations"),
        ("nested_sequence", "discrete", r"Sequence observations \(at 'observation.history'\)"),
        ("number_keys", "discrete", "must be strings"),
        ("empty", "discrete", "is empty"),
        ("vector", "dict", "Dict actions"),
        ("vector", "unbounded", "finite bounds"),
        ("vector", "integers", "must be floats"),
    ],
)
def test_unsupported_spaces_are_refused_by_name_before_a_run_exists(workspace, observation, action, message):
    with pytest.raises(InputError, match=message):
        train(workspace, noise_spec(observation, action), SHORT)
    assert workspace.names() == []


@pytest.mark.parametrize(
    ("action", "kind", "advice"), [("uneven", "dqn", "ddpg, td3, sac"), ("discrete", "ddpg", "dqn")]
)
def test_an_agent_that_does_not_fit_the_actions_is_refused(workspace, action, kind, advice):
    with pytest.raises(InputError, match=f"Use {advice}"):
        train(workspace, noise_spec(action=action), {**SHORT, "agent.kind": kind})


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_a_space_survives_strict_json(name):
    spaces = Spaces(OBSERVATIONS[name], ACTIONS["uneven" if name == "dict" else "negative"])
    again = Spaces.from_json(json.loads(json.dumps(spaces.to_json(), allow_nan=False)))
    assert again == spaces
    assert (list(again.fields.items()), again.action_field) == (list(spaces.fields.items()), spaces.action_field)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (Box(0, 1, (2,)), [0.5], r"shape \(1,\), but its space declares \(2,\)"),
        (Box(0, 1, (1,)), [np.nan], "NaN"),
        (Box(0, 1, (1,)), ["high"], "not numbers"),
        (Box(0, 1, (1,)), [1e300], "float32 cannot store"),
        (Box(0, 255, (1,), np.uint8), [0.5], "uint8 cannot store"),
        (Discrete(3, start=1), 0, "outside Discrete"),
        (Discrete(3, start=1), 4, "outside Discrete"),
        (MultiBinary(2), [0, 2], "outside MultiBinary"),
        (Dict(speed=Discrete(2)), {"sped": 0}, "observation.speed does not fit"),
    ],
)
def test_an_observation_that_breaks_its_space_is_named(space, observation, message):
    with pytest.raises(SimulatorError, match=message):
        Spaces(space, Discrete(2)).split(observation)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"type": "bx"}, "Did you mean 'box'"),
        ({"type": "box"}, "needs 'shape'"),
        ({"type": "box", "shape": [1], "hihg": 1}, "Did you mean 'high'"),
        ({"type": "box", "low": [1], "high": [0]}, "not a valid box"),
        ({"type": "box", "shape": [1], "dtype": "uint8"}, "needs 'low' and 'high'"),
        ({"type": "box", "shape": [1], "dtype": "uint8", "low": 0, "high": 300}, "not a valid box"),
        ({"type": "discrete", "n": 0}, "not a valid discrete"),
        ({"type": "dict", "spaces": {"gear": {"type": "discrete"}}}, "here.gear: a discrete space needs 'n'"),
    ],
)
def test_a_bad_declaration_is_explained(declared, message):
    with pytest.raises(InputError, match=message):
        space_from_json(declared, "here")
