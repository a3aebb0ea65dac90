"""The process that runs one stage for `StageProcesses`."""

import importlib
import logging
import os
import pickle
import signal
import sys
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from dqn_core.errors import DqnflowError, RunError
from dqn_core.processes.child import Parent, exit_now
from dqn_core.processes.signals import STOP_SIGNALS

_PROGRESS_SECONDS = 0.05


class _ToParent(logging.Handler):
    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent
        self._progress_due = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(("log", (record.name, record.levelno, record.getMessage())))

    def progress(self) -> None:
        if (now := time.monotonic()) > self._progress_due:
            self._progress_due = now + _PROGRESS_SECONDS
            self._parent.send(("progress", None))


def main(parent: Parent, preload: str) -> NoReturn:
    parent.exit_when_dead()
    for number in STOP_SIGNALS:  # a stage is ended at once, and a resume starts it again
        signal.signal(number, signal.SIG_DFL)
    to_parent = _ToParent(parent)
    try:
        import numpy as np
        import torch

        importlib.import_module(preload)
        np.random.seed()  # or every fork would draw the same unseeded numbers
        torch.default_generator.seed()
        torch.set_num_threads(1)  # beside training, more would spend their time waiting for each other
        for name in ("dqn_core", preload.partition(".")[0]):
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = [to_parent], False
            logger.setLevel(logging.INFO)
        sys.path[:], folder, environment, work = parent.receive()
        parent.send(("progress", None))
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        reply = "result", pickle.loads(work)(to_parent.progress)
    except BaseException as error:
        explained = error if isinstance(error, DqnflowError) else RunError(f"A stage's process failed with {error!r}.")
        explained.add_note(traceback.format_exc())
        reply = "error", explained
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    parent.send(reply)
    exit_now(0)
