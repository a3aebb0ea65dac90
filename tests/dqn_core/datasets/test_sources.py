"""Offline training, and starting from another run's weights or replay."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from dqn_core.datasets import table
from dqn_core.datasets.run_replay import RunReplay
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.planning.plan import make_plan
from dqn_core.policy.policy import Policy
from dqn_core.replay import Field, ReplayLog
from dqn_core.spec.reading.load import load_spec
from tests.support.hooks import HOOKS
from tests.support.own_code import COUNTER, SHORT, noise_spec
from tests.support.own_networks import stored
from tests.support.runs import PLAIN, finish, history, train

ROWS = 30


def transitions(**changes):
    """Unrelated rows that fit `noise_spec()`. A change of None drops the array."""
    rng = np.random.default_rng(0)
    arrays = {
        "observations": rng.random((ROWS, 3), np.float32),
        "actions": np.arange(ROWS) % 3,
        "rewards": rng.random(ROWS, np.float32),
        "next_observations": rng.random((ROWS, 3), np.float32),
        "terminated": np.arange(ROWS) % 4 == 0,
    }
    return {name: values for name, values in (arrays | changes).items() if values is not None}


def with_value(name, row, value):
    values = transitions()[name].astype(float)
    values[row] = value
    return {name: values}


@pytest.fixture
def offline(workspace, tmp_path):
    def run(arrays, spec=None, overrides=None):
        np.savez(tmp_path / "data.npz", **arrays)
        init = {"init.replay": str(tmp_path / "data.npz"), "init.offline": True}
        return train(workspace, spec or {}, SHORT | init | (overrides or {}))

    return run


def rows_of(batch):
    columns = [*batch.observation.values(), batch.action, batch.reward, batch.discount]
    columns += batch.next_observation.values()
    return [tuple(row) for row in np.hstack([column.reshape(len(column), -1) for column in columns]).tolist()]


def files_of(run):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in run.path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("order", ["C", "F"])
def test_every_row_is_stored_as_given_across_blocks(offline, monkeypatch, order):
    monkeypatch.setattr(table, "BLOCK_BYTES", 300)
    data = transitions()
    batch = stored(offline({name: np.asarray(values, order=order) for name, values in data.items()}))
    np.testing.assert_array_equal(batch.observation["observation"][:, 0], data["observations"])
    np.testing.assert_array_equal(batch.next_observation["observation"][:, 0], data["next_observations"])
    np.testing.assert_array_equal(batch.action, data["actions"])
    np.testing.assert_array_equal(batch.reward, data["rewards"])
    np.testing.assert_array_equal(batch.discount, ~data["terminated"])


def test_columns_of_doubles_numbered_from_one_are_taken_as_matlab_writes_them(offline):
    data = transitions(actions=np.arange(ROWS) % 3 + 1)
    names = ("State", "Action", "Reward", "Next_State", "Done")
    run = offline({name: v.reshape(ROWS, -1).astype(">f8") for name, v in zip(names, data.values(), strict=True)})
    assert Policy.load(run.policy_path()).spaces.action == Discrete(3, start=1)
    np.testing.assert_array_equal(stored(run).action, data["actions"])


def test_rows_are_joined_only_where_one_leads_to_the_next(offline):
    data = {
        "observations": np.float32([0, 1, 2, 7, 8, 9]),
        "next_observations": np.float32([1, 2, 3, 8, 9, 10]),
        "rewards": np.float32([1, 2, 4, 8, 16, 32]),
        "actions": np.array([0, 1] * 3),
        "terminated": np.array([0, 0, 0, 0, 0, 1]),
        "truncated": np.array([0, 0, 0, 1, 0, 0]),
    }
    batch = stored(offline(data), n_step=2, gamma=0.5)
    assert batch.reward.tolist() == [1 + 1, 2 + 2, 4, 8, 16 + 16, 32]
    assert batch.discount.tolist() == [0.25, 0.25, 0.5, 0.5, 0, 0]
    assert batch.next_observation["observation"].ravel().tolist() == [2, 3, 3, 8, 10, 10]


def test_it_learns_from_data_alone_and_resumes_exactly_without_the_file(offline, tmp_path):
    states, actions = np.eye(3, dtype=np.float32)[np.arange(90) % 3], np.arange(90) // 30
    data = {"obs": states, "next_obs": states, "actions": actions, "dones": np.ones(90)}
    data["rewards"] = actions == 2 - states.argmax(1)
    longer = {"train.batch_size": 32, "optimizer.lr": 0.02, "stop.steps": 600, "replay.capacity": 10}
    longer |= PLAIN | {"agent.conservative": 0}  # its penalty would shift the values
    whole, half = offline(data, overrides=longer), offline(data, overrides={**longer, "stop.steps": 301})
    (tmp_path / "data.npz").unlink()
    assert finish(half, {"stop.steps": 600}).status()["weights_sha256"] == whole.status()["weights_sha256"]
    assert Policy.load(whole.policy_path()).predict(np.eye(3)).tolist() == [2, 1, 0]
    assert (whole.status()["replay"]["size"], whole.status()["episodes"]) == (90, 0)
    assert history(whole, "eval/avg_max_q")[-1][1] == pytest.approx(1, abs=0.1)


def test_with_an_env_it_is_evaluated_but_collects_nothing(offline):
    run = offline(transitions(), noise_spec())
    assert history(run, "eval/return_mean")
    assert (run.status()["replay"]["size"], run.status()["episodes"]) == (ROWS, 0)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        (None, Box(np.float32([0, -1]), np.float32([29, 1]))),
        ({"type": "box", "low": -50, "high": 50, "shape": [2]}, Box(-50, 50, (2,))),
    ],
)
def test_continuous_actions_have_the_datas_range_or_the_declared_one(offline, declared, expected):
    data = transitions(actions=np.stack([np.arange(ROWS), np.linspace(-1, 1, ROWS)], 1))
    run = offline(data, overrides={"agent.kind": "td3", "init.action_space": declared})
    assert Policy.load(run.policy_path()).spaces.action == expected


def test_dotted_names_make_a_nested_observation(offline):
    parts = {"arm.angle": np.ones((ROWS, 2)), "arm.grip": np.ones(ROWS), "camera": np.ones((ROWS, 4, 4), np.uint8)}
    arrays = {f"{when}observations.{name}": values for when in ("", "next_") for name, values in parts.items()}
    policy = Policy.load(offline(transitions(observations=None, next_observations=None) | arrays).policy_path())
    assert policy.act({"arm": {"angle": [0, 1], "grip": 1}, "camera": np.zeros((4, 4))}) in range(3)


@pytest.mark.parametrize(
    ("changes", "spec", "message"),
    [
        ({"rewards": None}, {}, "no 'rewards' array. It has: observations, actions"),
        ({"rewards": None, "rewards.a": np.ones(ROWS)}, {}, "no 'rewards' array"),
        ({"obs": np.ones((ROWS, 3))}, {}, "both 'observations' and 'obs'"),
        ({"obs.a": np.ones(ROWS)}, {}, "'obs.a' cannot be a part"),
        ({"observations": None, "obs.a b": np.ones(ROWS)}, {}, "'obs.a b' cannot be a part"),
        ({"actions": np.zeros(ROWS - 1, int)}, {}, r"'actions' has shape \(29,\)"),
        ({name: values[:0] for name, values in transitions().items()}, {}, "one row per transition"),
        ({"next_observations": np.ones((ROWS, 4))}, {}, r"'next_observations' has shape \(4,\), but must have \(3,\)"),
        ({"rewards": np.ones((ROWS, 2))}, {}, r"'rewards' has shape \(2,\)"),
        ({}, noise_spec("matrix"), r"must have \(8, 6\)"),
        ({}, noise_spec("tuple"), r"no 'observation\.0' array"),
        ({"rewards": np.array(["1"] * ROWS)}, {}, "not numbers"),
        ({"rewards": np.array([{}] * ROWS)}, {}, "object values"),
        (with_value("observations", 17, np.nan), {}, "row 17 of 'observations' holds NaN"),
        (with_value("rewards", 29, np.inf), {}, "row 29 of 'rewards' holds NaN or infinity"),
        (with_value("rewards", 3, 1e300), {}, "row 3 of 'rewards' .* float32 cannot store"),
        (with_value("terminated", 2, 2), {}, "row 2 of 'terminated'"),
        (with_value("actions", 5, np.nan), {}, "row 5 of 'actions' holds NaN"),
        (with_value("actions", 5, 0.5), {"agent": {"kind": "dqn"}}, "no integers.*td3"),
        (with_value("actions", 5, 1e17), {"agent": {"kind": "dqn"}}, "too large actions, from 0 to 100,000,"),
        ({"actions": np.ones((ROWS, 2))}, noise_spec(), r"'actions' has shape \(2,\), but must have \(\)"),
        (with_value("actions", 5, 3), noise_spec(), r"row 5 of 'actions' holds a value outside Discrete\(3\)"),
        ({"actions": np.tile([5, 91, 2], (ROWS, 1))}, noise_spec(action="uneven"), "row 0 of 'actions' .* outside Box"),
    ],
)
def test_bad_data_is_refused_before_a_run_exists(offline, workspace, changes, spec, message):
    with pytest.raises(InputError, match=message):
        offline(transitions(**changes), spec)
    assert workspace.names() == []


@pytest.mark.parametrize("damage", ["missing", "text", "cut", "flipped"])
def test_a_file_that_cannot_be_read_is_refused(workspace, tmp_path, damage):
    path = tmp_path / "data.npz"
    np.savez(path, **transitions())
    whole = path.read_bytes()
    path.unlink()
    flipped = whole[:300] + bytes([whole[300] ^ 1]) + whole[301:]
    if content := {"text": b"1,2,3", "cut": whole[:-200], "flipped": flipped}.get(damage):
        path.write_bytes(content)
    with pytest.raises(InputError, match=r"not a readable \.npz"):
        train(workspace, {}, {**SHORT, "init.replay": str(path), "init.offline": True})


@pytest.mark.parametrize("with_env", [False, True])
def test_offline_from_a_run_has_its_transitions_and_leaves_it_untouched(workspace, with_env):
    spec = noise_spec("multi_discrete", count=3)
    source = train(workspace, spec, {**SHORT, "stop.steps": 90, "replay.capacity": 50}, "source")
    before = files_of(source)
    run = train(workspace, spec if with_env else {}, {**SHORT, "init.replay": "source", "init.offline": True})
    assert files_of(source) == before
    theirs, ours = rows_of(stored(source)), rows_of(stored(run))
    assert set(theirs) <= set(ours)
    assert len(ours) <= 50
    assert bool(history(run, "eval/return_mean")) == with_env


def test_a_stream_that_is_ahead_of_the_others_gives_its_own_next_observations(tmp_path):
    log = ReplayLog.create(tmp_path, observation=Field((), "int64"), action=Field((), "int64"), capacity=20, streams=2)
    for stream, steps in enumerate(([10, 11], [20, 21, 22])):
        for value in steps:
            log.add(value, 0, 0, stream=stream)
    log.end_episode(23, stream=1)
    checkpoint = SimpleNamespace(manifest={"replay": log.commit()})
    run = SimpleNamespace(
        replay_path=tmp_path,
        checkpoints=SimpleNamespace(latest=lambda: checkpoint),
        record=lambda: {"spaces": Spaces(Discrete(30), Discrete(2)).to_json()},
    )
    source = RunReplay(run, "init.replay")
    blocks = source.newest(source.count(source.spaces), source.spaces)
    assert [seen for block in blocks for seen in block["next_observation"]] == [11, 21, 22]


def test_imported_replay_counts_as_prefill_and_is_not_joined_to_new_steps(workspace):
    spec = {"env": {"functions": COUNTER, "kwargs": {"start": -100}}}
    source = train(workspace, spec, SHORT, "source")
    before = files_of(source)
    run = train(workspace, spec, {**SHORT, "init.replay": "source", "env.count": 2, "replay.prefill": 40})
    assert files_of(source) == before
    assert run.status()["replay"]["size"] == 46 + 48
    assert run.status()["updates"] > source.status()["updates"]
    batch = stored(run)
    np.testing.assert_array_equal(batch.next_observation["observation"], batch.observation["observation"] + 1)


def test_a_smaller_replay_takes_the_newest_steps_of_every_environment(workspace):
    spec = {"env": {"functions": COUNTER, "kwargs": {"start": -100}, "count": 2}}
    train(workspace, spec, SHORT, "source")
    run = train(workspace, spec, {**SHORT, "init.replay": "source", "replay.capacity": 10, "stop.steps": 2})
    assert stored(run).observation["observation"].ravel().tolist() == [-81, -81, -80, -80, -79, -79, -78, -78]


@pytest.mark.parametrize(
    ("changes", "keeps_all"),
    [({}, True), ({"replay.capacity": 50}, False), ({"replay.capacity": 50, "init.offline": True}, True)],
)
def test_only_a_capacity_that_an_online_run_sets_leaves_data_out(workspace, tmp_path, changes, keeps_all):
    np.savez(tmp_path / "data.npz", **{name: np.repeat(v, 3400, 0) for name, v in transitions().items()})
    spec = load_spec(noise_spec(), {"init.replay": str(tmp_path / "data.npz"), "stop.steps": 8} | changes)
    assert make_plan(spec, workspace).spec.replay.capacity == (ROWS * 3400 if keeps_all else 50)


def test_a_file_that_a_stage_names_is_refused_if_an_offline_run_would_lose_rows(workspace, tmp_path):
    np.savez(tmp_path / "data.npz", **transitions())
    pipeline = {
        "find": {"task": f"{HOOKS}:echo", "at": "start", "with": {"path": str(tmp_path / "data.npz")}},
        "log": {"task": "import_data", "at": "start", "needs": ["find"], "with": {"file": "${find.path}"}},
        "train": {"task": "train_epoch", "needs": ["log"]},
    }
    with pytest.raises(InputError, match="has 30 transitions, but replay holds 20"):
        train(workspace, noise_spec() | {"pipeline": pipeline}, SHORT | {"replay.capacity": 20, "init.offline": True})


@pytest.mark.parametrize("which", ["best", "last", "file"])
def test_a_run_starts_from_anothers_weights_and_leaves_it_untouched(workspace, which):
    spec = noise_spec()
    source = finish(train(workspace, spec, SHORT, "source"), {"stop.steps": 64, "pipeline.evaluate": None})
    before, path = files_of(source), source.policy_path("best" if which == "best" else "last")
    assert source.status()["best"]["step"] < source.status()["step"]
    reference = {"best": "source", "last": "source:last", "file": str(path)}[which]
    run = train(workspace, spec, {**SHORT, "seed": 1, "init.weights": reference, "stop.steps": 8})
    assert files_of(source) == before
    theirs, ours = (Policy.load(file).network.state_dict() for file in (path, run.policy_path("last")))
    assert all(ours[name].equal(theirs[name]) for name in theirs)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"init.weights": "sourc"}, "init.weights: .*Did you mean 'source'"),
        ({"init.weights": "source:first"}, "Choose from: best, last"),
        ({"init.weights": "gone.safetensors"}, "init.weights: .* is missing"),
        ({"init.weights": "source", "network.hidden": [9]}, r"has another network.* with network.hidden=\["),
        ({"init.replay": "sourc"}, "init.replay: .*Did you mean 'source'"),
        ({"init.replay": "source", "env.kwargs.observation": "matrix"}, "has the spaces"),
        ({"init.replay": "source", "env.kwargs.action": "from_five"}, "has the spaces"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(workspace, overrides, message):
    train(workspace, noise_spec(), {**SHORT, "stop.steps": 8}, "source")
    with pytest.raises(InputError, match=message):
        train(workspace, noise_spec(), SHORT | overrides)
    assert workspace.names() == ["source"]
