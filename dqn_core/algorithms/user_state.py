"""A user's state as what a checkpoint holds, JSON values and arrays, and back again. Nothing is pickled."""

from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from dqn_core.networks.tensors import to_array


def encode_state(value: Any, path: str = "state()") -> Any:
    """Copy a state into storable form. Whatever JSON would alter becomes a dict with a `$type`."""
    if isinstance(value, Tensor):
        dtype, data = str(value.dtype).removeprefix("torch."), encode_state(to_array(value), path)
        return {"$type": "tensor", "value": data, "dtype": dtype, "on_cpu": value.is_cpu}
    if isinstance(value, np.generic):
        return {"$type": "scalar", "value": encode_state(np.asarray(value), path)}
    if isinstance(value, np.ndarray):
        try:
            safetensors.numpy.save({"probe": np.zeros(1, value.dtype)})
        except (safetensors.SafetensorError, TypeError, ValueError):
            raise TypeError(f"{path} is an array of {value.dtype}, which a checkpoint cannot hold") from None
        return value.copy()
    if isinstance(value, dict):
        items = [[encode_state(key, path), encode_state(item, f"{path}[{key!r}]")] for key, item in value.items()]
        if all(isinstance(key, str) and key.replace(".", "_").isidentifier() for key in value):
            return dict(items)
        return {"$type": "dict", "value": items}
    if isinstance(value, list | tuple):
        items = [encode_state(item, f"{path}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$type": "tuple", "value": items}
    if isinstance(value, bool | int | float | str | None):
        return value
    raise TypeError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. It holds numbers, text, arrays and "
        "tensors, in dicts, lists and tuples. Of a module or an optimiser, save its state_dict()"
    )


def decode_state(stored: Any, device: torch.device) -> Any:
    if isinstance(stored, list):
        return [decode_state(item, device) for item in stored]
    if not isinstance(stored, dict):
        return stored.copy() if isinstance(stored, np.ndarray) else stored
    if "$type" not in stored:
        return {key: decode_state(item, device) for key, item in stored.items()}
    kind, value = stored["$type"], decode_state(stored["value"], device)
    if kind == "tensor":
        return torch.from_numpy(value).to("cpu" if stored["on_cpu"] else device, getattr(torch, stored["dtype"]))
    return value[()] if kind == "scalar" else dict(value) if kind == "dict" else tuple(value)
