"""Finding a Prefect server, or starting the embedded one, and running a pipeline as a flow run on it."""

import logging
import os
import re
import secrets
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dqn_core.errors import InputError, RunError, Stopped, StorageError
from dqn_core.processes.child import open_log
from dqn_core.processes.stopping import StopControl
from dqn_core.runs.files import is_on_a_network
from dqn_core.runs.workspace import Workspace
from dqnflow.orchestration import prefect_process
from dqnflow.serving.addresses import PAGES, Addresses, bypass_proxy_for_loopback
from dqnflow.serving.server import Server, http_url

if TYPE_CHECKING:
    from prefect import Flow
    from prefect.client.schemas.objects import FlowRun

    from dqn_core.session.session import Session
    from dqn_core.stages.calls import Tasks

logger = logging.getLogger(__name__)

_CONSOLE_LEVEL = "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"


class PrefectServer(Server):
    """A Prefect server with its records in the workspace.

    Prefect's own launcher would open it to any web page, and start it in our process group, where Ctrl-C kills it too
    early and SIGKILL not at all. A server that `is_held` gets ready, but writes nothing until `release`. With `forks`,
    it is a copy of this process.
    """

    kind = "server"

    def __init__(
        self,
        workspace: Workspace,
        host: str,
        port: int,
        auth: str | None,
        *,
        is_held: bool = False,
        forks: bool = False,
    ) -> None:
        home = self.home(workspace)
        env = {key: value for key, value in os.environ.items() if key not in ("PREFECT_API_URL", _CONSOLE_LEVEL)} | {
            "PREFECT_HOME": str(home),
            "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
            "PREFECT_SERVER_UI_API_URL": "/api",  # the default names port 4200
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),  # the default is inside the installed package
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            # In memory, a restart would lose the leases, and Prefect would kill the runs that hold them.
            "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        }
        env.pop("PREFECT_SERVER_API_AUTH_STRING", None)
        env |= {"PREFECT_SERVER_API_AUTH_STRING": auth} if auth else {}
        child = prefect_process.fork() if forks else prefect_process.start()
        child.send(prefect_process.Order(self.kind == "embedded", host, port, env))
        super().__init__("Prefect's server", child, home / f"{self.kind}.log")
        if not is_held:
            self.release()

    def release(self) -> None:
        """Let the server open its database and a new log."""
        with suppress(OSError):
            self._log_path.unlink()
        try:
            open_log(self._log_path).close()
        except StorageError:
            self.close()
            raise
        self._child.send(self._log_path)

    @staticmethod
    def home(workspace: Workspace) -> Path:
        return workspace.prefect_path

    def _advice(self) -> str:
        if not re.search(rb"database disk image is malformed|file is not a database", self._log_path.read_bytes()):
            return super()._advice()
        database = self._log_path.with_name("prefect.db")
        return f"Its database, {database}, is damaged. Delete it: that loses Prefect's schedules and pages, but no run."


class EmbeddedServer(PrefectServer):
    """A Prefect server without UI or scheduler, for this process alone."""

    kind = "embedded"

    def __init__(self, workspace: Workspace, *, is_held: bool = False, forks: bool = False) -> None:
        self.auth = f"dqnflow:{secrets.token_urlsafe()}"
        self._workspace = workspace
        super().__init__(workspace, "127.0.0.1", 0, self.auth, is_held=is_held, forks=forks)

    @staticmethod
    def home(workspace: Workspace) -> Path:
        """The database's folder. On a network each host has its own, since two would corrupt SQLite in WAL mode."""
        path = workspace.prefect_path
        return path / "hosts" / socket.gethostname() if is_on_a_network(workspace.home) else path

    def client_environment(self) -> dict[str, str]:
        """Wait for the server to start, and return the variables that lead another process to it."""
        return {
            "PREFECT_API_URL": self.wait_for_url(),
            "PREFECT_API_AUTH_STRING": self.auth,
            "PREFECT_UI_URL": Addresses.last(self._workspace).prefect + PAGES,
            "PREFECT_HOME": str(self._workspace.prefect_path),
        }

    def wait_for_url(self) -> str:
        return f"{http_url('127.0.0.1', self.wait_for_port())}/api"


def prepare_client(workspace: Workspace | None) -> None:
    """Set the client's variables, before Prefect is imported. Pass the workspace if the server is its own."""
    bypass_proxy_for_loopback()
    if "prefect" not in sys.modules:
        os.environ.update(client_defaults(workspace) | dict(os.environ))


def client_defaults(workspace: Workspace | None) -> dict[str, str]:
    # dqnflow prints its own messages, and no traceback for an error that it can explain.
    return {_CONSOLE_LEVEL: "CRITICAL"} | ({"PREFECT_HOME": str(workspace.prefect_path)} if workspace else {})


def run_as(flow: "Flow[..., Any]", flow_run: "FlowRun", parameters: dict[str, Any]) -> None:
    """Run `flow` in this process as a flow run that exists already."""
    from prefect.flow_engine import run_flow

    # For a deployment Prefect would watch for Pause itself, and raise where there is no checkpoint.
    local = flow_run.model_copy(update={"deployment_id": None, "parameters": parameters})
    run_flow(flow, local, parameters, return_type="state")


def _is_inside_a_flow() -> bool:
    context = sys.modules.get("prefect.context")
    return bool(context and context.FlowRunContext.get())


def needs_embedded_server(workspace: Workspace) -> bool:
    return not (os.environ.get("PREFECT_API_URL") or _is_inside_a_flow() or Addresses.live(workspace))


class PrefectLink:
    """The `Launcher.orchestrator` that runs a pipeline as a flow run of its own.

    A calling flow's server wins, then `PREFECT_API_URL`, then that of `dqnflow up`. With none of them, an embedded
    server keeps the records in the workspace. It starts up while the session opens, unless it was `held` ready.
    """

    def __init__(self, workspace: Workspace, control: StopControl, held: EmbeddedServer | None = None) -> None:
        self._workspace = workspace
        self._control = control
        self._is_subflow = _is_inside_a_flow()
        named, up = os.environ.get("PREFECT_API_URL"), None if self._is_subflow else Addresses.live(workspace)
        self._up = up if up and (not named or named.rstrip("/") == up.api) else None
        self._url = self._up.api if self._up else named
        self._server = None if self._url or self._is_subflow else held or EmbeddedServer(workspace)
        self._cleanup = ExitStack()
        if self._server:
            self._cleanup.callback(self._server.close)
        prepare_client(None if named else workspace)
        if held:
            if self._server:
                held.release()
            else:  # another has turned up since
                held.close()
            prefect_process.read_settings_anew()

    def __enter__(self) -> Callable[["Session", "Tasks"], None]:
        return self._run_pipeline

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _run_pipeline(self, session: "Session", tasks: "Tasks") -> None:
        from prefect import flow
        from prefect.exceptions import Abort, Pause, TerminationSignal
        from prefect.settings import temporary_settings

        from dqnflow.orchestration.flow_page import end_flow
        from dqnflow.orchestration.outbox import Outbox
        from dqnflow.orchestration.pipeline import in_this_flow

        for module in ("prefect.flow_engine", "dqnflow.orchestration.stage_task"):  # while the server starts
            import_module(module)
        run, orchestrate = session.run, self._cleanup.enter_context(in_this_flow(self._workspace, self._control))
        outcome: list[BaseException | None] = []

        @flow(name="dqnflow", flow_run_name=run.name, persist_result=False, retries=0)
        def pipeline() -> Any:
            try:
                reason = orchestrate(session, tasks)
            except Stopped as stop:
                outcome.append(stop)
                return end_flow(run, "stopped", str(stop))
            except BaseException as error:
                outcome.append(error)
                raise
            outcome.append(None)
            return end_flow(run, "finished", reason)

        with ExitStack() as stack:
            if not self._is_subflow:
                stack.enter_context(temporary_settings(self._settings()))
                outbox = self._cleanup.enter_context(Outbox(self._control.seconds_left))
                stack.callback(outbox.finish)  # it sends while MLflow's tracker does
            try:
                with suppress(Pause):
                    if flow_run := self._up and self._deployed_flow_run(run.name):
                        run_as(pipeline, flow_run, {})
                    else:
                        pipeline(return_state=True)
            except TerminationSignal:  # Prefect has SIGTERM for a moment on either side of the pipeline
                self._control.request("it received SIGTERM")
            except (Exception, Abort) as error:
                if not outcome:
                    kind = RunError if self._server else InputError
                    raise kind(f"Cannot reach Prefect at {self._url}: {error}") from error
                logger.warning("Prefect could not record how this run ended: %s", error)
        if not outcome:
            raise Stopped(self._control.reason or "Prefect did not let it start")
        if outcome[0]:
            raise outcome[0]

    def _settings(self) -> dict[Any, Any]:
        from prefect import settings

        updates: dict[Any, Any] = {}
        if not self._server and "PREFECT_CLIENT_MAX_RETRIES" not in os.environ:
            updates[settings.PREFECT_CLIENT_MAX_RETRIES] = 3  # else each call waits a minute for a server that has gone
        if self._server:
            with self._control.interruptible():
                self._url = self._server.wait_for_url()
        if own := self._server or self._up:
            updates[settings.PREFECT_UI_URL] = Addresses.last(self._workspace).prefect + PAGES
            updates |= {settings.PREFECT_API_AUTH_STRING: own.auth} if own.auth else {}
        else:  # read afresh, since Prefect may have been imported before `PREFECT_API_URL` was set
            updates[settings.PREFECT_UI_URL] = settings.Settings().ui_url
        return updates | {settings.PREFECT_API_URL: self._url}

    @staticmethod
    def _deployed_flow_run(name: str) -> "FlowRun | None":
        """Create a flow run of the `resume` deployment, since the UI offers Cancel and Retry only for a deployment's.

        It is created as pending, which the runner leaves alone.
        """
        from prefect import get_client
        from prefect.exceptions import ObjectNotFound
        from prefect.states import Pending

        with suppress(ObjectNotFound), get_client(sync_client=True) as client:
            deployment = client.read_deployment_by_name("dqnflow/resume")
            # Defaults that were set for a schedule are not this run's.
            parameters = dict.fromkeys(deployment.parameters) | {"name": name}
            return client.create_flow_run_from_deployment(
                deployment.id, name=name, parameters=parameters, state=Pending()
            )
        return None
