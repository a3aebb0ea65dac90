"""Calling the function that a stage's row of `TASKS` names, in this process or in one of its own."""

import logging
import pickle
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.sharing import shares_state
from dqn_core.errors import DqnflowError, RunError, Stopped
from dqn_core.own_code.pins import PINS
from dqn_core.own_code.references import is_object
from dqn_core.processes.packing import pack
from dqn_core.processes.stage_pool import StageProcesses
from dqn_core.runs.run import Run
from dqn_core.session.session import Session
from dqn_core.spec.edges import texts_in
from dqn_core.spec.tasks import TASKS, USER_TASK
from dqn_core.stages.calls import Call, Result
from dqn_core.stages.data_files import noting_data_files
from dqn_tasks.preloading import preload_for
from dqn_tasks.register import move_alias
from dqn_tasks.train_epoch import train_epoch

logger = logging.getLogger(__name__)

# Every task is imported with this module, which the fork server loads once for all stages' processes.
_FUNCTIONS: dict[str, Callable[..., Result]] = {
    reference: resolve_name(reference)
    for row in (*TASKS.values(), USER_TASK)
    for reference in (row.function, row.merge)
    if reference
}


@contextmanager
def _naming_failures(call: Call) -> Iterator[None]:
    try:
        yield
    except (DqnflowError, Stopped):
        raise
    except (Exception, SystemExit) as error:
        if call.stage.trains:
            raise
        raise RunError(f"Stage '{call.label}' failed with {type(error).__name__}: {error}") from error


def _perform(call: Call, on_progress: Callable[[], None]) -> Result:
    """The task's result, with the policies and data files that it read."""
    call, inputs = replace(call, on_progress=on_progress), texts_in(call.spec.env.model_dump(mode="json"))
    with _naming_failures(call), noting_data_files(call.run.home, inputs, texts_in(call.arguments)) as files:
        result = _FUNCTIONS[call.stage.row.function](call)
    return replace(result, policies=dict(call.taken), files=files)


def _perform_packed(work: bytes, home: Path, on_progress: Callable[[], None]) -> Result:
    """Unpack the work and do it. Unpacking imports the user's modules, so the files that they read count too."""
    with noting_data_files(home) as files:
        result: Result = pickle.loads(work)(on_progress)
    return replace(result, files=files | result.files)


def _without_progress(work: Callable[[], None], _: object) -> None:
    work()


def _baseline_code(call: Call) -> list[str]:
    """The kinds of a stage's baselines, and the functions of the plant that an LQR is designed on."""
    given = call.arguments.get("baselines") if call.stage.simulates else None
    baselines = given.values() if isinstance(given, dict) else ()
    kinds = [str(each.get("kind") if isinstance(each, dict) else each) for each in baselines]
    return kinds + (plant.references if kinds and (plant := call.trained.env.plant) else [])


class BuiltInTasks:
    """The pipeline's `Tasks`. Without `processes`, every stage runs in this process."""

    def __init__(self, session: Session, processes: StageProcesses | None = None, *, has_mlflow: bool = True) -> None:
        self._session, self._processes, self.has_mlflow = session, processes, has_mlflow
        self._unsendable: set[str] = set()
        if processes:
            preload_for(session.spec, processes, has_mlflow=has_mlflow)

    def train_epoch(self, end: int) -> Generator[None, None, None]:
        return train_epoch(self._session, end)

    def run_here(self, call: Call) -> Result:
        session = self._session
        session.control.check()
        if call.stage.row.process == "training":
            with _naming_failures(call):
                return _FUNCTIONS[call.stage.row.function](session, replace(call, offload=partial(self._offload, call)))
        with PINS.open_to_changes() if call.stage.is_users else nullcontext(), session.control.interruptible():
            return _perform(call, self._keep_responsive)

    def _offload(self, call: Call, draw: Callable[[], None]) -> None:
        """Draw in a fork, unless this process has matplotlib too. The fork server has imported it on another core."""
        if self._processes and self._processes.is_serving and "matplotlib.figure" not in sys.modules:
            self._processes.run(pickle.dumps(partial(_without_progress, draw)), call.label, call.stage.timeout)
        else:
            draw()

    def _keep_responsive(self) -> None:
        self._session.control.check()
        self._session.report_progress()

    def in_own_process(self, call: Call) -> Callable[[], Result] | None:
        if not self._processes or call.name in self._unsendable:
            return None
        call = replace(call, env_factory=EnvFactory(call.spec.env) if call.spec.env.name else None)
        references = [call.stage.task, call.spec.agent.kind, call.spec.network.module or "", *_baseline_code(call)]
        references += filter(is_object, [*call.spec.env.references, *call.trained.env.references])
        try:
            work = pack(partial(_perform, call), [reference for reference in references if ":" in reference])
        except Exception as error:
            if call.spec.env.name and shares_state(call.spec.env):
                raise RunError(
                    f"Stage '{call.name}' cannot be sent to another process ({error}), and in this one it would move "
                    "the simulator that training uses. Define the stage and the simulator in a module, and resume."
                ) from error
            self._unsendable.add(call.name)
            logger.warning(
                "Stage '%s' shares the training process, since its code cannot be sent to another (%s). Define it and "
                "the simulator in a module.",
                *(call.name, error),
            )
            return None
        work = pickle.dumps(partial(_perform_packed, work, call.run.home))
        return partial(self._processes.run, work, call.label, call.stage.timeout)

    def merge(self, call: Call, results: Sequence[Result]) -> Result:
        if merge := call.stage.row.merge:
            return _FUNCTIONS[merge](call, results)
        if not call.stage.for_each:
            return results[0]
        metrics = {f"{key}/{n}": value for n, result in enumerate(results) for key, value in result.metrics.items()}
        return Result([result.outputs for result in results], metrics)

    def move_alias(self, run: Run, uri: str, version: int | None) -> None:
        move_alias(run, uri, version)

    def cancel(self) -> None:
        if self._processes:
            self._processes.cancel()
