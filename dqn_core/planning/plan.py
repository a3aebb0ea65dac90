"""Checking a spec against its simulator and this machine, and estimating its cost, without creating anything."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from dqn_core.algorithms.build import build_network, is_built_in, learns_from_rollouts, with_all_options
from dqn_core.algorithms.trial import try_algorithm
from dqn_core.datasets.sources import is_file_reference
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.sharing import refuse_shared_state
from dqn_core.envs.spaces import Spaces
from dqn_core.networks.tensors import count_weights
from dqn_core.planning.closed_loop import check_closed_loop
from dqn_core.planning.code_checks import check_own_code, check_tasks
from dqn_core.planning.fitting import with_fitted_parameters
from dqn_core.planning.memory_limits import in_mb, memory_limit
from dqn_core.planning.recorded import keeps_all_imports, sources_of, spaces_and_rows
from dqn_core.planning.simulator_checks import check_hindsight, check_simulators, random_play
from dqn_core.planning.sizes import estimate, refuse_what_cannot_fit
from dqn_core.planning.stage_checks import check_stages, stage_warnings
from dqn_core.runs.workspace import Workspace
from dqn_core.session.warm_start import initial_weights
from dqn_core.spec.idle_keys import idle_keys
from dqn_core.spec.model import AS_STATED, Spec
from dqn_core.spec.reading.load import apply_override
from dqn_core.spec.reading.yaml_text import Document
from dqn_core.training.machine import Machine, expected_machine
from dqn_core.training.provenance import pinned


@dataclass(frozen=True)
class Plan:
    spec: Spec
    """The spec as it will be stored: with absolute paths, fitted parameters, and room for all of an offline run's
    data."""
    spaces: Spaces
    machine: Machine
    parameters: int
    ram_bytes: int
    disk_bytes: int
    free_disk_bytes: int
    findings: list[str]
    """What a trial of the simulator has shown."""

    @property
    def warnings(self) -> list[str]:
        found = [*self.findings, *idle_keys(self.spec), *stage_warnings(self.spec)]
        if self.disk_bytes > self.free_disk_bytes:
            found.append(
                f"This run will need about {in_mb(self.disk_bytes)} of disk, but only "
                f"{in_mb(self.free_disk_bytes)} are free. Lower replay.capacity, or free some space."
            )
        if self.ram_bytes > (total := memory_limit().size):
            found.append(f"This run will need about {in_mb(self.ram_bytes)} of RAM, of {in_mb(total)}.")
        if self.spec.stop.steps and self.spec.stop.steps <= self.spec.replay.prefill and not sources_of(self.spec):
            found.append("stop.steps is not above replay.prefill, so this run will stop before it learns anything.")
        elif learns_from_rollouts(self.spec) and (steps := self.spec.max_steps):
            size = self.spec.round_steps
            if steps <= (first := size * (math.ceil(self.spec.replay.prefill / size) + 1)):
                found.append(
                    f"stop.steps is not above {first:,}, where the first rollout ends, so this run will stop before "
                    "it learns anything. Raise it, or lower train.round_steps."
                )
        return found


def make_plan(spec: Spec, workspace: Workspace, folder: Path | None = None) -> Plan:
    """Check the spec of a new run. Its relative paths start at `folder`, by default the current one."""
    with pinned(spec):
        return _make_plan(spec, workspace, folder)


def _make_plan(spec: Spec, workspace: Workspace, folder: Path | None) -> Plan:
    check_stages(spec)
    check_own_code(spec)
    spec = with_fitted_parameters(with_absolute_paths(spec, folder or Path()), folder or Path())
    spaces, imported = spaces_and_rows(spec, workspace)
    check_simulators(spec, spaces)
    findings = check_hindsight(spec) + check_closed_loop(spec)
    if spec.env.name:
        EnvFactory(spec.env).check_count()
    if keeps_all_imports(spec):
        capacity = max(spec.replay.capacity, imported)
        spec = spec.model_copy(update={"replay": spec.replay.model_copy(update={"capacity": capacity})})
    existing = next(path for path in (workspace.runs_path, *workspace.runs_path.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    refuse_what_cannot_fit(spec, spaces, free)
    check_tasks(spec, spaces)
    network = build_network(spec, spaces)
    if not is_built_in(spec):
        spec = with_all_options(spec)
        try_algorithm(spec, spaces)
    if spec.init.weights:
        initial_weights(spec.init.weights, workspace.runs_path, network, spec, spaces)
    machine = expected_machine(spec, network)
    if spec.env.name:
        refuse_shared_state(spec.env)
    ram, disk = estimate(spec, spaces, network, machine.device, imported, random_play(spec, spaces, findings))
    return Plan(spec, spaces, machine, count_weights(network), ram, disk, free, findings)


def with_absolute_paths(spec: Spec, folder: Path) -> Spec:
    document = Document(spec.to_json())
    sources = {key: data.file for key, data in sources_of(spec).items()}
    for key, reference in {"init.weights": spec.init.weights, **sources}.items():
        if reference and is_file_reference(reference):
            apply_override(document, key, str((folder / Path(reference).expanduser()).resolve()))
    for key, file in spec.env.plant.files.items() if spec.env.plant else ():
        apply_override(document, f"env.plant.{key}", str((folder / Path(file).expanduser()).resolve()))
    return Spec.model_validate(document.data, context=AS_STATED)
