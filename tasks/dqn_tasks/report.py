"""Draw the learning curve."""

from dqn_core.session.session import CURVE, Session
from dqn_core.stages.calls import Call, Result


def report(session: Session, call: Call) -> Result:
    session.draw_curve()
    return Result({"file": CURVE})
