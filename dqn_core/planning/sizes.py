"""How much RAM and disk a run will need, and refusing one that cannot fit."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch

from dqn_core.algorithms.build import learns_from_rollouts
from dqn_core.algorithms.prefetcher import history_share
from dqn_core.envs.spaces import Observation, Spaces
from dqn_core.errors import InputError
from dqn_core.networks.base import PolicyNetwork
from dqn_core.networks.tensors import count_weights
from dqn_core.planning.memory_limits import in_mb
from dqn_core.planning.network_size import count_activations, count_weights_unbuilt
from dqn_core.planning.ram import FLOAT_BYTES, refuse_huge_round, replay_layouts, require_ram
from dqn_core.replay.layout import Layout
from dqn_core.replay.shards import ChunkCodec
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import is_always_offline, phase_specs

_STEPS_PER_SECOND = 1000  # a high guess for images. Other observations take little disk at any speed


def refuse_what_cannot_fit(spec: Spec, spaces: Spaces, free_disk_bytes: float = math.inf) -> None:
    """Refuse a run that is too large for RAM or disk. This is arithmetic alone, and allocates nothing large."""
    for phase in phase_specs(spec).values():
        refuse_huge_round(phase, spaces)
    may_use_gpu = spec.device != "cpu" and torch.cuda.is_available()  # only the built network settles it
    require_ram(spec, spaces, spec.replay.capacity, on_gpu=may_use_gpu)  # before anything of the network is made
    weights = count_weights_unbuilt(spec, spaces)
    require_ram(spec, spaces, spec.replay.capacity, weights, on_gpu=may_use_gpu)
    # Replay is left out: it compresses, and a run may end before it is full.
    if (kept := 2 * _checkpoint_bytes(weights)) > free_disk_bytes:
        raise InputError(
            f"This run's two checkpoints alone would take {in_mb(kept)} of disk, but only {in_mb(free_disk_bytes)} "
            "are free. Free some space, or choose a smaller network."
        )


def estimate(
    spec: Spec, spaces: Spaces, network: PolicyNetwork, device: str, imported: int, play: Iterator[Observation]
) -> tuple[int, int]:
    """The bytes of RAM and of disk. `play` yields the observations of a moment of random play.

    A run whose activations cannot fit is refused here, since only the built network tells their size.
    """
    stored = min(spec.replay.capacity, imported + (0 if is_always_offline(spec) else spec.max_steps or math.inf))
    weights = count_weights(network)
    activations = count_activations(network, spaces, spec.env.stack, history_share(spec))
    ram = require_ram(spec, spaces, stored, weights, activations, on_gpu=device.startswith("cuda"))
    layouts = replay_layouts(spec, spaces)
    sizes = _stored_bytes(layouts, play)
    # Each stream's unfinished shard is in RAM.
    ram += sum(min(stored, spec.env.count * layouts[name].shard_rows) * size for name, size in sizes.items())

    # Shards outlive the window by up to a quarter. A third checkpoint exists while it is written.
    replay = (1.25 * stored + _awaiting_deletion(spec, stored)) * (sum(sizes.values()) + spaces.action_field.nbytes + 4)
    probe = min(spec.eval.q_states, stored) * (history_share(spec) or 1) * spec.env.stack * sum(sizes.values())
    priorities = stored * FLOAT_BYTES if spec.replay.prioritized else 0
    return int(ram), int(replay + probe + 3 * (priorities + _checkpoint_bytes(weights)) + 2 * weights * FLOAT_BYTES)


def _awaiting_deletion(spec: Spec, stored: float) -> float:
    """The steps that only the two checkpoints still need. They count beside the small window of rollouts alone."""
    if not learns_from_rollouts(spec):
        return 0
    between = min(spec.epoch_steps, spec.train.checkpoint_seconds * _STEPS_PER_SECOND)
    return min(2 * between, (spec.max_steps or math.inf) - stored)


def _checkpoint_bytes(weights: int) -> int:
    """The online and target networks, and the optimiser's two moments."""
    return 4 * weights * FLOAT_BYTES


def _stored_bytes(layouts: dict[str, Layout], play: Iterator[Observation]) -> dict[str, float]:
    """The bytes that each part of an observation takes on disk, found by compressing `play` a chunk at a time."""
    codec, totals, steps = ChunkCodec(), Counter[str](), 0
    chunks: dict[str, list[np.ndarray]] = {name: [] for name in layouts}

    def compress(name: str) -> None:
        totals[name] += len(codec.encode(np.stack(chunks[name]))) + 20  # with its checksum and its entry in the index
        chunks[name].clear()

    for observation in play:
        steps += 1
        for name, rows in chunks.items():
            rows.append(observation[name])
            if len(rows) == layouts[name].chunk_rows:
                compress(name)
    for name in filter(chunks.get, chunks):
        compress(name)
    return {name: totals[name] / steps if steps else layout.field.nbytes for name, layout in layouts.items()}
