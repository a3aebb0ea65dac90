"""The child process of an `EnvPool`. Its pickles travel on private pipes and are never stored."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress

from dqn_core.envs.pool import LocalEnvs
from dqn_core.errors import DqnflowError, SimulatorError


def _exit_with(parent: int) -> None:
    """The closing of the pipe goes unseen if the simulator hangs, or if a fork of the parent holds it open."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    # Ctrl-C reaches the whole process group, but the parent still needs its workers for a checkpoint.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a simulator's prints must not land among the replies
    sys.path[:], recipe, seeds = pickle.load(requests)
    envs = None
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, calls = pickle.load(requests)
            reply: object
            try:
                envs = envs or LocalEnvs(pickle.loads(recipe), seeds)
                envs.send(method, calls)
                reply = envs.receive()
            except Exception as error:
                reply = error if isinstance(error, DqnflowError) else SimulatorError(f"A worker failed: {error!r}")
                reply.add_note(traceback.format_exc())
            replies.write(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
            replies.flush()
    if envs:
        envs.close()


if __name__ == "__main__":
    main()
