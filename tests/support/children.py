"""Training in a real process of its own. It forks from one that has imported torch, so it starts at once."""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from benchmarks.fingerprint import local_fingerprint
from dqn_core.errors import DqnflowError, Stopped
from dqn_core.own_code.reach import distributions
from dqn_core.planning.amend import amend
from dqn_core.processes.stage_pool import StageProcesses
from dqn_core.processes.stopping import ProcessOwner, StopControl
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.session.session import Session
from dqn_core.stages.driver import recording_outcome
from dqn_core.stages.local import drive
from dqn_tasks.stages import BuiltInTasks
from dqnflow.display import showing_notices
from tests.support.runs import history

KILLED = -getattr(signal, "SIGKILL", 9)

_context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_context.set_forkserver_preload([__name__, "dqnflow.launch", "zarr", "llvmlite.binding"])
distributions()  # here, and not in each of some hundred children


class Outcome(NamedTuple):
    code: int
    output: str


def _main(work, arguments, env, folder, output):
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 2)
    os.environ.update(env)
    os.chdir(folder)
    try:
        with showing_notices():
            work(*arguments)
    except Stopped:
        pass
    except DqnflowError as error:
        sys.exit("\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]))


def resume(path, overrides=None, largest_file=None, processes=None):
    """What `dqnflow resume` does, less Prefect and MLflow."""
    run = Workspace(path.parents[1]).run(path.name)
    if largest_file:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    control = StopControl(run.stop_path, owner=ProcessOwner(run.name, run.record_stop))
    with run.hold(), control.listening():
        amend(run, overrides or {})
        with recording_outcome(run), Session(run, control) as session:
            run.set_state("finished", drive(session, BuiltInTasks(session, processes)))


def resume_with_processes(path):
    with closing(StageProcesses("dqn_tasks.stages")) as processes:
        resume(path, processes=processes)


class Child:
    def __init__(self, run, *arguments, env=None, work=resume):
        descriptor, self._output = tempfile.mkstemp()
        os.close(descriptor)
        details = (work, (run.path, *arguments), env or {}, run.path.parents[1], self._output)
        self._process = _context.Process(target=_main, args=details, daemon=True)
        self._process.start()

    def send(self, number):
        os.kill(self._process.pid, number)

    @property
    def output(self):
        return Path(self._output).read_text(encoding="utf-8")

    def wait(self, code=None):
        self._process.join(300)
        self._process.kill()
        outcome = Outcome(self._process.exitcode, self.output)
        os.unlink(self._output)
        assert "Traceback" not in outcome.output, outcome.output
        assert code in (None, outcome.code), outcome
        return outcome


def outcome_of(run):
    """All that a resumed run must share with the unbroken one."""
    return {**local_fingerprint(run), "history": history(run)}


def copy_of(run, home):
    """The same run in another workspace."""
    return Run(shutil.copytree(run.path, Workspace(home).runs_path / run.name))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
