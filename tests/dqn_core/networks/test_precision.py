"""torch's switches for TF32, which a build for the CPU has too."""

import pytest
import torch
from torch import backends, nn

from dqn_core.networks.tensors import move_network
from dqn_core.policy.policy import Policy
from tests.support.runs import TINY, train


@pytest.fixture(autouse=True)
def _torchs_defaults_afterwards():
    yield
    backends.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize(
    "script",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(backends, "fp32_precision", "tf32"),
    ],
)
def test_a_network_on_cuda_gets_no_tf32(script):
    script()
    move_network(nn.Identity(), torch.device("cuda"))
    kernels = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    assert {each.fp32_precision for each in kernels} == {"ieee"}
    assert (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32) == (False, False)  # torch.export reads these


def test_training_and_a_loaded_policy_get_no_bf16_in_fp32_on_the_cpu(workspace):
    torch.set_float32_matmul_precision("medium")
    run = train(workspace, "cartpole", TINY | {"stop.steps": 16, "pipeline.evaluate": None})
    assert backends.mkldnn.matmul.fp32_precision == "ieee"
    torch.set_float32_matmul_precision("medium")
    Policy.load(run.checkpoints.latest().policy_path)
    assert (backends.mkldnn.matmul.fp32_precision, backends.cuda.matmul.fp32_precision) == ("ieee", "tf32")
    assert torch.get_float32_matmul_precision() == "medium"
