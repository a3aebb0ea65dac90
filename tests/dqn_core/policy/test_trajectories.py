import csv
import itertools
import re
import tracemalloc

import numpy as np
import pytest

from dqn_core.errors import InputError, SimulatorError
from dqn_core.policy.evaluation import evaluate
from dqn_core.policy.trajectories import evaluate_and_save
from dqn_core.spec.evaluation import EvalSpec
from tests.support.own_code import COUNTER, HERE, SHORT, noise_spec
from tests.support.own_networks import stored, untrained
from tests.support.recorded import read
from tests.support.runs import train


@pytest.mark.parametrize("count", [3, 1024])  # with 1,024, each one's share of the buffer is a few rows
def test_episodes_played_side_by_side_are_saved_whole_and_in_order(tmp_path, count):
    policy, options = untrained(noise_spec(action="uneven", count=count)), EvalSpec(episodes=8)
    result = evaluate_and_save(policy, options, 0, tmp_path / "out.npz")
    assert result == evaluate(policy, options, 0)
    assert set(result.truncated) == {False, True}
    data = dict(np.load(tmp_path / "out.npz"))
    assert data["episode"].tolist() == np.repeat(range(8), result.lengths).tolist()
    assert data["step"].tolist() == [step for length in result.lengths for step in range(length)]
    assert np.bincount(data["episode"], data["rewards"]).tolist() == result.returns
    ends = np.cumsum(result.lengths) - 1
    assert np.flatnonzero(data["terminated"] ^ data["truncated"]).tolist() == ends.tolist()
    assert data["truncated"][ends].tolist() == result.truncated
    leads_on = (data["next_observations"][:-1] == data["observations"][1:]).all(1)
    assert np.flatnonzero(~leads_on).tolist() == ends[:-1].tolist()
    np.testing.assert_allclose(data["actions"], policy.predict(data["observations"]), atol=1e-4)
    assert [file.name for file in tmp_path.iterdir()] == ["out.npz"]


@pytest.mark.parametrize(("steps", "rows"), [(12, 10), (3, 3)])
def test_a_budget_of_steps_saves_the_episodes_that_are_scored(tmp_path, steps, rows):
    result = evaluate_and_save(untrained({"env": {"functions": COUNTER}}), EvalSpec(steps=steps), 0, tmp_path / "a.npz")
    assert len(np.load(tmp_path / "a.npz")["rewards"]) == sum(result.lengths) == rows


def test_csv_has_a_named_column_for_each_number_and_loses_no_digit(tmp_path):
    policy = untrained(noise_spec("tuple", "matrix", count=2))
    for name in ("out.npz", "out.CSV"):
        evaluate_and_save(policy, EvalSpec(episodes=3), 0, tmp_path / name)
    with (tmp_path / "out.CSV").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:7] == "episode step observations.0 observations.1_0 observations.1_1 actions_0_0 actions_0_1".split()  # noqa: SIM905
    expected = np.hstack([array.reshape(len(array), -1) for array in np.load(tmp_path / "out.npz").values()])
    np.testing.assert_array_equal(np.array(rows, np.float32), expected.astype(np.float32))
    assert len(header) == expected.shape[1]


@pytest.mark.parametrize(
    ("name", "env", "with_env"),
    [("dict", {}, True), ("dict", {}, False), ("odd_keys", {}, True), ("grey", {"pixels": {"size": [8, 8]}}, True)],
)
def test_a_saved_npz_is_read_again_as_replay(workspace, tmp_path, name, env, with_env):
    spec, path = noise_spec(name, **env), tmp_path / "out.npz"
    evaluate_and_save(untrained(spec), EvalSpec(episodes=4, epsilon=0.5), 0, path)
    run = train(workspace, spec if with_env else {}, {**SHORT, "init.replay": str(path), "init.offline": True})
    data, batch = np.load(path), stored(run)
    for column, values in batch.next_observation.items():
        np.testing.assert_array_equal(values[:, 0], data[column.replace("observation", "next_observations")])
    np.testing.assert_array_equal(batch.action, data["actions"])
    np.testing.assert_array_equal(batch.discount, ~data["terminated"])


@pytest.mark.parametrize(
    ("observation", "action"),
    [
        ("odd_keys", "multi_discrete"),
        ("tuple", "multi_binary"),
        ("matrix", "matrix"),
        ("scalar", "scalar"),
        ("half", "uneven"),
        ("flags", "negative"),
        ("multi_discrete", "from_five"),
    ],
)
def test_both_formats_are_read_back_whole(tmp_path, observation, action):
    policy = untrained(noise_spec(observation, action))
    for name in ("out.csv", "out.npz"):
        evaluate_and_save(policy, EvalSpec(episodes=4, epsilon=0.5), 0, tmp_path / name)
    data = np.load(tmp_path / "out.npz")
    for name, env in itertools.product(("out.csv", "out.npz"), (policy.spec.env, None)):
        found = read(tmp_path / name, env, discrete=policy.spaces.discrete)
        assert found["first"] == (data["step"] == 0).tolist()
        for key in data.keys() - {"episode", "step"}:
            values = np.array(found[re.sub(r"(ion|ward)s", r"\1", key)], data[key].dtype)
            assert values.shape == data[key].shape or (key, action, env) == ("actions", "scalar", None)
            np.testing.assert_allclose(values.reshape(data[key].shape), data[key], rtol=0 if env else 1e-6)


def test_a_long_episode_costs_no_memory(tmp_path):
    policy = untrained({"env": {"id": "MovingDot-v0", "max_episode_steps": 200}}, {"network.conv": "none"})
    tracemalloc.start()
    try:
        evaluate_and_save(policy, EvalSpec(episodes=1, epsilon=1), 0, tmp_path / "out.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    observations = np.load(tmp_path / "out.npz")["observations"]
    assert observations.shape == (200, 210, 160, 3)
    assert peak < observations.nbytes / 3


@pytest.mark.parametrize(
    ("env", "name", "error", "message"),
    [
        ({"functions": COUNTER}, "out.mat", InputError, r"\.npz or \.csv"),
        ({"id": "MovingDot-v0"}, "out.csv", InputError, "201,606 columns"),
        ({"id": f"{HERE}:Faulty-v0", "kwargs": {"fault": "raises"}}, "out.npz", SimulatorError, "gave up"),
    ],
)
def test_a_refusal_or_a_failure_leaves_an_earlier_file_as_it_was(tmp_path, env, name, error, message):
    (tmp_path / name).write_bytes(b"earlier")
    with pytest.raises(error, match=message):
        evaluate_and_save(untrained({"env": env}), EvalSpec(), 0, tmp_path / name)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]
