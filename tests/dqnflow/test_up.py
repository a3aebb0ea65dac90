"""`dqnflow up`: what it refuses, and how it ends."""

import os
import socket
import sys

import httpx
import psutil
import pytest

from dqnflow.serving import accounts
from dqnflow.serving.addresses import Addresses
from tests.support.cli import Cli
from tests.support.serving import GATED, PATIENCE, QUICK, Served, alive, eventually, family, open_gate, wait_at_gate

AUTH = "me:secret"


@pytest.mark.parametrize("option", ["--prefect-port", "--mlflow-port"])
def test_a_taken_port_is_named(workspace, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = Cli(workspace.home)("up", "--prefect-port", 0, "--mlflow-port", 0, option, port, code=2)
    assert f"Port {port} is in use or reserved. Choose another with {option}." in result.stderr


@pytest.mark.parametrize(("auth", "message"), [("", "needs a password"), ("me:", "must look like USER:PASSWORD")])
def test_another_address_needs_a_password(workspace, auth, message):
    assert message in Cli(workspace.home, {"DQNFLOW_AUTH": auth})("up", "--host", "0.0.0.0", code=2).stderr
    assert not workspace.prefect_path.exists()


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {}, 200),
        ({}, {"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # through a tunnel
        ({}, {"Origin": "https://elsewhere.example"}, 403),
        ({}, {"Origin": "http://127.0.0.1:8888"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({}, {"Host": "elsewhere.example:4200", "Origin": "http://elsewhere.example:4200"}, 403),
        ({"any_host": True, "password": AUTH}, {"Host": "trainer:4200"}, 401),
        ({"any_host": True, "password": AUTH}, {"Host": "trainer:4200", "Authorization": "Basic bWU6Z3Vlc3M="}, 401),
        ({"any_host": True, "password": AUTH}, {"Host": "trainer:4200", "Authorization": "Basic bWU6c2VjcmV0"}, 200),
    ],
)
def test_the_guard_lets_only_the_servers_own_pages_through(options, headers, status):
    from starlette.responses import Response
    from starlette.testclient import TestClient

    from dqnflow.serving.access import AccessControl

    client = TestClient(AccessControl(Response("in"), **{"any_host": False, **options}), "http://127.0.0.1:4200")
    assert client.post("/api/deployments", headers=headers).status_code == status


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says whose a connection is")
def test_without_a_password_only_the_users_own_connections_are_taken():
    with accounts.for_own_account(socket.create_server(("127.0.0.1", 0))) as listener:
        with socket.create_connection(listener.getsockname()) as client, listener.accept()[0]:
            ends = listener.getsockname(), client.getsockname()
            assert accounts.is_from_account(*ends, {os.geteuid()})
            assert not accounts.is_from_account(*ends, {os.geteuid() + 1})
        socket.create_connection(listener.getsockname()).close()  # whose it was can no longer be told
        with pytest.raises(ConnectionAbortedError):
            listener.accept()


def test_a_link_to_mlflow_has_no_password(workspace):
    from dqnflow.orchestration.flow_page import mlflow_run_url

    workspace.prefect_path.mkdir(parents=True)
    with Addresses(mlflow="https://me:secret@tracker/").published(workspace):
        url = mlflow_run_url(workspace, {"mlflow_experiment_id": "1", "mlflow_run_id": "a"})
    assert url.startswith("https://tracker/#/experiments/1/runs/a")


@pytest.mark.system
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGTERM")
class TestOneWorkspace:
    @pytest.fixture(scope="class")
    @staticmethod
    def up(tmp_path_factory):
        served = Served(tmp_path_factory.mktemp("served"), AUTH)
        try:
            yield served.start()
        finally:
            served.cli.kill_all()

    def test_both_servers_are_on_loopback_behind_the_password(self, up):
        sockets = [item for process in family(up.process.pid) for item in process.net_connections()]
        assert [item.laddr.ip for item in sockets if item.status == psutil.CONN_LISTEN] == ["127.0.0.1"] * 2
        with httpx.Client(trust_env=False, timeout=PATIENCE) as client:
            for url in (f"{up.prefect}/api/admin/version", f"{up.mlflow}/version"):
                assert client.get(url).status_code == 401
                assert client.get(url, auth=("me", "secret")).status_code == 200
                assert client.get(url, auth=("me", "secret"), headers={"Origin": "http://localhost"}).status_code == 403
        assert f"already runs in this workspace, at {up.prefect}" in up.cli("up", code=2).stderr

    def test_firings_do_not_pile_up_and_a_killed_run_shows_as_crashed(self, up):
        flow_run_id = up.api.start("train", spec="cartpole", name="killed", overrides=GATED)
        wait_at_gate(up.workspace, "killed")
        resume = up.api.deployment("resume")["id"]
        every_five_seconds = {"schedule": {"interval": 5}, "parameters": {"name": "killed"}}
        (schedule,) = up.api(f"/deployments/{resume}/schedules", [every_five_seconds])

        def firings(**state):
            return up.api("/flow_runs/count", {"flow_runs": {"deployment_id": {"any_": [resume]}, "state": state}})

        eventually(lambda: firings(name={"any_": ["Skipped"]}) >= 2)
        assert firings(type={"not_any_": ["SCHEDULED", "CANCELLED"]}) == 0
        up.api(f"/deployments/{resume}/schedules/{schedule['id']}", method="DELETE")
        for waiting in up.api("/flow_runs/filter", {"flow_runs": {"state": {"type": {"any_": ["SCHEDULED"]}}}}):
            up.api.set_state(waiting["id"], "CANCELLED")

        up.mlflow_run("killed")
        for process in reversed(family(up.workspace.run("killed").recorded_pid())):  # its tracker too
            process.kill()
        assert up.api.end(flow_run_id)["type"] == up.api.task_runs(flow_run_id)[-1]["state_type"] == "CRASHED"
        eventually(lambda: up.mlflow_run("killed")["status"] == "FAILED")
        assert up.mlflow_run("killed")["tags"]["dqnflow.state"] == "crashed"

    def test_evaluate_and_sweep(self, up):
        scored = up.api.start("evaluate", name="killed", episodes=3, checkpoint="last")
        (up.workspace.home / "mine.yaml").write_text("extends: cartpole")
        swept = up.api.start("sweep", spec="mine.yaml", name="s", grid={"seed": [5]}, overrides=QUICK)
        assert "The policy of step 400 scored" in up.api.end(scored)["message"]
        assert up.api.artifacts(scored)[0]["data"].count("\n| 3 |") == 1
        assert "1 of 1 runs are finished" in up.api.end(swept)["message"]
        status, (table,) = up.workspace.run("s-seed=5").status(), up.api.artifacts(swept)
        row = f"| [`s-seed=5`]({status['prefect_flow_run_url']}) | finished | 600 | {status['eval_return']:,.2f} |"
        assert row in table["data"]
        assert f"/runs/{status['mlflow_run_id']}" in table["data"]

    def test_queued_flow_runs_have_their_runs_names_a_typo_fails_at_once_and_a_deleted_one_stops(self, up):
        flow_run_id = up.api.start("train", spec="cartpole", name="deleted", overrides=GATED)
        wait_at_gate(up.workspace, "deleted")
        # Only the start shows that this simulator cannot be built.
        broken = up.api.start("train", spec="cartpole", name="next", overrides={"env.kwargs.size": 1})
        queued = {"train cartpole": up.api.start("train", env_id="nowhere:Cart-v0"), "next": broken}
        assert "Did you mean 'cartpole'?" in up.api.end(up.api.start("train", spec="cartpol"))["message"]
        assert {up.api.state(each)["type"] for each in queued.values()} == {"SCHEDULED"}
        eventually(lambda: all(up.api(f"/flow_runs/{each}")["name"] == name for name, each in queued.items()))
        up.api(f"/flow_runs/{flow_run_id}", method="DELETE")
        assert [up.api.end(each)["type"] for each in queued.values()] == ["FAILED", "FAILED"]
        status = up.workspace.run("deleted").status()
        assert (status["state"], status["reason"]) == ("stopped", "its flow run was deleted in Prefect")

    def test_pausing_a_sweep_stops_its_runs(self, up):
        swept = up.api.start("sweep", spec="cartpole", name="paused", grid={"seed": [5]}, overrides=GATED)
        wait_at_gate(up.workspace, "paused-seed=5")
        up.api.set_state(swept, "PAUSED")
        assert up.api.end(swept)["type"] == "CANCELLED"
        assert up.workspace.run("paused-seed=5").status()["state"] == "stopped"
        assert up.api(f"/flow_runs/{swept}", method="GET")["name"] == "sweep paused"

    @pytest.mark.parametrize("how", ["kill", "terminate"])
    def test_nothing_outlives_it_and_its_runs_stop_at_a_checkpoint(self, up, how):
        flow_run_id = up.api.start("train", spec="cartpole", name=how, overrides=GATED)
        wait_at_gate(up.workspace, how)
        processes = family(up.process.pid)
        assert len(processes) >= 5  # itself, two servers, the run and its tracker
        getattr(up.process, how)()
        code = up.process.wait(PATIENCE)
        eventually(lambda: not alive(processes))
        status = up.workspace.run(how).status()
        assert (status["state"], status["step"]) == ("stopped", 400)
        if how == "terminate":
            assert code == 0
            assert "'terminate': Cancelled. Stopped at step 400: `dqnflow up` was stopped" in up.log_path.read_text()
        else:
            assert up.start().api.end(flow_run_id)["type"] == "CANCELLED"
            open_gate(up.workspace, how)
            assert up.api.end(up.api.start("resume", name=how, steps=800))["message"].startswith("Finished at step 800")
