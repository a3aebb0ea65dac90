"""Fill replay with random steps."""

from dqn_core.pipeline.calls import Call, Result
from dqn_core.pipeline.session import Session


def prefill(session: Session, call: Call) -> Result:
    session.train_until(session.trainer.prefill)
    return Result({"steps": session.step})
