import re

import numpy as np
import pytest
import torch

from dqn_core.algorithms import DQN
from dqn_core.errors import DivergedError, InputError
from dqn_core.policy.export import check_exportable, export_policy
from tests.support.exports import DISCRETE_ACTIONS, STRICT, CompiledPolicy, leaves, masked_case, run, scrambled
from tests.support.own_code import OBSERVATIONS, noise_spec, sample_batch
from tests.support.own_networks import NETWORKS, untrained

DEEP = {"hidden": [16, 12]}
CASES = {
    "dqn": (noise_spec("vector", "negative"), {"network": DEEP}),
    "linear": (noise_spec("multi_discrete", stack=2), {"network.hidden": []}),
    "dueling": (noise_spec("tuple", "from_five", stack=3), {"network": {"dueling": True, "activation": "tanh"}}),
    "rainbow": (
        noise_spec("matrix", stack=2),
        {
            "agent": {"loss": "c51", "atoms": 7, "v_min": -1},
            "network": {**DEEP, "dueling": True, "noisy": 0.5, "layer_norm": True, "normalize": True},
        },
    ),
    "quantile": (noise_spec("unbounded"), {"agent.loss": "quantile", "agent.atoms": 5, "network.activation": "elu"}),
    "iqn": (
        noise_spec("odd_keys", stack=2),
        {"agent.loss": "iqn", "network": {"hidden": [16, 12, 20], "dueling": True, "layer_norm": True}},
    ),
    "shallow_iqn": (noise_spec("vector"), {"agent.loss": "iqn", "network.activation": "silu"}),
    "ddpg": (
        noise_spec("dict", "uneven", stack=2),
        {
            "agent.kind": "ddpg",
            "network": {"conv": "none", "pixel_offset": 87, "pixel_scale": 64, "normalize": True, "activation": "elu"},
        },
    ),
    "td3": (noise_spec("scalar", "scalar"), {"network": {**DEEP, "activation": "tanh", "layer_norm": True}}),
    "sac": (noise_spec("flags", "matrix"), {"agent.kind": "sac", "network": {**DEEP, "activation": "silu"}}),
    "own_target": (noise_spec("vector"), {"agent.kind": f"{__name__}:Optimistic"}),
}
CALLER = """
#include <cstdio>
#include "policy.h"
int main() {
    float observation[POLICY_OBSERVATION_SIZE] = {2, 0.5f, -0.25f}, action[POLICY_ACTION_SIZE];
    policy_act(observation, action);
    std::printf("%d %d %f", POLICY_OBSERVATION_SIZE, POLICY_ACTION_SIZE, double(action[1]));
}
"""


class Optimistic(DQN):
    def td_target(self, batch):
        return super().td_target(batch) + 1


class WithDropout(DQN):
    @classmethod
    def build_network(cls, setup):
        network = super().build_network(setup)
        network.q.hidden.append(torch.nn.Dropout())
        return network


def compiled(policy, folder):
    check_exportable(policy.spec, policy.spaces, "c")
    export_policy(policy, folder / "policy.c", "c")
    return CompiledPolicy(folder / "policy.c", np.prod(policy.spaces.action.shape, dtype=int))


def flat(batch):
    return np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves(batch)])


@pytest.mark.parametrize("name", CASES)
def test_compiled_c_agrees_with_predict(tmp_path, name):
    spec, overrides = CASES[name]
    policy = scrambled(spec, overrides)
    batch = sample_batch(OBSERVATIONS[spec["env"]["kwargs"]["observation"]], 200, policy.spec.env.stack)
    expected, program = policy.predict(batch).reshape(200, -1), compiled(policy, tmp_path)
    assert len(np.unique(expected, axis=0)) > 1
    span = np.ptp(expected, axis=0).clip(1)
    np.testing.assert_allclose([program.act(row) for row in flat(batch)] / span, expected / span, atol=1e-5)


@pytest.mark.parametrize("action", DISCRETE_ACTIONS)
def test_masks_running_statistics_and_combined_actions_are_inside(tmp_path, action):
    policy, batch, masks = masked_case(action)
    program, rows = compiled(policy, tmp_path), flat(batch)
    np.testing.assert_array_equal(list(map(program.act, rows, masks)), flat(policy.predict(batch, masks)))
    np.testing.assert_array_equal(list(map(program.act, rows)), flat(policy.predict(batch, np.ones_like(masks))))
    assert np.isnan(program.act(rows[0], np.zeros_like(masks[0]))).all()
    assert f"#define POLICY_MASK_SIZE {masks.shape[1]}\n" in (tmp_path / "policy.h").read_text()


def test_the_header_serves_cpp_and_the_code_needs_only_libm_and_no_writable_memory(tmp_path):
    policy = scrambled(noise_spec("tuple", "uneven"), {"network.layer_norm": True})
    export_policy(policy, tmp_path / "policy.c", "c")
    (tmp_path / "main.cpp").write_text(CALLER)
    run(
        "gcc",
        "-std=c99",
        *STRICT,
        "-O2",
        "-fno-stack-protector",
        "-c",
        tmp_path / "policy.c",
        "-o",
        tmp_path / "policy.o",
    )
    run("g++", *STRICT, tmp_path / "main.cpp", tmp_path / "policy.o", "-o", tmp_path / "main")
    expected = policy.predict((np.array([2]), np.array([[0.5, -0.25]])))[0, 1]
    assert list(map(float, run(tmp_path / "main").split())) == pytest.approx([3, 3, expected], abs=1e-3)
    symbols = [line.split()[-2:] for line in run("nm", tmp_path / "policy.o").splitlines()]
    public = {name for kind, name in symbols if kind not in "rt"}
    assert public == {"policy_act", "policy_reset", "policy_step", "sqrtf", "tanhf"}
    header = (tmp_path / "policy.h").read_text()
    assert re.search(r"observation\[0\] +observation\.0: an integer from 0 to 2", header)
    assert re.search(r"observation\[2\] +observation\.1\[1\]: -1 to 1", header)
    assert re.search(r"action\[1\] +action\[1\]: -180 to 90", header)


def test_an_observation_that_predict_refuses_gives_nan(tmp_path):
    program = compiled(scrambled(noise_spec("tuple")), tmp_path)
    assert program.act([2, 0, 0]) in (0, 1, 2)
    for observation in ([3, 0, 0], [-1, 0, 0], [0.5, 0, 0], [1e30, 0, 0], [0, np.nan, 0], [0, 0, np.inf]):
        assert np.isnan(program.act(observation)).all()


def test_a_saturated_action_stays_within_float64_bounds(tmp_path):
    policy = scrambled(noise_spec("scalar", "scalar"), {"network.hidden": []})
    policy.spaces.action.low[...], policy.spaces.action.high[...] = 0.35, 0.6  # as floats, both round outwards
    program = compiled(policy, tmp_path)
    low, high = sorted(float(program.act([value])[0]) for value in (-1e6, 1e6))
    assert 0.35 <= low < 0.350001
    assert 0.599999 < high <= 0.6


@pytest.mark.parametrize(
    ("spec", "overrides", "message"),
    [
        (noise_spec("dict"), {}, r"network\.conv: .* convolutions on 'observation\.camera'"),
        (noise_spec("grey", pixels={"size": [8, 8]}), {}, r"env\.pixels: "),
        (noise_spec(), {"network.module": f"{NETWORKS}:Features"}, r"network\.module: .*:Features"),
        (noise_spec(), {"agent.kind": f"{__name__}:WithDropout"}, r"agent\.kind: .* Dropout"),
    ],
)
def test_what_c_cannot_hold_is_refused_by_name_before_and_after_training(tmp_path, spec, overrides, message):
    policy = untrained(spec, overrides)
    with pytest.raises(InputError, match=message):
        check_exportable(policy.spec, policy.spaces, "c")
    with pytest.raises(InputError, match=message):
        export_policy(policy, tmp_path / "policy.c", "c")
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_only_its_own_header_and_only_with_finite_weights(tmp_path):
    policy = untrained(noise_spec())
    (tmp_path / "motor.h").write_text("mine")
    with pytest.raises(InputError, match=r"would replace .*motor\.h"):
        export_policy(policy, tmp_path / "motor.c", "c")
    for _ in range(2):
        export_policy(policy, tmp_path / "policy.c", "c")
    before = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert (sorted(before), before["motor.h"]) == (["motor.h", "policy.c", "policy.h"], "mine")
    policy.network.q.head.bias[0] = np.nan
    with pytest.raises(DivergedError, match="NaN"):
        export_policy(policy, tmp_path / "policy.c", "c")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == before


def test_a_caution_heads_both_files_as_a_comment(tmp_path):
    caution = "It failed 'Δp */ < 5 /* ??/\n#error \\"
    assert export_policy(untrained(noise_spec()), tmp_path / "policy.c", "c", caution=caution)["caution"] == caution
    for file in (tmp_path / "policy.c", tmp_path / "policy.h"):
        assert file.read_text().splitlines()[2] == r" * CAUTION: It failed 'Δp *\/ < 5 /\* ?\?/\n#error " + "\\"
        run("gcc", "-std=c99", *STRICT, "-fsyntax-only", file)
