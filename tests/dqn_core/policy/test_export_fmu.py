import zipfile
from pathlib import Path

import fmpy
import numpy as np
import pytest
from fmpy.fmi1 import FMICallException
from fmpy.validation import validate_fmu

from dqn_core.policy.export import export_policy
from tests.support.exported_loops import FmuController, response
from tests.support.exports import DISCRETE_ACTIONS, STRICT, run, scrambled
from tests.support.own_code import noise_spec
from tests.support.own_networks import untrained
from tests.support.tanks import PLANT, SPEC, tank_policy

SIGNALS, READINGS = ["level", "heat"], [0.2, 0.1, 1, 1, 0, 0]


@pytest.fixture(scope="module")
def policy():
    return tank_policy("sac")


@pytest.fixture(scope="module")
def path(policy, tmp_path_factory):
    path = tmp_path_factory.mktemp("fmu") / "tanks-1.fmu"
    assert export_policy(policy, path, "fmu", verdict=["Trial 'trial' PASSED."])["binary"] == fmpy.platform
    return path


def test_it_is_valid_and_has_names_units_and_a_source_that_builds(path, tmp_path):
    assert validate_fmu(str(path)) == []
    description = fmpy.read_model_description(path)
    assert [(each.name, each.causality, each.unit) for each in description.modelVariables if each.unit] == [
        ("level", "input", "m³*/h"),
        ("goal", "input", "m³*/h"),
        ("time", "input", "s"),
        ("pump", "output", "V"),
        ("pump_initial", "parameter", "V"),
    ]
    assert "Trial 'trial' PASSED.\n" in description.description
    folder, headers = Path(fmpy.extract(path, tmp_path), "sources"), Path(fmpy.__file__).with_name("c-code")
    sources = [folder / name for name in description.buildConfigurations[0].sourceFileSets[0].sourceFiles]
    run("gcc", "-std=c99", *STRICT, "-isystem", headers, "-shared", "-fPIC", *sources, "-o", tmp_path / "own.so")
    (library,) = tmp_path.glob("binaries/*/*")
    assert {line.split()[-1][:4] for line in run("nm", "-D", "--defined-only", library).splitlines()} == {"fmi2"}
    # Importers run the default experiment first.
    assert fmpy.simulate_fmu(path, start_values={"warmth": 1})["time"][-1] == pytest.approx(8)


@pytest.mark.parametrize("steps", [[0.05], [0.05 / 3] * 3, [0.01, 0.035, 0.005]])
@pytest.mark.parametrize("reads_first", [False, True])
def test_any_steps_that_meet_the_samples_give_the_controllers_response(policy, path, tmp_path, steps, reads_first):
    fmu = FmuController(path, tmp_path)

    def control(measured):
        fmu.set(measured)
        actions = [fmu.get(), fmu.get()] if reads_first else []
        for step in steps:
            fmu.advance(step)
            actions.append(fmu.get())
            if step is not steps[-1]:
                fmu.set(np.full(6, 9))  # between samples, it must not look
        assert np.ptp(actions, axis=0).max() == 0
        return actions[0]

    expected = response(policy.make_env(), policy.controller().step, SIGNALS)
    np.testing.assert_allclose(response(policy.make_env(), control, SIGNALS), expected, atol=2e-5)


@pytest.mark.parametrize("steps", [[0.1], [0.03, 0.03], [0.0501], [0], [np.nan]])
def test_a_step_over_a_sample_is_refused(path, tmp_path, capfd, steps):
    (fmu := FmuController(path, tmp_path)).set(READINGS)
    list(map(fmu.advance, steps[:-1]))
    with pytest.raises(FMICallException):
        fmu.advance(steps[-1])
    assert ("step of 0.05 s, or one that divides it" if steps[0] > 0 else "above 0") in capfd.readouterr().out


def test_a_bad_reading_is_an_error_by_name_and_states_can_be_set_back(policy, path, tmp_path, capfd):
    fmu, controller = FmuController(path, tmp_path, pump_initial=-1), policy.controller()
    controller.reset(inputs=[-1, 0.25])
    assert fmu.get() == [-1, 0.25]
    np.testing.assert_allclose(fmu(READINGS), controller.step(READINGS), atol=1e-5)
    state, second = fmu.fmu.getFMUState(), fmu(READINGS)
    with pytest.raises(FMICallException):
        fmu([0, np.nan, 0, 0, 0, 0])
    assert "not finite: heat" in capfd.readouterr().out
    fmu.fmu.setFMUState(state)
    assert fmu(READINGS) == second
    fmu.fmu.reset()
    np.testing.assert_allclose(fmu(READINGS), policy.controller().step(READINGS), atol=1e-5)


def test_a_policy_for_another_simulator_takes_a_step_for_each_call_with_its_mask(tmp_path):
    policy = scrambled(noise_spec("tuple", stack=2), {}, DISCRETE_ACTIONS["discrete"], masked=True)
    export_policy(policy, path := tmp_path / "policy.fmu", "fmu")
    assert validate_fmu(str(path)) == []
    fmu, rng, actions = FmuController(path, tmp_path / "opened"), np.random.default_rng(0), []
    for _ in range(30):
        category, vector, mask = rng.integers(3), rng.uniform(-1, 1, 2), rng.permutation([1, 1, 0, 0])
        actions.append(policy.act((category, vector), mask))
        assert fmu([category, *vector, *mask]) == actions[-1:]
    assert len(set(actions)) > 2


def test_without_a_compiler_it_has_its_source_and_any_text_stays_text(tmp_path, monkeypatch, caplog):
    name = '<a b="%s">&\n\t\\ ??/ é'
    references = PLANT["references"] | {name: 1, "pump_initial": 2}
    policy = untrained(SPEC | {"env": {"plant": PLANT | {"references": references, "units": {name: name[:11]}}}})
    export_policy(policy, path := tmp_path / "policy.fmu", "fmu", caution=name)
    assert validate_fmu(str(path)) == []
    fmu, shown = FmuController(path, tmp_path / "opened"), name.replace("\n", r"\n").replace("\t", r"\t")
    assert {shown, "pump_initial"} <= fmu.inputs.keys()
    assert f"CAUTION: {shown}" in fmu.description.description
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    assert export_policy(policy, path, "fmu")["binary"] is None
    assert "has its source but no binary" in caplog.text
    with zipfile.ZipFile(path) as archive:
        assert {name.split("/")[0] for name in archive.namelist()} == {"modelDescription.xml", "sources"}
