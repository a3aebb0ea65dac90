"""Running a session's pipeline inside a Prefect flow, with its page and its log."""

import contextvars
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from prefect import get_run_logger

from dqn_core.processes.stopping import StopControl
from dqn_core.runs.workspace import Workspace
from dqn_core.text.safe_text import without_passwords
from dqnflow.display import LOGGERS
from dqnflow.orchestration.run_page import RunPage

if TYPE_CHECKING:  # it loads torch, which `dqnflow up` does without
    from dqn_core.session.session import Session
    from dqn_core.stages.calls import Tasks


@contextmanager
def in_this_flow(workspace: Workspace, control: StopControl) -> Iterator[Callable[["Session", "Tasks"], str]]:
    """The `Launcher.orchestrator` for code inside a flow. It runs the stages as task runs of the current flow run."""

    def run_pipeline(session: "Session", tasks: "Tasks") -> str:
        from dqn_core.stages.driver import Driver
        from dqnflow.orchestration.stage_task import PrefectOrchestrator

        prefect = PrefectOrchestrator(session.spec.graph, control)
        # Prefect's own SIGTERM handler raises at any line, where a checkpoint is not possible.
        with control.signals(), logs_in_prefect():
            driver = Driver(session, tasks, prefect)
            page = RunPage(workspace, session, has_work=not driver.all_stages_done())
            cleanup.callback(page.link_late)
            with page, closing(prefect):
                reason = driver.run()
                page.is_finished = True
                return reason

    with ExitStack() as cleanup:
        yield run_pipeline


class _Forward(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._flow_logger = get_run_logger()
        self._context = contextvars.copy_context()

    def emit(self, record: logging.LogRecord) -> None:
        # Other threads log too. Outside the flow's context Prefect knows no server, and would start one.
        self._context.copy().run(self._flow_logger.log, record.levelno, "%s", without_passwords(record.getMessage()))


def _is_news(record: logging.LogRecord) -> bool:
    """Whether to keep a line. The graph shows which stages went well, and a line for each would bury the scores.

    A skipped stage has a line of ours, and Prefect's would be an error.
    """
    return not record.getMessage().startswith(("Finished in state Completed()", "Finished in state Skipped("))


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
