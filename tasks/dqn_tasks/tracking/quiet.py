"""Keeping MLflow's own output out of the terminal, in a child process that talks to it."""

import gc
import logging
import os
import sys
import warnings

from dqn_core.text.safe_text import without_passwords


def prepare_process() -> None:
    """Turn off MLflow's prints, logs and retries, since we have our own. Call it before MLflow is imported."""
    gc.set_threshold(50_000)  # the default spends most of a second on searching MLflow's imports for garbage
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    for variable in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
        os.environ.pop(variable, None)


def short_cause(error: Exception) -> str:
    """One line of an error's text, without passwords."""
    return " ".join(without_passwords(str(error)).split())[:200]
