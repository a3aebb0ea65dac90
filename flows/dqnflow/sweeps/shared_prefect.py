"""One Prefect server for all the runs of a sweep."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from dqn_core.runs.workspace import Workspace
from dqnflow.orchestration.prefect_link import EmbeddedServer
from dqnflow.serving.addresses import PAGES, Addresses


@contextmanager
def shared_prefect(workspace: Workspace) -> Iterator[Callable[[], dict[str, str]]]:
    """Yield a function that waits for the server, and returns the environment that leads a process to it."""
    if os.environ.get("PREFECT_API_URL") or Addresses.live(workspace):  # each run finds these by itself
        yield dict
        return
    with closing(EmbeddedServer(workspace)) as server:
        yield lambda: {
            "PREFECT_API_URL": server.wait_for_url(),
            "PREFECT_API_AUTH_STRING": server.auth,
            "PREFECT_UI_URL": Addresses.last(workspace).prefect + PAGES,
            "PREFECT_HOME": str(workspace.prefect_path),
        }
