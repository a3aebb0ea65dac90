"""Running a stage. Each built-in task has a file of its own beside this one."""

import time

from dqn_core.errors import DqnflowError, RunError, Stopped
from dqn_core.pipeline.session import Session
from dqn_tasks.evaluate import evaluate
from dqn_tasks.prefill import prefill
from dqn_tasks.render_gif import render_gif
from dqn_tasks.report import report
from dqn_tasks.train_epoch import train_epoch
from dqn_tasks.user_stage import user_stage

_BUILT_IN = {task.__name__: task for task in (prefill, train_epoch, evaluate, render_gif, report)}


def run_stage(session: Session, name: str) -> None:
    """One attempt at a stage."""
    stage, clock = session.spec.pipeline[name], session.trainer.clock
    mark = clock.charge("orchestration", session.handed_over_at)
    session.control.check()
    try:
        _BUILT_IN.get(stage.task, user_stage)(session, stage)
    except (DqnflowError, Stopped):
        raise
    except (Exception, SystemExit) as error:
        if stage.trains:
            raise
        raise RunError(f"Stage '{name}' failed with {type(error).__name__}: {error}") from error
    finally:
        session.handed_over_at = time.perf_counter() if stage.trains else clock.charge("stages", mark)
