from contextlib import closing

from benchmarks.pong import evaluation_lines
from dqn_core.runs.journal import Journal, read_journal


def test_each_evaluation_of_a_real_journal_is_timed_from_the_launch(tmp_path):
    path = tmp_path / "metrics.jsonl"
    with closing(Journal(path, None)) as journal:
        journal.add(1_000, {"train/loss": 0.5})
        journal.add(25_000, {"eval/return_mean": 0})
        entries = list(read_journal(path, journal.commit()["bytes"]))
    lines = evaluation_lines(entries, launch=entries[-1].timestamp_ms / 1000 - 30, rival_speed=100)
    assert list(lines) == ["  +0.0 at step 25,000, after 30 s or 3,000 steps of SB3"]
