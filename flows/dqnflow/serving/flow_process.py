"""The process of one flow run. A line on its input, or the end of its input, stops it at a checkpoint."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from uuid import UUID

UP_STOPPED = "`dqnflow up` was stopped"
_LAST_SECONDS = 12.0


def _obey_parent() -> None:
    reason = os.read(0, 1024).decode().strip() or UP_STOPPED
    controls = getattr(sys.modules.get("dqnflow.orchestration.deployments"), "controls", None)
    for control in controls or ():
        control.request(reason)
    if not controls:
        signal.raise_signal(signal.SIGTERM)
    time.sleep(_LAST_SECONDS)
    os._exit(1)


def main(deployment: str, flow_run_id: str) -> None:
    os.dup2(2, 1)  # nobody reads the pipe
    threading.Thread(target=_obey_parent, daemon=True).start()
    from prefect import get_client
    from prefect.exceptions import Abort, Pause

    from dqnflow.display import showing_notices
    from dqnflow.orchestration.outbox import Outbox
    from dqnflow.orchestration.prefect_link import run_as
    from dqnflow.serving.registry import flows

    flow = flows()[deployment]
    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(UUID(flow_run_id))
    with showing_notices(), Outbox(), suppress(Abort, Pause):
        run_as(flow, flow_run, flow_run.parameters)


if __name__ == "__main__":
    main(*sys.argv[1:])
