"""Train to the end of the current epoch."""

from collections.abc import Generator

from dqn_core.session.session import Session


def train_epoch(session: Session, end: int) -> Generator[None, None, None]:
    """Train to step `end`, or less if `train.near_goal` is met. Other stages move on at each yield, between rounds."""
    near = session.trainer.spec.train.near_goal
    while near and not session.phase_finished():
        look_at = session.step - session.step % near.epoch_steps + near.epoch_steps
        if look_at >= end:
            break
        yield from session.train(look_at)
        scores = session.phase.scores
        if scores.window_is_full and (scores.average_return or 0) >= near.average_return:
            return
    yield from session.train(end)
