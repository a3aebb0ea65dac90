"""The process behind `PrefectServer`."""

import os
import sys
from pathlib import Path

from dqn_tasks.sqlite import migrating
from dqnflow.serving.server import Serving, http_url


def main(kind: str, host: str, port: str) -> None:
    serving = Serving(host, int(port))
    os.environ["PREFECT_SERVER_CORS_ALLOWED_ORIGINS"] = http_url(host, serving.port)
    from prefect.server.api.server import create_app

    from dqnflow.serving.guard import Guard

    app = create_app(ephemeral=kind == "embedded", final=True)
    guarded = Guard(app, any_host="PREFECT_SERVER_API_AUTH_STRING" in os.environ)
    serving.run(guarded, migrating(Path(os.environ["PREFECT_HOME"], "prefect.db")))


if __name__ == "__main__":
    main(*sys.argv[1:])
