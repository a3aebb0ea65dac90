"""Checking a spec against its simulator and this machine, and estimating its cost. It creates nothing."""

import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dqn_core.algorithms.build import algorithm_class, build_network, is_built_in, with_all_options
from dqn_core.algorithms.trial import try_algorithm
from dqn_core.datasets.sources import is_file_reference
from dqn_core.envs.actions import random_action
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool
from dqn_core.envs.sharing import refuse_shared_state
from dqn_core.envs.spaces import Observation, Spaces
from dqn_core.errors import InputError, SimulatorError
from dqn_core.planning.checks import check_stage_settings, check_stages, check_tasks, stage_warnings
from dqn_core.planning.memory_limits import memory_limit
from dqn_core.planning.recorded import keeps_all_imports, sources_of, spaces_and_rows
from dqn_core.planning.simulator_checks import check_simulators
from dqn_core.planning.sizes import MB, estimate, refuse_what_cannot_fit
from dqn_core.runs.workspace import Workspace
from dqn_core.session.warm_start import initial_weights
from dqn_core.spec.idle_keys import idle_keys
from dqn_core.spec.kinds import kind_of
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.load import apply_override
from dqn_core.spec.reading.yaml_text import Document
from dqn_core.training.machine import Machine, expected_machine
from dqn_core.training.provenance import pinned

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
    findings: list[str]
    """What a trial of the simulator has shown."""

    @property
    def warnings(self) -> list[str]:
        found = [*self.findings, *idle_keys(self.spec), *stage_warnings(self.spec)]
        if self.disk_bytes > self.free_disk_bytes:
            found.append(
                f"This run will need about {self.disk_bytes / MB:,.0f} MB of disk, but only "
                f"{self.free_disk_bytes / MB:,.0f} MB are free. Lower replay.capacity, or free some space."
            )
        if self.ram_bytes > (total := memory_limit().size):
            found.append(f"This run will need about {self.ram_bytes / MB:,.0f} MB of RAM, of {total / MB:,.0f} MB.")
        if self.spec.stop.steps and self.spec.stop.steps <= self.spec.replay.prefill and not sources_of(self.spec):
            found.append("stop.steps is not above replay.prefill, so this run will stop before it learns anything.")
        return found


def check_algorithm(spec: Spec) -> None:
    """What the spec's own checks leave out, since it needs a user's class to be imported."""
    algorithm_class(spec)
    if kind := kind_of(spec.agent.kind):
        try:
            spec.check_keys_for(kind)
        except ValueError as error:
            raise InputError(f"{error}.") from None


def make_plan(spec: Spec, workspace: Workspace, folder: Path | None = None) -> Plan:
    """Relative paths in `init` and `import_data` start at `folder`, by default the current one."""
    with pinned(spec):
        return _make_plan(spec, workspace, folder)


def _make_plan(spec: Spec, workspace: Workspace, folder: Path | None) -> Plan:
    check_stages(spec)
    check_algorithm(spec)
    spec = _with_absolute_paths(spec, folder or Path())
    spaces, imported = spaces_and_rows(spec, workspace)
    check_stage_settings(spec, spaces)
    check_simulators(spec, spaces)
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
    parameters = sum(parameter.numel() for parameter in network.parameters())

    if spec.env.name:
        refuse_shared_state(spec.env)
    findings: list[str] = []
    ram, disk = estimate(spec, spaces, network, imported, _random_play(spec, spaces, findings))
    return Plan(spec, spaces, machine, parameters, ram, disk, free, findings)


def _with_absolute_paths(spec: Spec, folder: Path) -> Spec:
    document = Document(spec.to_json())
    for key, reference in {"init.weights": spec.init.weights, **sources_of(spec)}.items():
        if reference and is_file_reference(reference):
            apply_override(document, key, str((folder / Path(reference).expanduser()).resolve()))
    for key, file in spec.env.plant.files.items() if spec.env.plant else ():
        apply_override(document, f"env.plant.{key}", str((folder / Path(file).expanduser()).resolve()))
    return Spec.model_validate(document.data)


def _random_play(spec: Spec, spaces: Spaces, warnings: list[str]) -> Iterator[Observation]:
    if not spec.env.name:
        return
    rng, factory = np.random.default_rng(0), EnvFactory(spec.env.model_copy(update={"on_error": "fail"}))
    try:
        with EnvPool(factory, [0], make_env=partial(factory, max_episode_steps=spec.eval.max_episode_steps)) as pool:
            warnings += pool.notices()
            (observation,) = pool.start()
            deadline = time.monotonic() + _TRIAL_SECONDS  # only now, since starting can take longer than that
            for _ in range(_TRIAL_STEPS):
                observation = pool.step({0: random_action(spaces, observation, rng)})[0].observation
                yield observation
                if time.monotonic() > deadline:
                    return
    except SimulatorError as error:
        warnings.append(f"{error} This happened in a trial with random actions.")
