"""The tracker against a real MLflow that is locked, away, or behind what is on disk."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.db.utils import _verify_schema
from sqlalchemy import create_engine

from benchmarks.fingerprint import mlflow_history
from benchmarks.process_tree import kill
from dqn_core.errors import StorageError
from dqn_core.runs.documents import read_document, write_document
from dqn_core.runs.journal import Entry
from dqn_core.runs.run import Run
from dqn_core.runs.workspace import Workspace
from dqn_core.stages.export_choice import choose_export
from dqn_core.stages.local import drive
from dqn_tasks.sqlite import migrating
from dqn_tasks.stages import BuiltInTasks
from dqn_tasks.tracking import mlflow_sync, thinning
from dqn_tasks.tracking.mlflow_store import MlflowStore
from dqn_tasks.tracking.mlflow_sync import MlflowSync
from dqn_tasks.tracking.thinning import Thinning
from dqn_tasks.tracking.tracker import Tracker
from dqnflow.launch import Launcher, create_run
from tests.support.cli import wait_for
from tests.support.runs import TINY, finish, history, opened, train

RUN = TINY | {"tracking.log_model": False}


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("mlflow"))
    MlflowStore(workspace)
    return workspace.mlruns_path / "mlflow.db"


@pytest.fixture
def database(workspace, empty_database):
    """Copied, since building MLflow's schema takes seconds."""
    workspace.mlruns_path.mkdir(parents=True)
    return shutil.copy(empty_database, workspace.mlruns_path)


@pytest.fixture
def store(workspace, database):
    return MlflowStore(workspace)


def launch(workspace, run):
    return Launcher(workspace, orchestrator=lambda *_: nullcontext(drive)).run(run)


def assert_mlflow_has_the_journal(run):
    found = mlflow_history(run)
    sent = sorted((key, step, value) for key in found for step, value in found[key] if value is not None)
    assert sent == history(run)


def test_a_run_without_services_retries_its_stages_and_a_resume_gives_mlflow_all_of_it(workspace, store):
    flaky = {"task": "tests.support.hooks:flaky", "at": "end", "retries": 2, "retry_seconds": 0}
    pipeline = {"pipeline.post": flaky | {"with": {"failures": 2}}, "pipeline.ship": {"task": "register", "at": "end"}}
    run = create_run(workspace, "cartpole", "run", RUN | pipeline)
    with opened(run) as session:
        run.set_state("finished", drive(session, BuiltInTasks(session, has_mlflow=False)))
    before = run.status()
    assert history(run, "mine/attempt") == [(600, 3)]
    assert (before["state"], before["stages"]["ship"]["state"]) == ("finished", "skipped")
    assert choose_export(run, None, force=False) == ("best", None)

    MlflowSync(store, run).sync("running", None)
    after = finish(run).status()
    assert (after["weights_sha256"], after["stages"]["post"]) == (before["weights_sha256"], before["stages"]["post"])
    assert_mlflow_has_the_journal(run)
    assert store.client.get_model_version_by_alias("run", "champion").run_id == after["mlflow_run_id"]


def test_training_goes_on_while_mlflow_is_locked(workspace, database):
    run = create_run(workspace, "cartpole", "run", RUN)
    with ThreadPoolExecutor() as pool, closing(sqlite3.connect(database)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        launched = pool.submit(launch, workspace, run)
        wait_for(lambda: run.recorded_state()[0] == "finished" and (run.path / "tracker.lock").exists())
        with pytest.raises(TimeoutError):
            launched.result(5)
        assert "mlflow_run_id" not in run.tracking()
    launched.result()
    assert_mlflow_has_the_journal(run)


def test_training_goes_on_while_mlflow_is_unreachable(workspace, database, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    run = create_run(workspace, "cartpole", "run", RUN)
    tracker = Tracker(workspace, run)
    finish(run)
    tracker.notify()
    wait_for(lambda: "MLflow cannot be written" in caplog.text)
    options = ["--backend-store-uri", f"sqlite:///{database}", "--port", str(port), "--workers", "1"]
    server = psutil.Popen(
        [sys.executable, "-m", "mlflow", "server", *options],
        cwd=workspace.home,
        env={**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        wait_for(lambda: "has caught up" in caplog.text, 600)
        tracker.close("finished", None, lambda: None)
        assert MlflowClient(url).get_run(run.tracking()["mlflow_run_id"]).info.status == "FINISHED"
    finally:
        kill([*server.children(recursive=True), server])
        server.wait()
    assert_mlflow_has_the_journal(run)


def test_the_late_tracker_of_a_killed_process_does_not_undo_a_later_finish(workspace, store):
    run = train(workspace, "cartpole", RUN)
    Tracker(workspace, run).close("running", None, lambda: None)  # what a tracker sees of a kill
    assert store.client.get_run(run.tracking()["mlflow_run_id"]).info.status == "FINISHED"


def test_points_after_the_checkpoint_are_not_sent_and_none_is_doubled(workspace, store):
    run = create_run(workspace, "cartpole", "run", RUN | {"train.log_every": 10, "stop.steps": 200})
    with opened(run) as session:
        session.train_until(100)
        session.checkpoint()
        session.train_until(150)
    assert b'"step": 150' in run.journal_path.read_bytes()
    MlflowSync(store, run).sync("crashed", None)
    assert len(mlflow_history(run)["train/epsilon"]) == 10
    MlflowSync(store, finish(run)).sync("finished", None)
    assert [step for step, _ in mlflow_history(run)["train/epsilon"]] == list(range(10, 201, 10))
    assert len(store.client.search_runs([run.tracking()["mlflow_experiment_id"]])) == 1


def test_a_fall_back_to_the_earlier_checkpoint_doubles_and_drops_nothing(workspace, store):
    run = create_run(workspace, "cartpole", "run", RUN)
    with opened(run) as session:
        session.train_until(100)
        session.checkpoint()
        session.metrics.record(
            100, {f"perf/{'x' * 200}{n}": 0 for n in range(9)}
        )  # so the offsets differ the second time
        session.train_until(150)
        session.checkpoint().policy_path.write_bytes(b"")
    sync = MlflowSync(store, run)
    sync.sync("running", None)
    finish(run)
    sync.sync("finished", None)
    assert_mlflow_has_the_journal(run)


def test_a_renamed_run_keeps_its_curves_and_a_copy_gets_its_own(workspace, store):
    run = train(workspace, "cartpole", RUN, "run")
    MlflowSync(store, run).sync("finished", None)
    first = run.tracking()["mlflow_run_id"]
    renamed = Run(run.path.rename(run.path.with_name("renamed")))
    MlflowSync(store, renamed).sync("finished", None)
    copy = Run(shutil.copytree(renamed.path, run.path.with_name("copy")))
    MlflowSync(store, finish(copy, {"stop.steps": 800, "optimizer.lr": 0.1})).sync("finished", None)
    assert renamed.tracking()["mlflow_run_id"] == first != copy.tracking()["mlflow_run_id"]
    assert_mlflow_has_the_journal(renamed)
    assert_mlflow_has_the_journal(copy)


def test_a_run_that_was_deleted_in_mlflow_or_lost_its_id_is_found_again(workspace, store):
    run = train(workspace, "cartpole", RUN)
    MlflowSync(store, run).sync("finished", None)
    first = run.tracking()["mlflow_run_id"]
    store.client.delete_experiment(run.tracking()["mlflow_experiment_id"])
    (run.path / "tracking.json").unlink()
    MlflowSync(store, finish(run, {"stop.steps": 800})).sync("finished", None)
    assert run.tracking()["mlflow_run_id"] == first
    assert_mlflow_has_the_journal(run)


def test_a_note_in_the_description_outlasts_a_new_link(workspace, store):
    run = train(workspace, "cartpole", RUN)
    (sync := MlflowSync(store, run)).sync("finished", None)
    store.client.set_tag(run_id := run.tracking()["mlflow_run_id"], "mlflow.note.content", "Mine")
    for url in ("http://127.0.0.1/1", "http://127.0.0.1/2"):
        run.update_tracking(prefect_flow_run_url=url)
        sync.sync("finished", None)
        note = store.client.get_run(run_id).data.tags["mlflow.note.content"]
        assert note == f"Mine\n\n[Open this run in Prefect]({url})"


def test_a_budget_too_short_for_a_start_still_makes_progress_and_is_no_failure_in_mlflow(workspace, store):
    run, steps = create_run(workspace, "cartpole", "run", RUN | {"stop.steps": 10**9, "train.epoch_steps": 10**6}), [0]
    for _ in range(2):
        Launcher(workspace, 1e-9, orchestrator=lambda *_: nullcontext(drive)).run(run)
        assert run.status()["step"] > steps[-1]
        steps.append(run.status()["step"])
    found = store.client.get_run(run.tracking()["mlflow_run_id"])
    assert (found.info.status, found.data.tags["dqnflow.state"]) == ("FINISHED", "stopped")


def test_a_database_of_an_older_mlflow_is_upgraded_after_a_backup(workspace, store, database):
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config

    experiment = store.experiment_id("kept")
    command.downgrade(_get_alembic_config(store.uri), "-1")
    older = Path(database).read_bytes()
    with pytest.raises(MlflowException, match="out-of-date"):
        _verify_schema(create_engine(store.uri))
    assert MlflowStore(workspace).experiment_id("kept") == experiment
    _verify_schema(create_engine(store.uri))
    assert [path.read_bytes() for path in workspace.mlruns_path.glob("mlflow.*.db")] == [older]


def test_a_database_of_a_newer_mlflow_is_left_as_it_is(workspace, database):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'future'")
    newer = Path(database).read_bytes()
    with pytest.raises(StorageError, match="If a newer MLflow wrote it"):
        MlflowStore(workspace)
    assert Path(database).read_bytes() == newer


def test_a_strangers_uid_cannot_pick_another_mlflow_run(workspace, store):
    mine, theirs = (train(workspace, "cartpole", RUN | {"stop.steps": 200}, name) for name in ("mine", "theirs"))
    MlflowSync(store, mine).sync("finished", None)
    write_document(theirs.record_path, read_document(theirs.record_path) | {"uid": "' and '"})
    MlflowSync(store, theirs).sync("finished", None)
    assert theirs.tracking()["mlflow_run_id"] != mine.tracking()["mlflow_run_id"]


def test_a_database_whose_creation_was_cut_short_starts_over_and_a_whole_one_stays(tmp_path):
    database = tmp_path / "x.db"

    def cut_short():
        with migrating(database):
            database.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cut_short()
    with migrating(database):
        assert not database.exists()
        database.write_text("whole")
    with migrating(database):
        assert database.read_text() == "whole"


def test_thinning_keeps_short_curves_and_adds_a_thousand_points_for_each_doubling():
    entries = (Entry(step, 0, {"a": step} | ({} if step % 64 else {"b": 0}), 0) for step in range(64_000))
    kept = list(Thinning().kept(entries))
    often = [point.step for point in kept if point.key == "a"]
    assert (len(often), often[1998:2003], often[-2:]) == (7000, [1998, 1999, 2000, 2002, 2004], [63_936, 63_968])
    assert len(kept) - len(often) == 1000


def with_points(workspace, name, counts):
    """Commit a journal that grows to each of these lengths in turn."""
    run = create_run(workspace, "cartpole", name, RUN)
    with opened(run) as session:
        for count in counts:
            for step in range(count):
                session.metrics.record(step, {"often": step})
            session.checkpoint()
            yield run


def test_mlflow_gets_the_same_points_however_often_the_run_was_resumed(workspace, store, monkeypatch):
    monkeypatch.setattr(thinning, "POINTS_PER_DOUBLING", 2)
    for run in with_points(workspace, "run", [3, 6, 11, 20]):
        MlflowSync(store, run).sync("stopped", None)
    syncer = None
    for unbroken in with_points(workspace, "unbroken", [7, 20]):
        (syncer := syncer or MlflowSync(store, unbroken)).sync("running", None)
    syncer.sync("finished", None)
    MlflowSync(store, run).sync("finished", None)
    expected = [(step, step) for step in (0, 1, 2, 3, 4, 6, 8, 12, 16, 19)]
    assert [list(map(tuple, mlflow_history(each)["often"])) for each in (run, unbroken)] == [expected, expected]
    assert len(history(run, "often")) == 20


def test_an_outcome_does_not_wait_behind_a_backlog_of_points(workspace, store, monkeypatch):
    monkeypatch.setattr(mlflow_sync, "METRICS_PER_BATCH", 5)
    (run,) = with_points(workspace, "run", [20])
    states = [("running", None), ("stopped", "Ctrl-C was pressed"), None]

    def latest():
        if state := states.pop(0):
            return state
        raise TimeoutError("the tracker is killed here")

    with pytest.raises(TimeoutError):
        MlflowSync(store, run).sync("running", None, latest)
    assert len(mlflow_history(run)["often"]) == 10
    assert store.client.get_run(run.tracking()["mlflow_run_id"]).info.status == "KILLED"
