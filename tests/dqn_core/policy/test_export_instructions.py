import numpy as np
import pytest

from dqn_core.envs.factory import EnvFactory
from dqn_core.errors import InputError
from dqn_core.policy.export import check_exportable, export_policy
from dqn_core.policy.export.instructions import instructions
from dqn_core.spec.reading.load import load_spec
from tests.support.exports import CompiledPolicy, scrambled
from tests.support.fmus import compile_rig, rig_fmu
from tests.support.header_loop import HeaderLoop, response
from tests.support.own_networks import untrained


def tanks(t, x, u, p):
    return [u[0] - x[0] + 0.3 * x[1] - u[2], 2 * u[1] - 2 * x[1]]


PLANT = {
    "ode": f"{__name__}:tanks",
    "solver": "rk4",
    "sample_time": 0.05,
    "duration": 8,
    "parameters": {"band": 9, "slew": 1.234567},
    "states": {"level": 0.2, "heat": 0},
    "inputs": {
        "pump": {"min": -2, "max": 3, "rate": "slew", "delay": 0.15, "initial": 0.7},
        "burner": {"min": 0.25, "max": 2},
    },
    "outputs": {"level": {"delay": 0.1}, "heat": {"noise": 0.05}},
    "references": {"goal": {"sine": {"amplitude": 1.5, "frequency": 0.3}}, "warmth": 1},
    "disturbances": {"leak": {"step": {"time": 3, "size": 0.5}}},
    "errors": {
        "gap": {"reference": "goal", "output": "level", "integral_band": "band", "integral_limit": 0.1},
        "chill": {"reference": "warmth", "output": "heat"},
    },
    "observe": ["gap_integral", "pump", "gap", "chill_integral", "burner", "time", "leak", "level"],
    "reward": {"weights": {"gap": 1}},
    "units": {"level": "m³*/h", "pump": "V"},
}
SPEC = {"env": {"plant": PLANT, "kwargs": {"band": 0.8}, "stack": 3}, "agent": {"kind": "td3"}}
BARE = {f"env.plant.{key}": 0 for key in ("inputs.pump.delay", "outputs.level.delay", "inputs.pump.initial")}


def test_the_header_alone_gives_the_response_of_a_plant_with_every_instrument(tmp_path):
    policy, source = scrambled(SPEC, {"network.activation": "tanh"}), tmp_path / "policy.c"
    description = export_policy(policy, source, "c")
    expected = response(policy.make_env(), lambda observation, _: policy.act(observation), "level")

    def error_of_the_c_code():
        loop = HeaderLoop(source, adds_delays=True)
        bare = EnvFactory(load_spec(SPEC, BARE | {"env.plant.inputs.pump.rate": None}).env)()
        assert loop.sample_time == 0.05
        return np.abs(response(bare, lambda _, readings: loop(readings), "level") - expected).max()

    assert error_of_the_c_code() < 1e-5
    header = source.with_suffix(".h").read_text("utf-8")
    assert r"level [m³*\/h]: as measured" in header
    assert (description["units"]["gap"], description["action_names"]) == ("m³*/h", ["pump", "burner"])
    assert description["input_names"] == {"observation": PLANT["observe"]}
    # Each number matters to the response, so none can be wrong unseen.
    for right, wrong in {
        "<= 0.8": "<= 9",
        "-0.1, 0.1": "-9, 9",
        "1.234567": "9",
        "= 0.7": "= 0",
        "= 0.25": "= 0",
    }.items():
        source.with_suffix(".h").write_text(header.replace(right, wrong), "utf-8")
        assert error_of_the_c_code() > 1e-3, right


def test_an_fmus_boolean_and_integer_inputs_are_rounded_on_their_way_to_the_actuator(tmp_path):
    plant = {key: PLANT[key] for key in ("sample_time", "duration")} | {"reward": {"weights": {"y": 1}}}
    plant |= {"inputs": {name: {"min": 0, "max": 1} for name in ("u", "on", "level")}, "outputs": ["y"]}
    fmu = rig_fmu(tmp_path / "rig.fmu", compile_rig(tmp_path), 3)
    spec = load_spec(SPEC | {"env": {"plant": plant | {"fmu": fmu}}})
    expected = ["actuator(u) = u", "actuator(on) = (on > 0.5)", "actuator(level) = round(level)"]
    assert [line.strip() for line in instructions(spec)[-3:]] == expected
    (tmp_path / "rig.fmu").unlink()
    assert "rounded if it is a Boolean or an integer in the FMU" in instructions(spec)[-1]


def test_a_value_that_training_drew_is_named_as_such():
    lines = instructions(load_spec(SPEC, {"env.plant.parameters.slew": {"min": 1, "max": 2}}))
    assert any(line.endswith("+ 1.5 * 0.05)  (rate: the middle of what training drew)") for line in lines)


@pytest.mark.parametrize("task", ["train_epoch", "simulate"])
def test_a_stage_with_another_controller_is_refused_before_training_and_named_after_it(task):
    stage = {"task": task, "set": {"env.kwargs.band": 5}}
    policy = untrained(
        SPEC, {"pipeline.train": None, "pipeline.other": stage} if task == "train_epoch" else {"pipeline.other": stage}
    )
    with pytest.raises(InputError, match=r"stage 'other' has errors\.gap\.integral_band = 5, unlike env\.plant"):
        check_exportable(policy.spec, policy.spaces, "c")
    assert "Stage 'other' used other values than these: errors.gap.integral_band = 5." in instructions(policy.spec)


def test_stages_may_vary_the_hardware_and_try_other_controllers_beside_the_exported_one():
    trial = {"task": "simulate", "set": {"env.kwargs.slew": 3}, "for_each": {"env.kwargs.band": [5, 0.8]}}
    policy = untrained(SPEC, {"pipeline.trial": trial})
    check_exportable(policy.spec, policy.spaces, "c")
    assert instructions(policy.spec) == instructions(load_spec(SPEC))


def test_wrappers_are_listed_with_their_arguments_and_the_spaces_inside_them(tmp_path):
    wrappers = [{"name": "gymnasium.wrappers:RescaleAction", "kwargs": {"min_action": 0, "max_action": 1}}]
    spec = {"env": {"id": "Pendulum-v1", "wrappers": wrappers}, "agent": {"kind": "sac"}}
    export_policy(untrained(spec), tmp_path / "policy.c", "c")
    header = " ".join((tmp_path / "policy.h").read_text().replace("\n *", "").split())
    assert "gymnasium.wrappers:RescaleAction(min_action=0, max_action=1) Without them" in header
    assert "takes Box(-2.0, 2.0, (1,), float32)" in header
    assert "The action is as the wrappers take it, and within its bounds. action[0] action[0]: 0 to 1" in header


def test_an_atari_export_states_its_frame_skip():
    spec = load_spec({"env": {"id": "ALE/Pong-v5", "pixels": {}, "atari": {"frame_skip": 3}}})
    assert instructions(spec) == ["Repeat each action for 3 frames, and observe the maximum of the last two."]


def test_a_name_stays_inside_its_comment(tmp_path):
    name = "a */ b\n#error /* ??/"
    plant = PLANT | {"references": PLANT["references"] | {name: 1}, "observe": [name]}
    export_policy(untrained(SPEC | {"env": {"plant": plant}}), tmp_path / "policy.c", "c")
    (tmp_path / "both.c").write_text('#include "policy.h"\n#include "policy.c"\n')
    assert np.isfinite(CompiledPolicy(tmp_path / "both.c", 2).act([1])).all()
    assert r"observation[0]  a *\/ b\n#error /\* ?\?/: the reference" in (tmp_path / "policy.h").read_text("utf-8")
