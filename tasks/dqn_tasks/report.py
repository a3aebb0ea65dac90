"""Draw the learning curve."""

from dqn_core.session.metrics import CURVE
from dqn_core.session.session import Session
from dqn_core.stages.calls import Call, Result


def report(session: Session, call: Call) -> Result:
    session.metrics.draw_curve(call.offload)
    return Result({"file": CURVE})
