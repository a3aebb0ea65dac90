"""The experience of on-policy algorithms: the round just collected, read back from the replay log."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dqn_core.algorithms.prefetcher import make_sampler
from dqn_core.algorithms.protocol import Algorithm, Experience, Setup, Transitions
from dqn_core.algorithms.sequences import load_sequences
from dqn_core.capture.capture import Captured
from dqn_core.envs.actor import Actor
from dqn_core.networks.memory import SELECTION
from dqn_core.networks.preprocess import Preprocess
from dqn_core.networks.tensors import to_device
from dqn_core.replay import ReplayLog
from dqn_core.replay.sequences import SequenceSampler

ROWS_AT_ONCE = 256
"""The rows of a rollout in one forward pass. With images, all of them would take much memory."""
_GROUP_BYTES = 2 << 20  # minibatches are gathered together up to this size, which still fits a CPU's cache


class Rollout(Experience):
    """The round just collected, as one batch in time order: row `t * env.count + i` is step t of environment i.

    `batch.extra["ended"]` marks the steps that ended an episode. After a time limit, `discount` is still γ, and
    `next_inputs` is the episode's last observation.

    With `network.recurrent` the rows come in sequences instead, and `replay_steps` gives their order in time. A short
    sequence is filled up with its own steps, whose `weight` is 0.
    """

    has_sequences = is_on_policy = True

    def __init__(
        self, algorithm: Algorithm, preprocess: Preprocess, setup: Setup, log: ReplayLog, actor: Actor
    ) -> None:
        self.algorithm, self.preprocess, self.setup, self.log, self.actor = algorithm, preprocess, setup, log, actor
        self.steps = range(0)
        """The step numbers of the rollout that is being collected. A round with steps of prefill is none."""
        self._sampler = make_sampler(setup.spec, log)

    def draw(self, count: int, step: int) -> None:
        self.steps = range(step, step + self.setup.spec.round_steps) if step >= self.setup.prefill else range(0)

    def batches(self) -> Iterable[Transitions]:
        return [self.algorithm.prepare(self.load())] if self.steps else []

    def load(self) -> Transitions:
        log, steps = self.log, np.arange(self.steps.start, self.steps.stop)
        if self.setup.spec.network.recurrent:
            batch = self._load_sequences()
        else:
            stored = self._sampler.load(steps, upcoming=self.actor.stacks())
            batch = Transitions.of(stored, steps, None, self.preprocess, self.setup)
        episodes = log.columns["episode"].read(steps % log.streams, steps // log.streams)
        ended = episodes != np.concatenate([episodes[log.streams :], log.episodes])
        batch.extra["ended"] = to_device(ended[batch.replay_steps - self.steps.start], self.setup.device)
        return batch

    def _load_sequences(self) -> Transitions:
        spec = self.setup.spec
        reader = SequenceSampler(self._sampler, length=spec.sequence_length, burn_in=spec.train.burn_in)
        steps, oldest = reader.covering(self.steps), self.log.window.start
        batch = load_sequences(reader, steps, oldest, None, self.preprocess, self.setup, self.actor.stacks())
        batch.weight = ~batch.extra.pop("repeated") * (steps.size / len(self.steps))
        return batch

    @classmethod
    def example(cls, batch: Transitions) -> Transitions:
        weight = torch.ones_like(batch.reward) if SELECTION in batch.inputs else None
        steps = np.arange(len(batch.reward))
        return replace(batch, weight=weight, replay_steps=steps, extra={"ended": batch.discount == 0})

    def state(self) -> dict[str, Any]:
        return {"steps": [self.steps.start, self.steps.stop]}

    def load_state(self, state: dict[str, Any]) -> None:
        self.steps = range(*state["steps"])


class Minibatches:
    """Several passes over a rollout, each in another random order. A pass leaves out the rows that fill no minibatch.

    A recurrent network's sequences stay whole. Rows are gathered as they are needed, so passes take no memory.
    `grouped` is for `Setup.groups_updates`.
    """

    def __init__(self, rollout: Transitions, size: int, passes: int, seed: int, *, grouped: bool = False) -> None:
        self._rollout, self._size, self._passes, self._seed, self._grouped = rollout, size, passes, seed, grouped

    def __iter__(self) -> Iterator[Transitions]:
        rollout, rng = self._rollout, np.random.default_rng(self._seed)
        sequences, length = _sequences_in(rollout)
        each = min(max(1, self._size // length), sequences)
        input_bytes = sum(part.nbytes for part in rollout.inputs.values())
        group = each * max(1, _GROUP_BYTES * sequences // (each * input_bytes))
        for _ in range(self._passes):
            order = torch.from_numpy(rng.permutation(sequences)[: sequences - sequences % each])
            for chosen in order.split(group):
                yield from _picked(rollout, chosen).split(each * length, grouped=self._grouped)


def map_pieces(
    function: Callable[[Transitions], tuple[Tensor, ...]], rollout: Transitions, *, grouped: bool = False
) -> list[Tensor]:
    """Call `function` on about `ROWS_AT_ONCE` rows at a time, and join its results. Sequences are not cut.

    `grouped` is for `Setup.groups_updates`.
    """
    sequences, length = _sequences_in(rollout)
    each = max(1, ROWS_AT_ONCE // length)
    if grouped and isinstance(function, Captured) and length == 1 and sequences % each == 0:
        return [stacked.flatten(0, 1) for stacked in function.each(rollout, sequences // each)]
    results = [function(_picked(rollout, slice(start, start + each))) for start in range(0, sequences, each)]
    return list(map(torch.cat, zip(*results, strict=True)))


def _sequences_in(batch: Transitions) -> tuple[int, int]:
    """The number and the length of a batch's sequences. Without a recurrent network, each row is one."""
    sequences = len(batch.inputs.get(SELECTION, batch.reward))
    return sequences, len(batch.reward) // sequences


def _picked(batch: Transitions, chosen: Tensor | slice) -> Transitions:
    """The batch of the `chosen` sequences."""
    sequences, _ = _sequences_in(batch)

    def pick(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: pick(each) for name, each in value.items()}
        if isinstance(value, np.ndarray):
            return pick(torch.from_numpy(value)).numpy()
        if value is None:
            return None
        if len(value) != sequences:
            return value.unflatten(0, (sequences, -1))[chosen].flatten(0, 1)
        # `index_select` is the faster, but would not keep the layout of images.
        can_select = isinstance(chosen, Tensor) and value.is_cpu and value.ndim <= 2
        return value.index_select(0, chosen) if can_select else value[chosen]

    return Transitions(*map(pick, batch.columns()))
