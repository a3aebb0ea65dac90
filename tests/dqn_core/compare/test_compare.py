import csv
import io
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import trim_mean

from dqn_core.compare import baselines
from dqn_core.compare.comparison import Comparison
from dqn_core.compare.formats import as_csv, as_html
from dqn_core.compare.plot import band, draw, legend_title
from dqn_core.compare.statistics import iqm, iqm_interval
from dqn_core.errors import InputError
from dqn_core.runs.journal import Journal
from dqnflow.launch import read_spec

METRIC = "eval/return_mean"


def write_checkpoint(run, step, journal, code=None):
    """A checkpoint with no weights, and only what a comparison reads."""
    summary = {"step": step, "replay": {}, "stages": {}}
    state = {"phase": {"scores": {}}, "scores": {}, "verdicts": {}, "trainer": {}, "saved_policies": {}}
    manifest = {"run": run.record(), "summary": summary, "journal": journal, "machine": {"code": code or {}}}
    run.checkpoints.write(b"", state, manifest)


@pytest.fixture
def record(workspace):
    """Store a run whose evaluations, 100 steps apart, had these scores."""

    def store(name, scores, settings=None, preset="cartpole", state="finished", code=None):
        run = workspace.create(name, read_spec(preset, settings).to_json(), {})
        journal = Journal(run.journal_path, None)
        for index, score in enumerate(scores, 1):
            journal.add(100 * index, {METRIC: score, "train/loss": 1})
        write_checkpoint(run, 100 * len(scores), journal.commit(), code)
        journal.add(10**9, {METRIC: 10**9})  # which no checkpoint covers
        journal.close()
        run.set_state(state)

    return store


def compare(workspace, score="last", metric=METRIC):
    return Comparison.of(workspace, workspace.names(), metric, score)


@pytest.mark.parametrize("count", range(1, 13))
def test_iqm_is_the_mean_trimmed_by_a_quarter(count):
    scores = np.random.default_rng(count).exponential(size=count)
    assert iqm(scores) == pytest.approx(trim_mean(scores, 0.25))


def test_intervals_cover_the_truth_about_as_often_as_they_say():
    samples = np.random.default_rng(0).normal(5, 1, (200, 20))
    covered = [low < 5 < high for low, high, _ in (iqm_interval([scores]) for scores in samples)]
    assert 0.88 < np.mean(covered) < 0.99


def test_the_spread_between_games_is_not_uncertainty():
    assert iqm_interval([np.zeros(4), np.ones(4)]) == (0.5, 0.5, "95% CI")
    assert iqm_interval([np.zeros(2), np.array([10.0, 12.0])]) == (5, 6, "range")
    assert iqm_interval([np.array([0.0, 1.0]), np.array([3.0])]) is None


def test_seeds_of_one_configuration_are_one_row(workspace, record):
    for seed, last in enumerate([1, 10, 20, 1000]):
        record(f"a{seed}", [5000 + seed, last], {"seed": seed, "train.threads": seed + 1, "description": str(seed)})
    record("b", [7], {"agent.gamma": 0.5}, state="stopped")
    comparison = compare(workspace)
    first, second = comparison.rows
    assert (first["configuration"], first["settings"]) == ("agent.gamma=0.99", {"agent.gamma": 0.99})
    assert (first["score"]["mean"], first["score"]["iqm"]) == (257.75, 15)
    assert (first["score"]["low"], first["score"]["high"]) == (1, 1000)
    assert second["score"] == {"mean": 7, "iqm": 7, "low": None, "high": None, "interval": None}
    assert comparison.cells()[2] == ["agent.gamma=0.5", "CartPole-v1", "1 (1 unfinished)", "100", "7", "7"]
    assert compare(workspace, "best").rows[0]["score"]["iqm"] == 5001.5


def test_the_interval_of_few_seeds_is_named_as_their_range(workspace, record):
    for seed, score in enumerate([3, 1, 8]):
        record(f"few{seed}", [score], {"seed": seed})
    few = compare(workspace)
    assert few.rows[0]["score"] == {"mean": 4, "iqm": 4, "low": 1, "high": 8, "interval": "range"}
    assert [line[-1] for line in few.cells()] == ["IQM [range]", "4 [1, 8]"]
    assert as_csv(few).splitlines()[1].endswith(b',"range"')
    assert legend_title(few).startswith("IQM across seeds with their range;")

    for seed in range(8):
        record(f"many{seed}", [seed], {"seed": seed, "agent.gamma": 0.5})
    both = compare(workspace)
    header, first, second = (line[-1] for line in both.cells())
    assert (header, first) == ("IQM [95% CI or range]", "4 [1, 8] range")
    assert second.endswith("] 95% CI")
    assert 0 < both.rows[1]["score"]["low"] < 3.5 < both.rows[1]["score"]["high"] < 7
    assert "95% CI, or their range if under 8" in legend_title(both)


def test_runs_that_repeat_a_seed_are_one_sample(workspace, record):
    for name, seed, score in (("a", 0, 1), ("a-again", 0, 3), ("a-once-more", 0, 2), ("b", 1, 10)):
        record(name, [score], {"seed": seed})
    comparison = compare(workspace)
    assert comparison.rows[0]["score"] == {"mean": 6, "iqm": 6, "low": 2, "high": 10, "interval": "range"}
    assert [curve.item() for curve in band(comparison.groups[0].runs)] == [100, 6, 2, 10]


def test_runs_of_different_code_are_different_rows(workspace, record):
    for name, seed, code in (("a", 0, "1" * 64), ("b", 1, "1" * 64), ("edited", 0, "2" * 64)):
        record(name, [1], {"seed": seed}, code={"reward": code})
    rows = {row["configuration"]: [run["name"] for run in row["runs"]] for row in compare(workspace).rows}
    assert rows == {"code of reward=11111111": ["a", "b"], "code of reward=22222222": ["edited"]}


def test_an_incidental_key_counts_when_it_is_what_was_varied(workspace, record):
    for name, threads in (("one", 1), ("two", 2), ("two-again", 2)):
        record(name, [1], {"train.threads": threads})
    assert [row["configuration"] for row in compare(workspace).rows] == ["train.threads=1", "train.threads=2"]


def test_atari_scores_are_human_normalized_and_pooled_over_games(workspace, record):
    games = {"ALE/Pong-v5": [-20.7, 14.6], "BreakoutNoFrameskip-v4": [30.5, 59.3]}
    for number, (game, scores) in enumerate(games.items()):
        for seed, score in enumerate(scores):
            record(f"g{number}s{seed}", [score], {"env.id": game, "seed": seed}, "atari")
    pong, breakout, both = compare(workspace).rows
    assert [run["human_normalized"] for run in both["runs"]] == pytest.approx([0, 1, 1, 2])
    assert [row["human_normalized"]["iqm"] for row in (pong, breakout, both)] == pytest.approx([0.5, 1.5, 1])
    assert (both["env"], both["score"]) == ("2 games", None)
    assert [row["human_normalized"] for row in compare(workspace, metric="train/loss").rows] == [None, None]


def test_baselines_are_for_real_games_in_their_default_mode():
    import ale_py

    gym.register_envs(ale_py)
    games = [name for name in gym.registry if name.startswith("ALE/")]
    assert sum(baselines.baseline({"id": game, "kwargs": {}}) is not None for game in games) == 57
    assert baselines.baseline({"id": "SpaceInvadersDeterministic-v4", "kwargs": {}}) == (148, 1668.7)
    for env_id, kwargs in (("ALE/Pong-v5", {"mode": 1}), ("mine:Pong-v0", {}), ("CartPole-v0", {}), (None, {})):
        assert baselines.baseline({"id": env_id, "kwargs": kwargs}) is None


def test_the_band_ends_with_the_shortest_run_and_long_curves_are_thinned(workspace, record):
    record("long", np.arange(5000.0), {"seed": 0})
    record("short", np.arange(1000.0) + 10, {"seed": 1})
    (group,) = compare(workspace).groups
    found = band(group.runs)
    assert len(group.runs[0].steps) == 200
    assert 99_000 < found.steps[-1] <= 100_000
    for curve, offset in ((found.low, 0), (found.middle, 5), (found.high, 10)):
        assert curve == pytest.approx(found.steps / 100 - 1 + offset)


def test_a_later_point_of_a_step_replaces_the_earlier(workspace):
    run = workspace.create("again", read_spec("cartpole").to_json(), {})
    lines = [{"step": step, "time_ms": 0, "metrics": {METRIC: score}} for step, score in ((1, 2), (2, 99), (2, 5))]
    size = run.journal_path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    write_checkpoint(run, 2, {"bytes": size})
    assert compare(workspace, "best").rows[0]["score"]["mean"] == 5


def test_runs_without_the_metric_are_left_out(workspace, record, caplog):
    record("some", [3, float("nan")])
    record("none", [], {"seed": 1})
    assert [run["score"] for run in compare(workspace).rows[0]["runs"]] == [3]
    assert "Left out, for lack of a point of 'eval/return_mean': none." in caplog.text
    with pytest.raises(InputError, match="Did you mean 'train/loss'"):
        compare(workspace, metric="train/los")
    with pytest.raises(InputError, match="Did you mean 'some'"):
        Comparison.of(workspace, ["soem"], METRIC, "last")


def test_user_text_stays_text(workspace, record):
    envs = ["=1+1", "@SUM(A1)", "<script>alert(1)</script>", '_$\\nosuch{$ "日本";=2,\n<b>', "\x1b[2J"]
    for number, env in enumerate(envs):
        record(f"r{number}", [-1.5], {"env.id": env, "env.kwargs.note": env})
    comparison = compare(workspace)

    rows = list(csv.DictReader(io.StringIO(as_csv(comparison).decode(), newline="")))
    assert [row["env"] for row in rows] == ["'=1+1", "'@SUM(A1)", envs[2], envs[3].replace(";=", ";'="), envs[4]]
    assert {row["iqm"] for row in rows} == {"-1.5"}

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(as_html(comparison).decode())
    assert tags == {"html", "meta", "title", "style", "h1", "div", "table", "thead", "tr", "th", "td", "img"}
    assert set(envs) <= set(texts)
    assert not [node for node in ElementTree.fromstring(draw(comparison, "svg")).iter() if "script" in node.tag[-6:]]
