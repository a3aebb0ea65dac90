"""Choices made by probing the machine. A run records them and makes the same ones when it resumes."""

import ctypes
import dataclasses
import logging
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from dqn_core.algorithms.build import capabilities_of, is_built_in
from dqn_core.algorithms.kernel_trial import can_run_natively
from dqn_core.capture.capture import Kernels
from dqn_core.capture.native.jit import processor
from dqn_core.cores import available_cores
from dqn_core.errors import InputError
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.tensors import count_weights
from dqn_core.runs.documents import Json
from dqn_core.spec.model import Spec
from dqn_core.training.devices import expected_device, pick_device
from dqn_core.training.provenance import Provenance

logger = logging.getLogger(__name__)

_ARITHMETIC = ("device", "precision", "torch_threads", "kernels", "hardware")
_MAX_TORCH_THREADS = 8  # a batch of 32 has too little work for more
_MAX_FEEDING_THREADS = 4  # more wait for the GIL and for memory
_SMALL_NETWORK = 1_000_000  # weights; below it, waking a second thread costs more than it saves
_SMALL_UPDATE = 12_000_000  # weights × rows of a batch; docs/benchmarks.md has the speeds on either side


@dataclass(frozen=True)
class Machine:
    device: str
    precision: str
    cores: int
    torch_threads: int
    hardware: str
    versions: dict[str, str]
    code: dict[str, str]
    """Hashes of the user's own code."""
    changed: list[str]
    """The keys of `versions` and `code` that have changed on any resume of the run."""
    kernels: Kernels

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def to_json(self) -> Json:
        return dataclasses.asdict(self)

    def apply(self) -> None:
        """Set this process up for training."""
        torch.set_num_threads(self.torch_threads)
        if self.device.startswith("cuda"):
            torch.backends.cudnn.deterministic = True
            torch.backends.cudnn.benchmark = False
        _keep_freed_memory()


def probe_machine(
    spec: Spec, network: PolicyNetwork, recorded: Json | None = None, *, insists_on_gpu: bool = False
) -> Machine:
    """Choose the device, precision, threads and kernels. On the same hardware, the `recorded` choices stand.

    If `auto` wants a card that is taken, it falls back on the CPU, or with `insists_on_gpu` raises `CardTaken`.
    """
    wanted = _wanted_device(spec, network, recorded)
    return _machine(spec, network, pick_device(expected_device(wanted) if insists_on_gpu else wanted), recorded)


def expected_machine(spec: Spec, network: PolicyNetwork) -> Machine:
    """What `probe_machine` chooses for a new run unless the card is taken. No CUDA context is opened."""
    return _machine(spec, network, expected_device(_wanted_device(spec, network)), None)


def _wanted_device(spec: Spec, network: PolicyNetwork, recorded: Json | None = None) -> str:
    """The spec's device, or `cpu` for a run that would gain nothing from a GPU."""
    if spec.learns_through_plant:
        return "cpu"
    was_on_gpu = recorded and recorded["device"] != "cpu"
    return "cpu" if spec.device == "auto" and not was_on_gpu and _is_faster_on_cpu(spec, network) else spec.device


def _is_faster_on_cpu(spec: Spec, network: PolicyNetwork) -> bool:
    """Whether one core ends an update sooner than a GPU's can be launched and its actions fetched."""
    if not is_built_in(spec) or spec.network.module:  # their weights do not tell how much they compute
        return False
    if network.preprocess.images or spec.train.kernels == "cuda_graphs":
        return False
    rows = spec.train.batch_size * (spec.agent.iqn.samples if spec.agent.loss == "iqn" else 1)
    return rows * count_weights(network) < _SMALL_UPDATE


def _machine(spec: Spec, network: PolicyNetwork, device: str, recorded: Json | None) -> Machine:
    hardware = _hardware(device)
    earlier = Machine(**recorded) if recorded else None
    same = earlier if earlier and (earlier.device, earlier.hardware) == (device, hardware) else None
    convolves = bool(network.preprocess.images)
    cores = spec.train.threads or available_cores()
    if same and not spec.train.threads:
        threads = same.torch_threads
    elif device == "cpu" and (convolves or count_weights(network) > _SMALL_NETWORK):
        threads = min(max(1, cores // 2 if spec.train.overlap else cores), _MAX_TORCH_THREADS)
    elif convolves:  # they copy a GPU's batches, and as many others decompress them
        threads = min(max(1, (cores - spec.env.workers) // 2), _MAX_FEEDING_THREADS)
    else:
        threads = 1
    precision: str = spec.train.precision
    if precision == "auto":
        precision = same.precision if same else _pick_precision(spec, network, device, threads)
    kernels = _pick_kernels(spec, network, device, precision, threads, same.kernels if same else None)
    provenance = Provenance(spec, kernels)
    machine = Machine(device, precision, cores, threads, hardware, provenance.versions, provenance.code, [], kernels)
    return _carry_over(earlier, machine) if earlier else machine


def _pick_precision(spec: Spec, network: PolicyNetwork, device: str, threads: int) -> str:
    """Choose bf16 unless native kernels can run: they match it on the Nature network, and beat it on small ones."""
    # bf16 holds a pixel exactly, but would round a vector beside the image to under three digits.
    only_images = len(network.preprocess.images) == len(network.preprocess.shapes)
    suits_bf16 = only_images and network.is_plain and has_bf16(device) and spec.train.kernels != "native"
    return "bf16" if suits_bf16 and _pick_kernels(spec, network, device, "fp32", threads, None) != "native" else "fp32"


def _pick_kernels(
    spec: Spec, network: PolicyNetwork, device: str, precision: str, threads: int, recorded: Kernels | None
) -> Kernels:
    """The kernels that will really run the updates."""
    chosen = _preferred_kernels(spec, device, precision, threads, recorded)
    if chosen == "native" and not can_run_natively(spec, network.preprocess.spaces, was_native=recorded == "native"):
        return "torch"
    return chosen


def _preferred_kernels(spec: Spec, device: str, precision: str, threads: int, recorded: Kernels | None) -> Kernels:
    """Choose the fastest kernels. Native ones use one thread, so torch's are better where a network has several."""
    possible: list[Kernels] = ["torch"]
    if not capabilities_of(spec).capture:
        return "torch"
    # On ROCm, a capture that fails can end the process.
    if device.startswith("cuda") and not torch.version.hip:
        possible.append("cuda_graphs")
    elif device == "cpu" and precision == "fp32" and processor():
        possible.append("native")
    if (wanted := spec.train.kernels) != "auto":
        if wanted not in possible:
            needs = "the device cpu, an x86-64 processor with AVX2, and fp32" if wanted == "native" else "an NVIDIA GPU"
            raise InputError(f"train.kernels: '{wanted}' needs {needs}. Set it to auto.")
        return wanted
    if recorded and recorded in possible:
        return recorded
    return "torch" if device == "cpu" and (threads > 1 or sys.platform != "linux") else possible[-1]


def _carry_over(earlier: Machine, now: Machine) -> Machine:
    """Warn of each difference between two machines, and return `now` with what `earlier` has recorded."""
    edited, upgraded = _differing(earlier.code, now.code), _differing(earlier.versions, now.versions)
    if edited:
        logger.warning(
            "Your own code has changed since the run's last checkpoint: %s. The run goes on with the new code, and "
            "`dqnflow compare` marks it.",
            ", ".join(edited),
        )
    old, new = (vars(machine) | machine.versions for machine in (earlier, now))
    if changes := [f"{key} was {old[key]}, is {new[key]}" for key in (*_ARITHMETIC, *upgraded) if old[key] != new[key]]:
        logger.warning(
            "This is not the set-up that the run last had (%s). Nothing is lost, but its results may not be "
            "bit-identical to an unbroken run's.",
            "; ".join(changes),
        )
    changed = sorted({*earlier.changed, *edited, *upgraded})
    return dataclasses.replace(
        now, versions=earlier.versions | now.versions, code=earlier.code | now.code, changed=changed
    )


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The names whose values differ. One that only `new` has is no change: a stage or a record may be new."""
    return [name for name in sorted(new) if old.get(name, new[name]) != new[name]]


def _hardware(device: str) -> str:
    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device)
    bf16 = " bf16" if has_bf16("cpu") else ""
    return f"{platform.system()} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}{bf16}"


def has_bf16(device: str) -> bool:
    """Whether the hardware has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.startswith("cuda"):
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, only for the next update to fault it in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(arena_max, 1)  # a thread's own arena is unmapped whenever it empties
