"""Stages as Prefect tasks. The work itself is in `dqn_tasks.stages`."""

from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Cancelled

from dqn_core.config.pipeline import Stage
from dqn_core.errors import Stopped
from dqn_core.pipeline.session import Session
from dqn_tasks.stages import run_stage


def _run(session: Session, name: str) -> State[Any] | None:
    try:
        run_stage(session, name)
    except Stopped as stop:
        return Cancelled(message=f"Stopped at step {session.step:,}: {stop}.")
    return None  # Prefect would take a value that two stages share, such as the step, for an edge


def stage_task(name: str, stage: Stage, run_name: str) -> Task[[Session, str], Any]:
    return Task(
        _run,
        name=name,
        description=stage.task,
        task_run_name=run_name,
        retries=stage.retries,
        retry_delay_seconds=stage.retry_seconds,
        # The default policy would hash the whole session, and could skip a repeated epoch.
        cache_policy=NO_CACHE,
        persist_result=False,
    )
