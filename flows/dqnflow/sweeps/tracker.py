"""Keeping a sweep's parent run in MLflow: the sweep's handle, and the process that does it."""

import itertools
import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from dqn_core.processes.child import Child, Parent
from dqn_core.retrying import wait_for
from dqn_core.runs.documents import read_document
from dqn_core.runs.signoff import result_word
from dqn_core.runs.workspace import Workspace
from dqn_core.sweeps.study import Trial
from dqn_core.sweeps.sweep import PRUNED, Sweep
from dqn_core.text.safe_text import printable
from dqn_tasks.tracking.quiet import prepare_process, short_cause
from dqn_tasks.tracking.verdict_tags import RESULT, VERDICT

if TYPE_CHECKING:
    from mlflow import MlflowClient

    from dqn_tasks.tracking.mlflow_store import MlflowStore

logger = logging.getLogger(__name__)

_START_SECONDS = 300.0
_END_SECONDS = 30.0


class SweepTracker:
    """Keeps the sweep's parent run in MLflow from another process, which marks it as failed if the sweep is killed."""

    def __init__(self, sweep: Sweep, *, is_on: bool = True) -> None:
        self._child = Child.start(__name__, sweep.workspace.home, sweep.name) if is_on else None
        self._answer: dict[str, str] = {}
        if self._child:
            self._child.listen(self._answer.update)

    def tell(
        self, state: str, reason: str | None = None, passed: bool | None = None, verdict: str | None = None
    ) -> None:
        """Send the sweep's state and verdict. `running` says that there is something new on disk."""
        if self._child:
            self._child.send((state, reason, passed, verdict))

    def wait_for_id(self, is_stopped: Callable[[], bool]) -> str | None:
        """The parent run's id, or None if MLflow is down or not in use."""
        if not (child := self._child):
            return None
        wait_for(lambda: self._answer or child.incoming.closed or is_stopped(), _START_SECONDS)
        if "id" not in self._answer and not is_stopped():
            cause = self._answer.get("error", "no answer")
            logger.warning("MLflow cannot be written (%s). The sweep goes on with no parent run.", cause)
        return self._answer.get("id")

    def close(self) -> None:
        if self._child:
            self._child.close(_END_SECONDS)


def open_parent_run(store: "MlflowStore", sweep: Sweep) -> str:
    """The sweep's one MLflow run, found by its uid or created, and marked as running."""
    from mlflow.entities import ViewType

    client, record = store.client, sweep.record()
    experiment = store.experiment_id(record["experiment"])
    tags = {"dqnflow.sweep_uid": record["uid"]}
    found = client.search_runs([experiment], f"tags.`dqnflow.sweep_uid` = '{record['uid']}'", ViewType.ALL, 1)
    info = (found[0] if found else client.create_run(experiment, None, tags, sweep.name)).info
    if info.lifecycle_stage == "deleted":
        client.restore_run(info.run_id)
    client.update_run(info.run_id, "RUNNING")
    return str(info.run_id)


def describe_sweep(client: "MlflowClient", parent: str, sweep: Sweep) -> None:
    """Send the sweep's settings and trials to its parent run. A repeat doubles nothing."""
    # A tag, since a sweep can grow and a param cannot change.
    values = [run["values"] for run in sweep.record()["runs"].values()]
    client.set_tag(parent, "dqnflow.sweep", json.dumps(values)[:5000])
    if sweep.study_path.exists():
        _describe_study(client, parent, sweep)


def _send_verdict(client: "MlflowClient", parent: str, passed: bool | None, verdict: str | None) -> None:
    """Tag the parent run with the sweep's verdict, or remove that of an earlier call."""
    if passed is None:
        for key in client.get_run(parent).data.tags.keys() & {RESULT, VERDICT}:
            client.delete_tag(parent, key)
    else:
        client.set_tag(parent, RESULT, f"requirements {result_word(passed)}")
        client.set_tag(parent, VERDICT, printable(f"{verdict}.")[:5000])


def _describe_study(client: "MlflowClient", parent: str, sweep: Sweep) -> None:
    record = read_document(sweep.study_path)
    trials, found = [Trial(**trial) for trial in record["trials"]], client.get_run(parent)
    sent = {point.step for point in client.get_metric_history(parent, "trial/score")}
    for trial in trials:
        if trial.score is not None and trial.number not in sent:
            client.log_metric(parent, "trial/score", trial.score, step=trial.number)
    if record["best"] is not None:
        best = trials[record["best"]]
        text = json.dumps({"number": best.number, "score": best.score, "values": best.values})[:5000]
        if found.data.tags.get("dqnflow.best_trial") != text:
            client.log_artifact(parent, str(sweep.best_path))
            client.set_tag(parent, "dqnflow.best_trial", text)
    # A pruned run's own tracker marks it as killed, or is cut short and leaves it running.
    pruned = tuple(trial.run_prefix(sweep.name) for trial in trials if trial.state == "pruned")
    children = f"tags.`mlflow.parentRunId` = '{parent}' and attributes.status != 'FINISHED'"
    for child in client.search_runs([found.info.experiment_id], children):
        if child.info.status != "FAILED" and child.data.tags.get("dqnflow.name", "").startswith(pruned):
            client.set_tag(child.info.run_id, "dqnflow.state", "stopped")
            client.set_tag(child.info.run_id, "dqnflow.reason", PRUNED)
            client.set_terminated(child.info.run_id, "FINISHED", child.info.end_time)


def main(channel: Parent, home: str, name: str) -> NoReturn:
    prepare_process()
    from dqn_tasks.tracking.mlflow_store import MlflowStore, mlflow_status

    try:
        workspace = Workspace(home)
        store = MlflowStore(workspace)
        parent = open_parent_run(store, sweep := Sweep(workspace, name))
        channel.send({"id": parent})
        for state, reason, passed, verdict in itertools.chain([("running", None, None, None)], channel):
            status = "FAILED" if state == "running" or passed is False else mlflow_status(state, reason)
            with suppress(Exception):  # MLflow may be down for a while, and the next call makes up for this one
                _send_verdict(store.client, parent, passed, verdict)
                describe_sweep(store.client, parent, sweep)
        store.client.set_terminated(parent, status)
    except Exception as error:
        channel.send({"error": short_cause(error)})
    os._exit(0)  # a normal exit would spend half a second unloading MLflow
