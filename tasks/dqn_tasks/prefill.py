"""Fill replay with random steps."""

from dqn_core.session.session import Session
from dqn_core.stages.calls import Call, Result


def prefill(session: Session, call: Call) -> Result:
    session.train_until(session.trainer.prefill)
    return Result({"steps": session.step})
