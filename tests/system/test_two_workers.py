"""Two workers with separate workspaces, and real Prefect, MLflow and S3 servers between them."""

import json
import os

import pytest

from dqn_core.runs.workspace import Workspace
from dqn_core.session.verify import verify
from tests.support.cli import Cli, sets, wait_for
from tests.support.cluster import BUCKET, POOL, SECRET, Cluster, kill_tree
from tests.support.mirrors import mirror_at
from tests.support.runs import TINY, history, train

pytestmark = pytest.mark.system

MIRROR = f"s3://{BUCKET}/team"
SPEC = TINY | {
    "stop.steps": 1000,
    "tracking.log_model": False,
    "pipeline.hold": {"task": "tests.support.cluster:hold", "needs": ["evaluate"]},
}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path)
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in cluster.env.items():
        monkeypatch.setenv(name, value)
    try:
        cluster.start_servers()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def laptop(cluster, workspace):
    command = Cli(workspace.home, cluster.env)
    yield command
    command.kill_all()


def test_a_second_worker_finishes_the_run_of_one_that_is_killed(cluster, laptop, tmp_path):
    from mlflow import MlflowClient

    held = tmp_path / "held"
    first = cluster.start_worker("first", HOLD_FILE=str(held))
    storage = {"storage.mirror": MIRROR, "storage.lease_seconds": 15}
    command = ["sweep", "cartpole", "--grid", "seed=1,2", "--name", "pair", "--pool", POOL, *sets(SPEC | storage)]
    sweep = laptop.start(*command, "--json")

    def first_is_held():
        assert sweep.poll() is None, sweep.communicate()[1]
        return held.exists() and held.read_text()

    name = wait_for(first_is_held, 900)
    mirror = mirror_at(MIRROR, name)
    wait_for(lambda: mirror.latest().step == 400, 300)
    cluster.start_worker("second")
    kill_tree(first)
    stdout, stderr = sweep.communicate(timeout=1200)
    assert sweep.returncode == 0, stderr
    assert f"{name} has lost its worker" in stderr

    result = json.loads(stdout)
    assert [run["state"] for run in result["runs"]] == ["finished", "finished"]
    assert Workspace(tmp_path / "first").run(name).status()["step"] == 400
    assert f"Run '{name}' goes on from step 400" in cluster.log("second")
    mlflow = MlflowClient(cluster.env["MLFLOW_TRACKING_URI"])
    parent = mlflow.get_run(result["mlflow_run_id"])
    assert parent.info.status == "FINISHED"
    assert len(mlflow.search_runs([parent.info.experiment_id])) == 3
    scores = []
    for reported in result["runs"]:
        unbroken = train(Workspace(tmp_path / "unbroken"), "cartpole", SPEC | reported["values"])
        run = Workspace(tmp_path / "second").run(reported["name"])
        assert run.status()["weights_sha256"] == reported["weights_sha256"] == unbroken.status()["weights_sha256"]
        assert history(run) == history(unbroken)
        assert verify(run)["ok"]
        tracked = mlflow.get_run(run.status()["mlflow_run_id"])
        assert (tracked.info.status, tracked.data.tags["mlflow.parentRunId"]) == ("FINISHED", parent.info.run_id)
        assert SECRET not in str(tracked.data)
        curve = mlflow.get_metric_history(tracked.info.run_id, "episode/return")
        assert sorted((point.step, point.value) for point in curve) == history(unbroken, "episode/return")
        scores.append(unbroken.status()["eval_return"])
    assert [run["state_type"] for run in cluster.flow_runs() if run["name"] == name] == ["CRASHED", "COMPLETED"]

    # The machine that sent the sweep has trained nothing, and still compares, resumes and pulls.
    assert laptop.json("ls") == []
    assert [run["score"] for run in laptop.json("compare", "pair")["rows"][0]["runs"]] == scores
    assert laptop.json(*command) == result
    assert len(cluster.flow_runs()) == 3
    assert "There is no work pool" in laptop(*command, "--pool", "machine", code=2).stderr
    pulled = laptop.json("resume", name, "--from", MIRROR)
    assert pulled["weights_sha256"] == mirror.latest().summary["weights_sha256"]
