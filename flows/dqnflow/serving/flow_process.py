"""The process of one flow run. A message, or the end of its parent, stops it at a checkpoint."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from uuid import UUID

from dqn_core.processes.helper import Channel

UP_STOPPED = "`dqnflow up` was stopped"
_LAST_SECONDS = 12.0


def _obey(parent: Channel) -> None:
    reason = parent.receive() or UP_STOPPED
    controls = getattr(sys.modules.get("dqnflow.orchestration.deployments"), "controls", None)
    for control in controls or ():
        control.request(reason)
    if not controls:
        signal.raise_signal(signal.SIGTERM)
    time.sleep(_LAST_SECONDS)
    os._exit(1)


def main(parent: Channel, deployment: str, flow_run_id: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_obey, args=(parent,), daemon=True).start()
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
