"""The process behind `PrefectServer`."""

import os
from pathlib import Path

from dqn_core.processes.child import Parent
from dqn_tasks.sqlite import migrating
from dqnflow.serving.server import Serving, http_url


def main(parent: Parent, kind: str, host: str, port: str) -> None:
    has_password = "PREFECT_SERVER_API_AUTH_STRING" in os.environ
    serving = Serving(parent, host, int(port), has_password=has_password)
    os.environ["PREFECT_SERVER_CORS_ALLOWED_ORIGINS"] = http_url(host, serving.port)
    from prefect.server.api.server import create_app

    from dqnflow.serving.access import AccessControl
    from dqnflow.serving.retry_on_503 import RetryOn503

    app = create_app(ephemeral=kind == "embedded", final=True)
    guarded = AccessControl(RetryOn503(app), any_host=has_password)
    serving.run(guarded, migrating(Path(os.environ["PREFECT_HOME"], "prefect.db")))
