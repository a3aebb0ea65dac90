import copy
import json
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

from dqn_core.errors import CorruptError, InputError
from dqn_core.replay import Field, Outcome, ReplayLog, Sampler
from dqn_core.replay.shards import OpenShards
from dqn_core.runs.documents import FORMAT_VERSION
from tests.dqn_core.replay.twin import Twin
from tests.support.cli import ROOT

FIELDS = [Field((), "int64"), Field((3,), "float32"), Field((40, 30), "uint8"), Field((2, 2), "bool")]
NUMBER = Field((), "int64")


def play(log, twin, field, rows, rng, ending=0.1):
    def frame():
        return rng.integers(0, 2 if field.dtype == "bool" else 200, field.shape).astype(field.dtype)

    for _ in range(rows):
        for stream in range(log.streams):
            ends = rng.random() < ending
            outcome = rng.choice([Outcome.NONE, Outcome.TERMINATED if ends else Outcome.LIFE_LOST], p=[0.7, 0.3])
            step = (frame(), int(rng.integers(5)), float(rng.integers(-3, 4)), outcome)
            last = frame() if ends else None
            log.add(*step, stream=stream)
            if ends:
                log.end_episode(last, stream=stream)
            twin.add(stream, *step, last)


def assert_same(log, twin, **options):
    sampler = Sampler(log, **options)
    numbers = np.array(sampler.ready)
    total = len(twin.steps[0]) * log.streams
    assert log.window == range(max(0, total - log.capacity), total)
    assert len(numbers) >= len(log) - options["n_step"] * log.streams
    if not len(numbers):
        return
    sampler.advise(numbers)
    batch = sampler.load(numbers)
    found = (batch.observation["observation"], batch.action, batch.reward, batch.discount)
    found += (batch.next_observation["observation"],)
    expected = zip(*(twin.transition(number, **options) for number in numbers), strict=True)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, np.stack(theirs), rtol=1e-6, atol=1e-6)


@given(
    field=st.sampled_from(FIELDS),
    streams=st.integers(1, 3),
    capacity=st.integers(20, 300),
    cache_bytes=st.sampled_from([0, 3000, 1 << 20]),
    ending=st.sampled_from([0.0, 0.1, 0.9]),
    options=st.fixed_dictionaries(
        {
            "stack": st.integers(1, 4),
            "n_step": st.integers(1, 5),
            "gamma": st.sampled_from([0.5, 1.0]),
            "life_loss": st.booleans(),
            "clip_rewards": st.booleans(),
        }
    ),
    script=st.lists(
        st.tuples(st.integers(1, 120), st.sampled_from(["play", "commit", "crash"])), min_size=1, max_size=5
    ),
)
def test_the_log_agrees_with_a_naive_twin(field, streams, capacity, cache_bytes, ending, options, script):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as path:
        sizes = {"capacity": capacity, "streams": streams, "history": 3, "cache_bytes": cache_bytes}
        log, twin = ReplayLog.create(path, observation=field, action=NUMBER, **sizes), Twin(streams)
        state, saved = log.commit(), copy.deepcopy(twin)
        for rows, then in script:
            play(log, twin, field, rows, rng, ending)
            assert_same(log, twin, **options)
            if then == "commit":
                state, saved = log.commit(), copy.deepcopy(twin)
                log.prune(state)
            elif then == "crash":
                log.commit()  # the data got to disk, but no checkpoint names it
                log.close()
                assert not list(ReplayLog.problems(Path(path), state))
                log = ReplayLog.open(path, json.loads(json.dumps(state)), cache_bytes=cache_bytes)
                twin = copy.deepcopy(saved)
            assert_same(log, twin, **options)
        log.close()


@pytest.fixture
def filled(tmp_path):
    field, twin = FIELDS[2], Twin(2)
    with ReplayLog.create(tmp_path, observation=field, action=NUMBER, capacity=400, streams=2, cache_bytes=0) as log:
        play(log, twin, field, 333, np.random.default_rng(1))
        log.prune(log.commit())
        yield log, twin


def test_plain_zarr_reads_the_store(filled):
    log, twin = filled
    group = zarr.open(log.path, mode="r")
    first, end = group.attrs["steps"]["first"][1], group.attrs["steps"]["end"][1]
    assert (group.attrs["format_version"], group.attrs["window"], end) == (FORMAT_VERSION, [266, 666], 333)
    assert group["observation"].dtype == np.uint8
    for name in ("observation", "action", "reward", "outcome"):
        np.testing.assert_array_equal(group[name][1, first:end], [step[name] for step in twin.steps[1][first:]])
    lasts = [step["last"] for step in twin.steps[1] if step["last"] is not None]
    np.testing.assert_array_equal(group["last_observation"][1, len(lasts) - 1], lasts[-1])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("decode_bytes", [1, 30_000, 1 << 20])
def test_the_fast_reader_reads_what_zarr_writes(filled, monkeypatch, threads, decode_bytes):
    monkeypatch.setattr("dqn_core.replay.column._DECODE_BYTES", decode_bytes)
    log, _ = filled
    array = zarr.open(log.path, mode="r+")["observation"]
    values = np.random.default_rng(2).integers(1, 256, array.shape, np.uint8)
    array[:] = values
    with ReplayLog.open(log.path, cache_bytes=0, threads=threads) as again:
        rows = np.random.default_rng(3).permutation(np.arange(133, 333).repeat(2))
        np.testing.assert_array_equal(again.columns["observation"].read(np.ones_like(rows), rows), values[1, rows])


def test_a_threads_failure_to_decode_reaches_the_reader(filled, monkeypatch):
    monkeypatch.setattr("dqn_core.replay.column._DECODE_BYTES", 1)
    with ReplayLog.open(filled[0].path, cache_bytes=0, threads=2) as log:
        monkeypatch.setattr("dqn_core.replay.shards.ShardFile.read", lambda *_: b"not zstd")
        with pytest.raises(CorruptError, match="is damaged"):
            log.columns["observation"].read(np.array(1), np.arange(133, 333))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("dqnflow-replay")]


def test_a_flipped_bit_is_never_sampled(filled):
    log, _ = filled
    shard = log.path / "observation" / "c.0.3.0.0"
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 4
    shard.write_bytes(data)
    with pytest.raises(CorruptError, match=r"c\.0\.3\.0\.0"):
        Sampler(log).load(np.array(Sampler(log).ready))


def test_disk_use_and_open_files_level_off(tmp_path, monkeypatch):
    monkeypatch.setattr(OpenShards, "LIMIT", 3)
    field, twin, rng, sizes = FIELDS[2], Twin(1), np.random.default_rng(3), []
    with ReplayLog.create(tmp_path, observation=field, action=NUMBER, capacity=512, cache_bytes=0) as log:
        for _ in range(8):
            play(log, twin, field, 256, rng, ending=0)
            log.prune(log.commit())
            sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("c.*")))
            assert log.disk_bytes == sizes[-1]
        assert_same(log, twin, stack=2, n_step=1, gamma=1, life_loss=False, clip_rewards=False)
    assert sizes[-1] < 1.02 * sizes[2]


def test_a_thousand_streams_share_a_few_files_that_zarr_reads(tmp_path):
    field, twin = FIELDS[1], Twin(1024)
    with ReplayLog.create(tmp_path, observation=field, action=NUMBER, capacity=100_000, streams=1024) as log:
        play(log, twin, field, 5, np.random.default_rng(4))
        log.commit()
    assert len(list(tmp_path.rglob("c.*"))) == 6
    stored = zarr.open(tmp_path, mode="r")["observation"][1000:]
    np.testing.assert_array_equal(stored, [[step["observation"] for step in steps] for steps in twin.steps[1000:]])


@pytest.mark.parametrize("waiting_bytes", [0, 1 << 20])
def test_streams_that_share_shards_may_drift_apart_and_every_kept_commit_stays_intact(
    tmp_path, monkeypatch, waiting_bytes
):
    monkeypatch.setattr("dqn_core.replay.column._WAITING_BYTES", waiting_bytes)
    monkeypatch.setattr("dqn_core.replay.layout._INDEX_ENTRIES", 2)  # so the last group is short of a stream
    log = ReplayLog.create(tmp_path, observation=NUMBER, action=NUMBER, capacity=300, streams=3, cache_bytes=0)
    kept, lengths = [], (1, 5, 2)
    for start in range(0, 900, 45):
        for stream, length in enumerate(lengths):
            for row in range(start, start + 45):
                log.add(row, stream, 0, stream=stream)
                if (row + 1) % length == 0:
                    log.end_episode(-row, stream=stream)
        kept = [log.commit(), *kept][:2]
        log.prune(kept[-1])
        log.close()
        assert [list(ReplayLog.problems(tmp_path, state)) for state in kept] == [[]] * len(kept)
        log = ReplayLog.open(tmp_path, kept[0], cache_bytes=0)
    with log:
        rows, streams = np.divmod(steps := np.array(Sampler(log).ready), 3)
        following = np.where((rows + 1) % np.take(lengths, streams), rows + 1, -rows)
        np.testing.assert_array_equal(Sampler(log).load(steps).next_observation["observation"][:, 0], following)
    assert not (tmp_path / "last_observation" / "c.0.0").exists()


_FEW_FILES = """
import resource, sys
import numpy as np
from dqn_core.replay import Field, ReplayLog, Sampler, layout

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
layout._INDEX_ENTRIES = 1
number = Field((), "int64")
log = ReplayLog.create(sys.argv[1], observation=number, action=number, capacity=4096, streams=16, cache_bytes=0)
for step in range(4096):
    log.add(step, 0, 0, stream=step % 16)
assert Sampler(log).load(np.arange(4000)).observation["observation"].ravel().tolist() == list(range(4000))
log.commit()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="has no such limit")
def test_a_low_limit_on_open_files_is_kept_to(tmp_path):
    subprocess.run([sys.executable, "-c", _FEW_FILES, tmp_path], check=True, cwd=ROOT)


def test_an_existing_log_is_not_overwritten(filled):
    with pytest.raises(InputError, match="not empty"):
        ReplayLog.create(filled[0].path, observation=NUMBER, action=NUMBER, capacity=10)


@pytest.mark.parametrize(
    "wrong",
    [
        {"observation": 9},
        {"observation": [[9], [9, 9]]},
        {"observation": [9, 256]},
        {"observation": {"observation.other": [9, 9]}},
        {"action": [1, 2]},
        {"action": 0.7},
        {"action": np.nan},
        {"action": "1"},
        {"reward": np.nan},
        {"reward": 1e39},
        {"reward": None},
        pytest.param({"reward": 10**400}, id="a huge integer"),
        {"outcome": 3},
        {"outcome": [1]},
        {"stream": 1},
    ],
    ids=str,
)
def test_a_step_that_does_not_fit_is_refused_whole(tmp_path, wrong):
    with ReplayLog.create(tmp_path, observation=Field((2,), "uint8"), action=NUMBER, capacity=10) as log:
        log.add([0, 0], 0, 0)
        with pytest.raises(InputError):
            log.add(**{"observation": [9, 9], "action": 9, "reward": 9} | wrong)
        for step, terminated in ((1, np.False_), (2, np.array([False])), (3, np.False_)):
            log.add(np.full(2, float(step)), float(step), np.float32(step), terminated)
        batch = Sampler(log).load(np.arange(3))
        assert batch.observation["observation"][:, 0, 0].tolist() == [0, 1, 2]
        assert batch.action.tolist() == batch.reward.tolist() == [0, 1, 2]


def test_a_float_too_large_for_its_field_is_refused(tmp_path):
    with ReplayLog.create(tmp_path, observation=Field((2,), "float32"), action=NUMBER, capacity=10) as log:
        with pytest.raises(InputError, match="must be float32"):
            log.add([1e300, 0], 0, 0)
        assert len(log) == 0
