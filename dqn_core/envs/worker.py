"""A child process that steps environments, and its parent's handle on it."""

import io
import logging
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence

from dqn_core.envs.groups import Calls, EnvGroup, Recipe, Results
from dqn_core.errors import DqnflowError, InputError, SimulatorError
from dqn_core.own_code.pins import PINS
from dqn_core.own_code.values import CodePickler
from dqn_core.processes.child import Child, Parent
from dqn_core.processes.guard import start_guard

_CLOSING_SECONDS = 3.0


def _pickled(make: Callable[[], object]) -> bytes:
    try:
        CodePickler(file := io.BytesIO()).dump(make())
        return file.getvalue()
    except Exception as error:
        raise InputError(
            f"The simulator cannot be sent to a worker ({error}). Set env.workers to 0, and env.timeout_seconds "
            "to null."
        ) from error


class Worker:
    """The handle on a process that steps the environments of these `indices`."""

    def __init__(self, recipe: Recipe, indices: Sequence[int]) -> None:
        pickled = _pickled(lambda: recipe)
        self._references = recipe.factory.spec.references
        self._revision: int | None = None
        """The revision of the user's modules that the process has."""
        self._child, self._is_busy = Child.start(__name__), False
        self._child.send((sys.path, pickled, list(indices)))
        self.kill = self._child.kill

    def send(self, method: str, calls: Calls) -> None:
        handover = None if self._revision == PINS.revision else _pickled(lambda: PINS.handover(self._references))
        self._is_busy, self._revision = True, PINS.revision
        self._child.send((method, calls, handover))

    def receive(self) -> Results | None:
        """Wait for the results of the last `send`. Return None if the process has died."""
        reply: Results | Exception | None = self._child.receive()
        self._is_busy = False
        if isinstance(reply, Exception):
            raise reply
        return reply

    def cause_of_death(self) -> str:
        code = self._child.process.wait()
        return f"by {signal.Signals(-code).name}" if code < 0 else f"with exit code {code}"

    def close(self) -> None:
        self._child.close(0.1 if self._is_busy else _CLOSING_SECONDS)
        self.kill()  # whatever its simulators have left running


def _with_traceback(error: Exception) -> Exception:
    explained = error if isinstance(error, DqnflowError) else SimulatorError(f"A worker failed: {error!r}")
    explained.add_note("".join(traceback.format_exception(error)))
    return explained


def main(parent: Parent) -> None:
    parent.exit_when_dead()
    if sys.platform != "win32":
        start_guard("worker", os.getpid(), stdin=parent.incoming, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    logging.basicConfig(format="Warning: %(message)s")
    if (order := parent.receive()) is None:
        return
    (sys.path[:], recipe, indices), group = order, None
    for method, calls, handover in parent:
        reply: object
        try:
            if handover:
                pickle.loads(handover).adopt()
            group = group or EnvGroup(pickle.loads(recipe), indices)
            results = group.call(method, calls)
            reply = {i: _with_traceback(r) if isinstance(r, Exception) else r for i, r in results.items()}
        except Exception as error:
            reply = _with_traceback(error)
        parent.send(reply)
    if group:
        group.close()
