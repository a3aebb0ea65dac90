"""With this folder on `PYTHONPATH`, the tracker sends half of its first points, then dies with its parent."""

import os
import signal
import sys


def patch_the_tracker(event, arguments):
    if event != "import" or arguments[0] != "dqn_tasks.tracking.mlflow_store":
        return
    from mlflow import MlflowClient

    parent, log_batch = os.getppid(), MlflowClient.log_batch

    def log_half(self, run_id, metrics=(), **others):
        log_batch(self, run_id, metrics[: len(metrics) // 2], **others)
        if len(metrics) > 1:
            os.kill(parent, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    MlflowClient.log_batch = log_half


sys.addaudithook(patch_the_tracker)
