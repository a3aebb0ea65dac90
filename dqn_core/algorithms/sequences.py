"""The experience of a recurrent network: sequences of transitions from replay, with a burn-in (R2D2).

A sequence's past travels in the network's `inputs` to each tower's `GRU`, so no algorithm has recurrent code.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dqn_core.algorithms.prefetcher import Prefetcher
from dqn_core.algorithms.protocol import Algorithm, Setup, Transitions, batch_inputs
from dqn_core.envs.actor import Actor, memory_after
from dqn_core.envs.spaces import Observation
from dqn_core.networks.memory import HISTORY, SELECTION
from dqn_core.networks.preprocess import Preprocess, Tensors
from dqn_core.networks.tensors import to_device
from dqn_core.replay import ReplayLog
from dqn_core.replay.sequences import Histories, SequenceSampler


class Sequences(Prefetcher):
    """Samples batches whose rows are sequences of `spec.sequence_length` transitions, one sequence after another.

    A sequence lies within one episode and within replay's window. A shorter one is filled up with its own
    transitions, which `batch.extra["repeated"]` marks. Prioritised replay draws a step, and takes a sequence around it.
    """

    has_sequences = True

    def __init__(
        self, algorithm: Algorithm, preprocess: Preprocess, setup: Setup, log: ReplayLog, actor: Actor
    ) -> None:
        super().__init__(algorithm, preprocess, setup, log, actor)
        self._length = setup.spec.sequence_length
        self._reader = SequenceSampler(self._sampler, length=self._length, burn_in=setup.spec.train.burn_in)
        self._oldest = 0
        """The window's first step when the batches were drawn, so that it does not matter when they are loaded."""

    def draw(self, count: int, step: int) -> None:
        super().draw(count, step)
        if not self._steps.size:
            return
        ready, anchors = self._sampler.ready, self._steps[:, :: self._length].ravel()
        offsets = self._rng.integers(self._length, size=len(anchors))
        self._steps, self._oldest = self._reader.around(anchors, offsets, ready).reshape(count, -1), ready.start
        if self._weights is not None:
            weights = self._weights[:, :: self._length]
            self._weights = (weights / weights.max(1, keepdims=True)).repeat(self._length, 1)

    def _advise(self) -> None:
        self._reader.advise(self._steps.reshape(-1, self._length))
        super()._advise()

    def _load(self, steps: np.ndarray, weights: np.ndarray | None) -> Transitions:
        sequences = steps.reshape(-1, self._length)
        return load_sequences(self._reader, sequences, self._oldest, weights, self._preprocess, self._setup)

    @classmethod
    def example(cls, batch: Transitions) -> Transitions:
        return replace(batch, extra={"repeated": torch.zeros_like(batch.reward, dtype=torch.bool)})

    def state(self) -> dict[str, Any]:
        return {**super().state(), "oldest": self._oldest}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self._oldest = state["oldest"]


def load_sequences(
    reader: SequenceSampler,
    steps: np.ndarray,
    oldest: int,
    weights: np.ndarray | None,
    preprocess: Preprocess,
    setup: Setup,
    upcoming: Observation | None = None,
) -> Transitions:
    """Load the sequences that are the rows of `steps`. A recurrent network's burn-in begins at `oldest` or later."""
    stored = reader.sampler.load(steps.ravel(), upcoming=upcoming)
    batch = Transitions.of(stored, steps.ravel(), weights, preprocess, setup)
    repeated = np.diff(np.maximum.accumulate(steps, 1), prepend=-1) == 0
    batch.extra["repeated"] = to_device(repeated.ravel(), setup.device)
    if not setup.spec.network.recurrent:
        return batch
    return with_history(batch, reader.history(steps, oldest, upcoming), preprocess, setup)


def with_history(batch: Transitions, history: Histories, preprocess: Preprocess, setup: Setup) -> Transitions:
    """Add to a batch's inputs what a recurrent tower needs to work out its state at each of them."""
    inputs, next_inputs = history_inputs(history, preprocess, setup)
    return replace(batch, inputs=batch.inputs | inputs, next_inputs=batch.next_inputs | next_inputs)


def history_inputs(history: Histories, preprocess: Preprocess, setup: Setup) -> tuple[Tensors, Tensors]:
    """The inputs that lead a recurrent tower to the history's positions, and those for its next positions."""
    stacks = {name: values.reshape(-1, *values.shape[2:]) for name, values in history.observation.items()}
    actions = history.previous_action.reshape(history.is_first.size, -1)
    memory = to_device(memory_after(actions) * ~history.is_first.reshape(-1, 1), setup.device)
    shared = batch_inputs(stacks, preprocess, setup) | preprocess.of_memory(memory)

    def leading_to(positions: np.ndarray) -> Tensors:
        selection = (positions[:, :, None] == np.arange(history.is_first.shape[1])).astype(np.float32)
        tensors = {HISTORY + name: tensor.unflatten(0, history.is_first.shape) for name, tensor in shared.items()}
        return tensors | {SELECTION: to_device(selection, setup.device)}

    return leading_to(history.positions), leading_to(history.next_positions)
