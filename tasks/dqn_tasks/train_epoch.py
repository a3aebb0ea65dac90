"""Train to the end of the current epoch."""

from dqn_core.session.session import Session


def train_epoch(session: Session) -> None:
    trainer = session.trainer
    end, near = session.schedule.epoch_end(trainer.spec.epoch_steps, trainer.prefill), trainer.spec.train.near_goal
    while near and not session.is_over():
        look_at = session.step - session.step % near.epoch_steps + near.epoch_steps
        if look_at >= end:
            break
        session.train_until(look_at)
        scores = session.phase.scores
        if scores.window_is_full and (scores.average_return or 0) >= near.average_return:
            return
    session.train_until(end)
