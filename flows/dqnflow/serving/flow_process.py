"""The process of one flow run. A message, or the end of its parent, stops it at a checkpoint."""

import os
import signal
import time
from contextlib import suppress
from typing import NoReturn
from uuid import UUID

from dqn_core.processes.child import Parent
from dqn_core.processes.stopping import StopControl

UP_STOPPED = "`dqnflow up` was stopped"
_LAST_SECONDS = 12.0


def _stop(reason: str) -> NoReturn:
    if control := StopControl.of_owner():
        control.request(reason)
    else:  # nothing trains here yet, or this is a sweep or an evaluation
        signal.raise_signal(signal.SIGTERM)
    time.sleep(_LAST_SECONDS)
    os._exit(1)


def main(parent: Parent, deployment: str, flow_run_id: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    parent.listen(_stop, on_close=lambda: _stop(UP_STOPPED))
    from prefect import get_client
    from prefect.exceptions import Abort, ObjectNotFound, Pause

    from dqnflow.display import showing_notices
    from dqnflow.orchestration.outbox import Outbox
    from dqnflow.orchestration.prefect_link import run_as
    from dqnflow.serving.registry import flows

    flow = flows()[deployment]
    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(UUID(flow_run_id))
    with showing_notices(), Outbox(), suppress(Abort, ObjectNotFound, Pause):
        run_as(flow, flow_run, flow_run.parameters)
