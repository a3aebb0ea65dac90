"""Draw the learning curve."""

from dqn_core.pipeline.calls import Call, Result
from dqn_core.pipeline.session import CURVE, Session


def report(session: Session, call: Call) -> Result:
    session.draw_curve()
    return Result({"file": CURVE})
