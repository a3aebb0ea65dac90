"""Choosing the device, and saying why a GPU is left unused.

A process that computes on a card opens a CUDA context there. That takes hundreds of megabytes, and shuts all other
processes out of an exclusive card, so `expected_device` serves those that only plan.
"""

import functools
import logging
import os
import re
import shutil

import torch

from dqn_core.errors import CardTaken, InputError

logger = logging.getLogger(__name__)

_STAGE_BYTES = 1 << 30  # with less to spare, a stage could fail, or take what training is about to need
_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_REINSTALL = "Install a build of torch that suits the card and its driver, as https://pytorch.org/get-started shows."
_CUDA_ERRORS = (RuntimeError, torch.cuda.DeferredCudaCallError)


def expected_device(wanted: str) -> str:
    """The device that `pick_device` gives unless the card is taken. No CUDA context is opened.

    `auto` leaves MPS alone, where torch has had wrong gradients for our layout of images.
    """
    if wanted == "cpu":
        return wanted
    if wanted == "auto":
        if not (problem := _lasting_problem("cuda")):
            return _current_card()
        if torch.cuda.is_available() or shutil.which("nvidia-smi"):
            _warn_of_unused_gpu(problem)
        return "cpu"
    found = ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if torch.cuda.is_available():
        found[:0] = ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if wanted not in found:
        problem = (_lasting_problem("cuda") or _visibility()) if wanted.startswith("cuda") else None
        cause = f" The cause: {problem}" if problem and shutil.which("nvidia-smi") else ""
        raise InputError(
            f"device: torch finds no '{wanted}' on this machine. Choose from: auto, {', '.join(found)}.{cause}"
        )
    if wanted.startswith("cuda") and (problem := _lasting_problem(wanted)):
        raise InputError(f"device: '{wanted}' cannot be used: {problem}")
    return _current_card() if wanted == "cuda" else wanted


def pick_device(wanted: str) -> str:
    """The device on which this process is to train. A card has run a kernel by then."""
    device = expected_device(wanted)
    try:
        if device.startswith("cuda"):
            _open_card(device)
    except _CUDA_ERRORS as error:
        problem = _taken_problem(error) or _explained(error)
        if wanted != "auto":
            kind = CardTaken if _taken_problem(error) else InputError
            raise kind(f"device: '{wanted}' cannot be used: {problem}") from None
        _warn_of_unused_gpu(problem)
        return "cpu"
    return device


def require_device(wanted: str) -> None:
    """Refuse a named device that is absent or taken. `auto` refuses nothing, and may not need the card."""
    if wanted != "auto":
        pick_device(wanted)


def stage_device(device: str) -> str:
    """The run's `device` if a stage can share it with training, or else the CPU."""
    if not device.startswith("cuda"):
        return device
    try:
        _open_card(device)
        if (free := torch.cuda.mem_get_info(device)[0]) >= _STAGE_BYTES:
            return device
        cause = f"it has only {free >> 20:,} MB free"
    except _CUDA_ERRORS as error:
        cause = _first_line(error)
    logger.info("A stage runs on the CPU, since it cannot share the GPU with training (%s).", cause)
    return "cpu"


def _open_card(device: str) -> None:
    if torch.device(device).index is not None:
        torch.cuda.set_device(device)  # or whatever names no card would open card 0
    _try_a_kernel(device)


def _try_a_kernel(device: str) -> None:
    """Multiply matrices, which on a nearly full card is the first thing to fail."""
    ones = torch.ones(2, 2, device=device)
    (ones @ ones).sum().item()


def _current_card() -> str:
    """What `cuda` means in this process, under a name that means the same in those of its stages."""
    return f"cuda:{index}" if (index := torch.cuda.current_device()) else "cuda"


def _lasting_problem(device: str) -> str | None:
    """Why torch cannot use the card, whatever other processes do."""
    if not torch.version.cuda and not torch.version.hip:
        return f"torch {torch.__version__} is built for the CPU only. {_REINSTALL}"
    try:
        torch.cuda.init()  # it loads the driver, and opens no context
        major, minor = torch.cuda.get_device_capability(device)
    except _CUDA_ERRORS as error:
        return _explained(error)
    if not _has_kernels_for(10 * major + minor):
        return (
            f"torch {torch.__version__} has no kernels for a card of compute capability {major}.{minor}. {_REINSTALL}"
        )
    return None


def _has_kernels_for(capability: int) -> bool:
    """Machine code (`sm_80`) serves later cards of its generation, and PTX (`compute_80`) serves all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))  # ROCm's have other names
    return not built or any(
        int(number) <= capability and (form == "compute" or int(number) // 10 == capability // 10)
        for form, number in built
    )


def _taken_problem(error: Exception) -> str | None:
    line = _first_line(error)
    if re.search("busy or unavailable|already in use", line):
        return f"the card is busy: it admits one process at a time, and another has it ({line})."
    if re.search("out of memory|ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED", line):
        return f"the card's memory is full ({line}). nvidia-smi shows what holds it."
    return None


def _explained(error: Exception) -> str:
    """The cause of an error from CUDA, with a remedy only where it is the right one."""
    line = _first_line(error)
    if re.search(r"No \w+ GPUs are available|no \w+-capable device", line):
        return _visibility() or f"{line}. A container or a cluster's job sees only the cards that it has asked for."
    is_wrong_build = re.search("no kernel image|invalid device function|too old|driver version is insufficient", line)
    return f"{line}. {_REINSTALL}" if is_wrong_build else f"{line}."


def _visibility() -> str | None:
    given = [f"{name}='{os.environ[name]}'" for name in _VISIBILITY_VARIABLES if name in os.environ]
    return f"the card is hidden by {' and '.join(given)}." if given else None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


@functools.cache
def _warn_of_unused_gpu(problem: str) -> None:
    logger.warning("The GPU is not used: %s To go without it, set device to cpu.", problem)
