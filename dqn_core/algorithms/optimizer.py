"""Adam, AdamW and RMSprop over plain tensors.

`torch.optim`'s classes import the compiler stack, which takes seconds and tens of megabytes, and their
bookkeeping is a large part of a small network's update. Adam's fused kernel is still torch's.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dqn_core.networks.tensors import copy_tensors, to_array
from dqn_core.spec.optimizer import OptimizerSpec

_FUSED_DEVICES = ("cpu", "cuda")


class Optimizer:
    def __init__(self, parameters: Iterable[Tensor], spec: OptimizerSpec) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._gradients: list[Tensor] = []
        self.is_watched = False
        """Whether a captured update keeps `gradients`, for diagnostics."""
        self._spec = spec
        self._betas = [max(beta, 1e-30) for beta in spec.betas]  # the bias correction takes their logarithms
        self._penalty = 0.0 if spec.kind == "adamw" else spec.weight_decay
        device = self.parameters[0].device
        self._fused = spec.kind != "rmsprop" and device.type in _FUSED_DEVICES
        self._means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._all_counts = torch.zeros(len(self.parameters), device=device)
        self._counts = list(self._all_counts.unbind())
        self._weights = [parameter.detach() for parameter in self.parameters]
        # A tensor, so that a captured update follows it.
        self._rate = torch.zeros((), dtype=torch.float64 if device.type == "cpu" else torch.float32, device=device)
        self._present_rate = 0.0

    @property
    def gradients(self) -> list[Tensor]:
        """The gradients of the latest step, after clipping."""
        return self._gradients

    def note_gradients(self, gradients: list[Tensor]) -> None:
        """Take the gradients of a step that a captured program has taken, which ran none of this code."""
        self._gradients = gradients

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Have `gradients` hold those of a step within this block, captured or not, or none if it takes no step."""
        self._gradients, self.is_watched = [], True
        yield
        self.is_watched = False

    def schedule(self, step: int) -> None:
        """Apply the learning rate of environment step `step`."""
        if (rate := self._spec.lr * self._spec.lr_scale.at(step)) != self._present_rate:
            self._rate.fill_(rate)
            self._present_rate = rate

    def minimize(self, loss: Tensor, step: int | None = None) -> None:
        """Take one step down `loss`, at the learning rate of environment step `step`, or the one last scheduled."""
        self.descend(torch.autograd.grad(loss, self.parameters, allow_unused=True, materialize_grads=True), step)

    def descend(self, gradients: Iterable[Tensor], step: int | None = None) -> None:
        if step is not None:
            self.schedule(step)
        # The fused kernel walks memory in order, so each gradient must be laid out like its parameter.
        self._gradients = [
            gradient
            if gradient.stride() == weight.stride() and gradient.dtype == weight.dtype
            else torch.empty_like(weight).copy_(gradient)
            for gradient, weight in zip(gradients, self._weights, strict=True)
        ]
        spec, excess = self._spec, None
        if spec.max_grad_norm:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(self.gradients)))
            excess = norm.div_(spec.max_grad_norm).clamp_(min=1.0)
            if not self._fused:
                torch._foreach_div_(self.gradients, excess)
        if spec.kind == "adamw" and spec.weight_decay:
            kept = (1 - self._rate * spec.weight_decay).float()
            for weight in self._weights:
                weight.mul_(kept)
        if self._fused:
            self._fused_adam(excess)
        elif spec.kind == "rmsprop":
            self._rmsprop()
        else:
            self._adam()

    def state_dict(self) -> dict[str, list[np.ndarray]]:
        return {key: list(map(to_array, tensors)) for key, tensors in self._state().items()}

    def load_state_dict(self, state: dict[str, list[np.ndarray]]) -> None:
        for key, tensors in self._state().items():
            copy_tensors(tensors, list(map(torch.tensor, state[key])))

    def _state(self) -> dict[str, list[Tensor]]:
        return {"means": self._means, "squares": self._squares, "counts": self._counts}

    def _fused_adam(self, divisor: Tensor | None) -> None:
        tensors: Any = (self._weights, self.gradients, self._means, self._squares, [], self._counts)
        options: Any = {"beta1": self._betas[0], "beta2": self._betas[1], "eps": self._spec.eps}
        options |= {"weight_decay": self._penalty, "amsgrad": False, "maximize": False}
        self._all_counts += 1
        # Clipping inside the kernel saves a pass over the gradients.
        torch._fused_adam_(*tensors, lr=self._rate, grad_scale=divisor, **options)

    def _adam(self) -> None:
        """Take Adam's step in plain operations. torch's own reads the count and the rate, which a capture freezes."""
        gradients, (beta1, beta2) = self._decayed_gradients(), self._betas
        self._all_counts += 1
        # 1 − βⁿ, in a form that keeps its digits while βⁿ is near 1
        mean_bias, square_bias = (-torch.expm1(self._counts[0] * math.log(beta)) for beta in self._betas)
        torch._foreach_lerp_(self._means, gradients, 1 - beta1)
        torch._foreach_mul_(self._squares, beta2)
        torch._foreach_addcmul_(self._squares, gradients, gradients, 1 - beta2)
        scales = torch._foreach_div(self._squares, square_bias)
        torch._foreach_sqrt_(scales)
        torch._foreach_add_(scales, self._spec.eps)
        steps = torch._foreach_mul(self._means, self._rate.float() / mean_bias)
        torch._foreach_addcdiv_(self._weights, steps, scales, -1)

    def _decayed_gradients(self) -> list[Tensor]:
        decay = self._penalty
        return list(torch._foreach_add(self.gradients, self._weights, alpha=decay)) if decay else self.gradients

    def _rmsprop(self) -> None:
        spec, gradients = self._spec, self._decayed_gradients()
        torch._foreach_mul_(self._squares, spec.decay)
        torch._foreach_addcmul_(self._squares, gradients, gradients, 1 - spec.decay)
        if spec.centered:
            torch._foreach_lerp_(self._means, gradients, 1 - spec.decay)
            scales = torch._foreach_addcmul(self._squares, self._means, self._means, -1)
            torch._foreach_clamp_min_(scales, 0.0)
            torch._foreach_add_(scales, spec.eps)
        else:
            scales = torch._foreach_add(self._squares, spec.eps)
        torch._foreach_sqrt_(scales)
        torch._foreach_addcdiv_(self._weights, torch._foreach_mul(gradients, self._rate.float()), scales, -1)
