"""The process that trains one run of a sweep.

Its first message says what to train, and any other is a reason to stop. It sends what the user should see, and prints
everything to its log.
"""

import logging
import os
import pickle
import sys
from contextlib import closing
from importlib import import_module

from dqn_core.errors import CardTaken, DqnflowError
from dqn_core.processes.child import CAN_FORK, Parent
from dqn_core.processes.fork_server import seed_anew
from dqn_core.processes.stopping import StopControl
from dqn_core.retrying import wait_for
from dqn_core.runs.workspace import Workspace
from dqn_core.sweeps.sweep import SWEEP_STOPPED
from dqn_tasks.preloading import load_matplotlib, load_mlflow
from dqnflow.display import LOGGERS, describe, print_error, showing_notices, throttled
from dqnflow.launch import Launcher
from dqnflow.orchestration.prefect_process import read_settings_anew
from dqnflow.side_processes import STAGES_MODULE, SideProcesses

CARD_TAKEN = 75
"""The exit code of a process that found the GPU held by others, and changed nothing."""

_PROGRESS_SECONDS = 30.0
_HANDOVER_SECONDS = 20.0


class _ToSweep(logging.Handler):
    def __init__(self, sweep: Parent) -> None:
        super().__init__(logging.WARNING)
        self._sweep = sweep

    def emit(self, record: logging.LogRecord) -> None:
        self._sweep.send((logging.WARNING, record.getMessage()))


def preload_training() -> None:
    """Import what every run needs, in the process from which the runs are forked."""
    for module in (STAGES_MODULE, "dqn_core.planning.amend", "dqn_core.stages.local"):
        import_module(module)
    load_matplotlib()


def preload_services() -> None:
    for module in ("pipeline", "stage_task", "outbox"):
        import_module(f"dqnflow.orchestration.{module}")
    load_mlflow()


def main(sweep: Parent) -> int:
    def stop_with_sweep(control: StopControl) -> None:
        sweep.listen(control.request, on_close=lambda: control.request(SWEEP_STOPPED))

    order, handler = sweep.receive(), _ToSweep(sweep)
    progress = throttled(lambda now: sweep.send((logging.INFO, describe(now))), _PROGRESS_SECONDS, _PROGRESS_SECONDS)
    os.environ |= order["env"]
    read_settings_anew()
    seed_anew()
    workspace, name, services = Workspace(order["home"]), order["name"], order["services"]
    with closing(SideProcesses(workspace, services=services, forks=CAN_FORK)) as started, showing_notices():
        for logger in LOGGERS:
            logger.addHandler(handler)
        try:
            sys.path[:] = order["path"]
            pickle.loads(order["code"])()
            # The child of a sweep that was just killed may still be taking its checkpoint.
            wait_for(lambda: not (workspace.has(name) and workspace.run(name).is_held()), _HANDOVER_SECONDS)
            launcher = Launcher(
                workspace,
                None,
                progress,
                owns_process=True,
                on_start=stop_with_sweep,
                services=services,
                started=started,
            )
            run = launcher.resume(name, order["overrides"], mirror=order["mirror"], links=order["links"])
        except DqnflowError as error:
            print_error(error)
            sweep.send((logging.ERROR, str(error)))
            return CARD_TAKEN if isinstance(error, CardTaken) else 1
    status = run.status()
    sweep.send((logging.INFO, f"{status['state']} at step {status['step']:,} ({status['reason']})."))
    return 0
