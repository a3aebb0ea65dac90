"""`init.weights` from a network with other settings, such as C51 with other atoms."""

import pytest

from dqn_core.errors import InputError
from dqnflow.launch import plan_run
from tests.support.own_code import SHORT, noise_spec
from tests.support.plant_models import LAG
from tests.support.runs import train

NARROW = SHORT | {"agent.loss": "c51", "agent.atoms": 7, "agent.v_min": -1, "agent.v_max": 2}
UNTRAINED = {"init.weights": "source:last", "seed": 1, "stop.steps": 8}


@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        ({"agent.v_max": 5}, "another value of agent.v_max.*agent.v_max=2"),
        ({"agent.atoms": 13}, "trained with agent.atoms=7"),
        ({"agent.atoms": 5, "agent.v_max": 1}, "trained with agent.atoms=7, agent.v_max=2"),
        ({"agent.atoms": 9, "agent.v_min": -1.25, "agent.v_max": 2.75}, "trained with agent.atoms=7"),
        ({"agent.atoms": 9, "agent.v_max": 3}, "trained with agent.atoms=7, agent.v_max=2"),
    ],
    ids=["stretched", "finer", "narrower", "shifted", "wider"],
)
def test_other_atoms_are_refused(workspace, atoms, message):
    train(workspace, noise_spec(), NARROW | {"stop.steps": 8}, "source")
    with pytest.raises(InputError, match=message):
        train(workspace, noise_spec(), NARROW | atoms | UNTRAINED)


def test_weights_of_the_right_shapes_must_compute_the_same(workspace):
    def conv(**layer):
        return {"network.conv": [{"channels": 2, "kernel": 3, "stride": 30} | layer]}

    spec, pixels = noise_spec("grey"), {"env.pixels": {"size": [36, 36]}}
    train(workspace, spec, SHORT | conv() | pixels | {"stop.steps": 8}, "source")
    same = SHORT | conv() | pixels | UNTRAINED
    assert not plan_run(workspace, spec, same | {"network.init": "normal", "stop.steps": 10**4}).findings
    for change, key in ((conv(stride=20), "network.conv"), ({"env.pixels.crop": {"size": [9, 9]}}, "env.pixels.crop")):
        with pytest.raises(InputError, match=f"would act otherwise here, .* another value of {key}"):
            plan_run(workspace, spec, same | change)


def test_a_plants_signals_may_be_renamed_but_not_moved(workspace):
    def plant(*observe):
        states = {"states": {(name := next(each for each in observe if each != "u")): 0}}
        lag = LAG | states | {"observe": list(observe), "reward": {"weights": {name: 1}}}
        return {"env": {"plant": lag}, "agent": {"kind": "ddpg"}}

    train(workspace, plant("y", "u"), SHORT | {"stop.steps": 8}, "source")
    assert train(workspace, plant("level", "u"), SHORT | UNTRAINED).status()["state"] == "finished"
    with pytest.raises(InputError, match=r"trained with the signals \['y', 'u'\], and env.plant has \['u', 'y'\]"):
        plan_run(workspace, plant("u", "y"), SHORT | UNTRAINED)
