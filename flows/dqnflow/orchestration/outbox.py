"""Sending a flow run's task runs and log lines to Prefect, in a way that a missing server cannot hold up.

Prefect's own workers spend seconds on each item that they fail to send, drop it, and keep the process from
exiting until they are through. Here items wait for the server to come back, and the wait at the end is ours.
"""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.events.worker import EventsWorker, ProcessPoolForwardingEventsClient
from prefect.logging.handlers import set_api_log_sink
from pydantic_core import to_json

from dqn_core.retrying import wait_for

_MAX_ITEMS = 20_000
_BATCH = 100
_REST_SECONDS = 1.0
_TIMEOUT_SECONDS = 30.0
_FINAL = {"type": {"any_": ["COMPLETED", "FAILED", "CANCELLED", "CRASHED"]}}


class Outbox:
    """Collects and sends the items of the flow that runs within its block. The flow's settings must be in force."""

    def __init__(self, seconds_left: Callable[[], float | None] = lambda: None) -> None:
        self._seconds_left = seconds_left
        self._events: deque[bytes] = deque()
        self._logs: deque[bytes] = deque()
        self._last_task_run: str | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._work,), name="dqnflow-outbox", daemon=True
        )

    def __enter__(self) -> Self:
        # The two hooks with which Prefect's process pools hand these items to their parent.
        EventsWorker.set_client_override(ProcessPoolForwardingEventsClient, event_queue=self)
        set_api_log_sink(self._put_log)
        self._thread.start()
        return self

    def finish(self) -> None:
        """Begin to send the rest, since the flow is over. The end of the block waits for that."""
        self._closing.set()

    def __exit__(self, *_: object) -> None:
        self.finish()
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._thread.is_alive() and time.monotonic() < deadline:
            if (left := self._seconds_left()) is not None and left < 3:  # the process must end within its grace period
                break
            self._thread.join(0.05)
        EventsWorker.set_client_override(None)
        set_api_log_sink(None)

    def put(self, item: tuple[str, Any]) -> None:
        event = item[1]
        if event.resource.get("prefect.state-type") in _FINAL["type"]["any_"] and "task-run" in event.event:
            self._last_task_run = event.resource.id.rpartition(".")[2]
        if len(self._events) < _MAX_ITEMS:
            self._events.append(event.model_dump_json().encode())

    def _put_log(self, log: dict[str, Any]) -> None:
        if len(self._logs) < _MAX_ITEMS:
            self._logs.append(to_json({key: value for key, value in log.items() if key != "__payload_size__"}))

    def _work(self) -> None:
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            while not self._closing.wait(_REST_SECONDS):
                with suppress(httpx.HTTPError):
                    self._send(client)
            EventsWorker.drain_all(timeout=_TIMEOUT_SECONDS)
            self._send(client)
            self._wait_until_stored(client)

    def _send(self, client: SyncPrefectClient) -> None:
        for path, items in (("/events", self._events), ("/logs/", self._logs)):
            while batch := [items[index] for index in range(min(len(items), _BATCH))]:
                body, headers = b"[" + b",".join(batch) + b"]", {"Content-Type": "application/json"}
                try:
                    client.request("POST", path, content=body, headers=headers)  # type: ignore[arg-type]
                except httpx.HTTPStatusError as error:
                    if error.response.status_code not in (400, 413, 422):  # these would be refused for ever
                        raise
                for _ in batch:
                    items.popleft()

    def _wait_until_stored(self, client: SyncPrefectClient) -> None:
        """Wait for the last task run to be stored. A server stores them in order, and drops the rest if it ends."""
        query = {"task_runs": {"id": {"any_": [self._last_task_run]}, "state": _FINAL}}
        if self._last_task_run:
            wait_for(lambda: client.request("POST", "/task_runs/count", json=query).json(), _TIMEOUT_SECONDS)
