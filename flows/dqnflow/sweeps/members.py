"""Working out a sweep's runs, and checking every one of them. Nothing is created here."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from dqn_core.errors import InputError
from dqn_core.own_code.references import is_object
from dqn_core.processes.stopping import check_budget
from dqn_core.runs.documents import Json
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.edges import texts_in
from dqn_core.spec.idle_keys import refuse_idle_variation
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.load import SpecSource, title_of
from dqn_core.spec.reading.secrets import refuse_secrets
from dqn_core.spec.resuming import change_spec, keeping_defaults
from dqn_core.sweeps import grid as grids
from dqn_core.sweeps.run_status import RunStatus, RunStatuses
from dqn_core.sweeps.sweep import Sweep
from dqnflow.launch import defaults_for_runs, is_left_to_machine, open_store, read_spec, stated_keys

if TYPE_CHECKING:
    from dqn_core.planning.plan import Plan

logger = logging.getLogger(__name__)

_MB = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `dqnflow sweep`."""

    spec: SpecSource
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    variants: Sequence[Mapping[str, Any]] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None
    jobs: int | None = None
    pool: str | None = None
    budget_seconds: float | None = None
    services: bool = True

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise InputError(f"The number of jobs must be 1 or more, but is {self.jobs}.")
        if self.pool and not self.services:
            raise InputError("A work pool is Prefect's, so a sweep on one cannot do without services.")
        check_budget(self.budget_seconds)


@dataclass(frozen=True)
class Member:
    """One run of a sweep."""

    name: str
    values: Json
    """The settings that set this run apart from the others."""
    plan: "Plan"
    first_spec: Json
    """What the sweep asked for when the run was created."""
    changes: Json
    """The overrides that lead to `spec` from there, or from what an earlier call made of it."""
    status: RunStatus | None
    has_auto_workers: bool = False
    stated: Sequence[str] = ()
    """The keys that the sweep has ever stated for this run."""

    @property
    def spec(self) -> Spec:
        return self.plan.spec

    @property
    def is_done(self) -> bool:
        if self.status is None or self.status.state != "finished":
            return False
        return not change_spec(Spec.model_validate(self.status.record["spec"]), self.changes)[1]


def prepare(workspace: Workspace, request: Request) -> tuple[Sweep, list[Member]]:
    combinations = grids.combinations(request.grid, request.variants)
    plans = plan_runs(workspace, request, combinations)
    sweep = open_sweep(workspace, request, sorted(map(grids.canonical, combinations)))
    if sweep.study_path.exists():
        raise InputError(f"'{sweep.name}' is the name of a study of `dqnflow tune`. Give the sweep another.")
    known = sweep.record()["runs"]
    names = {grids.canonical(entry["values"]): name for name, entry in known.items()}
    taken = {name.lower() for name in known}
    statuses, members = RunStatuses(workspace), []
    for values, plan in zip(combinations, plans, strict=True):
        name = names.get(grids.canonical(values)) or grids.run_name(sweep.name, values, taken)
        taken.add(name.lower())
        members.append(member := find_member(statuses, request, name, values, plan, known))
        if member.status and member.status.state == "finished":
            _check_finished_run(name, member.changes, member.status)
    warn_of_costs([member for member in members if not member.is_done], request)
    return sweep, members


def open_sweep(workspace: Workspace, request: Request, settings: object) -> Sweep:
    """The request's sweep. Without a name, the same spec, `settings` and overrides give the same sweep."""
    source = request.spec if isinstance(request.spec, Mapping) else str(title_of(request.spec)).lower()
    stem = re.sub(r"[^\w-]+", "-", source, flags=re.ASCII).strip("-")[:32] if isinstance(source, str) else ""
    name = request.name
    if name is None:
        name = f"{stem or 'sweep'}-{grids.digest([source, settings, dict(request.overrides)])}"
    sweep = Sweep(workspace, name)
    if workspace.has(name):
        raise InputError(f"'{name}' is the name of a run. Give the sweep another.")
    return sweep


def plan_runs(workspace: Workspace, request: Request, combinations: list[Json]) -> list["Plan"]:
    """Plan each combination. Those that differ only in their seed are planned once."""
    shared: dict[str, Plan] = {}
    plans = []
    for values, asked in zip(combinations, read_specs(workspace, request, combinations), strict=True):
        with _naming_run(values):
            if (key := grids.canonical(asked.to_json() | {"seed": 0})) not in shared:
                shared[key] = _plan(workspace, request, asked)
        spec = shared[key].spec.model_copy(update={"seed": asked.seed, "device": asked.device})
        plans.append(replace(shared[key], spec=spec))
    return plans


def find_member(statuses: RunStatuses, request: Request, name: str, values: Json, plan: "Plan", known: Json) -> Member:
    """Match a planned run with what exists of it. `known` are the runs in the sweep's record."""
    spec, runs_path = plan.spec, statuses.workspace.runs_path
    with _naming_run(values):
        if name not in known and (runs_path / name).exists():
            raise InputError(f"'{name}' exists in {runs_path}, and is not of this sweep. Rename the sweep.")
        status = statuses.of(name, spec.storage.mirror)
        # A run that is only in the mirror is adopted if it fits, as on a notebook's next machine.
        first = (known.get(name) or status.record)["spec"] if status else spec.to_json()
        settings = {**request.overrides, **values}
        stated = sorted({*stated_keys(request.spec, settings), *known.get(name, {}).get("stated", ())})
        if status:
            plan = replace(plan, spec=(spec := keeping_defaults(spec, first, stated)))
        changes = _changes(name, first, spec, known.get(name, {}).get("changed", []))
        if spec.device == "auto" and not request.pool:  # then the sweep chooses it
            changes.pop("device", None)
        has_auto_workers = "env.workers" not in stated or is_left_to_machine("workers", request.spec, settings)
    return Member(name, values, plan, first, changes, status, has_auto_workers, stated)


@contextmanager
def _naming_run(values: Json) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"The run with {grids.describe(values) or 'no changes'}: {error}") from None


def read_specs(workspace: Workspace, request: Request, combinations: list[Json]) -> list[Spec]:
    specs, defaults = [], defaults_for_runs(workspace)
    seen: dict[str, str] = {}
    for values in combinations:
        grids.canonical(values)
        refuse_secrets(values)  # before a message can quote them
        with _naming_run({key: "..." if str(key).startswith("storage") else value for key, value in values.items()}):
            spec = read_spec(request.spec, {**request.overrides, **values}, defaults=defaults)
            if request.pool and (objects := list(filter(is_object, texts_in(spec.to_json())))):
                raise InputError(f"a work pool's runs cannot be given '{objects[0]}'. Define it in a module.")
            if spec.storage.mirror:
                open_store(workspace, spec.storage.mirror)
            elif request.pool:
                raise InputError("runs on a work pool need storage.mirror, a place that every worker can reach.")
            if (key := grids.canonical(spec.to_json())) in seen:
                raise InputError(f"it is the same as the one with {seen[key]}.")
        seen[key] = grids.describe(values) or "no changes"
        specs.append(spec)
    refuse_idle_variation(specs)
    return specs


def _plan(workspace: Workspace, request: Request, spec: Spec) -> "Plan":
    from dqn_core.planning.plan import make_plan

    # The machine that sends a sweep to a pool need not have the workers' GPU.
    return make_plan(spec.model_copy(update={"device": "cpu"}) if request.pool else spec, workspace)


def _changes(name: str, first: Json, spec: Spec, earlier: list[str]) -> Json:
    """The overrides that lead from the run's first spec to `spec`.

    `earlier` are the keys that the sweep has changed before. Keys that the user changed by hand stay.
    """
    stored = Spec.model_validate(first)
    old = stored.to_json()
    changes: Json = {}
    for section, new in spec.to_json().items():
        if section != "pipeline" and isinstance(new, dict) and old[section]:
            for key, value in new.items():
                if old[section][key] != value or f"{section}.{key}" in earlier:
                    changes[f"{section}.{key}"] = value
        elif old[section] != new or section in earlier:
            changes[section] = new
    if "eval.episodes" in changes and spec.eval.steps:  # or the new episodes would clear them
        changes["eval.steps"] = spec.eval.steps
    if spec.train.threads is None:  # then the sweep chose them, and other threads could round differently
        changes.pop("train.threads", None)
    try:
        change_spec(stored, changes)
    except InputError as error:
        cause = str(error).partition(" cannot change")[0]
        raise InputError(f"'{name}' exists with another {cause}, and is left as it is. Rename the sweep.") from None
    return changes


def _check_finished_run(name: str, changes: Json, status: RunStatus) -> None:
    """Refuse settings that a run which trains no further would be reported under, and never trained with."""
    spec, changed = change_spec(Spec.model_validate(status.record["spec"]), changes)
    if any(key.startswith("stop.") for key in changed) and (spec.stop.steps or math.inf) > status.step:
        return
    sections = ("stop", "optimizer", "actor_optimizer", "eval")
    unused = [key for key in changed if key.partition(".")[0] in sections and not _is_later_stop(key, *changed[key])]
    if unused:
        raise InputError(
            f"'{name}' has finished with another {', '.join(unused)}, and is left as it is. Raise stop.steps, or "
            "rename the sweep."
        )


def _is_later_stop(key: str, old: Any, new: Any) -> bool:
    """Whether a limit is raised or lifted, which changes nothing for a run that has met another."""
    is_limit = key.startswith("stop.") and key != "stop.window"
    return is_limit and old is not None and (new is None or new > old)


def warn_of_costs(members: list[Member], request: Request) -> None:
    if request.pool or not members:
        return
    for warning in dict.fromkeys(warning for member in members for warning in member.plan.warnings):
        logger.warning(warning)
    disk = sum(member.plan.disk_bytes for member in members if member.status is None)
    if disk > (free := members[0].plan.free_disk_bytes):
        logger.warning(
            "These runs will need about %s MB of disk, but only %s MB are free.", f"{disk // _MB:,}", f"{free // _MB:,}"
        )
