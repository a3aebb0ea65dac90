"""A plan and a run name the kernels that the updates really run on."""

import subprocess
import sys

import pytest

from dqn_core.capture.native import jit
from dqnflow.launch import create_run, plan_run
from tests.support.own_algorithms import ALGORITHMS
from tests.support.runs import TINY, opened

pytestmark = pytest.mark.skipif(
    not jit.processor() or sys.platform != "linux", reason="this machine does not take native kernels"
)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("WithBatchNorm", "native"),
        ("ActsWithoutAKernel", "native"),
        ("WaitsAndIsCaptured", "native"),
        ("WithoutAKernel", "torch"),
    ],
)
def test_the_plan_names_the_kernels_of_the_updates(workspace, name, kernels):
    overrides = TINY | {"agent.kind": f"{ALGORITHMS}:{name}"}
    assert plan_run(workspace, "cartpole", overrides).machine.kernels == kernels
    with opened(create_run(workspace, "cartpole", "run", overrides)) as session:
        session.train_until(160)
        captured = session.trainer.algorithm.wrapped.captured_functions[-1]  # the update is the last to be captured
        assert (session.machine.kernels, captured.fell_back) == (kernels, False)
        assert captured.programs


def test_impala_is_planned_on_torchs_kernels(workspace):
    overrides = {"network.conv": "impala", "train.threads": 1, "device": "cpu"}
    assert plan_run(workspace, "moving-dot", overrides).machine.kernels == "torch"


FORBIDDING = """
import ctypes, sys
if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE, from Linux 6.3
    sys.exit(print("unsupported"))
import torch
from gymnasium.spaces import Box, Discrete
from dqn_core.algorithms.build import build_network
from dqn_core.spec.reading.load import load_spec
from dqn_core.envs.spaces import Spaces
from dqn_core.capture.capture import Captured
from dqn_core.training.machine import probe_machine

spec = load_spec({"env": {"id": "CartPole-v1"}, "device": "cpu"})
network = build_network(spec, Spaces(Box(-1, 1, (4,)), Discrete(2)))
machine = probe_machine(spec, network)
resumed = probe_machine(spec, network, machine.to_json() | {"kernels": "native"})
print(machine.kernels, resumed.kernels, Captured(lambda x: x * 3, "native")(torch.ones(())).item())
"""


def test_where_executable_memory_is_forbidden_torchs_kernels_run():
    output = subprocess.check_output([sys.executable, "-c", FORBIDDING], text=True).strip()
    if output == "unsupported":
        pytest.skip("this kernel cannot forbid executable memory")
    assert output == "torch torch 3.0"
