"""Train to the end of the current epoch."""

from dqn_core.config.pipeline import Stage
from dqn_core.pipeline.session import Session


def train_epoch(session: Session, stage: Stage) -> None:
    session.train_until(session.schedule.epoch_end(session.trainer.prefill))
    session.monitor.log_time_split()
