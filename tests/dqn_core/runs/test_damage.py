"""Damaged files, newer formats, and runs that come from a stranger."""

import hashlib
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import dqnflow
from dqn_core.errors import CorruptError, FormatError, InputError
from dqn_core.planning.amend import amend
from dqn_core.policy.file import PolicyFile, read_policy_file
from dqn_core.runs.documents import FORMAT_VERSION, read_document, seal, write_document
from dqn_core.runs.workspace import Workspace
from dqn_core.session.verify import verify
from tests.support.children import Child, contents, copy_of, outcome_of
from tests.support.runs import TINY, finish, history, opened, train

MORE = {"stop.steps": 700}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its two checkpoints are at steps 400 and 600."""
    overrides = TINY | {"pipeline.evaluate.every": 400, "replay.cache_mb": 0}
    return train(Workspace(tmp_path_factory.mktemp("original")), "cartpole", overrides, "run")


@pytest.fixture(scope="module")
def unbroken(original, tmp_path_factory):
    return outcome_of(finish(copy_of(original, tmp_path_factory.mktemp("unbroken")), MORE))


@pytest.fixture
def run(original, workspace):
    return copy_of(original, workspace.home)


def flip(path):
    data = bytearray(path.read_bytes())
    # In JSON, a digit that stays a digit: only a checksum can find that.
    places = [at for at, byte in enumerate(data) if chr(byte).isdecimal()] if ".json" in path.name else range(len(data))
    data[places[len(places) * 2 // 3]] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def make_unreadable(path):
    path.unlink()
    path.mkdir()


def swap(path):
    shutil.copyfile(path.with_name("c.0.6.0"), path)


def newest(run, pattern):
    return max(run.path.glob(pattern))


@pytest.mark.parametrize("damage", [flip, truncate])
@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoints/*/manifest.json",
        "checkpoints/*/policy.safetensors",
        "checkpoints/*/state.safetensors",
        "replay/observation/c.0.8.0",
        "replay/reward/c.0.9",
    ],
)
def test_damage_to_the_newest_checkpoint_falls_back_to_the_earlier(run, unbroken, pattern, damage):
    damage(path := newest(run, pattern))
    found = verify(run)
    assert (found["ok"], found["resumable_step"]) == (False, 400)
    assert [str(path) in problem for problem in found["problems"]] == [True]
    assert "Falling back to the earlier checkpoint, at step 400" in Child(run, MORE).wait(0).output
    assert outcome_of(run) == unbroken
    assert verify(run)["ok"]


@pytest.mark.parametrize("damage", [flip, truncate, Path.unlink, make_unreadable, swap])
def test_damage_that_both_checkpoints_depend_on_is_never_trained_on(run, damage):
    path = run.replay_path / "observation" / "c.0.5.0"
    whole = path.read_bytes()
    damage(path)
    before = contents(run.replay_path), contents(run.checkpoints.path), run.record()
    output = Child(run, MORE).wait(1).output
    assert str(path) in output
    assert "No checkpoint of 'run' is intact" in output
    assert verify(run)["resumable_step"] is None
    assert f"init.weights={run.policy_path('last')}" in output
    assert (contents(run.replay_path), contents(run.checkpoints.path), run.record()) == before
    if path.is_dir():
        path.rmdir()
    path.write_bytes(whole)
    assert finish(run, MORE).status()["step"] == 700


def test_an_old_copy_of_a_shard_is_not_taken_for_the_present_one(run):
    path = run.replay_path / "reward" / "c.0.9"  # rows 576 to 639, in one chunk
    old = path.read_bytes()
    with opened(run) as session:
        list(session.trainer.run(620))
        session.checkpoint()
    path.write_bytes(old)
    found = verify(run)
    assert [f"{path} holds other steps" in problem for problem in found["problems"]] == [True]
    assert found["resumable_step"] == 600


def test_a_flipped_bit_in_the_format_version_is_damage(run):
    path = newest(run, "checkpoints/*/manifest.json")
    path.write_text(path.read_text().replace(f'"format_version": {FORMAT_VERSION}', '"format_version": 9'))
    assert finish(run, MORE).record()["changes"][0]["step"] == 400


def test_a_damaged_best_policy_is_told_and_replaced(run, caplog):
    flip(run.policy_path("best"))
    finish(run, {"stop.steps": 800})
    assert "The best policy is chosen anew" in caplog.text
    assert read_policy_file(run.policy_path("best")).step == 800


def test_a_shard_that_is_damaged_during_training_is_found_when_it_is_read(run):
    amend(run, MORE)
    with opened(run) as session:
        flip(run.replay_path / "observation" / "c.0.7.0")
        with pytest.raises(CorruptError, match=r"c\.0\.7\.0 is damaged"):
            session.train_until(700)


@pytest.mark.parametrize("damage", [flip, truncate])
@pytest.mark.parametrize(
    "pattern", ["run.json", "metrics.jsonl", "probe.npz", "policies/*", "replay/zarr.json", "replay/reward/zarr.json"]
)
def test_other_damage_is_reported_and_does_not_change_training(run, unbroken, pattern, damage):
    damage(path := newest(run, pattern))
    found = verify(run)
    assert found["resumable_step"] == 600
    assert [str(path) in problem for problem in found["problems"]] == [True]
    resumed = outcome_of(finish(run, MORE))
    assert (resumed["weights_sha256"], resumed["replay"]) == (unbroken["weights_sha256"], unbroken["replay"])
    assert [p for p in history(run) if p[1] > 600 and p[0] != "eval/avg_max_q"] == [
        p for p in unbroken["history"] if p[1] > 600 and p[0] != "eval/avg_max_q"
    ]


def test_lost_checkpoints_do_not_silently_start_the_run_over(run):
    shutil.rmtree(run.checkpoints.path)
    before = contents(run.replay_path)
    assert "are missing" in Child(run).wait(1).output
    assert not verify(run)["ok"]
    assert contents(run.replay_path) == before


def test_verify_and_resume_on_the_command_line(run, cli):
    assert cli.json("verify", "run")["ok"]
    flip(path := run.replay_path / "observation" / "c.0.5.0")
    assert str(path) in cli("verify", "run", code=1).stdout
    assert str(path) in cli("resume", "run", code=1).stderr


@pytest.mark.parametrize("pattern", ["run.json", "checkpoints/*/manifest.json", "replay/zarr.json"])
def test_a_newer_format_is_refused_and_left_alone(run, pattern):
    newer = seal({"format_version": FORMAT_VERSION + 1})
    newest(run, pattern).write_text(f'{{"attributes": {newer}}}' if "zarr" in pattern else newer)
    before = contents(run.replay_path), contents(run.checkpoints.path)
    assert f"has format version {FORMAT_VERSION + 1}, newer than" in Child(run).wait(1).output
    with pytest.raises(FormatError, match="Upgrade dqnflow"):
        verify(run)
    assert (contents(run.replay_path), contents(run.checkpoints.path)) == before


def test_a_policy_of_a_newer_format_is_refused(run, monkeypatch):
    path = run.policy_path()
    with monkeypatch.context() as patch:
        patch.setattr("dqn_core.runs.documents.FORMAT_VERSION", FORMAT_VERSION + 1)
        path.write_bytes(read_policy_file(path).to_bytes())
    with pytest.raises(FormatError, match=f"format version {FORMAT_VERSION + 1}"):
        dqnflow.load_policy(path)


class Touch:
    """Unpickling it leaves a file behind."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def reseal(run, change):
    """A stranger can make every checksum match."""
    for checkpoint in list(run.checkpoints.readable()):
        change(checkpoint.manifest, checkpoint.path)
        write_document(checkpoint.path / "manifest.json", checkpoint.manifest)


@pytest.mark.parametrize("name", ["policy.safetensors", "state.safetensors"])
def test_a_pickle_in_a_checkpoint_is_not_loaded(run, tmp_path, name):
    payload = pickle.dumps(Touch(tmp_path / "ran"))

    def plant(manifest, folder):
        (folder / name).write_bytes(payload)
        manifest["files"][name] = hashlib.sha256(payload).hexdigest()

    reseal(run, plant)
    assert f"{name} is damaged" in Child(run).wait(1).output
    assert not (tmp_path / "ran").exists()


def test_a_pickle_among_the_probe_states_is_not_loaded(run, tmp_path):
    np.savez(run.probe_path, **{"0/observation": np.array([Touch(tmp_path / "ran")])})
    assert "There will be no avg_max_q" in Child(run, {"stop.steps": 800}).wait(0).output
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda columns: columns["observation"].update(dtype="object"),
        lambda columns: columns.update({"observation/../../../../outside": columns["observation"]}),
        lambda columns: columns["reward"].clear(),
    ],
    ids=["objects", "path", "incomplete"],
)
def test_a_made_up_replay_description_is_refused(run, workspace, change):
    reseal(run, lambda manifest, _: change(manifest["replay"]["description"]["columns"]))
    assert "No checkpoint of 'run' is intact" in Child(run).wait(1).output
    assert [path.name for path in workspace.home.iterdir()] == ["runs"]


@pytest.mark.parametrize(
    ("section", "value", "message"),
    [
        ("env", {"id": "runs.run.payload:X-v0"}, "from where no code is run"),
        ("env", {"id": "runs/run/payload:X-v0"}, "not the name of a module"),
        ("env", {"wrappers": [{"name": "runs.run.payload:X"}]}, "from where no code is run"),
        ("pipeline", {"x": {"task": "runs.run.payload:x"}}, "from where no code is run"),
        ("pipeline", {"x": {"task": "os:system"}}, "standard library"),
        ("pipeline", {"x": {"task": "dqn_core.runs.files:suppress"}}, "standard library"),
        ("pipeline", {"../x": {"task": "render_gif"}}, "pipeline"),
    ],
)
def test_a_spec_cannot_name_code_that_came_with_the_run(run, tmp_path, section, value, message):
    (run.path / "payload.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    record = read_document(run.record_path)
    record["spec"][section] |= value
    write_document(run.record_path, record)
    output = Child(run).wait(1).output
    assert "InputError" in output
    assert message in output
    assert not (tmp_path / "ran").exists()


def test_a_policy_cannot_name_code_that_came_with_the_run(run, workspace, tmp_path):
    (run.path / "payload.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    file = read_policy_file(run.policy_path())
    file.spec["network"]["module"] = "runs.run.payload:Net"
    run.policy_path().write_bytes(PolicyFile(file.spec, file.spaces, file.step, file.weights).to_bytes())
    with pytest.raises(InputError, match="from where no code is run"):
        dqnflow.load_policy("run", home=workspace.home)
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
@pytest.mark.parametrize("name", ["metrics.jsonl", "error.txt", "artifacts/notes.txt", "policies", "lock"])
def test_a_link_out_of_the_run_is_refused(run, tmp_path, name):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "mine.safetensors").write_text("mine")
    link = run.path / name
    link.parent.mkdir(exist_ok=True)
    shutil.rmtree(link) if link.is_dir() else link.unlink(missing_ok=True)
    link.symlink_to(outside if name == "policies" else outside / "mine.safetensors")
    assert str(link) in Child(run, MORE).wait(1).output
    assert contents(outside) == {Path("mine.safetensors"): b"mine"}


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_a_whole_run_may_be_linked_from_another_disk(run, workspace, tmp_path, unbroken):
    run.path.symlink_to(elsewhere := run.path.rename(tmp_path / "elsewhere"))
    assert outcome_of(finish(run, MORE)) == unbroken
    workspace.remove("run")
    assert not elsewhere.exists()
    assert not list(workspace.runs_path.iterdir())


def test_every_record_states_its_format(run):
    records = [*run.path.glob("*.json"), *run.path.glob("checkpoints/*/*.json")]
    assert len(records) >= 4
    assert {json.loads(path.read_text())["format_version"] for path in records} == {
        json.loads(seal({}))["format_version"]
    }
