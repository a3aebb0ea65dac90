"""The table of defaults runs each trial once, and shows what its file holds."""

import json

import pytest

from benchmarks import defaults
from benchmarks.default_rows import ROWS


def test_a_result_is_kept_with_its_commit_and_not_run_again(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(defaults, "EPISODES", 2)
    path = tmp_path / "results.jsonl"
    arguments = ["--rows", "cartpole", "--seeds", "100", "--results", str(path), "--set", "stop.steps=64"]
    for more in (["--commit", "a"], ["--commit", "b"], ["--commit", "b", "--again", "--libraries", "sb3"]):
        defaults.main([*arguments, *more])
    results = list(map(json.loads, path.read_text().splitlines()))
    assert [(r["library"], r["commit"], r["steps"]) for r in results] == [
        ("dqnflow", "a", 64),
        ("sb3", "a", 64),
        ("sb3", "b", 64),
    ]
    cells = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert (cells[4], cells[5], cells[7]) == (f"{results[0]['score']:.0f}", "0 of 1", f"{results[2]['score']:.0f}")


def test_a_trial_that_another_process_has_claimed_is_left_to_it(tmp_path, capsys):
    path = tmp_path / "results.jsonl"
    with defaults.Results(path).claim(defaults.trial_of("cartpole", "dqnflow", 0, {})):
        defaults.main(["--rows", "cartpole", "--seeds", "0", "--libraries", "dqnflow", "--results", str(path)])
    assert not path.exists()
    assert "| 475 | not run |" in capsys.readouterr().out


def test_mujoco_is_judged_by_its_mean_and_others_by_their_seeds():
    results = [{"score": score, "goal": 950} for score in (1000, 1000, 820)]
    assert defaults.verdict(ROWS["inverted-pendulum"], results) == "no, mean 940"
    assert defaults.verdict(ROWS["inverted-pendulum"], results[:1]) == "1 of 1"
    assert defaults.verdict(ROWS["cartpole"], results) == "2 of 3"


@pytest.mark.learning
@pytest.mark.parametrize("row", ["bit-flip", "offline-cartpole", "offline-pendulum"])
def test_hindsight_and_offline_defaults_reach_their_goals(row):
    result = defaults.measure(defaults.trial_of(row, "dqnflow", 0, {}))
    assert result["score"] >= result["goal"]
