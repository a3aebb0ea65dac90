"""A plant's whole controller as C, and the program that tests a build of it."""

import re
import subprocess

import numpy as np
import pytest

from dqn_core.envs.factory import EnvFactory
from dqn_core.errors import InputError
from dqn_core.policy.export import export_policy
from dqn_core.policy.export.release import TrialEpisode
from dqn_core.spec.reading.load import load_spec
from tests.support.exported_loops import CompiledController, response, run_test_program
from tests.support.exports import STRICT, CompiledPolicy, run
from tests.support.own_networks import untrained
from tests.support.plant_models import LAG
from tests.support.tanks import KINDS, PLANT, SPEC, tank_policy

SIGNALS = ["level", "heat"]


def tanks(overrides=None):
    return EnvFactory(load_spec(SPEC, overrides).env)()


def played(policy):
    """The response to the policy's own controller, and that episode."""
    controller, readings = policy.controller(), []
    found = response(tanks(), lambda measured: readings.append(measured) or controller.step(measured), SIGNALS)
    return found, TrialEpisode("an episode", np.array([0.7, 0.25]), np.array(readings))


@pytest.mark.parametrize("kind", KINDS)
def test_c_gives_the_controllers_response_from_readings_alone(tmp_path, kind):
    expected, _ = played(policy := tank_policy(kind))
    description = export_policy(policy, source := tmp_path / "policy.c", "c")
    assert (description["units"]["gap"], description["action_names"]) == ("m³*/h", ["pump", "burner"])
    assert description["measured_names"] == ["level", "heat", "goal", "warmth", "time", "leak"]
    # The actuator has no rate of its own here, so the C code's must be at work.
    found = response(tanks({"env.plant.inputs.pump.rate": None}), CompiledController(source, 2), SIGNALS)
    assert np.ptp(expected[:, 0]) > 0.1
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert ("head_weight" in source.read_text("utf-8")) == (kind != "pid_alone")


def test_a_bad_reading_repeats_the_last_action_and_leaves_the_state(tmp_path):
    export_policy(tank_policy("sac"), source := tmp_path / "policy.c", "c")
    controller, good = CompiledController(source, 2, ["-O2"]), np.array([0.2, 0.1, 1, 1, 0, 0])
    spoilt = [np.where(np.arange(6) == place, bad, good) for place in range(6) for bad in (np.nan, np.inf, -np.inf)]
    last = np.float32([0.7, 0.25])
    for _ in range(3):
        before = controller.state.tobytes()
        for readings in [*spoilt, [-3e38, 0, 3e38, 0, 0, 0]]:
            np.testing.assert_array_equal(controller(readings), last)
            assert (controller.refused, controller.state.tobytes()) == (1, before)
        last = controller(good)
        assert (controller.refused, controller.state.tobytes() != before) == (0, True)
    for inputs, refused, held in (([1, 2], 0, [1, 2]), ([1, np.nan], 1, [0.7, 0.25])):
        assert controller.functions.policy_reset_at(controller.state.ctypes, np.float32(inputs).ctypes) == refused
        np.testing.assert_array_equal(controller(spoilt[0]), np.float32(held))
    done = subprocess.run(["gcc", "-ffast-math", "-fsyntax-only", source], capture_output=True, text=True, check=False)
    assert "remove the tests for bad readings" in done.stderr


LONG_RUN = """
#include <stdio.h>
#include "policy.h"
int main(void)
{
    policy_state state;
    float measured[2] = {0.0f, 1000.0f}, action[2];
    const float inputs[2] = {0.0f, 1000.0f};
    long i;
    policy_reset_at(&state, inputs);
    for (i = 0; i < 2000000; i++) {
        if (i == 1000) measured[1] = 0.001f;
        policy_step(&state, measured, action);
    }
    printf("%.9g %.9g %d", (double)action[0], (double)action[1], (int)sizeof state);
    return 0;
}
"""


def test_integrals_and_rates_neither_stall_nor_drift_in_single_precision(tmp_path):
    """Each step is a thirtieth, or a sixth, of the last digit of the float that it is added to."""
    inputs = {"u": {"min": -2000, "max": 2000}, "v": {"min": 0, "max": 2000, "rate": 0.01}}
    plant = LAG | {"sample_time": 0.001, "inputs": inputs, "references": {"r": 1}, "compile": False}
    loops = {"u": {"signal": "y", "reference": "r", "ki": 1}, "v": {"signal": "y", "kp": 1}}
    policy = untrained(SPEC | {"env": {"plant": plant}, "controller": {"pid": loops, "authority": 0}})
    export_policy(policy, tmp_path / "policy.c", "c")
    (tmp_path / "main.c").write_text(LONG_RUN)
    run("gcc", "-std=c99", "-O3", *STRICT, tmp_path / "main.c", tmp_path / "policy.c", "-o", tmp_path / "main", "-lm")
    integral, position, size = map(float, run(tmp_path / "main").split())
    assert (integral, position) == pytest.approx((1001.999, 980), abs=5e-4)
    assert f"That state takes {size:.0f} bytes" in header_text(tmp_path / "policy.h")


def header_text(path):
    return " ".join(path.read_text("utf-8").replace("\n *", "").split())


def test_the_header_has_names_units_and_the_verdict_and_no_work_for_the_caller(tmp_path):
    policy, verdict = tank_policy("td3"), ["Trial 'a */ b' PASSED.", "  level.max  < 2 m"]
    export_policy(policy, tmp_path / "policy.c", "c", verdict=verdict)
    header = header_text(tmp_path / "policy.h")
    for text in (
        r"Trial 'a *\/ b' PASSED. level.max < 2 m",
        "once every 0.05 seconds",
        "#define POLICY_SAMPLE_TIME 0.05",
        r"measured[0] level [m³*\/h]: as measured",
        "measured[5] leak: no output of the plant",
        "action[0] pump [V]: -2 to 3",
        "actuator(pump) reaches the plant 3 samples late",
    ):
        assert text in header
    assert "clip(" not in header
    observation = np.random.default_rng(0).normal(size=(1, 3, 8))
    found = CompiledPolicy(tmp_path / "policy.c", 2).act(observation.ravel())
    np.testing.assert_allclose(found, policy.predict(observation)[0], atol=1e-5)


def test_a_drawn_rate_is_left_to_the_actuator(tmp_path):
    policy = tank_policy("td3", {"env.plant.parameters.slew": {"min": 1, "max": 2}})
    export_policy(policy, tmp_path / "policy.c", "c")
    assert "The rate of pump was drawn for each episode" in header_text(tmp_path / "policy.h")
    action = CompiledController(tmp_path / "policy.c", 2)(readings := [3, 0, -1, 1, 0, 0])
    np.testing.assert_allclose(action, policy.controller().step(readings), atol=1e-5)
    assert abs(action[0] - 0.7) > 0.2


def test_the_test_program_passes_and_fails_for_each_wrong_port(tmp_path):
    policy, source = tank_policy("sac"), tmp_path / "policy.c"
    test = export_policy(policy, source, "c", episode=played(policy)[1])["test_program"]
    done = run_test_program(source)
    assert (done.returncode, done.stdout) == (0, "PASSED: all 160 samples are right.\n")
    text = source.read_text("utf-8")
    for right, wrong in {
        "<= 0.8f": "<= 9.0f",  # the integral's band
        "0.06172835f": "0.062f",  # the rate
        "next.action[i] = action[i];": "",
        "if (!all_finite(measured, 6)) return 1;": "if (!all_finite(measured, 6)) return 0;",
    }.items():
        assert right in text
        (port := tmp_path / "port.c").write_text(text.replace(right, wrong), "utf-8")
        done = run_test_program(port, test)
        assert (done.returncode, done.stdout[:7]) == (1, "FAILED:"), right


def test_a_right_port_passes_where_the_open_loop_amplifies_rounding(tmp_path):
    """The action is nearly 2·u² − 1 of the last one, which is chaotic."""
    plant = LAG | {"inputs": {"u": {"min": -1, "max": 1, "initial": 0.3}}, "observe": ["u"], "compile": False}
    policy = untrained(SPEC | {"env": {"plant": plant}}, {"network": {"hidden": [2], "activation": "silu"}})
    for weight, values in zip(policy.network.actor.parameters(), ([2.1, -2.1], 0, 1.9, -1.3), strict=True):
        weight.copy_(weight.new_tensor(values).expand(weight.numel()).view(weight.shape))
    episode = TrialEpisode("an episode", np.array([0.3]), np.zeros((150, 1)))
    export_policy(policy, source := tmp_path / "policy.c", "c", episode=episode)
    ours, theirs = policy.controller(), CompiledController(source)
    assert max(abs(ours.step([0]) - theirs([0]))[0] for _ in range(150)) > 0.1
    assert run_test_program(source).stdout == "PASSED: all 150 samples are right.\n"
    assert 1 < int(re.search(r"STARTS (\d+)", (tmp_path / "policy_test.c").read_text())[1]) < 50


def test_a_test_program_replaces_only_its_like_and_never_outlives_its_source(tmp_path):
    policy, test = tank_policy("pid_alone"), tmp_path / "policy_test.c"
    episode = TrialEpisode("an episode", np.ones(2), np.ones((2, 6)))
    export_policy(policy, tmp_path / "policy.c", "c", episode=episode)
    export_policy(policy, tmp_path / "policy.c", "c")
    assert not test.exists()
    test.write_text("mine")
    with pytest.raises(InputError, match=r"test program would replace .*policy_test\.c"):
        export_policy(policy, tmp_path / "policy.c", "c", episode=episode)
    export_policy(policy, tmp_path / "policy.c", "c")
    assert test.read_text() == "mine"


def test_a_name_stays_inside_its_comment(tmp_path):
    name = "a */ b\n#error /* ??/"
    errors = {name + "e": {"reference": name, "output": "level"}}
    plant = PLANT | {"references": {name: 1}, "errors": errors, "observe": [name, name + "e_integral"]}
    policy = untrained(SPEC | {"env": {"plant": plant | {"reward": {"weights": {"level": 1}}}}})
    episode = TrialEpisode(name, np.ones(2), np.ones((2, 3)))
    export_policy(policy, tmp_path / "policy.c", "c", caution=name, verdict=[name, f" {name}"], episode=episode)
    (tmp_path / "both.c").write_text('#include "policy.h"\n#include "policy.c"\n')
    assert run_test_program(tmp_path / "both.c", tmp_path / "policy_test.c").returncode == 0
    assert r"measured[2]  a *\/ b\n#error /\* ?\?/ [" in (tmp_path / "policy.h").read_text("utf-8")
