"""Compiling a spec's pipeline to Prefect: each stage run is a task run, and `needs` are the edges."""

import contextvars
import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from prefect import get_run_logger
from prefect.client.schemas.objects import State

from dqn_core.errors import Stopped
from dqn_core.runs.workspace import Workspace
from dqn_core.training.stopping import StopControl
from dqnflow.display import LOGGERS
from dqnflow.orchestration.flow_page import FlowPage

if TYPE_CHECKING:  # it loads torch, which `dqnflow up` does without
    from dqn_core.pipeline.session import Session


class StageTasks:
    """Runs a session's stages as task runs of the current flow run."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._page: FlowPage | None = None
        self._latest: dict[str, State[Any]] = {}

    def run_pipeline(self, session: "Session") -> str:
        """Return the stop rule that was met."""
        from dqn_core.pipeline.driver import drive

        self._page = FlowPage(self._workspace, session)
        # Prefect's own SIGTERM handler raises at any line, where a checkpoint is not possible.
        with session.control.signals(), logs_in_prefect(), self._page:
            return drive(session, self._run_stage)

    def close(self) -> None:
        if self._page:
            self._page.link_late()

    def _run_stage(self, session: "Session", name: str) -> None:
        from dqnflow.orchestration.stage_task import stage_task

        stage = session.spec.pipeline[name]
        label = f"{name} from {session.step:,}" if stage.trains else f"{name} at {session.step:,}"
        needs = [name] if stage.task == "train_epoch" and name in self._latest else stage.needs
        # After a resume, a need may have been met in an earlier flow run.
        upstream = [self._latest[need] for need in needs if need in self._latest]
        state = stage_task(name, stage, label)(session, name, wait_for=upstream, return_state=True)
        if state.is_cancelled():
            raise Stopped(session.control.reason)
        self._latest.pop(name, None)
        state.result()
        self._latest[name] = state


@contextmanager
def in_this_flow(workspace: Workspace, control: StopControl) -> Iterator[Callable[["Session"], str]]:
    """The `Launcher.orchestrator` for code that already runs inside a flow, as deployments do."""
    with closing(StageTasks(workspace)) as runner:
        yield runner.run_pipeline


class _Forward(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._flow_logger = get_run_logger()
        self._context = contextvars.copy_context()

    def emit(self, record: logging.LogRecord) -> None:
        # Other threads log too. Outside the flow's context Prefect knows no server, and would start one.
        self._context.copy().run(self._flow_logger.log, record.levelno, "%s", record.getMessage())


def _is_news(record: logging.LogRecord) -> bool:
    """The graph shows which stages went well. A line for each would bury the scores."""
    return record.getMessage() != "Finished in state Completed()"


@contextmanager
def logs_in_prefect() -> Iterator[None]:
    handler, tasks = _Forward(), logging.getLogger("prefect.task_runs")
    tasks.addFilter(_is_news)
    for logger in LOGGERS:
        logger.addHandler(handler)
    try:
        yield
    finally:
        tasks.removeFilter(_is_news)
        for logger in LOGGERS:
            logger.removeHandler(handler)
