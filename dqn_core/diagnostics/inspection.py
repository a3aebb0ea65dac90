"""A look inside a run's replay: what is stored, and what the network makes of it."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from dqn_core.diagnostics.replay_figure import Sample, draw_replay_figure
from dqn_core.diagnostics.replay_stats import replay_stats
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import CorruptError, InputError
from dqn_core.networks.preprocess import Preprocess
from dqn_core.networks.tensors import load_weights, observation_to_device, to_array
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.replay import Batch, ReplayLog, Sampler
from dqn_core.runs.documents import Json
from dqn_core.runs.run import Run
from dqn_core.spec.model import Spec

SAMPLES = 12

_MAX_NUMBERS = 8 << 20  # in all samples together; large observations get fewer


def inspect_run(run: Run, path: Path, seed: int) -> Json:
    """Draw the replay figure of the last checkpoint's replay, and return its counts. The run may be live."""
    record = run.record()
    spec, spaces = Spec.model_validate(record["spec"]), Spaces.from_json(record["spaces"])
    policy, stats, batch = _read(run, spec, spaces, seed)
    captions = list(map(_caption, batch.action, batch.reward, batch.discount))
    inputs = network_inputs(spec, spaces, batch, policy.weights)
    draw_replay_figure(path, f"{run.name} at step {policy.step:,}", inputs, captions, stats)
    return {"name": run.name, "step": policy.step, **stats, "path": str(path)}


def network_inputs(spec: Spec, spaces: Spaces, batch: Batch, weights: Mapping[str, np.ndarray]) -> dict[str, Sample]:
    """Run a batch through the network's own preprocessing, whose running statistics are among `weights`.

    Images and matrices keep their height and width.
    """
    preprocess, stack = Preprocess(spaces, spec.network, spec.env.stack), spec.env.stack
    load_weights(preprocess, {name: weights[f"preprocess.{name}"] for name in preprocess.state_dict()})
    samples = {}
    for name, tensor in preprocess(observation_to_device(batch.observation, torch.device("cpu"))).items():
        values, part = to_array(tensor.float()), spaces.parts[name]
        if name in preprocess.images:
            frames = values.reshape(len(values), -1, 3 if values.shape[1] == 3 * stack else 1, *values.shape[2:])
            samples[name] = Sample("image", np.moveaxis(frames, 2, -1))
        elif len(part.field.shape) > 1 and not part.categories:
            samples[name] = Sample("matrix", values.reshape(len(values), stack, part.field.shape[0], -1, 1))
        else:
            samples[name] = Sample("vector", values.reshape(len(values), -1))
    return samples


def _caption(action: np.ndarray, reward: float, discount: float) -> str:
    numbers = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in np.ravel(action).tolist()]
    shown = numbers[0] if len(numbers) == 1 else f"({', '.join(numbers[:2])}{', …' if numbers[2:] else ''})"
    return f"action {shown}, reward {reward:.3g}{'' if discount else ', end'}"


def _read(run: Run, spec: Spec, spaces: Spaces, seed: int) -> tuple[PolicyFile, Json, Batch]:
    numbers = sum(map(math.prod, Preprocess(spaces, spec.network, spec.env.stack).shapes.values()))
    count = max(1, min(SAMPLES, _MAX_NUMBERS // numbers))
    while True:
        checkpoint = run.checkpoints.latest()
        if checkpoint is None:
            raise InputError(f"Run '{run.name}' has no checkpoint yet.")
        try:
            with ReplayLog.open(run.replay_path, checkpoint.manifest["replay"], cache_bytes=0) as log:
                sampler = Sampler(log, stack=spec.env.stack)
                if not (ready := sampler.ready):
                    raise InputError(f"Run '{run.name}' has stored no transitions yet.")
                picks = np.random.default_rng(seed).choice(len(ready), min(count, len(ready)), replace=False)
                batch = sampler.load(ready.start + np.sort(picks))
                return read_policy_file(checkpoint.policy_path), replay_stats(log, spaces.action), batch
        except CorruptError:
            if checkpoint.path.exists():  # otherwise a live run has moved on, and deleted what was being read
                raise
