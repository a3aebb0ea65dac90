"""A mirror on a drive that another program syncs, as Colab's is."""

import os
import shutil

import pytest

from dqn_core.mirror import store
from dqn_core.runs.workspace import Workspace
from dqn_core.spec.storage import StorageSpec
from tests.support.mirrors import Machine, mirror_at, wait_until_mirrored
from tests.support.runs import TINY


def test_nothing_is_written_in_place_of_colabs_drive(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "COLAB_DRIVE", drive := tmp_path / "drive")
    mirror = store.Store(str(drive / "MyDrive/runs"))
    for contact in (lambda: mirror.write("a/b", b"x"), lambda: mirror.require_answer("a")):
        with pytest.raises(store.MirrorError, match=r"Call drive\.mount first"):
            contact()
    assert not drive.exists()
    (drive / "MyDrive").mkdir(parents=True)
    mirror.write("a/b", b"x")
    assert mirror.read("a/b") == b"x"


def test_colabs_drive_is_paced_by_default():
    assert StorageSpec(mirror="/content/drive/MyDrive/runs").pace() == (600, 1800)
    assert StorageSpec(mirror="/content/drive/MyDrive/runs", interval_seconds=0).pace() == (0, 1800)
    assert StorageSpec(mirror="/mnt/runs").pace() == (0, 0)


def test_within_the_interval_only_the_last_checkpoint_is_sent(workspace, tmp_path):
    drive = tmp_path / "drive"
    Machine(workspace).train(TINY | {"storage": {"mirror": str(drive), "interval_seconds": 3600}})
    name, commit = next(mirror_at(drive).commits())
    assert (commit.step, commit.state) == (600, "finished")
    assert int(name.removesuffix(".json").rpartition("-")[2]) <= 2


def test_deleted_files_are_empty_and_a_run_outlives_writes_that_never_arrive(workspace, tmp_path):
    drive, trash = tmp_path / "drive", tmp_path / "trash"
    trash.mkdir()

    def keep_in_trash(_, checkpoint):
        wait_until_mirrored(drive, checkpoint)
        for name in mirror_at(drive).latest().pieces:
            if not (trash / name).exists():
                os.link(drive / "run/data" / name, trash / name)

    settings = TINY | {"storage": {"mirror": str(drive), "sync_seconds": 3600}}
    whole = Machine(workspace).train(settings, keep_in_trash).status()
    deleted = [path for path in trash.iterdir() if not (drive / "run/data" / path.name).exists()]
    assert {path.stat().st_size for path in deleted} == {0}

    *_, (_, oldest) = commits = list(mirror_at(drive).commits())
    assert len(commits) == 3
    for path in (drive / "run/data").iterdir():
        if path.name not in oldest.pieces:
            path.unlink()
    shutil.rmtree(drive / "run/leases")
    resumed = Machine(Workspace(tmp_path / "next")).resume(mirror=drive).status()
    assert (resumed["step"], resumed["weights_sha256"]) == (600, whole["weights_sha256"])
