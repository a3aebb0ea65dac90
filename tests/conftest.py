import gc
import os
import signal
import sys
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import settings

import dqn_tasks  # noqa: F401  turns telemetry off
from dqn_core.processes.stage_pool import StageProcesses
from dqn_core.runs.workspace import Workspace
from dqnflow.cli import app
from dqnflow.orchestration.prefect_link import EmbeddedServer
from tests.support.cli import Cli

gc.set_threshold(10_000)  # as the command does
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

_SLOW_FILES = {
    *("exactness", "export", "export_onnx", "gpu_command", "kills", "learning"),
    *("processes", "public_output", "pyfunc", "resume", "shipping", "tracker"),
}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """xdist's workers take whole files, the longest first, so that they end together. One takes all the default
    tests that need Prefect, so that only one server runs."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        served = {item.path for item in items if "prefect_server" in item.fixturenames}
        groups, weights = {}, Counter()
        for item in items:
            is_system = item.get_closest_marker("system")
            groups[item] = "prefect" if item.path in served and not is_system else str(item.path)
            item.add_marker(pytest.mark.xdist_group(groups[item]))
            is_slow = item.path.stem.removeprefix("test_") in _SLOW_FILES or item.path.parent.name == "examples"
            weights[groups[item]] += 200 if is_system else 30 if is_slow else 1
        items.sort(key=lambda item: (-weights[groups[item]], groups[item], item.path))


@pytest.fixture(scope="session", autouse=True)
def _own_servers_only(tmp_path_factory):
    """Never reach a Prefect or MLflow that the developer has configured, nor their cache."""
    for name in [name for name in os.environ if name.startswith(("PREFECT_API", "MLFLOW_TRACKING", "DQNFLOW_"))]:
        del os.environ[name]
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-client"))
    base = tmp_path_factory.getbasetemp()  # each of xdist's workers has its own, within the session's
    os.environ["DQNFLOW_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(scope="session", autouse=True)
def _as_in_a_terminal():
    """Under `nohup`, runs would leave SIGHUP ignored."""
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def _forget_workspaces():
    """Each joins `sys.path`, and hundreds of them would slow every later import and lookup of a version."""
    before = list(sys.path)
    yield
    sys.path[:] = before


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "home")


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """One real server for all tests, since each takes seconds to start."""
    server = EmbeddedServer(workspace := Workspace(tmp_path_factory.mktemp("prefect")))
    url = server.wait_for_url()
    yield SimpleNamespace(
        url=url,
        auth=server.auth,
        database=workspace.prefect_path / "prefect.db",
        env={"PREFECT_API_URL": url, "PREFECT_API_AUTH_STRING": server.auth},
    )
    server.close()


@pytest.fixture(scope="session")
def processes():
    """One fork server for all tests, since its imports take seconds."""
    with closing(StageProcesses("dqn_tasks.stages")) as found:
        yield found


@pytest.fixture
def cli(workspace, prefect_server):
    """The `dqnflow` command, in an empty workspace, with the shared Prefect server."""
    command = Cli(workspace.home, prefect_server.env)
    yield command
    command.kill_all()


@pytest.fixture
def in_process(workspace, capsys):
    """A command's output, without the seconds that a new process takes to import torch."""

    def call(*arguments):
        app([*map(str, arguments), "--home", str(workspace.home)], standalone_mode=False)
        return capsys.readouterr().out

    return call
