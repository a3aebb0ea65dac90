"""What a run needs RAM for, and refusing a run that needs more than it may take."""

import math
from typing import NamedTuple

import numpy as np

from dqn_core.algorithms.build import capabilities_of, learns_from_rollouts
from dqn_core.algorithms.prefetcher import batches_per_load, history_share
from dqn_core.algorithms.rollout import ROWS_AT_ONCE
from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.probing import plant_of
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.planning.memory_limits import MB, Limit, address_space_left, in_mb, memory_limit
from dqn_core.replay import Priorities
from dqn_core.replay.layout import Layout
from dqn_core.spec.model import Spec
from dqn_core.spec.stage_specs import phase_specs

FLOAT_BYTES = 4
_ROUND_LIMIT_MB = 1024
_ACCURACY = 0.2  # a run is refused only if it would not fit although the estimate were this much too high

# Measured with `bench plan`.
_BASE_MB = 950  # Python with torch and Prefect, Prefect's server, the MLflow tracker, and a stage's process
_WORKER_MB = 45
_NUMBA_MB = 70  # in each process that plays a compiled plant
_WEIGHT_COPIES = 14  # online, acting and target networks, gradients and moments, and a checkpoint as it is written
_ACTIVATION_COPIES = 2  # the forward pass, and its gradients
_CONTROLLER_COPIES = 5  # of each step's stack in a closed loop, with those that its scales are taken from


class _Need(NamedTuple):
    size: float
    purpose: str
    keys: str
    """The keys of the spec that make this need smaller."""


def require_ram(
    spec: Spec, spaces: Spaces, stored: float, weights: int = 0, activations: int = 0, *, on_gpu: bool
) -> float:
    """Return the bytes that a run takes once replay holds `stored` steps, or raise if it cannot have that many."""
    training = _needs_of_training(spec, spaces, stored, weights, activations, on_gpu=on_gpu)
    needs = [*training, *_needs_of_processes(spec)]
    _require_within(memory_limit(), needs)
    if left := address_space_left():
        _require_within(left, training)
    return sum(need.size for need in needs)


def _needs_of_training(
    spec: Spec, spaces: Spaces, stored: float, weights: int, activations: int, *, on_gpu: bool
) -> list[_Need]:
    """What the training process needs in its largest phase."""
    frame = sum(field.nbytes for field in spaces.fields.values())
    chunks = spec.env.count * sum(layout.chunk_bytes for layout in replay_layouts(spec, spaces).values())
    cache = min(spec.replay.cache_mb * MB, stored * (frame + spaces.action_field.nbytes + 9))
    priorities = stored * Priorities.BYTES_PER_STEP if spec.replay.prioritized else 0
    gru_key = "network.recurrent.size, " if spec.network.recurrent else ""
    phases = (_needs_of_phase(phase, spaces, frame, activations, on_gpu=on_gpu) for phase in phase_specs(spec).values())
    return [
        _Need(
            _WEIGHT_COPIES * weights * FLOAT_BYTES,
            f"the network's {weights:,} weights, with their copies and the optimiser",
            f"network.hidden, {gru_key}or the size of the network's inputs or outputs",
        ),
        _Need(2 * priorities, "replay's priorities, with a checkpoint's copy", "replay.capacity"),
        _Need(max(cache, chunks), "replay's cache", "replay.cache_mb" if cache > chunks else "env.count"),
        *max(phases, key=lambda needs: sum(need.size for need in needs)),
    ]


def _needs_of_phase(spec: Spec, spaces: Spaces, frame: int, activations: int, *, on_gpu: bool) -> list[_Need]:
    if spec.simulates:
        row = PlantBatch(plant_of(spec.env)).columns.width * np.dtype(float).itemsize
        steps = spec.round_steps * (row + _CONTROLLER_COPIES * frame * spec.env.stack)
        return [_Need(steps, "the steps that a gradient goes back through", "env.count or env.stack")]
    agent, batch, count, raw = spec.agent, spec.train.batch_size, spec.env.count, frame * spec.env.stack
    # `inputs` and `outputs` are the bytes of one observation. A GPU holds them in its own memory.
    float_bytes = 0 if on_gpu else FLOAT_BYTES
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
    history = history_share(spec)
    marks = 2 * spec.history_length * float_bytes if history else 0  # of each row's two positions in its history
    held = rounds * _batches(spec) * batch * (inputs * (history + (1 if drops_next else 2)) + marks)
    loading = preparing = min(_batches(spec), batches_per_load(spec, frame, on_gpu=on_gpu)) * batch
    if learns_from_rollouts(spec):  # it is loaded whole, and its minibatches are gathered from it in turn
        held, loading, preparing = batch * inputs * (1 + history), spec.round_steps, ROWS_AT_ONCE
        batch = min(batch, spec.round_steps)
    smaller, shorter = "env.stack or the size of an observation", "train.burn_in, " if history else ""
    return [
        _Need(
            held + loading * (1 + history) * (4 * raw + 2 * inputs),
            "a round's batches" + (", one-hot" if any(part.categories for part in spaces.parts.values()) else ""),
            f"train.batch_size, {shorter}train.round_steps, {smaller}",
        ),
        _Need(
            max(_ACTIVATION_COPIES * batch * (outputs + pairs * float_bytes), preparing * outputs),
            "an update's activations",
            f"train.batch_size, {shorter}or the width of the network or of its distribution",
        ),
        _Need(count * (4 * raw + 2 * inputs + outputs), "the environments' frame stacks", f"env.count, {smaller}"),
    ]


def _needs_of_processes(spec: Spec) -> list[_Need]:
    workers = max(phase.env.workers for phase in phase_specs(spec).values())
    if any(stage.row.evaluates for stage in spec.pipeline.values()):  # it starts workers of its own
        workers += min(workers, spec.eval.episodes)
    is_compiled = bool((plant := spec.env.plant) and plant.compile and not plant.fmu)
    return [
        _Need(is_compiled * (2 + workers) * _NUMBA_MB * MB, "compiled plants", "env.workers" if workers else ""),
        _Need(_BASE_MB * MB, "Python with torch, Prefect and MLflow", ""),
        _Need(workers * _WORKER_MB * MB, "the worker processes", "env.workers"),
    ]


def _require_within(limit: Limit, needs: list[_Need]) -> None:
    if (total := sum(need.size for need in needs)) * (1 - _ACCURACY) > limit.size:
        largest = max(needs)
        cure = f" Lower {largest.keys}." if largest.keys else ""
        raise InputError(
            f"This run would need about {in_mb(total)} of RAM, but {limit.source} {in_mb(limit.size)}. The largest "
            f"part, {in_mb(largest.size)}, is for {largest.purpose}.{cure}"
        )


def _batches(spec: Spec) -> int:
    return 0 if spec.simulates else math.ceil(spec.round_steps / spec.train.steps_per_update)


def refuse_huge_round(spec: Spec, spaces: Spaces) -> None:
    elements = sum(math.prod(field.shape) for field in spaces.fields.values()) * spec.env.stack
    if learns_from_rollouts(spec):  # its size is the user's own choice, which `require_ram` holds to the machine's
        return
    batches = _batches(spec)
    size = batches * spec.train.batch_size * elements * (2 + history_share(spec)) * FLOAT_BYTES
    if size > _ROUND_LIMIT_MB * MB and batches > 1:
        raise InputError(
            f"A round's {batches:,} batches would take {in_mb(size)} of RAM, over the limit of "
            f"{_ROUND_LIMIT_MB:,}. Lower train.round_steps, env.count or train.batch_size."
        )


def replay_layouts(spec: Spec, spaces: Spaces) -> dict[str, Layout]:
    streams = spec.env.count
    return {name: Layout.choose(f, streams, spec.replay.capacity // streams) for name, f in spaces.fields.items()}
