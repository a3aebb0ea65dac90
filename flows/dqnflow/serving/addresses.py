"""Where a workspace's servers are, and whether `dqnflow up` is serving them now."""

import json
import os
import socket
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Self
from urllib.parse import quote, urlencode, urlsplit

from filelock import FileLock, Timeout

from dqn_core.runs.files import writing
from dqn_core.runs.workspace import Workspace

PREFECT_PORT = 4200
MLFLOW_PORT = 5000
PAGES = "/v2"
"""Where Prefect's current UI is. A link without it opens the one that is being retired."""
LOOPBACK = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True)
class Addresses:
    """The servers' URLs. Their file outlasts `up`, so that a run which trains without it gets links that work later."""

    prefect: str = f"http://127.0.0.1:{PREFECT_PORT}"
    mlflow: str = f"http://127.0.0.1:{MLFLOW_PORT}"
    api: str | None = None
    """Prefect's API, as this machine reaches it."""
    auth: str | None = None
    host: str | None = None
    """The machine on which `up` runs. Others may share the workspace, and cannot reach its loopback address."""

    @classmethod
    def last(cls, workspace: Workspace) -> Self:
        """The addresses at which `up` last served the workspace, or else the defaults."""
        try:
            return cls(**json.loads((workspace.prefect_path / "up.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls()

    @classmethod
    def live(cls, workspace: Workspace) -> Self | None:
        """The addresses of an `up` that runs on this machine now, if one does."""
        if not (workspace.prefect_path / "up.json").exists():
            return None
        try:
            with FileLock(workspace.prefect_path / "serving.lock").acquire(timeout=0.1, poll_interval=0.02):
                return None
        except Timeout:
            return last if (last := cls.last(workspace)).host in (None, socket.gethostname()) else None
        except OSError:  # a read-only copy
            return None

    @contextmanager
    def published(self, workspace: Workspace) -> Iterator[None]:
        """Write the addresses, and hold a lock that says they are live. A killed `up` loses the lock too."""
        path = workspace.prefect_path / "up.json"
        with writing(path), open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            json.dump(asdict(self) | {"host": socket.gethostname()}, file)
        with FileLock(workspace.prefect_path / "serving.lock"):
            yield


def mlflow_page(root: str, page: str, **query: object) -> str:
    """The address of one of MLflow's pages. Without `workflowType`, it opens with the menu for language models."""
    values = {key: json.dumps(value) for key, value in query.items()} | {"workflowType": "machine_learning"}
    return f"{root.rstrip('/')}/#/{page}?{urlencode(values, quote_via=quote)}"


def bypass_proxy_for_loopback() -> None:
    """Add loopback to `NO_PROXY`, or HTTP clients would send its passwords to a proxy that cannot reach it."""
    proxies, own = urllib.request.getproxies(), urllib.request.getproxies_environment()
    listed = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if not proxies or "*" in listed:
        return
    if not own:  # they are the system's, on Windows or macOS, which Python ignores once any variable is set
        servers = (urlsplit(os.environ.get(key, "")).hostname for key in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI"))
        listed += [host for host in servers if host and urllib.request.proxy_bypass(host)]
        os.environ |= {f"{scheme}_proxy": url for scheme, url in proxies.items()}
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = ",".join(dict.fromkeys([*listed, *LOOPBACK]))
