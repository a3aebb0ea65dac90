import os
import shutil
import threading
import time
from collections import Counter
from itertools import pairwise

import pytest

from dqn_core.errors import CorruptError, InputError
from dqn_core.mirror import pull, snapshot, store, uploader
from dqn_core.mirror.commits import JOURNAL, Commit, is_mirrored, piece_digest
from dqn_core.mirror.lease import Lease, LeaseLost, latest_term
from dqn_core.mirror.snapshot import Segment, Snapshot
from dqn_core.mirror.store import Store
from dqn_core.mirror.writer import Writer
from dqn_core.runs.documents import read_document, write_document
from dqn_core.runs.workspace import Workspace
from dqn_core.session.verify import verify
from tests.support.cli import wait_for
from tests.support.mirrors import Machine, mirror_at, stop_at, wait_until_mirrored
from tests.support.runs import TINY, history, train


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(Workspace(tmp_path_factory.mktemp("unbroken")), "cartpole", TINY)


@pytest.fixture
def url(tmp_path):
    return tmp_path / "my drive" / "mirror"


@pytest.fixture
def spec(url):
    return TINY | {"storage.mirror": str(url)}


@pytest.fixture
def a(tmp_path):
    return Machine(Workspace(tmp_path / "a"))


@pytest.fixture
def b(tmp_path):
    return Machine(Workspace(tmp_path / "b"))


@pytest.fixture
def writes(monkeypatch):
    """The key and size of everything that is written to a mirror, in order."""
    seen, write = [], Store.write

    def recording(self, key, data):
        write(self, key, data)
        seen.append((key, len(data)))

    monkeypatch.setattr(Store, "write", recording)
    monkeypatch.setattr(uploader, "RETRY_SECONDS", 0.02)
    return seen


def assert_same(run, unbroken):
    assert run.status()["state"] == "finished"
    assert run.status()["weights_sha256"] == unbroken.status()["weights_sha256"]
    assert history(run) == history(unbroken)
    assert verify(run)["problems"] == []


def never():
    pass


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_another_machine_finishes_the_run_bit_for_bit(a, b, spec, url, unbroken):
    first = a.train(spec, stop_at(400))
    assert (mirror_at(url).latest().state, mirror_at(url).latest().step) == ("stopped", 400)
    second = b.resume(mirror=url)
    assert_same(second, unbroken)
    assert second.record()["uid"] == first.record()["uid"]
    assert mirror_at(url).latest().state == "finished"
    assert not (first.path / "mirror" / "pins").exists()


def test_any_fsspec_url_will_do(a, b, unbroken, tmp_path):
    url = f"memory://{tmp_path.name}"
    a.train(TINY | {"storage.mirror": url}, stop_at(200))
    assert_same(b.resume(mirror=url), unbroken)


def test_a_resume_pulls_when_the_mirror_is_ahead(a, b, spec, url, unbroken, tmp_path):
    a.train(spec, stop_at(200))
    elsewhere = url.rename(tmp_path / "mounted elsewhere")
    b.resume(hook=stop_at(400), mirror=elsewhere)
    elsewhere.rename(url)
    steps = []
    run = a.resume(hook=lambda _, checkpoint: steps.append(checkpoint.step))
    assert min(steps) >= 400
    assert_same(run, unbroken)
    assert run.record()["spec"]["storage"]["mirror"] == str(url)


def test_a_mirror_added_later_gets_the_whole_run(a, b, url, unbroken, monkeypatch):
    a.train(TINY)
    monkeypatch.chdir(a.workspace.home)
    run = a.resume({"storage.mirror": "../my drive/mirror"})
    assert os.path.isabs(run.record()["spec"]["storage"]["mirror"])
    assert_same(b.resume(mirror=url), unbroken)


def test_only_new_data_is_sent_the_commit_goes_last_and_the_mirror_is_pruned(a, spec, url, writes, monkeypatch):
    monkeypatch.setattr(snapshot, "JOURNAL_PIECE_BYTES", 1000)
    commits = []
    run = a.train(spec | {"stop.steps": 1600}, lambda _, new: commits.append(wait_until_mirrored(url, new)))
    order = [key.rpartition("/")[2] for key, _ in writes]
    assert max(Counter(name for name in order if not name.endswith(".json")).values()) == 1
    for earlier, later in pairwise(commits):
        # A piece whose content the last commit had is never sent again, be it a full shard or the journal's start.
        known = {piece_digest(piece): piece for piece in earlier.pieces}
        assert all(known.get(piece_digest(piece), piece) == piece for piece in later.pieces)
    shared = {name for name, pieces in commits[-3].files.items() if commits[-4].files.get(name) == pieces}
    assert any(name.startswith("replay/observation/c.") for name in shared)
    assert len(commits[-1].files[JOURNAL]) > 5
    assert commits[-1].files[JOURNAL][0] == commits[len(commits) // 2].files[JOURNAL][0]
    kept = dict(mirror_at(url).commits())
    assert len(kept) == 2
    for name, commit in kept.items():
        assert all(order.index(piece) < order.index(name) for piece in commit.pieces)
    assert {path.name for path in (url / "run" / "data").iterdir()} == set().union(*(c.pieces for c in kept.values()))
    assert "replay/observation/c.0.0.0" in commits[1].files.keys() - commits[-1].files.keys()
    assert run.status()["step"] == commits[-1].step


@pytest.mark.parametrize("has_links", [True, False])
def test_training_runs_on_while_an_upload_hangs_and_that_upload_stays_whole(
    a, b, spec, url, unbroken, tmp_path, monkeypatch, has_links
):
    if not has_links:
        monkeypatch.setattr(os, "link", lambda *_: os.stat(tmp_path / "this drive has no hard links"))
    slow, hanging, go_on, write = threading.Event(), threading.Event(), threading.Event(), Store.write

    def slow_write(self, key, data):
        if slow.is_set() and "/data/" in key:
            hanging.set()
            assert go_on.wait(120)
        write(self, key, data)
        if slow.is_set() and hanging.is_set() and "/commits/" in key:
            slow.clear()
            shutil.copytree(url, tmp_path / "then", ignore=shutil.ignore_patterns("leases"))

    def hook(session, checkpoint):
        if checkpoint.step == 100:
            wait_until_mirrored(url, checkpoint)
            slow.set()
        elif checkpoint.step == 200:
            assert hanging.wait(120)
        elif checkpoint.step == 600:  # by now the files of step 200 are replaced or deleted
            go_on.set()

    monkeypatch.setattr(Store, "write", slow_write)
    monkeypatch.setattr(snapshot, "SETTLED_NS", 0)
    assert_same(a.train(spec, hook), unbroken)
    assert mirror_at(tmp_path / "then").latest().step == 200
    assert_same(b.resume(mirror=tmp_path / "then"), unbroken)


def test_a_mirror_that_is_down_warns_and_catches_up(a, b, spec, url, unbroken, writes, caplog):
    url.parent.write_text("a file where the drive should be")

    def hook(session, checkpoint):
        if checkpoint.step == 400 and url.parent.is_file():
            url.parent.unlink()

    assert_same(a.train(spec, hook), unbroken)
    assert caplog.text.count("Training goes on") == 1
    assert_same(b.resume(mirror=url), unbroken)


def test_a_mirror_that_never_answers_holds_up_nothing(a, spec, unbroken, monkeypatch, caplog):
    answer = threading.Event()
    monkeypatch.setattr(Store, "names", lambda *_: answer.wait(120) and [])
    monkeypatch.setattr(store, "ANSWER_SECONDS", 0.05)
    monkeypatch.setattr(uploader, "LAST_TRIES_SECONDS", 0.05)
    try:
        assert_same(a.train(spec), unbroken)
    finally:
        answer.set()
    assert "did not answer" in caplog.text
    assert "sends the rest" in caplog.text


def test_a_mirror_that_is_emptied_is_filled_again(a, b, spec, url, unbroken, writes, monkeypatch, tmp_path):
    monkeypatch.setattr(snapshot, "SETTLED_NS", 0)

    def hook(session, checkpoint):
        if checkpoint.step == 200 and not (tmp_path / "gone").exists():
            wait_until_mirrored(url, checkpoint)
            (url / "run").rename(tmp_path / "gone")

    a.train(spec, hook)
    assert mirror_at(url).latest().state == "finished"
    assert_same(b.resume(mirror=url), unbroken)


@pytest.mark.parametrize("drive_is_the_mirror", [False, True])
def test_a_mirror_is_down_until_its_drive_is_back(a, b, spec, url, unbroken, writes, caplog, drive_is_the_mirror):
    caplog.set_level("INFO")
    drive = url if drive_is_the_mirror else url.parent
    away, left_behind = a.workspace.home / "away", []

    def hook(session, checkpoint):
        if checkpoint.step == 200 and not away.exists():
            wait_until_mirrored(url, checkpoint)
            drive.rename(away)
            drive.mkdir()  # the mount point
        elif checkpoint.step == 400 and away.exists():
            wait_for(lambda: "is unmounted" in caplog.text)
            left_behind.extend([*drive.iterdir(), "written again" in caplog.text])
            away.replace(drive)

    a.train(spec, hook)
    assert left_behind == [False]
    assert "written again" in caplog.text
    assert_same(b.resume(mirror=url), unbroken)


def test_a_resume_does_not_make_a_mirror_that_has_gone_again(a, b, spec, url, unbroken, monkeypatch, caplog):
    a.train(spec, stop_at(200))
    shutil.rmtree(url.parent)
    with monkeypatch.context() as patch:
        patch.setattr(uploader, "LAST_TRIES_SECONDS", 0.05)
        a.resume(hook=stop_at(400))
    assert not url.parent.exists()
    assert f"make the folder {url}/run" in caplog.text
    (url / "run").mkdir(parents=True)
    a.resume()
    assert_same(b.resume(mirror=url), unbroken)


def test_a_live_holder_keeps_others_out(a, b, spec, url, unbroken):
    refusals = []

    def hook(session, checkpoint):
        if checkpoint.step == 200 and not refusals:
            wait_until_mirrored(url, checkpoint)
            with pytest.raises(InputError, match="is running on") as refusal:
                b.resume(mirror=url)
            refusals.append(refusal)

    assert_same(a.train(spec | {"storage.lease_seconds": 4}, hook), unbroken)
    assert refusals
    assert b.workspace.names() == []


@pytest.mark.parametrize("clock_ahead", [0, 10_000])
def test_a_dead_holders_lease_expires(url, clock_ahead, monkeypatch):
    dead, started = Lease(mirror_at(url), "dead", 0.3), time.time()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: started + clock_ahead)
        dead.claim(never)
    heir = Lease(mirror_at(url), "heir", 60)
    heir.claim(never)
    assert time.time() - started >= 0.3
    assert latest_term(mirror_at(url)).holder == "heir"
    with pytest.raises(LeaseLost):
        dead.renew()


def test_the_same_copy_does_not_wait_for_its_own_lease(url):
    Lease(mirror_at(url), "me", 3600).claim(never)
    again = Lease(mirror_at(url), "me", 3600)
    again.claim(lambda: pytest.fail("it waited"))
    assert latest_term(mirror_at(url)).epoch == again.epoch


def test_a_holder_that_lost_its_lease_stops_and_writes_no_more(a, spec, url):
    before = []

    def hook(session, checkpoint):
        if checkpoint.step == 200 and not before:
            before.append(wait_until_mirrored(url, checkpoint))
            write_document(url / "run" / "leases" / "00000009-00000000.json", {})
            wait_for(lambda: session.control.reason)

    status = a.train(spec | {"storage.lease_seconds": 1}, hook).status()
    assert (status["state"], status["step"]) == ("stopped", 200)
    assert "taken over" in status["reason"]
    assert mirror_at(url).latest() == before[0]


@pytest.mark.parametrize("call", range(12))
def test_a_writer_that_is_replaced_at_any_call_harms_nothing(url, unbroken, tmp_path, call):
    def publish(writer, step, *contents):
        for content in contents:
            (tmp_path / content).write_text(content)
        files = {f"replay/{content}": [Segment(tmp_path / content, 0, len(content))] for content in contents}
        writer.publish(Snapshot(Commit(run=unbroken.record(), summary={"step": step}), files))

    uid, calls = unbroken.record()["uid"], []
    old, new = Writer(mirror_at(url), uid, "old", 0), Writer(mirror_at(url), uid, "new", 60)
    old.claim(never)
    publish(old, 1, "one", "two")
    publish(old, 2, "two", "three")

    def interrupted(method):
        def wrapper(*arguments, **options):
            if len(calls) == call:
                new.claim(never)
                publish(new, 100, "one", "two", "three", "four")
            calls.append(method)
            return method(*arguments, **options)

        return wrapper

    for name in ("names", "write", "delete"):
        setattr(old.mirror.store, name, interrupted(getattr(old.mirror.store, name)))
    with pytest.raises(LeaseLost):  # noqa: PT012
        for step in (3, 4, 5):
            publish(old, step, "four", f"own{step}")
    latest = mirror_at(url).latest()
    assert latest.step == 100
    assert {mirror_at(url).read_piece(piece) for piece in latest.pieces} == {b"one", b"two", b"three", b"four"}


def test_train_does_not_overwrite_another_run(a, b, spec, url):
    a.train(spec, stop_at(100))
    before = files_of(url)
    with pytest.raises(InputError, match="already holds another run"):
        b.train(spec)
    assert b.workspace.names() == []
    b.train(TINY, stop_at(200))
    for attempt in ({"overrides": {"storage.mirror": str(url)}}, {"mirror": url}):
        with pytest.raises(InputError, match="already holds another run"):
            b.resume(**attempt)
    assert files_of(url) == before
    assert b.workspace.run("run").record()["spec"]["storage"]["mirror"] is None


def test_a_run_that_finds_another_in_a_mirror_that_was_down_stops(a, b, spec, url, writes, tmp_path):
    a.train(spec, stop_at(100))
    before = files_of(url)
    url.parent.rename(tmp_path / "away")
    url.parent.write_text("down")
    (tmp_path / "link").symlink_to(tmp_path / "away")

    def hook(session, checkpoint):
        if url.parent.is_file():
            os.replace(tmp_path / "link", url.parent)
            wait_for(lambda: session.control.reason)

    assert b.train(spec, hook).status()["state"] == "stopped"
    assert files_of(url) == before


def test_copies_that_went_different_ways_are_both_kept(a, b, spec, url):
    a.train(spec, stop_at(200))
    b.resume({"optimizer.lr": 0.5e-3}, stop_at(400), mirror=url)
    a.resume({"storage.mirror": None, "optimizer.lr": 2e-3})
    theirs = mirror_at(url).latest()
    with pytest.raises(InputError, match="different settings"):
        a.resume({"storage.mirror": str(url)})
    assert mirror_at(url).latest() == theirs
    assert a.workspace.run("run").status()["step"] == 600


def test_damage_in_the_mirror_falls_back_to_the_earlier_commit(a, b, spec, url, unbroken, caplog, monkeypatch):
    def hook(session, checkpoint):
        wait_until_mirrored(url, checkpoint)
        if checkpoint.step == 400:
            monkeypatch.setattr(Writer, "publish", lambda *_: None)  # as if the machine had died here
            session.control.request("the test stops it")

    a.train(spec, hook)
    monkeypatch.undo()
    (_, newest), (_, earlier) = mirror_at(url).commits()
    (url / "run" / "data" / min(newest.pieces - earlier.pieces)).write_bytes(b"rot")
    assert_same(b.resume(mirror=url), unbroken)
    assert "Falling back" in caplog.text


def test_a_mirror_with_nothing_whole_creates_nothing(a, b, spec, url):
    a.train(spec, stop_at(200))
    shutil.rmtree(url / "run" / "data")
    with pytest.raises(CorruptError, match="No checkpoint of 'run' in the mirror is intact"):
        b.resume(mirror=url)
    assert b.workspace.names() == []


def test_a_pull_that_is_cut_short_is_made_again(a, b, spec, url, unbroken, monkeypatch):
    a.train(spec, stop_at(200))
    b.resume(hook=stop_at(400), mirror=url)
    rename = pull.rename

    def dying(source, target):
        if target.name == "checkpoints":
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(pull, "rename", dying)
        with pytest.raises(KeyboardInterrupt):
            a.resume()
    assert a.workspace.run("run").checkpoints.latest() is None
    assert_same(a.resume(), unbroken)


@pytest.mark.parametrize(
    "name",
    [
        "../x",
        "/tmp/x",
        "replay/../../x",
        "replay//x",
        "replay/a\\..\\x",
        "replay/.. /x",
        "replay/C:x",
        "lock",
        "hook.py",
    ],
)
def test_names_that_leave_the_mirrored_folders_are_refused(name):
    assert not is_mirrored(name)
    assert is_mirrored("artifacts/gifs/é 1.gif")


@pytest.mark.parametrize("entry", [{"../../escaped": []}, {"replay/x": [["../../../../secret", 6]]}])
def test_a_commit_that_leads_outside_is_not_pulled(a, b, spec, url, tmp_path, entry):
    a.train(spec, stop_at(100))
    for path in (url / "run" / "commits").iterdir():
        commit = read_document(path)
        write_document(path, commit | {"files": commit["files"] | entry})
    with pytest.raises(CorruptError, match="is refused"):
        b.resume(mirror=url)
    assert not list(tmp_path.rglob("escaped"))
    assert b.workspace.names() == []


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("s3://key:hunter2@bucket/runs", "credentials"),
        ("s3://key:hun/ter2@bucket/runs", "credentials"),
        ("sftp://me:hunter2@host/runs", "credentials"),
        ("az://container/runs?sig=hunter2", "credentials"),
        ("simplecache::s3://bucket", "chained"),
        ("s4://bucket", "fsspec does not know"),
        ("s3://", "must be a folder or a URL"),
        (" ", "must be a folder or a URL"),
        ("{home}/runs", "own runs"),
        (__file__, "is a file"),
    ],
)
def test_bad_mirrors_are_refused_without_showing_a_secret(a, bad, cause):
    bad = bad.format(home=a.workspace.home)
    for attempt in (lambda: a.train(TINY | {"storage.mirror": bad}), lambda: a.resume(mirror=bad)):
        with pytest.raises(InputError, match=cause) as refusal:
            attempt()
        assert "ter2" not in str(refusal.value)
    assert a.workspace.names() == []


def test_pulling_a_run_that_is_not_there_suggests_one(a, b, spec, url):
    a.train(spec, stop_at(100), name="lander")
    with pytest.raises(InputError, match="Did you mean 'lander'"):
        b.resume(name="landr", mirror=url)
