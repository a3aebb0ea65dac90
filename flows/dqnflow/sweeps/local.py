"""A sweep's runs as processes of this machine, which share its cores and one Prefect server."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Self

import psutil

from dqn_core.cores import available_cores
from dqn_core.errors import DqnflowError
from dqn_core.processes.helper import Helper
from dqn_core.runs.documents import Json
from dqn_core.runs.run import UNSTARTED_REASON
from dqn_core.spec.env import auto_workers
from dqn_core.sweeps.sweep import SWEEP_STOPPED, Sweep
from dqnflow.orchestration.prefect_link import EmbeddedServer, needs_embedded_server
from dqnflow.sweeps.child import CARD_TAKEN
from dqnflow.sweeps.device import SharedDevice
from dqnflow.sweeps.members import Member

logger = logging.getLogger(__name__)


class _Child:
    """It stops at a checkpoint when its input closes, so it cannot outlive the sweep."""

    def __init__(self, sweep: Sweep, name: str, order: Json, threads: int, env: dict[str, str]) -> None:
        self.threads, self._name = threads, name
        self._failure: str | None = None
        self._log_path = sweep.logs_path / f"{name}.log"
        self.helper = Helper("dqnflow.sweeps.child", env=env, log_path=self._log_path)
        self.helper.send(order)
        self.helper.relay(lambda notice: self._show(*notice))

    def outcome(self) -> str | None:
        """Why it failed, if it did. Call it once the process has ended."""
        if code := self.helper.end():
            return f"{self._failure or f'Its process ended with code {code}.'} See {self._log_path}."
        return None

    def found_card_taken(self) -> bool:
        return self.helper.process.returncode == CARD_TAKEN

    def _show(self, level: int, message: str) -> None:
        if level == logging.ERROR:
            self._failure = message
        else:
            logger.log(level, "%s: %s", self._name, message)


class LocalExecutor:
    poll_seconds = 0.1

    def __init__(self, sweep: Sweep, members: list[Member], jobs: int) -> None:
        self._sweep = sweep
        self._members = members
        self._cores = available_cores()
        self.jobs = max(1, min(jobs, len(members), self._cores))
        self._children: dict[str, _Child] = {}
        self._unstarted: dict[str, str | None] = {}
        self._device = SharedDevice(sweep)
        self._restarts: dict[str, Callable[[], _Child]] = {}
        """For each run that was started with room for others, which may take the GPU from it."""
        self._waiting_for_card: dict[str, Callable[[], _Child]] = {}
        self._env: dict[str, str] | None = None
        self._server: EmbeddedServer | None = None
        self._stack = ExitStack()
        if self.jobs < min(jobs, len(members)):
            logger.warning("This machine has %d cores, so %d runs train at a time.", self._cores, self.jobs)
        ram = sum(sorted(member.plan.ram_bytes for member in members)[-self.jobs :])
        if self.jobs > 1 and ram > psutil.virtual_memory().total:
            logger.warning("%d runs at a time may need %s MB, more than the RAM here.", self.jobs, f"{ram >> 20:,}")

    def __enter__(self) -> Self:
        if self._members and needs_embedded_server(self._sweep.workspace):  # or each run finds one by itself
            self._server = self._stack.enter_context(closing(EmbeddedServer(self._sweep.workspace)))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            self.stop(SWEEP_STOPPED)
            for child in self._children.values():
                child.helper.end(0 if kind in (None, KeyboardInterrupt) else 15)

    def has_cores_for(self, member: Member) -> bool:
        busy = sum(child.threads for child in self._children.values())
        return not busy or busy + self._threads(member) <= self._cores

    def start(self, member: Member, links: dict[str, str]) -> None:
        workspace, threads = self._sweep.workspace, self._threads(member)
        if self._env is None:
            # What starts with two underscores would make each child the flow run that the sweep itself may be.
            self._env = {key: value for key, value in os.environ.items() if not key.startswith("PREFECT__")}
            self._env |= self._server.client_environment() if self._server else {}
        order: Json = {"home": str(workspace.home), "name": member.name, "links": links}
        order["mirror"] = member.spec.storage.mirror if member.status and member.status.remote else None
        # NumPy's and OpenCV's pools are sized when they load, and not by `train.threads`.
        limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), str(threads))
        try:
            device = self._device.override_for(member)
            order["overrides"] = member.changes | device
            if member.status is None:
                spec = member.spec.to_json() | device
                if self.jobs > 1:
                    spec["train"]["threads"] = threads
                    if member.has_auto_workers:
                        spec["env"]["workers"] = min(member.spec.env.workers, auto_workers(threads))
                run = workspace.create(member.name, spec, member.plan.spaces.to_json())
                run.set_state("stopped", UNSTARTED_REASON)
            env = (limits if threads < self._cores else {}) | self._env
        except DqnflowError as error:
            self._unstarted[member.name] = str(error)
        else:
            self._launch(member.name, partial(_Child, self._sweep, member.name, order, threads, env))

    def collect(self) -> dict[str, str | None]:
        ended = [name for name, child in self._children.items() if child.helper.has_ended()]
        outcomes, self._unstarted = self._unstarted, {}
        for name in ended:
            child, restart = self._children.pop(name), self._restarts.pop(name, None)
            outcome = child.outcome()
            if restart and child.found_card_taken():
                self._waiting_for_card[name], self.jobs = restart, max(1, self.jobs - 1)
                logger.info("%s waits for the GPU, which has no room for it. Runs at a time: %d.", name, self.jobs)
            else:
                outcomes[name] = outcome
        while self._waiting_for_card and len(self._children) < self.jobs:
            name = next(iter(self._waiting_for_card))
            self._launch(name, self._waiting_for_card.pop(name))
        return outcomes

    def stop(self, reason: str) -> None:
        for name in [*self._children, *self._waiting_for_card]:
            self.cancel(name, reason)

    def cancel(self, name: str, reason: str) -> None:
        self._restarts.pop(name, None)
        if child := self._children.get(name):
            child.helper.send(reason)
        elif self._waiting_for_card.pop(name, None):
            self._unstarted[name] = None

    def _launch(self, name: str, start: Callable[[], _Child]) -> None:
        try:
            self._children[name] = start()
        except DqnflowError as error:
            self._unstarted[name] = str(error)
        if self.jobs > 1:
            self._restarts[name] = start

    def _threads(self, member: Member) -> int:
        """A run that has begun keeps its threads, since others could round differently."""
        if member.spec.train.threads:
            return member.spec.train.threads
        if member.status:
            return int(member.status.record["spec"]["train"]["threads"] or self._cores)
        return self._cores // self.jobs
