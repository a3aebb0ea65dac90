"""The signals that stop a run, and processes that cannot stop by themselves."""

import signal
import subprocess
import sys

import pytest

from dqn_core.errors import Stopped
from dqn_core.processes.stopping import StopControl
from dqnflow.launch import create_run
from tests.support.cli import ROOT, wait_for
from tests.support.rough import FAULTS, has_ended, rough
from tests.support.runs import TINY, opened

HANGS_IN_A_WORKER = """
import sys
from dqn_core.spec.env import EnvSpec
from dqn_core.envs.factory import EnvFactory
from dqn_core.envs.pool import EnvPool

pool = EnvPool(EnvFactory(EnvSpec(id="tests.support.rough:Ladder-v0", kwargs={"faults": sys.argv[1]})), [0], 1)
pool.start()
pool.step({0: 0})
"""
HANGS_ITSELF = """
import sys
from pathlib import Path
from dqn_core.processes import stopping
from tests.support.rough import FAULTS

stopping.KILL_SECONDS = 0.2
with stopping.StopControl(Path(sys.argv[1], "stop"), owner=stopping.ProcessOwner("run", print)).listening():
    FAULTS["gil"](Path(sys.argv[1]))
"""


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_schedulers_signal_stops_a_run_with_a_checkpoint_of_that_step(workspace, tmp_path, monkeypatch, name):
    monkeypatch.setitem(FAULTS, "signal", lambda _: signal.raise_signal(getattr(signal, name)))
    run = create_run(workspace, rough("Ladder", faults=str(tmp_path)), None, TINY)
    (tmp_path / "step-signal").write_text("130")
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with opened(run) as session, session.control.listening(), pytest.raises(Stopped, match=f"it received {name}"):
        session.train_until(200)
    signal.signal(signal.SIGHUP, earlier)
    assert run.status()["step"] == 130


def test_under_nohup_a_closed_terminal_stops_nothing(tmp_path):
    control, earlier = StopControl(tmp_path / "stop"), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with control.listening():
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, earlier)
    assert control.reason is None


def test_a_signal_stops_both_a_run_and_the_one_whose_stage_trains_it(tmp_path):
    outer, inner = StopControl(tmp_path / "outer"), StopControl(tmp_path / "inner")
    with outer.listening(), pytest.raises(Stopped, match="Ctrl-C"), outer.interruptible(), inner.listening():
        signal.raise_signal(signal.SIGINT)
    assert inner.reason == outer.reason == "Ctrl-C was pressed"


@pytest.mark.parametrize(
    ("script", "number"),
    [(HANGS_IN_A_WORKER, signal.SIGKILL), (HANGS_ITSELF, signal.SIGTERM)],
    ids=["worker", "training"],
)
def test_a_simulator_that_holds_the_gil_leaves_no_process(tmp_path, script, number):
    (tmp_path / "step-gil").write_text("1")
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], cwd=ROOT, stderr=subprocess.PIPE, text=True
    ) as main:
        wait_for((tmp_path / "hanging").exists)
        main.send_signal(number)
        told = main.communicate(timeout=60)[1]
    assert ("hung, probably within its simulator" in told) == (script is HANGS_ITSELF)
    wait_for(lambda: all(map(has_ended, (tmp_path / "hanging").read_text().split())), 30)
