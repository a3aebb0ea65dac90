"""With this folder on `PYTHONPATH`, the tracker sends half of its first points, then dies with its parent."""

import os
import signal
import sys

if "dqn_tasks.tracking.tracker_process" in sys.orig_argv:
    parent = os.getppid()
    from mlflow import MlflowClient

    log_batch = MlflowClient.log_batch

    def log_half(self, run_id, metrics=(), **others):
        log_batch(self, run_id, metrics[: len(metrics) // 2], **others)
        if len(metrics) > 1:
            os.kill(parent, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    MlflowClient.log_batch = log_half
