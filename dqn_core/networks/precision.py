"""Holding torch's fp32 to all of its digits."""

from typing import Any

import torch


def keep_fp32_exact(device: torch.device) -> None:
    """Forbid TF32 and bf16 within this process's fp32 kernels on that kind of device.

    cuDNN takes TF32, with three digits, by default. Matrix products do after a line that many scripts have,
    `torch.set_float32_matmul_precision("high")`.
    """
    backends: Any = torch.backends
    if device.type == "cuda":
        # torch raises an error where its older switches disagree with the newer ones, so both are set.
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
        backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"
    elif device.type == "cpu":
        for kernels in (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn):
            kernels.fp32_precision = "ieee"
