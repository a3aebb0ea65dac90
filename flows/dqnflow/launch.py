"""Creating and launching runs: what the CLI, the Python API and the deployments share."""

import functools
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from dqn_core.errors import InputError, Stopped
from dqn_core.mirror.commits import Mirror
from dqn_core.mirror.pull import pull
from dqn_core.mirror.store import MirrorError, Store, locate
from dqn_core.mirror.uploader import Uploader
from dqn_core.processes.child import CAN_FORK
from dqn_core.processes.stage_pool import StageProcesses
from dqn_core.processes.stopping import ProcessOwner, StopControl, check_budget, handling_signals, interrupt_start
from dqn_core.runs.documents import Json, write_document
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.defaults import likely_defaults
from dqn_core.spec.env import is_auto
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.filling import Defaults
from dqn_core.spec.reading.load import SpecSource, check_spec, load_spec, merged_document, title_of
from dqn_core.spec.reading.merging import flatten
from dqn_core.spec.reading.secrets import refuse_secrets
from dqn_core.spec.reading.yaml_text import Document
from dqn_core.spec.resuming import change_spec, differing_keys, keeping_defaults, overrides_for_repeat
from dqn_core.spec.storage import StorageSpec
from dqn_tasks.tracking.tracker import Tracker
from dqnflow.display import showing_progress
from dqnflow.orchestration.prefect_link import PrefectLink
from dqnflow.presets import PRESETS
from dqnflow.side_processes import STAGES_MODULE, SideProcesses

if TYPE_CHECKING:
    from dqn_core.planning.plan import Plan
    from dqn_core.session.session import Session
    from dqn_core.stages.calls import Tasks
    from dqn_core.training.monitor import Progress

logger = logging.getLogger(__name__)

Orchestrate = Callable[["Session", "Tasks"], object]
"""Runs an open session's pipeline to its end."""


def read_spec(
    source: SpecSource,
    overrides: Mapping[str, Any] | None = None,
    folder: Path | None = None,
    defaults: Defaults = likely_defaults,
) -> Spec:
    """Read a preset, file or mapping. The mirror's path is made absolute, since a resume may start anywhere.

    The spec of a run takes `defaults_for_runs`, which builds the simulator.
    """
    spec = load_spec(source, overrides, presets=PRESETS, folder=folder, defaults=defaults)
    if spec.storage.mirror is not None:
        storage = spec.storage.model_copy(update={"mirror": locate(spec.storage.mirror, folder)})
        spec = spec.model_copy(update={"storage": storage})
    refuse_secrets(spec.to_json())
    return spec


def defaults_for_runs(workspace: Workspace, folder: Path | None = None) -> Defaults:
    """The defaults that suit a spec's simulator or data. torch is imported only once the spec has been checked."""

    @functools.cache
    def finder() -> Defaults:
        from dqn_core.planning.defaults import DefaultsFinder

        return DefaultsFinder(workspace, folder)

    def defaults(stated: Spec, written: Mapping[str, Any]) -> Json:
        refuse_secrets(stated.to_json())  # before a simulator's error can quote them
        return finder()(stated, written)

    return defaults


def stated_keys(source: SpecSource, overrides: Mapping[str, Any] | None, folder: Path | None = None) -> list[str]:
    """The dotted keys that a spec states, as opposed to those that it leaves to the defaults."""
    return [*flatten(merged_document(source, overrides, PRESETS, folder).data), "pipeline"]


def is_left_to_machine(
    env_key: str, source: SpecSource, overrides: Mapping[str, Any] | None, folder: Path | None = None
) -> bool:
    """Whether a key of `env` is written as `auto`, of which a checked spec keeps no trace."""
    return is_auto(merged_document(source, overrides, PRESETS, folder).data.get("env", {}).get(env_key))


def open_store(workspace: Workspace, url: str) -> Store:
    store = Store(url)
    if store.is_folder and Path(store.url).resolve().is_relative_to(workspace.runs_path.resolve()):
        raise InputError(f"The mirror {store.url} lies among the workspace's own runs. Choose a folder outside them.")
    return store


def plan_run(
    workspace: Workspace, source: SpecSource, overrides: Mapping[str, Any] | None = None, folder: Path | None = None
) -> "Plan":
    """Check a spec and estimate its run. Relative paths start at `folder`, by default the current one."""
    return _plan(workspace, read_spec(source, overrides, folder, defaults_for_runs(workspace, folder)), folder)


def _plan(workspace: Workspace, spec: Spec, folder: Path | None) -> "Plan":
    from dqn_core.planning.plan import make_plan  # after the spec, so that a typo is told before torch loads

    return make_plan(spec, workspace, folder)


def create_run(
    workspace: Workspace,
    source: SpecSource,
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    folder: Path | None = None,
) -> Run:
    """Check everything that can be checked, and only then create the run's folder."""
    if name is None:
        name = workspace.new_name(title_of(source) or "run")
    workspace.require_free(name)
    spec = read_spec(source, overrides, folder, defaults_for_runs(workspace, folder))
    plan = _plan(workspace, spec, folder)
    from dqn_core.training.devices import require_device

    require_device(plan.spec.device)  # a plan does not see that a card is taken
    for warning in plan.warnings:
        logger.warning(warning)
    if url := plan.spec.storage.mirror:
        with suppress(MirrorError):  # the run warns of it, and asks again before it writes
            mirror = Mirror(open_store(workspace, url), name)
            mirror.require_answer()
            mirror.require_free()
    run = workspace.create(name, plan.spec.to_json(), plan.spaces.to_json())
    # With `resolved`, the same spec is recognised on a machine that has other paths, or no longer has the data.
    resolved = differing_keys(spec.to_json(), plan.spec.to_json())
    origin: Json = {"resolved": resolved, "source": None if isinstance(source, Mapping) else Path(source).name}
    origin["stated"] = stated_keys(source, overrides, folder)
    write_document(run.record_path, run.record() | {key: value for key, value in origin.items() if value})
    return run


def find_or_create_run(
    workspace: Workspace,
    source: SpecSource,
    name: str | None,
    overrides: Mapping[str, Any] | None = None,
    folder: Path | None = None,
    *,
    resume_if_exists: bool,
) -> tuple[Run, Json | None]:
    """Return the run and its overrides, for `Launcher.run`. A run that exists only in the spec's mirror is pulled."""
    if not resume_if_exists:
        return create_run(workspace, source, name, overrides, folder), None
    if name is None:
        raise InputError("To resume a run if it exists, dqnflow needs the name of that run.")
    spec = read_spec(source, overrides, folder)

    def changes(record: Json) -> Json:
        given, asked = overrides or {}, overrides
        if is_left_to_machine("count", source, overrides, folder):
            asked = {**given, "env.count": record["spec"]["env"]["count"]}  # it was resolved when the run was created
        stated = [*stated_keys(source, overrides, folder), *record.get("stated", ())]

        def compared(spec: Spec) -> Json:
            return overrides_for_repeat(name, record, keeping_defaults(spec, record["spec"], stated), given)

        try:
            return compared(read_spec(source, asked, folder))
        except InputError as refusal:
            try:  # a path may be spelt another way, and not every run's record says what was resolved
                planned = plan_run(workspace, source, asked, folder).spec
            except InputError:
                raise refusal from None
            return compared(planned)

    if workspace.has(name):
        run = workspace.run(name)
        return run, changes(run.record())
    if spec.storage.mirror:
        mirror = Mirror(open_store(workspace, spec.storage.mirror), name)
        try:
            mirror.require_answer()
            commit = mirror.latest()
        except MirrorError as error:
            raise MirrorError(f"{error} It may hold run '{name}', so no new run was started.") from None
        if commit:
            found = changes(commit.run)
            return pull(workspace, mirror), found | {"storage.mirror": mirror.store.url}
    return create_run(workspace, source, name, overrides, folder), None


@dataclass(frozen=True)
class Launcher:
    """Trains a run in this process, from its last checkpoint until it finishes or is stopped."""

    workspace: Workspace
    budget_seconds: float | None = None
    progress: Callable[["Progress"], None] | None = None
    owns_process: bool = False
    """Whether a stop that hangs may end the whole process."""
    orchestrator: Callable[[Workspace, StopControl], AbstractContextManager[Orchestrate]] | None = None
    """By default, a `PrefectLink`."""
    on_start: Callable[[StopControl], None] | None = None
    """A function that receives the run's `StopControl` as the run starts."""
    services: bool = True
    """Whether Prefect and MLflow record the run. Without them, `orchestrator` is not used."""
    started: SideProcesses | None = None
    """Processes that were started ahead for this launcher's one run."""
    insists_on_gpu: bool = False
    """Whether `device: auto` refuses a run whose card is taken, and does not move it to the CPU."""
    _made_at: float = field(default_factory=time.perf_counter, init=False)

    def __post_init__(self) -> None:
        check_budget(self.budget_seconds)

    def resume(
        self,
        name: str,
        overrides: Mapping[str, Any] | None = None,
        *,
        mirror: str | None = None,
        links: Mapping[str, str] | None = None,
    ) -> Run:
        """Carry a run on. With `mirror`, it is first pulled from there, and is mirrored there from now on. `links`
        go to its tracking record."""
        if mirror is None:
            run = self.workspace.run(name)
        else:
            store = open_store(self.workspace, mirror)
            run = pull(self.workspace, Mirror(store, name))
            overrides = {"storage.mirror": store.url, **(overrides or {})}
        if links:
            run.update_tracking(**links)
        return self.run(run, overrides or {})

    def run(self, run: Run, overrides: Mapping[str, Any] | None = None) -> Run:
        """Train the run. `overrides` is None for one that was just created. A stop returns; a failure raises."""
        run.require_self_contained()
        owner = ProcessOwner(run.name, run.record_stop) if self.owns_process else None
        control = StopControl(run.stop_path, budget_seconds=self.budget_seconds, owner=owner)
        with run.hold(), control.listening(), ExitStack() as stack:
            if self.on_start:
                self.on_start(control)
            from dqn_core.planning.amend import amend
            from dqn_core.session.session import Session
            from dqn_core.stages.driver import recording_outcome
            from dqn_core.stages.local import drive
            from dqn_tasks.stages import BuiltInTasks

            storage, uploader = _storage(run, overrides or {}), None
            if storage.mirror:
                mirror = Mirror(open_store(self.workspace, storage.mirror), run.name)
                uploader = Uploader(run, mirror, storage.lease_seconds, control, storage.pace())
                stack.callback(lambda: uploader.close(*run.recorded_state()))
                try:
                    uploader.connect()
                except Stopped as stop:
                    run.record_stop(str(stop))
                    return run
                if overrides is not None:  # a pull brings the path that the mirror has on another machine
                    overrides = {**overrides, "storage.mirror": mirror.store.url}
            checkpoint = None if overrides is None else amend(run, overrides)
            orchestrate: Orchestrate = drive
            tracker = None
            if self.services:
                link = functools.partial(PrefectLink, held=self.started.prefect if self.started else None)
                orchestrate = stack.enter_context((self.orchestrator or link)(self.workspace, control))
                tracker = Tracker(self.workspace, run, self.started.tracker if self.started else None)
                stack.callback(_close_tracker, tracker, run, control, uploader)
            processes = self.started.stages if self.started else StageProcesses(STAGES_MODULE)
            stack.callback(processes.close)
            if any(stage.has_process for stage in Spec.model_validate(run.record()["spec"]).pipeline.values()):
                processes.start()
            else:
                processes.close()
            with (
                suppress(Stopped),
                recording_outcome(run),
                Session(run, control, checkpoint, insists_on_gpu=self.insists_on_gpu) as session,
            ):
                machine = session.machine
                logger.info(
                    "Run '%s' %s on %s, in %s.",
                    run.name,
                    f"goes on from step {session.step:,}" if session.step else "starts",
                    machine.device,
                    machine.precision,
                )
                if tracker:
                    session.on_checkpoint.append(lambda _: None if uploader and uploader.replaced else tracker.notify())
                if uploader:
                    uploader.add(session.last_checkpoint)
                    session.on_checkpoint.append(uploader.add)
                if self.progress:
                    session.on_progress.append(self.progress)
                session.clock.end_startup(self._launched_at())
                with session.clock.charging("orchestration"):
                    orchestrate(session, BuiltInTasks(session, processes, has_mlflow=self.services))
                run.set_state("finished", session.position().end_reason)
                with session.clock.charging("shutdown"):
                    processes.close()
                    if tracker and not (uploader and uploader.replaced):
                        tracker.flush(*run.recorded_state(), lambda: control.seconds_left() is not None)
                session.finish()
        return run

    def _launched_at(self) -> float:
        """When the user's command began, as a reading of `perf_counter`."""
        if not self.owns_process:
            return self._made_at
        return time.perf_counter() - (time.time() - psutil.Process().create_time())


@contextmanager
def launching(
    workspace: Workspace, budget_seconds: float | None, stated: Spec | None = None, *, services: bool
) -> Iterator[Launcher]:
    """Yield the launcher of a command, whose side processes start while the caller finds or creates the run."""
    check_budget(budget_seconds)
    is_untouched = threading.active_count() == 1 and "torch" not in sys.modules
    with handling_signals(interrupt_start, [signal.SIGINT]):
        started = SideProcesses(workspace, stated, services=services, forks=CAN_FORK and is_untouched)
        with closing(started), showing_progress() as progress:
            yield Launcher(workspace, budget_seconds, progress, owns_process=True, services=services, started=started)


def _storage(run: Run, overrides: Mapping[str, Any]) -> StorageSpec:
    """The run's `storage` with the overrides. It is needed before `amend`, which must see the run after a pull."""
    stored = check_spec(Document(run.record()["spec"]), str(run.record_path))
    return change_spec(stored, overrides)[0].storage


def _close_tracker(tracker: Tracker, run: Run, control: StopControl, uploader: Uploader | None) -> None:
    if uploader and uploader.replaced:
        tracker.abandon()
    else:
        tracker.close(*run.recorded_state(), control.seconds_left)
