"""A web server in a process that cannot outlive ours: the handle on it, and its own side."""

import asyncio
import gc
import os
import socket
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from dqn_core.errors import RunError
from dqn_core.processes.child import Child, Parent
from dqn_core.processes.signals import ignore_signals
from dqnflow.serving.accounts import for_own_account

if TYPE_CHECKING:
    from starlette.types import ASGIApp


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server:
    """The handle on a web server's process, a child that serves through a `Serving` and prints to `log_path`."""

    def __init__(self, title: str, child: Child, log_path: Path) -> None:
        self._title, self._child, self._log_path = title, child, log_path

    def wait_for_port(self) -> int:
        if not (port := self._child.receive()):
            raise RunError(f"{self._title} did not start. {self._advice()}")
        return int(port)

    def _advice(self) -> str:
        return f"See {self._log_path}."

    def require_alive(self) -> None:
        if self._child.has_ended():
            raise RunError(f"{self._title} ended with code {self._child.close()}. See {self._log_path}.")

    def close(self) -> None:
        self._child.close()


class Serving:
    """A web server within its own process. Create it before any slow import, so that it ends with its parent."""

    def __init__(self, parent: Parent, host: str, port: int, *, has_password: bool) -> None:
        gc.set_threshold(50_000)  # the default spends a second of start-up on searching imports for garbage
        parent.exit_when_dead()
        self._parent = parent
        self._listener = listen(host, port) if has_password else for_own_account(listen(host, port))
        self.port: int = self._listener.getsockname()[1]

    def run(self, app: "ASGIApp", starting: AbstractContextManager[object]) -> None:
        """Serve the app until the parent ends. `starting` is held while the app starts up."""
        self._parent.listen(on_close=lambda: os._exit(0))
        asyncio.run(self._serve(app, starting))

    async def _serve(self, app: "ASGIApp", starting: AbstractContextManager[object]) -> None:
        import uvicorn

        # httpx keeps an idle connection for longer than uvicorn's default, and would then post into a closed one.
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_keep_alive=60))
        with starting:
            serving = asyncio.create_task(server.serve([self._listener]))
            while not server.started:
                if serving.done():
                    raise RuntimeError("the server ended before it had started")
                await asyncio.sleep(0.02)
        ignore_signals()  # again, over uvicorn's handlers
        self._parent.send(self.port)
        await serving
