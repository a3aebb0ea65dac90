"""A close look at one round of updates, layer by layer. Collecting it does not change the weights."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.algorithms.protocol import Algorithm, Transitions, Update
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.tensors import to_array
from dqn_core.runs.files import atomic_file

_ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.SiLU, nn.GELU)
_BINS = 40
_PANELS_PER_ROW = 4


class LayerStats:
    def __init__(self, algorithm: Algorithm, network: PolicyNetwork) -> None:
        self._algorithm, self._network = algorithm, network
        self._weights = {name: p for name, p in network.named_parameters() if p.ndim > 1 and p.requires_grad}
        attributes = getattr(getattr(algorithm, "wrapped", algorithm), "__dict__", {})
        candidates = [x for value in attributes.values() for x in (value.values() if type(value) is dict else [value])]
        self._optimizers = [found for found in candidates if isinstance(found, Optimizer)]
        self._samples: dict[str, list[float]] = defaultdict(list)
        self._histograms: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def update(self, batch: Transitions, step: int) -> Update:
        """Run `Algorithm.update`, and measure each layer's gradient, after clipping, and how far its weights move."""
        optimizers = self._optimizers
        before = {name: weight.detach().clone() for name, weight in self._weights.items()}
        with ExitStack() as watching:
            for optimizer in optimizers:
                watching.enter_context(optimizer.watched())
            update = self._algorithm.update(batch, step)
        # TD3's actor sits some updates out, and then has no gradients.
        gradients = {id(p): g for o in optimizers for p, g in zip(o.parameters, o.gradients, strict=False)}
        gradients |= {id(p): p.grad for p in self._weights.values() if p.grad is not None}  # a user's torch.optim
        for name, weight in self._weights.items():
            if id(weight) in gradients:
                moved = (weight.detach() - before[name]).norm() / before[name].norm().clamp(min=1e-12)
                self._samples[f"grad_norm/{name}"].append(float(gradients[id(weight)].norm()))
                self._samples[f"update_ratio/{name}"].append(float(moved))
        return update

    def finish(self, batches: Iterable[Transitions], errors: Tensor | None, dtype: torch.dtype) -> None:
        """Measure the weights, and the activations on the round's own observations."""
        if errors is not None:
            self._add_histogram("TD error", errors)
            self._samples["td_error/mean"].append(float(errors.mean()))
            self._samples["td_error/max"].append(float(errors.max()))
        for name, weight in self._weights.items():
            self._add_histogram(name, weight)
        network = self._network.frozen_copy(dtype)
        seen: dict[str, list[Tensor]] = defaultdict(list)
        for name, layer in network.named_modules():
            if isinstance(layer, _ACTIVATIONS):
                layer.register_forward_hook(lambda _, __, output, name=name: seen[name].append(output.float()))
        with torch.no_grad():
            for batch in islice(batches, 8):
                network.act(batch.inputs)
                network.value(batch.inputs)
        for name, outputs in seen.items():
            self._add_histogram(f"{name} output", outputs[0])
            # A unit is a channel or a dense output. It is dead if no observation moves it.
            units = torch.cat([output.transpose(0, 1).flatten(1) for output in outputs], 1)
            self._samples[f"dead_units/{name}"].append(float((units.amax(1) == units.amin(1)).float().mean()))

    def metrics(self) -> dict[str, float]:
        return {"diagnostics/" + re.sub(r"[^\w./]", "_", name): fmean(values) for name, values in self._samples.items()}

    def draw(self, path: Path, step: int) -> None:
        from matplotlib.figure import Figure

        rows = -(-len(self._histograms) // _PANELS_PER_ROW)
        figure = Figure(figsize=(12, 2.2 * rows + 0.4), layout="constrained")
        figure.suptitle(f"Histograms at step {step:,}")
        for number, (name, (counts, edges)) in enumerate(self._histograms.items(), 1):
            axes = figure.add_subplot(rows, _PANELS_PER_ROW, number)
            axes.stairs(counts, edges, fill=True, color="#d94801" if name.endswith("output") else "#08519c")
            axes.set_title(name, fontsize=9, parse_math=False)
            axes.tick_params(labelsize=7)
            axes.set_yticks([])
        with atomic_file(path, durable=False) as file:
            figure.savefig(file, format="png", dpi=80)

    def _add_histogram(self, name: str, values: Tensor) -> None:
        array = to_array(values).astype(np.float64)
        self._histograms[name] = np.histogram(array[np.isfinite(array)], _BINS)
