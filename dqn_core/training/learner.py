"""Running a round's updates, and keeping the averages that the `train/` metrics report."""

import math
from typing import Any

import numpy as np
import torch

from dqn_core.algorithms.agent import Agent, Update
from dqn_core.diagnostics.layer_stats import LayerStats
from dqn_core.errors import DivergedError
from dqn_core.networks.tensors import to_array
from dqn_core.seeds import derive_seed
from dqn_core.training.prefetcher import Block

_AVERAGES = ("train/loss", "train/q_mean", "train/td_error")


class Learner:
    """Sums stay on the device until a metric is due, so a GPU is not waited for between updates."""

    def __init__(self, agent: Agent[Any]) -> None:
        self._agent = agent
        self._sums = torch.zeros(len(_AVERAGES), device=agent.device)
        self._count = 0
        self._averages: dict[str, float] = {}
        self.diagnosis: tuple[int, LayerStats] | None = None
        """The step and result of diagnostics that have not been reported yet."""

    def learn(self, block: Block, step: int) -> torch.Tensor:
        """Update on every batch, and return each transition's error."""
        agent = self._agent
        if agent.spec.network.module:  # it may have dropout, which draws from torch's global stream
            torch.manual_seed(derive_seed(agent.spec.seed, "module", step))
        every = agent.spec.diagnostics.every
        diagnosis = LayerStats(agent) if every and step % every < agent.spec.round_steps else None
        # Averages of dead units' gradients decay into denormals, which slow many CPUs more and more.
        torch.set_flush_denormal(True)
        try:
            updates = [(diagnosis or agent).update(batch, step) for batch in block.batches]
        finally:
            torch.set_flush_denormal(False)
        errors = self._tally(updates)
        if every and diagnosis:
            diagnosis.finish(block.batches, errors)
            self.diagnosis = (step - step % every, diagnosis)
        return errors

    def _tally(self, updates: list[Update]) -> torch.Tensor:
        objective = self._agent.online.objective
        losses, outputs, targets = (torch.stack(tensors) for tensors in zip(*updates, strict=True))
        errors: torch.Tensor = objective.errors(outputs, targets)
        self._sums += torch.stack([losses.mean(), objective.values(outputs).mean(), errors.mean()]) * len(updates)
        self._count += len(updates)
        return errors.flatten()

    def take_averages(self) -> dict[str, float]:
        """The averages since the last call; the same ones again if there has been no update since."""
        if self._count:
            self._averages = dict(zip(_AVERAGES, (self._sums / self._count).tolist(), strict=True))
            self._sums, self._count = torch.zeros_like(self._sums), 0
            require_finite(all(map(math.isfinite, self._averages.values())))
        return self._averages

    def state(self) -> dict[str, Any]:
        sums = to_array(self._sums)
        require_finite(bool(np.isfinite(sums).all()))
        return {"sums": sums, "count": self._count, "averages": self._averages}

    def load_state(self, state: dict[str, Any]) -> None:
        self._sums.copy_(torch.tensor(state["sums"]))
        self._count, self._averages = state["count"], state["averages"]


def require_finite(finite: bool) -> None:
    if not finite:
        raise DivergedError(
            "Training diverged: the loss or the weights turned NaN or infinite. Resume with a lower "
            "optimizer.lr, or start again with optimizer.max_grad_norm set, or with smaller rewards."
        )
