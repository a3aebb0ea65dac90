"""The process that has done the imports, and forks a child for each run of a stage. It never runs a user's code.

A request is three file descriptors: the child's requests, its replies, and where to write its exit code. However
the training process ends, this one then kills every child with all that it started, even one that hangs in C code.
"""

import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import sys
from contextlib import suppress

from dqn_core.processes.helper import Channel, kill_descendants
from dqn_core.processes.signals import ignore_signals
from dqn_tasks.processes import child

_POLL_SECONDS = 0.02
_IDLE_SECONDS = 1.0
_SET_CHILD_SUBREAPER = 36


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def main(parent: int) -> None:
    ignore_signals()
    orders = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    gc.disable()  # imports leave little garbage, and looking for it takes a tenth of their time
    importlib.import_module("dqn_tasks.stages")
    gc.freeze()  # or each child's collector would copy every page that holds an object
    gc.enable()
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)  # what a stage leaves behind becomes ours, and not init's
    statuses: dict[int, int] = {}
    while os.getppid() == parent:
        if select.select([orders], [], [], _POLL_SECONDS if statuses else _IDLE_SECONDS)[0]:
            message, descriptors, *_ = socket.recv_fds(orders, 1, 3)
            if not message:
                break
            requests, replies, status = descriptors
            if not (pid := os.fork()):
                os.setsid()
                for descriptor in (orders.detach(), status, *statuses.values()):
                    os.close(descriptor)
                for descriptor in (requests, replies):
                    os.set_inheritable(descriptor, False)
                sys.modules["numpy"].random.seed()  # or every child would draw the same unseeded numbers
                sys.modules["torch"].default_generator.seed()
                child.main(Channel(requests, replies), parent)
            os.close(requests)
            os.close(replies)
            statuses[pid] = status
        while statuses and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] in statuses:
                _kill_group(ended[0])
                if len(statuses) == 1:  # or a stray could belong to a stage that still runs
                    kill_descendants()
                with suppress(OSError), os.fdopen(statuses.pop(ended[0]), "w") as file:
                    file.write(str(os.waitstatus_to_exitcode(ended[1])))
    kill_descendants()


if __name__ == "__main__":
    main(int(sys.argv[1]))
    os._exit(0)
