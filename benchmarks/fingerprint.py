"""All that a killed and resumed run must share with the unbroken one, read with zarr's and MLflow's own clients."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import zarr

import dqn_tasks  # noqa: F401  turns telemetry off
from dqn_core.runs.run import Run

MACHINE_METRICS = ("perf/", "system/", "time/", "replay/bytes")
"""Their values depend on the machine and on when checkpoints fell. Their steps do not."""


def mlflow_client(home: Path) -> Any:
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{(home / 'mlruns' / 'mlflow.db').as_posix()}")


def replay_digests(path: Path) -> dict[str, str]:
    group = zarr.open_group(path, mode="r")
    attributes: Any = dict(group.attrs)
    digests = {"window": str(attributes["window"])}
    for name, array in sorted(group.arrays()):
        extent, digest = attributes["episodes" if name.startswith("last_") else "steps"], hashlib.sha256()
        for stream, (first, end) in enumerate(zip(extent["first"], extent["end"], strict=True)):
            digest.update(np.asarray(array[stream, first:end]).tobytes())
        digests[name] = digest.hexdigest()
    return digests


def mlflow_history(run: Run) -> dict[str, list[tuple[int, float | None]]]:
    client, run_id = mlflow_client(run.path.parents[1]), run.tracking()["mlflow_run_id"]
    return {
        key: sorted(
            (point.step, None if key.startswith(MACHINE_METRICS) else point.value)
            for point in client.get_metric_history(run_id, key)
        )
        for key in sorted(client.get_run(run_id).data.metrics)
    }


def local_fingerprint(run: Run) -> dict[str, Any]:
    """`training state` is the optimiser, the target, priorities, random streams and environments."""
    checkpoint = run.checkpoints.latest()
    assert checkpoint
    state = {key: checkpoint.state()[key] for key in ("trainer", "scores")}
    text = json.dumps(state, default=lambda array: hashlib.sha256(array.tobytes()).hexdigest())
    return {
        **{key: checkpoint.manifest["summary"][key] for key in ("step", "updates", "weights_sha256", "best", "stages")},
        "training state": hashlib.sha256(text.encode()).hexdigest(),
        "replay": replay_digests(run.replay_path),
        "GIFs": {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in run.artifacts_path.glob("gifs/*")},
    }


def fingerprint(run: Run) -> dict[str, Any]:
    client = mlflow_client(run.path.parents[1])
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    found = client.search_runs(experiments, f"attributes.run_name = '{run.name}'")
    return local_fingerprint(run) | {
        "MLflow runs": [each.info.status for each in found],
        "MLflow history": mlflow_history(run),
    }
