"""The start of the real command, whose side processes and sweep's runs are forks."""

import json
import os
import signal
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from benchmarks.fingerprint import local_fingerprint
from dqn_core.processes.child import CAN_FORK
from tests.support.cli import PYTHONPATH, ROOT, Cli, sets, wait_for
from tests.support.serving import alive

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="other systems start new interpreters")

OWN = """
import os
import numpy as np
import torch

os.environ["SET_BY_OWN"] = "yes"
torch.ones(600, 600) @ torch.ones(600, 600)  # torch's threads would not survive a fork

def look(context):
    return {"variables": [os.environ.get(name) for name in ("SET_BY_OWN", "SET_BY_SHELL")], "drawn": np.random.rand()}
"""
SPEC = {
    "stop.steps": 200,
    "replay.prefill": 100,
    "train.threads": 2,
    "pipeline": {
        "train": {"task": "train_epoch"},
        "here": {"task": "own:look", "at": "end"},
        "beside": {"task": "own:look", "at": "end", "background": True},
    },
}


@pytest.fixture
def alone(workspace, tmp_path):
    """The command with no server of the test's, and a log of its imports."""
    path = os.pathsep.join([str(ROOT / "tests/support/import_log"), PYTHONPATH])
    command = Cli(workspace.home, {"PYTHONPATH": path, "IMPORT_LOG": str(tmp_path / "log"), "SET_BY_SHELL": "too"})
    (workspace.home / "own.py").write_text(OWN)
    command.imports = lambda: Counter((tmp_path / "log").read_text().splitlines())
    yield command
    command.kill_all()


def side_processes(process):
    """Wait until the command has all three."""

    def find():
        with suppress(psutil.Error):
            found = psutil.Process(process.pid).children()
            return (
                found
                if {each.name() for each in found} >= {"tracker_process", "prefect_process", "fork_server"}
                else []
            )

    return wait_for(find)


def outputs(run):
    return [run.status()["stages"][name]["outputs"] for name in ("here", "beside")]


def test_a_run_imports_each_library_once_and_its_stages_see_the_users_variables(workspace, alone):
    process = alone.start("train", "cartpole", "--name", "one", *sets(SPEC), "--json")
    family = side_processes(process)
    stdout, stderr = process.communicate(timeout=600)
    assert (process.returncode, json.loads(stdout)["state"]) == (0, "finished"), stderr
    assert alone.imports() == {"torch": 1, "prefect": 1, "mlflow": 1}
    assert [each["variables"] for each in outputs(workspace.run("one"))] == [["yes", "too"]] * 2
    assert workspace.run("one").tracking().keys() >= {"mlflow_model_uri", "prefect_flow_run_id"}
    assert not alive(family)


@pytest.mark.parametrize("ending", ["refused", "SIGINT", "SIGKILL"])
def test_a_start_that_ends_before_the_run_exists_leaves_no_process_and_no_file(workspace, alone, ending):
    (workspace.home / "own.py").write_text(f"import time\ntime.sleep({0 if ending == 'refused' else 600})")
    process = alone.start("train", "own:missing")
    family = side_processes(process)
    if ending != "refused":
        process.send_signal(getattr(signal, ending))
    _, stderr = process.communicate(timeout=120)
    assert process.returncode
    assert "Traceback" not in stderr
    wait_for(lambda: not alive(family), 30)
    assert {path.name for path in workspace.home.iterdir()} <= {"own.py", "__pycache__"}


SWALLOWS_CTRL_C = """
import signal

try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    pass
"""
CLEANS_UP = """
import pathlib, signal

def make():
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        pathlib.Path("closed").touch()
"""


@pytest.mark.parametrize(("own", "cleans_up"), [(SWALLOWS_CTRL_C, False), (CLEANS_UP, True)], ids=["import", "call"])
def test_ctrl_c_ends_a_start_even_in_an_import_that_would_swallow_it(workspace, alone, own, cleans_up):
    (workspace.home / "own.py").write_text(own)
    process = alone.start("train", "own:make", "--no-services")
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 130, stderr
    assert (workspace.home / "closed").exists() == cleans_up
    assert not workspace.names()


def test_a_sweeps_runs_share_one_import_and_each_is_the_run_that_it_would_be_alone(workspace, alone):
    alone("sweep", "cartpole", "--grid", "seed=0,1,2", "--name", "s", *sets(SPEC), "--no-services")
    assert alone.imports() == {"torch": 2}  # the sweep's own process plans the runs
    runs = [workspace.run(name) for name in sorted(workspace.names())]
    assert [each["variables"] for run in runs for each in outputs(run)] == [["yes", "too"]] * 6
    assert len({each["drawn"] for run in runs for each in outputs(run)}) == 6
    alone("train", "cartpole", "--name", "alone", *sets(SPEC | {"seed": 2}), "--no-services")
    own, swept = (local_fingerprint(run) | {"stages": None} for run in (workspace.run("alone"), runs[2]))
    assert own == swept
