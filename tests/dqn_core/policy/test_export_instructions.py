import re

import numpy as np
import pytest

from dqn_core.envs.factory import EnvFactory
from dqn_core.errors import InputError
from dqn_core.policy.export import check_exportable, export_policy
from dqn_core.policy.export.instructions import controller_notes, instructions
from dqn_core.spec.reading.load import load_spec
from tests.support.exported_loops import CompiledController, response
from tests.support.exports import scrambled
from tests.support.fmus import compile_rig, rig_fmu
from tests.support.own_networks import untrained
from tests.support.tanks import PLANT, SPEC, tank_policy

BARE = {f"env.plant.{key}": 0 for key in ("inputs.pump.delay", "outputs.level.delay", "inputs.pump.initial")}


def as_python(formula):
    """Without its remark, and with `limited(x)` as a variable."""
    return re.sub(r"\b(limited|actuator)\((\w+)\)", r"\1_\2", formula.strip().partition("  (")[0])


def instructed_loop(text, policy):
    """Yield actions for the readings that are sent, by the instructions alone, for hardware without delays."""
    values, names = {"clip": np.clip, "act": policy.act}, policy.spec.env.plant.measured
    exec("\n".join(map(as_python, re.search(r"starts again, set:\n((?:  .*\n)+)", text)[1].splitlines())), values)
    late = re.findall(r"(\S+) (?:reaches the plant|is read) (\d+) samples? late .*, and (.*) until", text)
    lines = {as_python(name): (int(n), [] if "repeats" in first else [float(first[3:])]) for name, n, first in late}

    def delayed(name, value):
        samples, line = lines.get(name, (0, []))
        line.append(value)
        return line[max(0, len(line) - 1 - samples)]

    policy.reset()
    measured = yield
    while True:
        for title, *steps in (step.splitlines() for step in re.findall(r"(?m)^  \d\. (.*(?:\n     .*)+)", text)):
            if title.startswith("Read"):
                read = [re.match(r" *(\w+)", line)[1] for line in steps]
                values |= {name: delayed(name, measured[names.index(name)]) for name in read}
            elif title.startswith("Call"):
                steps.insert(1, "action = act(observation)")
            if not title.startswith("Read"):
                exec("\n".join(map(as_python, steps)), values)
        measured = yield [delayed(name, values[name]) for name in ("actuator_pump", "actuator_burner")]


def test_a_graphs_instructions_alone_give_the_response_of_a_plant_with_every_instrument():
    policy, text = tank_policy("td3"), "\n".join(instructions(load_spec(SPEC)))
    expected = response(policy.make_env(), policy.controller().step, ["level"])

    def error_of(text):
        next(loop := instructed_loop(text, policy))
        bare = EnvFactory(load_spec(SPEC, BARE | {"env.plant.inputs.pump.rate": None}).env)()
        return np.abs(response(bare, loop.send, ["level"]) - expected).max()

    assert "once every 0.05 seconds" in text
    assert error_of(text) < 1e-5
    # Each number matters to the response, so none can be wrong unseen.
    for right, wrong in {"<= 0.8": "<= 9", "-0.1, 0.1": "-9, 9", "1.234567": "9", "= 0.7": "= 0"}.items():
        assert error_of(text.replace(right, wrong)) > 1e-3, right


def test_an_fmus_boolean_and_integer_inputs_are_rounded_on_their_way_to_the_actuator(tmp_path):
    plant = {key: PLANT[key] for key in ("sample_time", "duration")} | {"reward": {"weights": {"y": 1}}}
    plant |= {"inputs": {name: {"min": 0, "max": 1} for name in ("u", "on", "level")}, "outputs": ["y"]}
    fmu = rig_fmu(tmp_path / "rig.fmu", compile_rig(tmp_path), 3)
    spec = load_spec(SPEC | {"env": {"plant": plant | {"fmu": fmu}}})
    expected = ["actuator(u) = u", "actuator(on) = (on > 0.5)", "actuator(level) = round(level)"]
    assert [line.strip() for line in instructions(spec)[-3:]] == expected
    assert [line.strip() for line in controller_notes(spec)[-2:]] == expected[1:]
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


def test_a_trial_of_a_pid_with_another_bias_is_refused():
    trial = {"task": "simulate", "set": {"env.plant.inputs.pump.initial": 1}}
    policy = tank_policy("pid_alone", {"env.plant.observe": ["gap"], "pipeline.trial": trial})
    with pytest.raises(InputError, match=r"stage 'trial' has inputs\.pump\.initial = 1,"):
        check_exportable(policy.spec, policy.spaces, "c")


def test_behind_wrappers_c_takes_the_observation_and_its_header_says_how_to_compute_that(tmp_path):
    wrappers = [{"name": "gymnasium.wrappers:DiscretizeAction", "kwargs": {"bins": 3}}]
    policy = scrambled(SPEC, {"agent.kind": "dqn", "env.wrappers": wrappers})
    description = export_policy(policy, tmp_path / "policy.c", "c")
    assert any("gap_integral = clip(" in line for line in description["instructions"])
    observations, program = np.random.default_rng(0).normal(size=(30, 8)), CompiledController(tmp_path / "policy.c")
    actions = list(map(policy.act, observations))
    assert [program(each)[0] for each in observations] == actions
    assert len(set(actions)) > 1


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
