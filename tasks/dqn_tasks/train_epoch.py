"""Train to the end of the current epoch."""

from dqn_core.pipeline.session import Session


def train_epoch(session: Session) -> None:
    trainer = session.trainer
    session.train_until(session.schedule.epoch_end(trainer.spec.epoch_steps, trainer.prefill))
