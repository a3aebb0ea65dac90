"""Starting the servers and the runner, and stopping them again."""

import errno
import logging
import os
import signal
import socket
import time
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass

from dqn_core.errors import InputError
from dqn_core.processes.child import Child
from dqn_core.processes.stopping import handling_signals
from dqn_core.runs.files import take_lock
from dqn_core.runs.workspace import Workspace
from dqn_core.text.safe_text import without_passwords
from dqnflow.orchestration.prefect_link import PrefectServer, prepare_client
from dqnflow.serving.addresses import LOOPBACK, PAGES, Addresses, mlflow_page
from dqnflow.serving.server import Server, http_url, listen

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True, kw_only=True)
class Up:
    """What `dqnflow up` runs. `limit` is how many flow runs may train at a time."""

    workspace: Workspace
    host: str
    prefect_port: int
    mlflow_port: int
    limit: int

    def serve(self) -> None:
        """Serve until Ctrl-C or another stop signal, and return once every run has stopped at a checkpoint."""
        auth = self._auth()
        with suppress(KeyboardInterrupt), _interrupted_by_signals(), ExitStack() as stack:
            stack.enter_context(self._workspace_lock())
            servers, addresses = self._start_servers(auth, stack)
            self._run(servers, addresses)

    def _auth(self) -> str | None:
        auth = os.environ.get("DQNFLOW_AUTH") or None
        if auth and not all(auth.partition(":")):
            raise InputError("DQNFLOW_AUTH must look like USER:PASSWORD.")
        if self.host not in LOOPBACK and not auth:
            raise InputError(
                f"Whoever reaches Prefect can run code on this machine, so --host {self.host} needs a password. "
                "Set DQNFLOW_AUTH=USER:PASSWORD, or keep the default and use an SSH tunnel."
            )
        return auth

    def _workspace_lock(self) -> AbstractContextManager[object]:
        live = Addresses.live(self.workspace)
        refusal = f"`dqnflow up` already runs in this workspace{f', at {live.prefect}' if live else ''}."
        return take_lock(self.workspace.prefect_path / "up.lock", refusal)

    def _require_free(self, ports: dict[str, int]) -> None:
        with ExitStack() as held:
            for option, port in ports.items():
                try:
                    held.enter_context(listen(self.host, port))
                except OSError as error:
                    if error.errno in (errno.EADDRINUSE, errno.EACCES):
                        raise InputError(f"Port {port} is in use or reserved. Choose another with {option}.") from None
                    raise InputError(f"Cannot listen on --host {self.host}: {error.strerror}.") from None

    def _start_servers(self, auth: str | None, stack: ExitStack) -> tuple[list[Server], Addresses]:
        """Start Prefect and MLflow, except where the environment names a server to use instead."""
        api, tracking = os.environ.get("PREFECT_API_URL"), os.environ.get("MLFLOW_TRACKING_URI", "")
        ports = {} if api else {"--prefect-port": self.prefect_port}
        self._require_free(ports | ({} if tracking.startswith("http") else {"--mlflow-port": self.mlflow_port}))
        logger.info("Starting Prefect and MLflow for %s.", self.workspace.home)
        prefect = mlflow = None
        if not api:
            prefect = stack.enter_context(closing(PrefectServer(self.workspace, self.host, self.prefect_port, auth)))
        if not tracking.startswith("http"):
            arguments = "dqnflow.serving.mlflow_process", str(self.workspace.home), self.host, str(self.mlflow_port)
            log_path = self.workspace.prefect_path / "mlflow.log"
            with suppress(OSError):
                log_path.unlink()
            mlflow = Server("MLflow", Child.start(*arguments, log_path=log_path), log_path)
            stack.callback(mlflow.close)
        public = socket.gethostname() if self.host in _EVERY_ADDRESS else self.host
        if prefect:
            port = prefect.wait_for_port()
            api = f"{http_url(_EVERY_ADDRESS.get(self.host, self.host), port)}/api"
            # Our client and every flow run read these.
            os.environ |= {"PREFECT_API_URL": api, "PREFECT_UI_URL": http_url(public, port) + PAGES}
            os.environ |= {"PREFECT_API_AUTH_STRING": auth} if auth else {}
        prepare_client(self.workspace if prefect else None)
        from prefect.settings import get_current_settings

        addresses = Addresses(
            prefect=without_passwords(get_current_settings().ui_url or "").removesuffix(PAGES),
            mlflow=http_url(public, mlflow.wait_for_port()) if mlflow else without_passwords(tracking),
            api=api,
            auth=os.environ.get("PREFECT_API_AUTH_STRING"),
        )
        return [server for server in (prefect, mlflow) if server], addresses

    def _run(self, servers: list[Server], addresses: Addresses) -> None:
        import httpx
        from prefect import get_client

        from dqnflow.serving.registry import register
        from dqnflow.serving.runner import Runner

        with ExitStack() as stack:
            try:
                client = stack.enter_context(get_client(sync_client=True))
                deployments = register(client)
            except httpx.HTTPError as error:
                raise InputError(f"Cannot reach Prefect at {addresses.api}: {error}") from error
            runner = stack.enter_context(closing(Runner(self.workspace, client, deployments, self.limit)))
            stack.enter_context(addresses.published(self.workspace))
            _announce(addresses, is_own_mlflow=not os.environ.get("MLFLOW_TRACKING_URI", "").startswith("http"))
            failing = False
            while True:
                for server in servers:
                    server.require_alive()
                try:
                    runner.poll()
                    failing = False
                except httpx.HTTPError as error:
                    if not failing:
                        logger.warning("Prefect does not answer (%s). Runs go on, and new ones wait.", error)
                    failing = True
                time.sleep(_POLL_SECONDS)


def _interrupted_by_signals() -> AbstractContextManager[bool]:
    last: float | None = None

    def interrupt(number: int, _: object) -> None:
        nonlocal last
        # Only a second Ctrl-C cuts the wait for the runs short. `timeout` signals the process and then its group,
        # and a job scheduler's warning is followed by SIGTERM.
        if last is None or (number == signal.SIGINT and time.monotonic() - last > 1):
            last = time.monotonic()
            raise KeyboardInterrupt

    return handling_signals(interrupt)


def _announce(addresses: Addresses, *, is_own_mlflow: bool) -> None:
    mlflow = addresses.mlflow if is_own_mlflow else mlflow_page(addresses.mlflow, "experiments")
    print(
        f"Prefect  {addresses.prefect}  start and schedule runs, under Deployments",
        f"MLflow   {mlflow}  compare them",
        "Ready. Ctrl-C stops both, and the runs started from Prefect, at a checkpoint.",
        sep="\n",
        flush=True,
    )
