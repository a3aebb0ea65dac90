"""How much RAM and disk a run will need, and refusing one that cannot fit."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from dqn_core.algorithms.build import capabilities_of
from dqn_core.algorithms.prefetcher import batches_per_load
from dqn_core.envs.spaces import Observation, Spaces
from dqn_core.errors import InputError
from dqn_core.networks.base import PolicyNetwork
from dqn_core.planning.memory_limits import Limit, address_space_left, memory_limit
from dqn_core.planning.network_size import count_activations, count_weights, count_weights_unbuilt
from dqn_core.replay import Priorities
from dqn_core.replay.layout import Layout
from dqn_core.replay.shards import ChunkCodec
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import is_always_offline, phase_specs

MB = 1 << 20
_FLOAT = 4
_ROUND_LIMIT_MB = 1024
_ACCURACY = 0.2  # a run is refused only if it would not fit although the estimate were this much too high

# Measured with `bench plan`.
_BASE_MB = 950  # Python with torch and Prefect, Prefect's server, the MLflow tracker, and a stage's process
_WORKER_MB = 45
_WEIGHT_COPIES = 14  # online, acting and target networks, gradients and moments, and a checkpoint as it is written
_ACTIVATION_COPIES = 2  # the forward pass, and its gradients


class _Need(NamedTuple):
    size: float
    purpose: str
    keys: str
    """Those that make it smaller."""


def refuse_what_cannot_fit(spec: Spec, spaces: Spaces, free_disk_bytes: float = math.inf) -> None:
    """From arithmetic alone, so it allocates nothing large."""
    for phase in phase_specs(spec).values():
        _limit_round(phase, spaces)
    _require_ram(spec, _needs(spec, spaces, spec.replay.capacity))  # before anything of the network is made
    weights = count_weights_unbuilt(spec, spaces)
    _require_ram(spec, _needs(spec, spaces, spec.replay.capacity, weights))
    # Replay is left out: it compresses, and a run may end before it is full.
    if (kept := 2 * _checkpoint_bytes(weights)) > free_disk_bytes:
        raise InputError(
            f"This run's two checkpoints alone would take {_in_mb(kept)} of disk, but only {_in_mb(free_disk_bytes)} "
            "are free. Free some space, or choose a smaller network."
        )


def estimate(
    spec: Spec, spaces: Spaces, network: PolicyNetwork, imported: int, play: Iterator[Observation]
) -> tuple[int, int]:
    """The bytes of RAM and of disk. `play` yields the observations of a moment of random play.

    It refuses a run whose activations cannot fit, which only the built network tells.
    """
    stored = min(spec.replay.capacity, imported + (0 if is_always_offline(spec) else spec.most_steps or math.inf))
    weights = count_weights(network)
    needs = _needs(spec, spaces, stored, weights, count_activations(network, spaces, spec.env.stack))
    _require_ram(spec, needs)
    layouts = _layouts(spec, spaces)
    sizes = _stored_bytes(layouts, play)
    unfinished = sum(min(stored, spec.env.count * layouts[name].shard_rows) * size for name, size in sizes.items())
    ram = sum(need.size for need in (*needs, *_processes(spec))) + unfinished

    # Shards outlive the window by up to a quarter. A third checkpoint exists while it is written.
    replay = 1.25 * stored * (sum(sizes.values()) + spaces.action_field.nbytes + 4)
    probe = min(spec.eval.q_states, stored) * spec.env.stack * sum(sizes.values())
    priorities = stored * _FLOAT if spec.replay.prioritized else 0
    return int(ram), int(replay + probe + 3 * (priorities + _checkpoint_bytes(weights)) + 2 * weights * _FLOAT)


def _needs(spec: Spec, spaces: Spaces, stored: float, weights: int = 0, activations: int = 0) -> list[_Need]:
    """Those of the training process, in its largest phase, once replay holds `stored` steps."""
    frame = sum(field.nbytes for field in spaces.fields.values())
    chunks = spec.env.count * sum(layout.chunk_bytes for layout in _layouts(spec, spaces).values())
    cache = min(spec.replay.cache_mb * MB, stored * (frame + spaces.action_field.nbytes + 9))
    priorities = stored * Priorities.BYTES_PER_STEP if spec.replay.prioritized else 0
    phases = (_needs_of_phase(phase, spaces, frame, activations) for phase in phase_specs(spec).values())
    return [
        _Need(
            _WEIGHT_COPIES * weights * _FLOAT,
            f"the network's {weights:,} weights, with their copies and the optimiser",
            "network.hidden, or the size of the network's inputs or outputs",
        ),
        _Need(2 * priorities, "replay's priorities, with a checkpoint's copy", "replay.capacity"),
        _Need(max(cache, chunks), "replay's cache", "replay.cache_mb" if cache > chunks else "env.count"),
        *max(phases, key=lambda needs: sum(need.size for need in needs)),
    ]


def _needs_of_phase(spec: Spec, spaces: Spaces, frame: int, activations: int) -> list[_Need]:
    agent, batch, count, raw = spec.agent, spec.train.batch_size, spec.env.count, frame * spec.env.stack
    # Of one observation. A GPU holds these in its own memory.
    float_bytes = 0 if spec.device != "cpu" and torch.cuda.is_available() else _FLOAT
    widths = (
        float(np.sum(part.categories[1], dtype=float)) if part.categories else math.prod(part.field.shape)
        for part in spaces.parts.values()
    )
    inputs, outputs = sum(widths) * spec.env.stack * float_bytes, activations * float_bytes
    pairs = {"c51": agent.atoms, "quantile": agent.atoms, "iqn": agent.iqn.samples}.get(agent.loss, 0) ** 2

    # Plain DQN works its targets out as a batch is loaded, and then drops the next observations.
    is_plain = capabilities_of(spec).early_targets and agent.target.kind == "hard" and agent.loss != "iqn"
    drops_next = is_plain and not (agent.double or spec.network.noisy)
    rounds = 2 if spec.train.overlap else 1  # one is learned from while the next is loaded
    held = rounds * _batches(spec) * batch * inputs * (1 if drops_next else 2)
    loading = min(_batches(spec), batches_per_load(spec, frame)) * batch
    smaller = "env.stack or the size of an observation"
    return [
        _Need(
            held + loading * (4 * raw + 2 * inputs),
            "a round's batches" + (", one-hot" if any(part.categories for part in spaces.parts.values()) else ""),
            f"train.batch_size, train.round_steps, {smaller}",
        ),
        _Need(
            max(_ACTIVATION_COPIES * batch * (outputs + pairs * float_bytes), loading * outputs),
            "an update's activations",
            "train.batch_size, or the width of the network or of its distribution",
        ),
        _Need(count * (4 * raw + 2 * inputs + outputs), "the environments' frame stacks", f"env.count, {smaller}"),
    ]


def _processes(spec: Spec) -> list[_Need]:
    workers = max(phase.env.workers for phase in phase_specs(spec).values())
    if any(stage.row.evaluates for stage in spec.pipeline.values()):  # it starts workers of its own
        workers += min(workers, spec.eval.episodes)
    return [
        _Need(_BASE_MB * MB, "Python with torch, Prefect and MLflow", ""),
        _Need(workers * _WORKER_MB * MB, "the worker processes", "env.workers"),
    ]


def _require_ram(spec: Spec, needs: list[_Need]) -> None:
    _require_within(memory_limit(), [*needs, *_processes(spec)])
    if left := address_space_left():
        _require_within(left, needs)


def _require_within(limit: Limit, needs: list[_Need]) -> None:
    if (total := sum(need.size for need in needs)) * (1 - _ACCURACY) > limit.size:
        most = max(needs)
        raise InputError(
            f"This run would need about {_in_mb(total)} of RAM, but {limit.source} {_in_mb(limit.size)}. The largest "
            f"part, {_in_mb(most.size)}, is for {most.purpose}.{f' Lower {most.keys}.' if most.keys else ''}"
        )


def _in_mb(size: float) -> str:
    return f"{size / MB:,.0f} MB"


def _checkpoint_bytes(weights: int) -> int:
    """The online and target networks, and the optimiser's two moments."""
    return 4 * weights * _FLOAT


def _batches(spec: Spec) -> int:
    return math.ceil(spec.round_steps / spec.train.steps_per_update)


def _limit_round(spec: Spec, spaces: Spaces) -> None:
    elements = sum(math.prod(field.shape) for field in spaces.fields.values()) * spec.env.stack
    batches = _batches(spec)
    size = batches * spec.train.batch_size * elements * 2 * _FLOAT
    if size > _ROUND_LIMIT_MB * MB and batches > 1:
        raise InputError(
            f"A round's {batches:,} batches would take {_in_mb(size)} of RAM, over the limit of "
            f"{_ROUND_LIMIT_MB:,}. Lower train.round_steps, env.count or train.batch_size."
        )


def _layouts(spec: Spec, spaces: Spaces) -> dict[str, Layout]:
    streams = spec.env.count
    return {name: Layout.choose(f, streams, spec.replay.capacity // streams) for name, f in spaces.fields.items()}


def _stored_bytes(layouts: dict[str, Layout], play: Iterator[Observation]) -> dict[str, float]:
    """What each part of an observation takes on disk. It holds one chunk of each at a time."""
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
