"""Checking a spec against its simulator and this machine, and estimating its cost. It creates nothing."""

import math
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from dqn_core.algorithms.build import algorithm_class, build_network, is_built_in, with_all_options
from dqn_core.algorithms.trial import try_algorithm
from dqn_core.config.edges import referenced_stages
from dqn_core.config.idle_keys import idle_keys
from dqn_core.config.kinds import built_in_kind
from dqn_core.config.load import apply_override
from dqn_core.config.spec import Spec
from dqn_core.config.stage_specs import is_always_offline, phase_specs
from dqn_core.config.yaml_text import Document
from dqn_core.datasets.npz import NpzFile
from dqn_core.datasets.sources import is_file_reference, open_source
from dqn_core.envs.actions import random_actions
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.spaces import Observation, Spaces, space_from_json
from dqn_core.errors import InputError, SimulatorError
from dqn_core.pipeline.checks import check_stage_settings, check_stages, stage_warnings
from dqn_core.pipeline.warm_start import initial_weights
from dqn_core.replay import Field, Priorities
from dqn_core.replay.layout import Layout
from dqn_core.replay.shards import ChunkCodec
from dqn_core.runs.workspace import Workspace
from dqn_core.training.machine import Machine, probe_machine

_MB = 1 << 20
_BASE_MB = 1100  # Python with torch and Prefect, Prefect's server, the MLflow tracker, and a stage's process
_WORKER_MB = 80
_ROUND_LIMIT_MB = 1024
_TRIAL_STEPS = 256
_TRIAL_SECONDS = 1.0


@dataclass(frozen=True)
class Plan:
    spec: Spec
    """As it will be stored: paths are absolute, and an offline run's capacity holds all its data."""
    spaces: Spaces
    machine: Machine
    parameters: int
    ram_bytes: int
    disk_bytes: int
    free_disk_bytes: int

    @property
    def warnings(self) -> list[str]:
        found = [*idle_keys(self.spec), *stage_warnings(self.spec)]
        if self.disk_bytes > self.free_disk_bytes:
            found.append(
                f"This run will need about {self.disk_bytes / _MB:,.0f} MB of disk, but only "
                f"{self.free_disk_bytes / _MB:,.0f} MB are free. Lower replay.capacity, or free some space."
            )
        if self.ram_bytes > (total := psutil.virtual_memory().total):
            found.append(f"This run will need about {self.ram_bytes / _MB:,.0f} MB of RAM, of {total / _MB:,.0f} MB.")
        if self.spec.stop.steps and self.spec.stop.steps <= self.spec.replay.prefill and not _sources(self.spec):
            found.append("stop.steps is not above replay.prefill, so this run will stop before it learns anything.")
        return found


def check_algorithm(spec: Spec) -> None:
    """What the spec's own checks leave out, since it needs a user's class to be imported."""
    algorithm_class(spec)
    if kind := built_in_kind(spec.agent.kind):
        try:
            spec.check_keys_for(kind)
        except ValueError as error:
            raise InputError(f"{error}.") from None


def make_plan(spec: Spec, workspace: Workspace, folder: Path | None = None) -> Plan:
    """Relative paths in `init` and `import_data` start at `folder`, by default the current one."""
    check_stages(spec)
    check_algorithm(spec)
    spec = _with_absolute_paths(spec, folder or Path())
    spaces, imported = _spaces_and_rows(spec, workspace)
    check_stage_settings(spec, spaces)
    phases = phase_specs(spec).values()
    if any(phase.init.offline for phase in phases):
        capacity = max(spec.replay.capacity, imported)
        spec = spec.model_copy(update={"replay": spec.replay.model_copy(update={"capacity": capacity})})
    network = build_network(spec, spaces)
    if not is_built_in(spec):
        spec = with_all_options(spec, spaces)
        try_algorithm(spec, spaces)
    if spec.init.weights:
        initial_weights(spec.init.weights, workspace.runs_path, network, spec)
    machine = probe_machine(spec, network)
    parameters = sum(parameter.numel() for parameter in network.parameters())

    stored = min(spec.replay.capacity, imported + (0 if is_always_offline(spec) else spec.most_steps or math.inf))
    raw_bytes = sum(field.nbytes for field in spaces.fields.values()) + spaces.action_field.nbytes + 9
    priorities = stored * Priorities.BYTES_PER_STEP if spec.replay.prioritized else 0
    ram: float = (_BASE_MB + _WORKER_MB * spec.env.workers) * _MB + 2 * max(_round_bytes(p, spaces) for p in phases)
    ram += min(spec.replay.cache_mb * _MB, stored * raw_bytes) + 2 * priorities + parameters * 4 * 12
    columns = _observation_columns(spec, spaces)
    ram += sum(min(stored, spec.env.count * layout.shard_rows) * size for layout, size in columns)  # unfinished shards
    step_bytes = sum(size for _, size in columns) + spaces.action_field.nbytes + 4
    # Shards outlive the window by up to a quarter. A third checkpoint exists while it is written.
    disk = 1.25 * stored * step_bytes + 3 * (priorities + parameters * 4 * 6)
    existing = next(path for path in (workspace.runs_path, *workspace.runs_path.parents) if path.exists())
    return Plan(spec, spaces, machine, parameters, int(ram), int(disk), shutil.disk_usage(existing).free)


def _sources(spec: Spec) -> dict[str, str]:
    """The recorded transitions that are known before the run, by the key that names them."""
    found = {"init.replay": spec.init.replay} if spec.init.replay else {}
    for name, stage in spec.pipeline.items():
        if stage.task == "import_data" and not referenced_stages(stage.arguments, spec.pipeline):
            found[f"pipeline.{name}.with.file"] = stage.arguments["file"]
    return found


def _with_absolute_paths(spec: Spec, folder: Path) -> Spec:
    document = Document(spec.to_json())
    for key, reference in {"init.weights": spec.init.weights, **_sources(spec)}.items():
        if reference and is_file_reference(reference):
            apply_override(document, key, str((folder / Path(reference).expanduser()).resolve()))
    return Spec.model_validate(document.data)


def _spaces_and_rows(spec: Spec, workspace: Workspace) -> tuple[Spaces, int]:
    """The run's spaces, and how many transitions it imports."""
    sources = [open_source(reference, workspace.runs_path, key) for key, reference in _sources(spec).items()]
    if spec.env.name or not sources:
        spaces = EnvFactory(spec.env).spaces()
    elif isinstance(first := sources[0], NpzFile):
        declared = spec.init.action_space and space_from_json(spec.init.action_space, "init.action_space")
        kind = built_in_kind(spec.agent.kind)
        spaces = first.infer_spaces(discrete=kind.discrete if kind else None, action=declared or None)
    else:
        spaces = first.spaces
    for source in sources:
        source.check(spaces)
    return spaces, sum(source.rows for source in sources)


def _round_bytes(spec: Spec, spaces: Spaces) -> int:
    """One round's batches, as floats."""
    elements = sum(math.prod(field.shape) for field in spaces.fields.values()) * spec.env.stack
    batches = math.ceil(spec.round_steps / spec.train.steps_per_update)
    size = batches * spec.train.batch_size * elements * 2 * 4
    if size > _ROUND_LIMIT_MB * _MB and batches > 1:
        raise InputError(
            f"A round's {batches:,} batches would take {size / _MB:,.0f} MB of RAM, over the limit of "
            f"{_ROUND_LIMIT_MB:,}. Lower train.round_steps, env.count or train.batch_size."
        )
    return size


def _observation_columns(spec: Spec, spaces: Spaces) -> list[tuple[Layout, float]]:
    """Each part's layout and stored bytes per step, measured by compressing a moment of random play."""
    seen: list[Observation] = []
    if spec.env.name:
        rng = np.random.default_rng(0)
        try:
            with EnvPool(EnvFactory(spec.env), [0]) as pool:
                pool.start()
                deadline = time.monotonic() + _TRIAL_SECONDS  # only now, since starting can take longer than that
                while len(seen) < _TRIAL_STEPS and time.monotonic() < deadline:
                    seen.append(pool.step({0: random_actions(spaces.action, 1, rng)[0]})[0].observation)
        except SimulatorError:
            pass  # the run meets it too, and records it as its failure
    codec, streams = ChunkCodec(), spec.env.count

    def column(name: str, field: Field) -> tuple[Layout, float]:
        layout = Layout.choose(field, streams, spec.replay.capacity // streams)
        rows = layout.chunk_rows
        chunks = (np.stack([step[name] for step in seen[at : at + rows]]) for at in range(0, len(seen), rows))
        return layout, sum(len(codec.encode(chunk)) + 20 for chunk in chunks) / len(seen) if seen else field.nbytes

    return [column(name, field) for name, field in spaces.fields.items()]
