"""The process behind `PrefectServer`."""

import os
from pathlib import Path

from dqn_core.processes.helper import Channel
from dqn_tasks.sqlite import migrating
from dqnflow.serving.server import Serving, http_url


def main(parent: Channel, kind: str, host: str, port: str) -> None:
    has_password = "PREFECT_SERVER_API_AUTH_STRING" in os.environ
    serving = Serving(parent, host, int(port), has_password=has_password)
    os.environ["PREFECT_SERVER_CORS_ALLOWED_ORIGINS"] = http_url(host, serving.port)
    from prefect.server.api.server import create_app

    from dqnflow.serving.guard import Guard
    from dqnflow.serving.patience import Patience

    app = create_app(ephemeral=kind == "embedded", final=True)
    guarded = Guard(Patience(app), any_host=has_password)
    serving.run(guarded, migrating(Path(os.environ["PREFECT_HOME"], "prefect.db")))
