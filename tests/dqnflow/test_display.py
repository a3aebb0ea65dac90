import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from dqn_core import retrying
from tests.support.cli import wait_for

PROGRAM = """
import logging, sys, types
from dqnflow.cli.common import reporting
from dqnflow.display import showing_notices, showing_progress

with showing_notices(), reporting(False) as report, showing_progress() as progress:
    open(sys.argv[1], "w").close()
    sys.stdin.read()
    print("a simulator's line")
    progress(types.SimpleNamespace(stage="train", step=1, total=2, steps_per_s=1, average_return=0, rss_mb=1))
    logging.getLogger("dqn_core").warning("a warning")
    report({}, "stopped")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
@pytest.mark.parametrize("connect", ["openpty", "pipe"])
def test_output_that_nobody_reads_any_more_fails_nothing(connect, tmp_path):
    reader, writer = getattr(os, connect)()
    command = [sys.executable, "-c", PROGRAM, tmp_path / "ready"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=writer, stderr=writer) as process:
        wait_for(lambda: (tmp_path / "ready").exists() or process.poll() is not None)
        os.close(reader)
        os.close(writer)
    assert process.returncode == 0


def test_a_long_wait_is_shown_now_and_then(monkeypatch, caplog):
    caplog.set_level("INFO")
    clock = SimpleNamespace(monotonic=iter([0, 1, 6, 7, 22, 60]).__next__, sleep=lambda _: None)
    monkeypatch.setattr(retrying, "time", clock)
    retrying.wait_with_notices("MLflow", lambda: False, 60)
    assert [line.partition(" so far")[0] for line in caplog.messages] == [f"Waiting for MLflow ({s} s" for s in (6, 22)]
