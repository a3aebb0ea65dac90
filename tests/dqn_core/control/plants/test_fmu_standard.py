"""What an FMU declares and receives, checked against FMPy's own simulation of it."""

import numpy as np
import pytest
from fmpy import simulate_fmu
from fmpy.fmi3 import FMU3Slave

from dqn_core.control.plants.checks import check_new_plant
from dqn_core.control.trials.scenario import Player
from dqn_core.envs.factory import EnvFactory
from dqn_core.errors import InputError
from dqn_core.spec.task_arguments import Simulate
from tests.support.fmus import compile_rig, rig_fmu
from tests.support.plant_models import HERE, LAG, episode, make, plant_spec, response

FLEXIBLE = 'canHandleVariableCommunicationStepSize="true"'
ACTIONS = np.random.default_rng(0).uniform(-1, 1, 21)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return {step: compile_rig(tmp_path_factory.mktemp("rig"), step) for step in (0, 0.05)}


@pytest.fixture
def rig(libraries, tmp_path):
    def plant(version=3, experiment="", interface=FLEXIBLE, fixed_step=0):
        path = rig_fmu(tmp_path / "rig.fmu", libraries[fixed_step], version, experiment, interface)
        return {**LAG, "ode": None, "fmu": path, "parameters": {"tau": 0.5}}

    return plant


def assert_as_in_fmpy(plant, changes, start=0.0, name="u", inputs=ACTIONS, start_values=None, **options):
    outputs, actions = ["y", "clock", "tolerance", "stop"], iter(ACTIONS)
    ours = response({"outputs": outputs} | changes, lambda _: next(actions), plant=plant)
    # Each value is given at both ends of its sample, which FMPy takes for a step.
    held = np.zeros(42, [("time", float), (name, float, np.shape(inputs)[1:])])
    held["time"], held[name] = start + np.repeat(np.arange(22), 2)[1:-1] / 10, np.repeat(inputs, 2, axis=0)
    start_values = {"tau": 0.5} | (start_values or {})
    theirs = simulate_fmu(
        plant["fmu"], False, stop_time=start + 2, input=held, output=outputs, start_values=start_values, **options
    )
    for output in outputs:
        assert ours[output] == pytest.approx(np.interp(start + ours["time"], theirs["time"], theirs[output]), abs=1e-9)


@pytest.mark.parametrize("version", [2, 3])
def test_the_declared_start_step_and_tolerance_are_honoured(rig, version):
    assert_as_in_fmpy(rig(version, 'startTime="4" stopTime="5" stepSize="0.025" tolerance="1e-3"'), {}, start=4)
    assert_as_in_fmpy(rig(version), {}, output_interval=0.1)


@pytest.mark.parametrize("version", [2, 3])
def test_the_spec_holds_over_what_is_declared(rig, version):
    plant, changes = rig(version, 'stepSize="0.025" tolerance="1e-3"'), {"substeps": 2, "tolerance": 1e-8}
    assert_as_in_fmpy(plant, changes, output_interval=0.05, relative_tolerance=1e-8)


@pytest.mark.parametrize(
    ("version", "experiment", "interface"),
    [
        (3, "", f'{FLEXIBLE} fixedInternalStepSize="0.05"'),
        (2, 'stepSize="0.05"', 'canHandleVariableCommunicationStepSize="false"'),
        (2, 'stepSize="0.05"', FLEXIBLE),
    ],
)
def test_a_sample_must_be_a_multiple_of_a_fixed_step(rig, version, experiment, interface):
    plant = rig(version, experiment, interface, fixed_step=0.05)
    assert_as_in_fmpy(plant, {})
    for sample_time in (0.01, 0.025, 0.04):
        with pytest.raises(InputError, match=rf"takes fixed steps of 0.05 s, so actions {sample_time} s apart"):
            make({"sample_time": sample_time}, plant=plant)


def test_other_steps_that_a_fixed_one_does_not_divide(rig):
    plant = rig(interface='fixedInternalStepSize="0.05"', fixed_step=0.05)
    with pytest.raises(InputError, match=r"actions 0\.12 s apart"):
        make({"sample_time": 0.12}, plant=plant)
    with pytest.raises(InputError, match=r"substeps: .* into 3"):
        make({"substeps": 3}, plant=plant)
    with pytest.raises(InputError, match=r"was to step to t = 0\.06 s, but is at 0\.05 s"):
        response({"sample_time": 0.02}, plant=rig(fixed_step=0.05))


def test_a_sample_may_be_shorter_than_a_step_that_is_only_preferred(rig):
    assert_as_in_fmpy(rig(2, 'stepSize="0.5"'), {}, output_interval=0.1)


def test_the_elements_of_arrays_have_names(rig):
    plant = rig() | {"inputs": {"pair[1]": {"min": -1, "max": 1}}, "parameters": {"tau": 0.5, "gains[1,2]": 7}}
    pairs, gains = np.column_stack([ACTIONS, [0.5] * 21]), {"gains": [1, 7, 3, 4]}
    assert_as_in_fmpy(plant, {}, name="pair", inputs=pairs, start_values=gains, output_interval=0.1)
    found = response({"outputs": ["y", "gains[2,1]"], "disturbances": {"pair[2]": 1.5}}, plant=plant)
    assert (found["y"][1], found["gains[2,1]"][0]) == pytest.approx((0.1 * (7 + 3) / 0.5, 3))
    for name in ("pair", "pair[0]", "pair[3]"):
        with pytest.raises(InputError, match=r"from 'pair\[1\]' to 'pair\[2\]'"):
            make(plant=plant | {"inputs": {name: {"min": -1, "max": 1}}})


@pytest.mark.parametrize(
    ("version", "name", "asked", "arrived"),
    [(2, "on", 0.4, 0), (3, "on", 0.6, 1), (2, "on", 3, 1), (2, "level", 1.6, 2), (3, "level", 200, 127)],
)
def test_signals_and_rewards_say_what_arrived(rig, version, name, asked, arrived):
    plant = rig(version) | {"inputs": {name: {"min": 0, "max": 300}}, "reward": {"weights": {name: 1}}}
    found = response(control=asked, plant=plant)
    assert (found[name][1], found["y"][1], found["reward"][0]) == pytest.approx((arrived, arrived / 5, -(arrived**2)))
    assert response({"disturbances": {name: asked}}, plant=rig(version))[name][1] == arrived
    spec = plant_spec(plant=plant).env
    with (factory := EnvFactory(spec))() as env:
        recorded = Player(env, "rig", spec, factory.spaces(), Simulate()).play(lambda: lambda _: [asked], 0, 1)
    assert recorded.signals[name][0] == arrived


def test_a_whole_input_has_a_slope_and_a_boolean_one_has_none(rig):
    with make(plant=rig() | {"inputs": {"level": {"min": -3, "max": 3}}}) as env:
        assert np.ravel(env.unwrapped.linearize()) == pytest.approx([0.8, 0.2, 1, 0], rel=1e-5)
    with (
        make(plant=rig() | {"inputs": {"on": {"min": 0, "max": 1}}}) as env,
        pytest.raises(InputError, match="only switches with 'on'"),
    ):
        env.unwrapped.linearize()


def test_a_whole_parameter_is_rounded_only_if_it_is_drawn(rig):
    plant = rig() | {"parameters": {"mode": {"min": 1, "max": 9}}, "observe": ["y"]}
    with make(plant=plant) as env:
        drawn = [env.reset(seed=seed)[1]["parameters"]["mode"] for seed in range(5)]
    assert len(set(drawn)) > 1
    assert drawn == np.round(drawn).tolist()
    with pytest.raises(InputError, match=r"parameters.mode: rig.fmu's Int8 cannot be 2\.5"):
        response(kwargs={"mode": 2.5}, plant=plant)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("key", ["states", "parameters"])
def test_a_start_value_that_the_fmu_does_not_keep_is_refused(rig, version, key):
    check_new_plant(plant_spec({f"{key}.guess": 2}, plant=rig(version)).env)
    with pytest.raises(InputError, match=rf"{key}.guess: rig.fmu was given the start value 5, but starts at 2\."):
        check_new_plant(plant_spec({f"{key}.guess": 5}, plant=rig(version)).env)


@pytest.mark.parametrize(
    ("name", "message"),
    [("area", "The FMU calculates it"), ("Tau", "Did you mean 'tau'"), ("y", "'y' is a signal"), ("gain", None)],
)
def test_a_parameter_must_reach_the_fmu_or_a_function(rig, name, message):
    changes = {"parameters.gain": 1, f"parameters.{name}": 3, "reward.function": f"{HERE}:distance"}
    env = plant_spec(changes, plant=rig()).env
    if message:
        with pytest.raises(InputError, match=message):
            check_new_plant(env)
    else:
        check_new_plant(env)
    with EnvFactory(env)() as stored:  # the run of an earlier release still plays
        assert len(episode(stored)["y"]) == 21


@pytest.mark.parametrize(
    "declared",
    [{"experiment": 'stepSize="0.05"'}, {"interface": f'{FLEXIBLE} fixedInternalStepSize="0.05"', "fixed_step": 0.05}],
)
def test_a_limit_is_checked_at_each_of_the_fmus_steps(rig, declared):
    changes = {"outputs": ["y", "bump"], "fail": {"limits": {"bump": {"max": 0.5}}, "reward": -1}}
    assert response(changes, plant=rig(**declared))["bump"] == pytest.approx([0, 0], abs=1e-9)


@pytest.mark.parametrize(
    "changes",
    [
        {"sample_time": 0.075},
        {"sample_time": 0.01, "outputs": ["y", "u_seen"]},
        {"sample_time": 0.001, "duration": 0.04},
    ],
)
def test_a_fixed_step_of_fmi_2_is_found_in_any_sample_and_behind_a_feedthrough(rig, changes):
    make(changes, plant=rig(2, 'stepSize="0.05"')).close()
    with pytest.raises(InputError, match=r"takes fixed steps of 0\.05 s"):
        make(changes, plant=rig(2, 'stepSize="0.05"', fixed_step=0.05))


def test_a_tiny_preferred_step_is_lengthened(rig):
    plant = rig(2, 'stepSize="1e-7"') | {"duration": 0.2}
    assert response(plant=plant)["y"].tolist() == response({"substeps": 1000}, plant=plant)["y"].tolist()


@pytest.mark.parametrize(("sample_time", "start"), [(1 / 60, 0), (1 / 3, 0), (0.1, -2), (1 / 30, 1e6)])
def test_each_step_begins_where_the_last_ended_and_none_passes_the_stop_time(rig, monkeypatch, sample_time, start):
    calls, step = [], FMU3Slave.doStep
    monkeypatch.setattr(FMU3Slave, "doStep", lambda fmu, *times: calls.append(times) or step(fmu, *times))
    plant = rig(experiment=f'startTime="{start}"')
    stop = response({"sample_time": sample_time, "outputs": ["stop"]}, plant=plant)["stop"][0]
    ends = np.sum(calls, axis=1)
    assert ends[-1] <= stop
    assert ends[:-1] == pytest.approx([time for time, _ in calls[1:]], rel=1e-14, abs=1e-14)


def test_a_plant_that_stops_answering_is_not_taken_for_one_with_a_fixed_step(tmp_path):
    library = compile_rig(tmp_path, ceiling=0.25)
    plant = {**LAG, "ode": None, "fmu": rig_fmu(tmp_path / "rig.fmu", library, 2, 'stepSize="0.2"', FLEXIBLE)}
    plant |= {"parameters": {"tau": 2}, "inputs": {"u": {"min": 0, "max": 2}}}
    assert response(plant=plant)["y"][-1] == 0.25


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("sample_time", [0.05, 0.15, 0.35])
def test_a_fixed_step_below_the_preferred_one_is_accepted(rig, version, sample_time):
    plant = rig(version, 'stepSize="0.25"', fixed_step=0.05)
    assert response({"sample_time": sample_time, "outputs": ["clock"]}, plant=plant)["clock"][1] == pytest.approx(
        sample_time
    )
