"""Taking an open run through its pipeline, whatever runs the stages."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from dqn_core.errors import CorruptError, DqnflowError, Stopped
from dqn_core.pipeline.session import Session
from dqn_core.runs.run import Run

logger = logging.getLogger(__name__)

ERROR_LOG = "error.txt"


def drive(session: Session, run: Callable[[Session, str], object]) -> str:
    """Run every stage that is due until a stop rule is met, and return that rule.

    A stage counts as done once the checkpoint after it is committed, so a resume skips none, and repeats
    only one that was cut short.
    """
    clock = session.trainer.clock
    while True:
        reason = session.stop_reason()
        name = session.schedule.next(session.step, finished=reason is not None)
        if name is None:
            return reason or ""
        session.stage, session.handed_over_at = name, time.perf_counter()
        try:
            run(session, name)
        except DqnflowError as error:
            if not session.spec.pipeline[name].optional:
                raise
            logger.warning("The run goes on without stage '%s' at step %s. %s", name, f"{session.step:,}", error)
        clock.charge("orchestration", session.handed_over_at)
        session.schedule.mark_done(name, session.step)
        session.checkpoint()


@contextmanager
def recording_outcome(run: Run) -> Iterator[None]:
    """Mark the run as running, and as stopped or failed if that is how the block ends."""
    run.set_state("running")
    try:
        yield
    except (Stopped, KeyboardInterrupt) as stop:
        run.set_state("stopped", str(stop) or "it was interrupted")
        raise
    except Exception as error:
        run.set_state("failed", str(error) if isinstance(error, DqnflowError) else repr(error))
        with suppress(OSError):
            (run.path / ERROR_LOG).write_text(traceback.format_exc(), encoding="utf-8")
        error.__notes__ = []
        if not isinstance(error, CorruptError) and (checkpoint := run.checkpoints.latest()):
            error.add_note(
                f"The checkpoint at step {checkpoint.step:,} is kept: `dqnflow resume {run.name}` goes on from it. "
                f"The traceback is in {run.path / ERROR_LOG}."
            )
        raise
