"""A stand-in for torch's CUDA build and its cards. Nothing computes on them."""

import torch

from dqn_core.training import devices

BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable\nMore lines."
FULL = "CUDA error: out of memory\nMore lines."


class Cards:
    def __init__(self, monkeypatch):
        self.count, self.capability, self.free_bytes, self.current = 2, (8, 6), 8 << 30, 0
        self.driver_error = self.kernel_error = None
        self.contexts = set()
        """The cards on which this process has opened one."""
        stand_ins = {
            "is_available": lambda: not self.driver_error,
            "init": self._init,
            "device_count": lambda: 0 if self.driver_error else self.count,
            "current_device": lambda: self.current,
            "set_device": self._set_device,
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90a", "compute_100"],
            "get_device_capability": lambda _: self.capability,
            "get_device_name": lambda _: "Stand-in",
            "mem_get_info": lambda device: (self._open(device), self.free_bytes, 0)[1:],
        }
        for name, function in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(devices, "_try_a_kernel", self._open)
        monkeypatch.setattr(devices.shutil, "which", lambda name: name)
        for name in devices._VISIBILITY_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        devices._warn_of_unused_gpu.cache_clear()

    def _init(self):
        if self.driver_error:
            raise RuntimeError(self.driver_error)

    def _set_device(self, device):
        self._open(device)
        self.current = torch.device(device).index

    def _open(self, device):
        if self.kernel_error:
            raise RuntimeError(self.kernel_error)
        index = torch.device(device).index
        self.contexts.add(self.current if index is None else index)
