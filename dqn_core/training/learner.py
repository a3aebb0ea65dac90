"""Running a round's updates, and keeping the averages that the `train/` metrics report."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dqn_core.algorithms.build import is_built_in
from dqn_core.algorithms.protocol import Algorithm, Setup, Transitions, Update
from dqn_core.diagnostics.layer_stats import LayerStats
from dqn_core.errors import require_finite
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.tensors import seed_torch, to_array
from dqn_core.seeds import derive_seed
from dqn_core.training.denormals import flushing_denormals

_MUST_BE_FINITE = ("loss", "q_mean", "td_error")
_IN_UNITS_OF_REWARD = ("q_mean", "td_error")


class Errors(NamedTuple):
    """The priorities that a round's updates gave, with their transitions' step numbers."""

    steps: np.ndarray
    priorities: Tensor


class _OneByOne:
    """The single batches of some groups. Like those, it can be read more than once."""

    def __init__(self, groups: Iterable[Transitions]) -> None:
        self._groups = groups

    def __iter__(self) -> Iterator[Transitions]:
        for group in self._groups:
            yield from group.split(len(group.reward) // group.updates)


class Learner:
    """Runs updates. Their metrics' sums stay on the device until they are due, so a GPU is not waited for."""

    def __init__(self, algorithm: Algorithm, network: PolicyNetwork, setup: Setup) -> None:
        self.updates = 0
        self._layer_stats: tuple[int, LayerStats] | None = None
        self._algorithm, self._network, self._setup = algorithm, network, setup
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, int] = {}
        self._averages: dict[str, float] = {}

    def learn(self, batches: Iterable[Transitions], step: int, reward_unit: float = 1.0) -> Errors | None:
        """Learn from batches whose rewards were divided by `reward_unit`."""
        if not batches:
            return None
        spec = self._setup.spec
        if spec.network.module or not is_built_in(spec):  # a user's code may draw from torch's global generator
            seed_torch(derive_seed(spec.seed, "module", step), self._setup.device)
        every = spec.diagnostics.every
        stats = LayerStats(self._algorithm, self._network) if every and step % every < spec.round_steps else None
        if stats and self._setup.groups_updates:  # it looks at each update
            batches = _OneByOne(batches)
        with flushing_denormals():
            # The closed loop of `bptt` is a batch too, and has no count.
            updates = [(getattr(b, "updates", 1), (stats or self._algorithm).update(b, step)) for b in batches]
        self.updates += sum(count for count, _ in updates)
        gains = [] if (pid := self._network.pid) is None else [(1, Update(None, pid.tuned_gains()))]
        self._tally(updates + gains, reward_unit)
        errors = [update.priorities.flatten() for _, update in updates if update.priorities is not None]
        priorities = torch.cat(errors) if errors else None
        if every and stats:
            stats.finish(batches, priorities, self._setup.dtype)
            self._layer_stats = (step - step % every, stats)
        return None if priorities is None else Errors(np.concatenate([b.replay_steps for b in batches]), priorities)

    def take_layer_stats(self) -> tuple[int, LayerStats] | None:
        """The step and the result of the diagnostics since the last call."""
        taken, self._layer_stats = self._layer_stats, None
        return taken

    def _tally(self, updates: list[tuple[int, Update]], reward_unit: float) -> None:
        """Add up the metrics. Each result comes with the number of updates that it is for."""
        by_name, has_groups = defaultdict(list), any(count > 1 for count, _ in updates)
        for count, update in updates:
            for name, values in update.metrics.items():
                by_name[name].append(values[None] if has_groups and count == 1 else values)
        for name, seen in by_name.items():
            stacked = torch.cat(seen) if has_groups else torch.stack(seen)
            factor = len(stacked) * (reward_unit if name in _IN_UNITS_OF_REWARD else 1)
            self._sums[name] = self._sums.get(name, 0) + stacked.mean() * factor
            self._counts[name] = self._counts.get(name, 0) + len(stacked)

    def take_averages(self) -> dict[str, float]:
        """The averages since the last call; the same ones again if there has been no update since."""
        if self._counts:
            self._averages = {name: float(total / self._counts[name]) for name, total in self._sums.items()}
            self._sums, self._counts = {}, {}
            require_finite(all(math.isfinite(self._averages.get(name, 0)) for name in _MUST_BE_FINITE))
        return self._averages

    def state(self) -> dict[str, Any]:
        sums = to_array(torch.stack(list(self._sums.values()))) if self._sums else np.zeros(0, np.float32)
        require_finite(
            all(np.isfinite(x) or name not in _MUST_BE_FINITE for name, x in zip(self._sums, sums, strict=True))
        )
        return {"updates": self.updates, "sums": sums, "counts": dict(self._counts), "averages": self._averages}

    def load_state(self, state: dict[str, Any]) -> None:
        self.updates, self._counts, self._averages = state["updates"], dict(state["counts"]), state["averages"]
        self._sums = dict(zip(self._counts, torch.tensor(state["sums"], device=self._setup.device), strict=True))
