"""A sweep's runs as processes of this machine, which share its cores and one Prefect server."""

import logging
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from dqn_core.cores import available_cores
from dqn_core.errors import DqnflowError
from dqn_core.processes.child import CAN_FORK, Child
from dqn_core.processes.fork_server import ForkServer
from dqn_core.runs.documents import Json
from dqn_core.runs.run import UNSTARTED_REASON
from dqn_core.spec.env import auto_workers
from dqn_core.sweeps.sweep import SWEEP_STOPPED, Sweep
from dqn_core.training.provenance import pinned
from dqnflow.orchestration.prefect_link import EmbeddedServer, client_defaults, needs_embedded_server
from dqnflow.sweeps import run_process
from dqnflow.sweeps.device import SharedDevice
from dqnflow.sweeps.members import Member
from dqnflow.sweeps.own_code import packed_code

logger = logging.getLogger(__name__)


@dataclass
class _Launch:
    """What it takes to start a run's process, and to start it again."""

    order: Json
    threads: int
    may_wait_for_card: bool = False
    """Whether it was started with room for other runs, which may take the GPU from it."""
    error: str | None = None


class LocalExecutor:
    """The `Executor` that trains each run in a child process.

    On Linux the runs are forked from a process that has done their imports, and has touched neither a GPU nor the
    user's code.
    """

    poll_seconds = 0.1

    def __init__(self, sweep: Sweep, members: list[Member], jobs: int, *, services: bool = True) -> None:
        self._sweep, self._services = sweep, services
        self._cleanup = ExitStack()
        self._members = members
        self._cores = available_cores()
        self.jobs = max(1, min(jobs, len(members), self._cores))
        self._children: dict[str, Child] = {}
        self._launches: dict[str, _Launch] = {}
        self._unstarted: dict[str, str | None] = {}
        self._device = SharedDevice(sweep, members)
        self._waiting_for_card: list[str] = []
        self._server_variables: dict[str, str] | None = None
        self._fork_servers: dict[int, ForkServer] = {}
        """By the number of threads that their runs have."""
        self._server: EmbeddedServer | None = None
        if self.jobs < min(jobs, len(members)):
            logger.warning("This machine has %d cores, so %d runs train at a time.", self._cores, self.jobs)
        ram = sum(sorted(member.plan.ram_bytes for member in members)[-self.jobs :])
        if self.jobs > 1 and ram > psutil.virtual_memory().total:
            logger.warning("%d runs at a time may need %s MB, more than the RAM here.", self.jobs, f"{ram >> 20:,}")

    def __enter__(self) -> Self:
        # Where there is another server, each run finds it by itself.
        if self._services and self._members and needs_embedded_server(self._sweep.workspace):
            self._server = EmbeddedServer(self._sweep.workspace)
            self._cleanup.callback(self._server.close)
        if CAN_FORK and self._members:
            self._fork_server(self._threads(self._members[0]))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            for child in self._children.values():
                child.ask_to_stop(SWEEP_STOPPED)
            for child in self._children.values():
                child.close(0 if kind in (None, KeyboardInterrupt) else 15)

    def has_cores_for(self, member: Member) -> bool:
        busy = sum(self._launches[name].threads for name in self._children)
        return not busy or busy + self._threads(member) <= self._cores

    def start(self, member: Member, links: dict[str, str]) -> None:
        workspace, threads = self._sweep.workspace, self._threads(member)
        if self._server_variables is None:
            self._server_variables = self._server.client_environment() if self._server else {}
        order: Json = {"home": str(workspace.home), "name": member.name, "links": links, "services": self._services}
        order["mirror"] = member.spec.storage.mirror if member.status and member.status.remote else None
        order["env"] = self._environment(threads) | self._server_variables
        try:
            self._cleanup.enter_context(pinned(member.spec))  # to the sweep's end, so that all its runs have one code
            order["path"], order["code"] = sys.path, packed_code(member.spec)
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
        except DqnflowError as error:
            self._unstarted[member.name] = str(error)
        else:
            self._launches[member.name] = _Launch(order, threads)
            self._launch(member.name)

    def collect(self) -> dict[str, str | None]:
        ended = [name for name, child in self._children.items() if child.has_ended()]
        outcomes, self._unstarted = self._unstarted, {}
        for name in ended:
            child, launch = self._children.pop(name), self._launches[name]
            code = child.close()
            if code == run_process.CARD_TAKEN and launch.may_wait_for_card and not child.stop_reason:
                self._waiting_for_card.append(name)
                self.jobs = max(1, self.jobs - 1)
                logger.info("%s waits for the GPU, which has no room for it. Runs at a time: %d.", name, self.jobs)
            else:
                cause = launch.error or f"Its process ended with code {code}."
                outcomes[name] = f"{cause} See {self._log_path(name)}." if code else None
                del self._launches[name]
        while self._waiting_for_card and len(self._children) < self.jobs:
            self._launch(self._waiting_for_card.pop(0))
        return outcomes

    def cancel(self, name: str, reason: str) -> None:
        if name in self._children:
            self._children[name].ask_to_stop(reason)
        elif name in self._waiting_for_card:
            self._waiting_for_card.remove(name)
            self._unstarted[name] = None

    def _launch(self, name: str) -> None:
        """Start the run's process, which stops at a checkpoint if the sweep dies."""
        launch = self._launches[name]
        launch.may_wait_for_card, launch.error = self.jobs > 1, None

        def show(notice: tuple[int, str]) -> None:
            level, message = notice
            if level == logging.ERROR:
                launch.error = message
            else:
                logger.log(level, "%s: %s", name, message)

        try:
            child = self._start_process(launch.threads, self._log_path(name))
        except DqnflowError as error:
            self._unstarted[name] = str(error)
        else:
            child.send(launch.order)
            child.listen(show)
            self._children[name] = child

    def _start_process(self, threads: int, log_path: Path) -> Child:
        if CAN_FORK:
            return self._fork_server(threads).fork(log_path)
        return Child.start(run_process.__name__, env=self._environment(threads), log_path=log_path)

    def _fork_server(self, threads: int) -> ForkServer:
        if threads not in self._fork_servers or self._fork_servers[threads].has_ended():
            server = ForkServer(run_process.__name__, ends_children=False, env=self._environment(threads))
            self._cleanup.callback(server.close)
            server.preload(f"{run_process.__name__}:preload_training")
            if self._services:
                server.preload(f"{run_process.__name__}:preload_services")
            self._fork_servers[threads] = server
        return self._fork_servers[threads]

    def _environment(self, threads: int) -> dict[str, str]:
        # NumPy's and OpenCV's pools are sized when they load, and not by `train.threads`.
        limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), str(threads))
        prefect = client_defaults(None if os.environ.get("PREFECT_API_URL") else self._sweep.workspace)
        # What starts with two underscores would make each child the flow run that the sweep itself may be.
        own = {key: value for key, value in os.environ.items() if not key.startswith("PREFECT__")}
        return (limits if threads < self._cores else {}) | prefect | own

    def _log_path(self, name: str) -> Path:
        return self._sweep.logs_path / f"{name}.log"

    def _threads(self, member: Member) -> int:
        """The run's share of the cores. One that has begun keeps its own, since another could round differently."""
        if member.spec.train.threads:
            return member.spec.train.threads
        if member.status:
            return int(member.status.record["spec"]["train"]["threads"] or self._cores)
        return self._cores // self.jobs
