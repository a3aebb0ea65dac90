"""Moving arrays between NumPy, where replay and checkpoints keep them, and a device."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from dqn_core.networks.precision import keep_fp32_exact
from dqn_core.networks.preprocess import Tensors, image_layout


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    if array.dtype == np.float64:  # no network computes in it, and MPS cannot hold it
        array = array.astype(np.float32)
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        # torch's pinned allocator reuses a buffer only once its copy is over, so the batches being
        # filled and those being sent never share one.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def observation_to_device(observation: Mapping[str, np.ndarray], device: torch.device) -> Tensors:
    """Move stacks of observations. A GPU lays images out by itself, far sooner than the core that feeds it could."""
    on_cpu = device.type == "cpu"
    return {name: to_device(_interleave(values) if on_cpu else values, device) for name, values in observation.items()}


def _interleave(stacks: np.ndarray) -> np.ndarray:
    """Lay stacks of grey frames out channels-last. OpenCV does it over 30 times as fast as torch."""
    if stacks.ndim != 4 or stacks.dtype != np.uint8 or not 1 < stacks.shape[1] <= 4:
        return stacks
    batch, depth, height, width = stacks.shape
    merged = cv2.merge([np.ascontiguousarray(stacks[:, index]).reshape(-1, width) for index in range(depth)])
    return merged.reshape(batch, height, width, depth).transpose(0, 3, 1, 2)


def to_array(tensor: Tensor) -> np.ndarray:
    """The tensor as an array, which may share its memory. NumPy has no bf16, but fp32 holds it exactly."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy()


def count_weights(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def weights_of(network: nn.Module) -> dict[str, np.ndarray]:
    return {name: to_array(tensor) for name, tensor in network.state_dict().items()}


def load_weights(network: nn.Module, weights: Mapping[str, np.ndarray]) -> None:
    network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})


def copy_tensors(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    # Before torch 2.13, `_foreach_copy_` between mixed dtypes is faulty on CUDA.
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed torch's global generator. `torch.manual_seed` visits all devices, which outlasts a small network's step."""
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)


def move_network(network: nn.Module, device: torch.device) -> None:
    """Put a network where it will compute, for training or as a policy."""
    keep_fp32_exact(device)
    if image_layout(device) == torch.contiguous_format:
        for parameter in network.parameters():
            parameter.data = parameter.data.contiguous()
    network.to(device)
