"""Bringing MLflow up to date with what a run has committed to disk.

MLflow cannot delete a point, so nothing is sent before a checkpoint covers it. Every step here can be
repeated, or cut short and finished by another process, without doubling anything.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import mlflow
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from dqn_core.errors import DqnflowError
from dqn_core.runs.checkpoints import Checkpoint
from dqn_core.runs.documents import Json
from dqn_core.runs.files import TEMPORARY_SUFFIX
from dqn_core.runs.journal import journal_is_intact, read_journal
from dqn_core.runs.outcome import RunOutcome
from dqn_core.runs.run import EXPORTS, WITHDRAWN, Run, State
from dqn_core.spec.model import Spec
from dqn_core.spec.reading.load import dump_spec
from dqn_core.spec.reading.merging import flatten
from dqn_tasks.tracking.mlflow_store import MlflowStore, mlflow_status
from dqn_tasks.tracking.models import model_options
from dqn_tasks.tracking.thinning import MetricPoint, Thinning
from dqn_tasks.tracking.verdict_tags import VERDICT, VERDICT_TAGS, verdict_tags, with_verdict

METRICS_PER_BATCH = 1000
_PARAMS_PER_BATCH = 100
_MAX_PARAM_LENGTH = 6000
_MAX_TAG_LENGTH = 5000
_NOTE = "mlflow.note.content"
_MAX_NOTE_LENGTH = 8000
_LINK_IN_NOTE = re.compile(r"\[Open this run in Prefect\]\([^)]*\)")
_LINK_TAGS = {
    "mlflow_parent_run_id": "mlflow.parentRunId",
    "prefect_flow_run_id": "prefect.flow_run_id",
    "prefect_flow_run_url": "prefect.flow_run_url",
}


class MlflowSync:
    def __init__(self, store: MlflowStore, run: Run) -> None:
        self._store = store
        self._client = store.client
        self._run = run
        self._record = run.record()
        self._id = self._find_or_create()
        found = self._client.get_run(self._id)
        if found.info.lifecycle_stage == "deleted":
            self._client.restore_run(self._id)
        self._status = found.info.status
        self._tags: dict[str, str] = dict(found.data.tags)
        self._params = set(found.data.params)
        # MLflow's own newest step of each metric is the cursor. It stays right after a fall back to an
        # earlier checkpoint, and on another machine.
        self._sent = {metric.key: (metric.step, metric.timestamp) for metric in found.data.to_proto().metrics}
        self._journal: Json | None = None
        self._thinning = Thinning()
        self._uploaded: dict[str, object] = {}
        run.update_tracking(mlflow_run_id=self._id, mlflow_experiment_id=found.info.experiment_id)

    def sync(
        self, state: State, reason: str | None, latest: Callable[[], tuple[State, str | None]] | None = None
    ) -> None:
        """Send the run's state, and all that is new up to its last checkpoint.

        `latest` gives the state at any moment, which is sent between batches: a stop may not wait for a long backlog.
        """
        checkpoint = self._run.checkpoints.latest()
        tags = self._descriptive_tags()
        if (url := tags.get("prefect.flow_run_url")) and url != self._tags.get("prefect.flow_run_url"):
            self._edit_note(partial(_with_link, url))
        self._send_tags(tags)
        if checkpoint:
            if changed := checkpoint.manifest["machine"]["changed"]:
                self._send_tags({"dqnflow.changed_code": ", ".join(changed)})
            self._send_params(checkpoint)
            for batch in self._unsent(self._points(checkpoint, state)):
                if len(batch) == METRICS_PER_BATCH:
                    self._send_state(*(latest() if latest else (state, reason)))
                self._client.log_batch(self._id, metrics=batch)
                self._sent |= {metric.key: (metric.step, metric.timestamp) for metric in batch}
        if state != "running" or not latest or latest()[0] == "running":
            self._send_state(state, reason)
        if checkpoint:
            self._send_artifacts(checkpoint)
            if state == "finished" and self._record["spec"]["tracking"]["log_model"]:
                self._send_model(checkpoint)

    def _send_state(self, state: State, reason: str | None) -> None:
        self._send_verdict(outcome := RunOutcome.of(self._run, state))
        self._send_tags({"dqnflow.state": state, "dqnflow.reason": reason or ""})
        status = "FAILED" if outcome.requirements_passed is False else mlflow_status(state, reason)
        if status != self._status:
            if state == "running":
                self._client.update_run(self._id, status)
            else:
                self._client.set_terminated(self._id, status)
            self._status = status

    def _send_verdict(self, outcome: RunOutcome) -> None:
        """Replace the last verdict, of which nothing may stay once a resume has decided anew or trains on."""
        tags = {_safe_key(key): value[:_MAX_TAG_LENGTH] for key, value in verdict_tags(outcome).items()}
        if tags.get(VERDICT) != self._tags.get(VERDICT):
            self._edit_note(lambda note: with_verdict(note, tags.get(VERDICT)))
        for key in [key for key in self._tags if key.startswith(VERDICT_TAGS) and key not in tags]:
            self._client.delete_tag(self._id, key)
            del self._tags[key]
        self._send_tags(tags)

    def _find_or_create(self) -> str:
        """The MLflow run's id. It is looked up by our uid, since a kill can come between creating it and noting it."""
        experiment = self._store.experiment_id(self._record["spec"]["tracking"]["experiment"])
        uid, name = _safe_key(self._record["uid"]), self._run.name
        found = self._client.search_runs([experiment], f"tags.`dqnflow.uid` = '{uid}'", ViewType.ALL)
        by_folder = {run.data.tags.get("dqnflow.name", name): run for run in found}
        # A folder that was renamed keeps its curves. A copy beside its original gets curves of its own.
        renamed = (run for folder, run in by_folder.items() if not _has_twin(self._run, folder))
        run = by_folder.get(name) or next(renamed, None)
        run = run or self._client.create_run(experiment, None, {"dqnflow.uid": uid, "dqnflow.name": name}, name)
        return str(run.info.run_id)

    def _descriptive_tags(self) -> dict[str, str]:
        # A param cannot be logged again with another value, so later changes are tags.
        tags = {
            f"dqnflow.changed.{_safe_key(key)}": f"{_text(new)} (from step {change['step']})"
            for change in self._record["changes"]
            for key, (_, new) in change["keys"].items()
        }
        tags["dqnflow.name"] = self._run.name
        links = self._run.tracking()
        tags |= {tag: links[key] for key, tag in _LINK_TAGS.items() if key in links}
        return tags

    def _edit_note(self, edit: Callable[[str], str]) -> None:
        """Change the run's description. It is read afresh, since the user may have just edited it."""
        if len(note := edit(self._client.get_run(self._id).data.tags.get(_NOTE, ""))) <= _MAX_NOTE_LENGTH:
            self._client.set_tag(self._id, _NOTE, note)

    def _send_tags(self, tags: dict[str, str]) -> None:
        new = [RunTag(key, value[:_MAX_TAG_LENGTH]) for key, value in tags.items() if self._tags.get(key) != value]
        for start in range(0, len(new), _PARAMS_PER_BATCH):
            self._client.log_batch(self._id, tags=new[start : start + _PARAMS_PER_BATCH])
        self._tags |= tags

    def _send_params(self, checkpoint: Checkpoint) -> None:
        values = flatten(self._record["spec"])
        for change in reversed(self._record["changes"]):
            values |= {key: old for key, (old, _) in change["keys"].items()}
        machine = checkpoint.manifest["machine"]
        values |= {
            f"machine.{key}": machine[key]
            for key in ("device", "precision", "torch_threads", "kernels")
            if key in machine
        }
        params = {_safe_key(key): _text(value) for key, value in values.items() if value not in (None, {}, [], "")}
        new = [Param(key, value) for key, value in params.items() if key not in self._params]
        for start in range(0, len(new), _PARAMS_PER_BATCH):
            self._client.log_batch(self._id, params=new[start : start + _PARAMS_PER_BATCH])
        self._params |= params.keys()

    def _points(self, checkpoint: Checkpoint, state: State) -> Iterator[MetricPoint]:
        """The journal's new points, thinned. A finished run's curves end with their last values."""
        path, journal = self._run.journal_path, checkpoint.manifest["journal"]
        # After a fall back to an earlier checkpoint the lines are written anew, at other offsets.
        start = self._journal["bytes"] if self._journal and journal_is_intact(path, journal, self._journal) else 0
        self._journal, self._thinning = None, self._thinning if start else Thinning()
        yield from self._thinning.kept(read_journal(path, journal["bytes"], start))
        self._journal = journal
        if state == "finished":
            yield from self._thinning.newest_if_dropped.values()

    def _unsent(self, points: Iterable[MetricPoint]) -> Iterator[list[Metric]]:
        """The points that MLflow lacks, in batches. A revision is a later point at its step, which MLflow shows."""

        def is_new(point: MetricPoint) -> bool:
            return (point.step, point.timestamp if point.is_revision else 0) > self._sent.get(point.key, (-1, 0))

        metrics = (Metric(point.key, point.value, point.timestamp, point.step) for point in points if is_new(point))
        while batch := list(islice(metrics, METRICS_PER_BATCH)):
            yield batch

    def _files(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Path]]:
        run = self._run
        yield "checkpoints/last.safetensors", checkpoint.policy_path
        yield "checkpoints/best.safetensors", run.policy_path("best", checkpoint)
        for path in sorted(run.artifacts_path.rglob("*")):
            if path.is_file() and path.suffix != TEMPORARY_SUFFIX:
                yield path.relative_to(run.artifacts_path).as_posix(), path

    def _send_artifacts(self, checkpoint: Checkpoint) -> None:
        if not self._uploaded:
            self._client.log_text(self._id, dump_spec(Spec.model_validate(self._record["spec"])), "spec.yaml")
            self._client.log_dict(self._id, _versions(checkpoint), "versions.json")
        for name, path in self._files(checkpoint):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    stamp = (path, path.stat().st_mtime_ns)
                    if self._uploaded.get(name) == stamp:
                        continue
                    copy = shutil.copyfile(path, Path(folder, Path(name).name))
                except FileNotFoundError:  # pruned meanwhile, so a newer checkpoint is on its way
                    continue
                self._client.log_artifact(self._id, str(copy), name.rpartition("/")[0] or None)
                self._uploaded[name] = stamp
        self._delete_withdrawn_exports()

    def _delete_withdrawn_exports(self) -> None:
        folder = self._run.artifacts_path
        names = {f"{EXPORTS}/{path.name}" for path in (folder / WITHDRAWN).glob("*")}
        for sent in self._client.list_artifacts(self._id, EXPORTS) if names else ():
            if sent.path in names and not (folder / sent.path).exists():
                get_artifact_repository(self._client.get_run(self._id).info.artifact_uri).delete_artifacts(sent.path)
                self._uploaded.pop(sent.path, None)

    def _send_model(self, checkpoint: Checkpoint) -> None:
        step = (checkpoint.manifest["summary"]["best"] or {"step": checkpoint.step})["step"]
        if self._tags.get("dqnflow.model_step") == str(step):
            return
        mlflow.set_tracking_uri(self._store.uri)
        mlflow.set_experiment(experiment_id=self._client.get_run(self._id).info.experiment_id)
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            mlflow.start_run(self._id)
            stack.callback(mlflow.end_run, self._status)  # its own block would end a failed run as finished
            options = model_options(self._run.policy_path("best", checkpoint), Path(folder))
            model = mlflow.pyfunc.log_model(name="policy", step=step, **options)
        self._run.update_tracking(mlflow_model_uri=model.model_uri)
        self._send_tags({"dqnflow.model_step": str(step), "dqnflow.model_uri": model.model_uri})


def is_tracked_as(run: Run, tags: Mapping[str, str]) -> bool:
    """Whether the MLflow run with these tags is this run's, and not that of the original beside a copy."""
    folder = tags.get("dqnflow.name", run.name)
    has_uid = tags.get("dqnflow.uid") == _safe_key(run.record()["uid"])
    return has_uid and (folder == run.name or not _has_twin(run, folder))


def _with_link(url: str, note: str) -> str:
    link = f"[Open this run in Prefect]({url})"
    note, found = _LINK_IN_NOTE.subn(lambda _: link, note, count=1)
    return note if found else f"{note}\n\n{link}".lstrip()


def _has_twin(run: Run, name: str) -> bool:
    with suppress(DqnflowError):
        return bool(Run(run.path.parent / name).record()["uid"] == run.record()["uid"])
    return False


def _versions(checkpoint: Checkpoint) -> Json:
    return {
        **checkpoint.manifest["machine"]["versions"],
        **{name: version(name) for name in ("prefect", "mlflow", "zarr")},
    }


def _safe_key(key: str) -> str:
    return "".join(char if char.isalnum() or char in "_-." else "_" for char in key)[:200]


def _text(value: object) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_MAX_PARAM_LENGTH]
