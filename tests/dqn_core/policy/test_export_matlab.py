"""The MATLAB function, as Octave runs it."""

import numpy as np
import pytest

from dqn_core.errors import InputError
from dqn_core.policy.export import export_policy
from tests.support.exported_loops import octave, response
from tests.support.exports import DISCRETE_ACTIONS, leaves, scrambled
from tests.support.own_code import noise_spec
from tests.support.own_networks import untrained
from tests.support.tanks import KINDS, PLANT, SPEC, tank_policy

DEEP, GRU = {"hidden": [12, 10], "layer_norm": True, "dueling": True}, {"network.recurrent": {"size": 6}}
MASKED = {"action": DISCRETE_ACTIONS["multi_discrete"], "masked": True}
POLICIES = {
    "dqn": lambda: scrambled(noise_spec("tuple", "from_five", stack=3), GRU),
    "c51": lambda: scrambled(noise_spec("matrix", stack=2), {"agent": {"loss": "c51", "atoms": 7}, "network": DEEP}),
    "iqn": lambda: scrambled(
        noise_spec("unbounded", stack=3), {"agent.loss": "iqn", "network": {**DEEP, "activation": "elu"}}
    ),
    "masks": lambda: scrambled(noise_spec("tuple", stack=2), {"network.normalize": "running"}, **MASKED),
    "ppo": lambda: scrambled(noise_spec("multi_discrete"), {"agent.kind": "ppo"} | GRU, **MASKED),
    "sac": lambda: scrambled(noise_spec("flags", "matrix"), {"agent.kind": "sac", "network.activation": "silu"} | GRU),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("matlab")


@pytest.fixture(scope="module")
def call(folder):
    with octave(folder) as call:
        yield call


@pytest.mark.system
@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_controllers_response_in_spite_of_bad_readings(folder, call, kind):
    policy, name, actions = tank_policy(kind), f"tanks_{kind}", [np.array([0.7, 0.25])]
    export_policy(policy, folder / f"{name}.m", "m")

    def control(measured):
        held, ok = call(name, np.where(np.arange(6) == len(actions) % 6, np.nan, measured))
        assert (held.tolist(), ok) == (actions[-1].tolist(), False)
        action, ok = call(name, measured)
        assert ok
        actions.append(action)
        return action

    expected = response(policy.make_env(), (controller := policy.controller()).step, ["level", "heat"])
    np.testing.assert_allclose(response(policy.make_env(), control, ["level", "heat"]), expected, atol=2e-5)
    controller.reset(inputs=[-1, 1])
    np.testing.assert_allclose(call(name, np.ones(6), True, [-1, 1])[0], controller.step(np.ones(6)), atol=1e-5)


@pytest.mark.system
@pytest.mark.parametrize("kind", POLICIES)
def test_it_acts_like_the_policy_for_other_simulators(folder, call, kind):
    policy, name, rng, actions = POLICIES[kind](), f"other_{kind}", np.random.default_rng(0), []
    export_policy(policy, folder / f"{name}.m", "m")
    policy.spaces.observation.seed(0)
    for step in range(60):
        observation = policy.spaces.observation.sample()
        masks = [(rng.random(8) < 0.6) | np.array([1, 0, 1, 0, 0, 1, 1, 0], bool)] * policy.spaces.masked
        measured = np.concatenate([np.ravel(leaf) for leaf in leaves(observation)])
        if is_first := step % 20 == 0:
            policy.reset()
        actions.append(np.ravel(policy.act(observation, *masks)))
        np.testing.assert_allclose(call(name, measured, is_first, *masks)[0], actions[-1], rtol=1e-5, atol=1e-4)
        refusals = [(measured * np.nan, False), *((measured, False, ~each & each) for each in masks)]
        for action, ok in (call(name, *each) for each in refusals + [(measured + 0.5,)] * (kind in ("dqn", "ppo"))):
            assert (np.isnan(action).all(), ok) == (True, False)
    assert len(np.unique(actions, axis=0)) > 1


@pytest.mark.system
def test_any_text_stays_in_its_comment(folder, call):
    name = "{\nerror('ran') % ... \r%{ é"
    errors = {name + "e": {"reference": name, "output": "level"}}
    plant = PLANT | {"references": {name: 1}, "errors": errors, "observe": [name, name + "e_integral"]}
    policy = untrained(SPEC | {"env": {"plant": plant | {"reward": {"weights": {"level": 1}}}}})
    export_policy(policy, folder / "odd.m", "m", caution=name, verdict=["{", name])
    np.testing.assert_allclose(call("odd", [1, 2, 3])[0], policy.controller().step([1, 2, 3]), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my-policy", "cannot call"),
        ("1st", "cannot call"),
        ("a" * 64, "cannot call"),
        ("tanh", "needs"),
        ("try", "needs"),
    ],
)
def test_a_name_that_matlab_cannot_call_is_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        export_policy(untrained(SPEC), tmp_path / f"{name}.m", "m")
    assert not list(tmp_path.iterdir())
