"""Fill replay with random steps."""

from dqn_core.config.pipeline import Stage
from dqn_core.pipeline.session import Session


def prefill(session: Session, stage: Stage) -> None:
    session.train_until(session.trainer.prefill)
