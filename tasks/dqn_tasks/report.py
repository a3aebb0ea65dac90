"""Draw the learning curve."""

from dqn_core.config.pipeline import Stage
from dqn_core.pipeline.session import Session


def report(session: Session, stage: Stage) -> None:
    session.draw_curve()
