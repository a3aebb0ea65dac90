"""Changing a plant for a stage or a command, and slips in its functions."""

import pytest

from dqn_core.errors import InputError
from dqn_core.runs.migrations import migrate_spec
from dqn_core.spec.reading.load import load_spec
from dqn_core.spec.stage_specs import stage_spec
from tests.support.plant_models import HERE, TRACKING, make, plant_spec, response


def for_a_stage(spec, settings):
    spec = load_spec(spec.to_json(), {"pipeline.evaluate.set": settings})
    return stage_spec(spec, "train", "evaluate", {})


@pytest.mark.parametrize("change", [for_a_stage, lambda spec, settings: load_spec(spec.to_json(), settings)])
def test_a_waveform_replaces_a_bare_value(change):
    changed = change(plant_spec({"references.r": "gain"}), {"env.plant.references.r": {"step": {"size": 1}}})
    waveform = changed.env.plant.reference_signals["r"]
    assert (waveform.constant, waveform.step.size) == (0, 1)


def test_a_stage_cannot_reorder_what_the_policy_observes():
    with pytest.raises(InputError, match=r"but the policy observes \['e', 'e_integral', 'y', 'u'\]"):
        for_a_stage(plant_spec(TRACKING), {"env.plant.observe": ["y", "u", "e", "e_integral"]})


def test_an_ode_may_write_into_its_arguments():
    assert response({"ode": f"{HERE}:lag_in_place"})["y"] == pytest.approx(response()["y"])


def test_slips_are_named():
    with pytest.raises(InputError, match=r"must take four arguments: \(t, x, u, p\)"):
        make({"ode": f"{HERE}:distance"})
    with pytest.raises(InputError, match="no signal can be named 'reward'"):
        make({"references.reward": 1})
    with pytest.raises(AttributeError, match=r"env.plant has no 'gain'. Did you mean 'gains'"):
        make(plant=plant_spec().env.plant.model_dump() | {"parameters": {"gains": 2, "tau": 1}}).reset()


def test_the_record_of_an_earlier_release_is_still_the_same_spec():
    spec = plant_spec()
    record = spec.to_json()
    record["env"]["plant"] |= {"substeps": 1, "tolerance": 1e-6}
    assert load_spec(migrate_spec(record)).env.plant.substeps == 1
    del record["env"]["plant"]["units"], record["env"]["plant"]["compile"]
    assert load_spec(migrate_spec(record)) == spec
    assert not spec.env.plant.compile  # its open episodes are repeated to the bit, which takes the same solver
