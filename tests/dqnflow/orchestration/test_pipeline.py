"""Pipelines as a real Prefect server records them."""

import asyncio
import json
import logging
import os
import signal
import socket
import sqlite3
import sys
import threading
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from dqn_core.control.trials.plot import SignalPlot
from dqn_core.errors import InputError, RunError, Stopped
from dqn_core.planning.amend import amend
from dqn_core.processes.stopping import StopControl
from dqn_core.session.session import Session
from dqn_core.session.stage_state import StageState
from dqn_core.stages.driver import recording_outcome
from dqn_core.stages.schedule import Schedule
from dqn_tasks.stages import BuiltInTasks
from dqnflow import graph
from dqnflow.launch import create_run, read_spec
from dqnflow.orchestration.prefect_link import EmbeddedServer, PrefectLink
from dqnflow.serving.addresses import Addresses, bypass_proxy_for_loopback
from tests.support.cli import Cli, sets, wait_for
from tests.support.gated import Project, judged
from tests.support.runs import TINY, TINY_SIZES, history, train
from tests.support.serving import GATED, QUICK, Api, wait_at_gate

HOOKS = "tests.support.hooks"


@pytest.fixture
def api(prefect_server, monkeypatch):
    for key, value in prefect_server.env.items():
        monkeypatch.setenv(key, value)
    return Api(prefect_server.url, prefect_server.auth)


def as_flow(workspace, run, before=lambda session: None, processes=None):
    """Train under Prefect, but without MLflow."""
    control = StopControl(run.stop_path)
    if processes:
        processes.start()
    with run.hold(), control.listening(), PrefectLink(workspace, control) as orchestrate, recording_outcome(run):
        with Session(run, control) as session:
            before(session)
            orchestrate(session, BuiltInTasks(session, processes))
        run.set_state("finished")
    return flow_run_of(run)


def flow_run_of(run):
    return run.tracking()["prefect_flow_run_id"]


def states(api, flow_run_id):
    return {task_run["name"]: task_run["state_type"] for task_run in api.task_runs(flow_run_id)}


def edges(api, flow_run_id):
    nodes = dict(api(f"/flow_runs/{flow_run_id}/graph-v2")["nodes"])
    names = {task_run["id"]: task_run["name"] for task_run in api.task_runs(flow_run_id)}
    return {name: sorted({names.get(p["id"]) for p in nodes[key]["parents"]} - {None}) for key, name in names.items()}


@contextmanager
def meanwhile(action):
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    yield
    thread.join()


def test_each_stage_run_is_a_task_run_and_needs_are_edges(workspace, api):
    note = {"task": f"{HOOKS}:note", "needs": ["evaluate"], "every": 400, "with": {"channel": "rl"}}
    run = create_run(workspace, "cartpole", "graph", {**TINY, "pipeline.note": note})
    flow_run_id = as_flow(workspace, run)

    assert edges(api, flow_run_id) == {
        "prefill from 0": [],
        "train from 100": ["prefill from 0"],
        "evaluate at 200": ["train from 100"],
        "train from 200": ["train from 100"],
        "evaluate at 400": ["train from 200"],
        "note at 400": ["evaluate at 400"],
        "train from 400": ["train from 200"],
        "evaluate at 600": ["train from 400"],
    }
    assert set(states(api, flow_run_id).values()) == {api.state(flow_run_id)["type"]} == {"COMPLETED"}

    (seen,) = map(json.loads, (run.artifacts_path / "notes.jsonl").read_text().splitlines())
    score = dict(history(run, "eval/return_mean"))[400]
    assert seen.pop("action") in (0, 1)
    assert seen == {"stage": "note", "step": 400, "run": "graph", "arguments": {"channel": "rl"}, "score": score}
    assert history(run, "mine/step") == [(400, 400)]
    assert run.status()["weights_sha256"] == train(workspace, "cartpole", TINY).status()["weights_sha256"]

    artifacts = {artifact["key"]: artifact for artifact in api.artifacts(flow_run_id)}
    assert artifacts["progress"]["data"] == 100
    assert f"| Last evaluation | {run.status()['eval_return']:.2f} |" in artifacts["scores"]["data"]


PROJECT = {
    "easy": {"task": "train_epoch", "set": {"env.max_episode_steps": 9}, "until": {"steps": 200}},
    "hard": {"task": "train_epoch", "needs": ["easy"], "until": {"steps": 400}},
    "evaluate": {"task": "evaluate", "needs": ["easy", "hard"]},
    "trial": {"task": "evaluate", "at": "end", "for_each": {"eval.epsilon": [0, 1]}},
    "export": {"task": "export", "at": "end", "when": "trial.return_mean > 99", "with": {"checkpoint": "last"}},
    "register": {"task": "register", "at": "end", "needs": ["export"], "with": {"checkpoint": "last"}},
}
SIZES = TINY_SIZES | {"train.threads": 2}


def test_phases_fan_out_and_gates_are_task_runs_with_their_edges(workspace, api, processes):
    run = create_run(workspace, "cartpole", "project", SIZES | {"pipeline": PROJECT})
    flow_run_id = as_flow(workspace, run, processes=processes)
    assert edges(api, flow_run_id) == {
        "easy from 0": [],
        "evaluate at 200": ["easy from 0"],
        "hard from 200": ["easy from 0"],
        "evaluate at 400": ["hard from 200"],
        "hard from 400": ["hard from 200"],
        "evaluate at 600": ["hard from 400"],
        "trial[0] at 600": ["hard from 400"],
        "trial[1] at 600": ["hard from 400"],
        "export skipped at 600": ["trial[0] at 600", "trial[1] at 600"],
        "register skipped at 600": ["export skipped at 600"],
    }
    skipped = {
        each["name"]: each["state"]["message"] for each in api.task_runs(flow_run_id) if each["state_name"] == "Skipped"
    }
    assert skipped.keys() == {"export skipped at 600", "register skipped at 600"}
    assert "'trial.return_mean > 99' is false" in skipped["export skipped at 600"]
    bars = api.bars(flow_run_id)
    assert [bars[name] for name in ("trial", *sorted(skipped))] == [
        ("COMPLETED", {"hard"}),
        ("FAILED", {"trial"}),
        ("CANCELLED", {"export skipped at 600"}),
    ]
    runs = {each["name"]: each for each in api("/task_runs/filter", {"flow_runs": {"id": {"any_": [flow_run_id]}}})}
    assert runs["hard"]["end_time"] == runs["hard from 400"]["end_time"] < runs["trial"]["start_time"]
    side_by_side = [runs[f"evaluate at {step}"]["end_time"] for step in (200, 400, 600)]  # any may end last
    assert runs["evaluate"]["end_time"] == max(side_by_side)

    state = api.state(flow_run_id)
    assert (state["type"], state["name"]) == ("FAILED", "Gate failed")
    assert "Gate FAILED. Gate of 'export': trial.return_mean > 99: FAILS (" in state["message"]
    assert state["message"].endswith("Skipped: export, register.")
    assert not [line for line in api.logs(flow_run_id) if "Finished in state Skipped" in line]


def test_a_missed_requirement_fails_the_flow_run_without_a_retry_and_a_resume_decides_anew(workspace, api, monkeypatch):
    from prefect import settings

    def verdict(flow_run_id):
        return next(artifact for artifact in api.artifacts(flow_run_id) if artifact["key"] == "verdict")

    monkeypatch.setattr(SignalPlot, "draw", lambda *_: None)
    run = create_run(workspace, Project(workspace).spec(**judged("reward.max < 5", "reward.min > 2")))
    with settings.temporary_settings({settings.PREFECT_FLOWS_DEFAULT_RETRIES: 2}):
        found = api(f"/flow_runs/{as_flow(workspace, run)}")
    assert (found["state_type"], found["state_name"], found["run_count"]) == ("FAILED", "Requirements failed", 1)
    assert run.status()["verdict"] in found["state"]["message"]
    assert "| reward.min | &#62; 2 | 1 | 0 of 2 episodes | FAILED |" in verdict(found["id"])["data"]

    amend(run, {"pipeline.trial.with.requirements": ["reward.max < 5"]})
    state = api.state(second := as_flow(workspace, run))
    assert (state["name"], verdict(second)["description"].split("\n")[0]) == ("Completed", "**Requirements PASSED**")
    assert "trial.return_mean > 2: holds (3)" in state["message"]


def test_a_process_that_crashes_is_retried_as_one_task_run(workspace, api, processes):
    mine = {"task": f"{HOOKS}:breaks", "every": 400, "background": True, "with": {"how": "kill", "times": 2}}
    run = create_run(
        workspace, "cartpole", "crashes", TINY | {"pipeline.mine": mine | {"retries": 2, "retry_seconds": 0}}
    )
    (found,) = (each for each in api.task_runs(as_flow(workspace, run, processes=processes)) if "mine" in each["name"])
    assert (found["state_type"], found["run_count"]) == ("COMPLETED", 3)
    assert run.status()["stages"]["mine"]["outputs"] == {"attempts": 3}


def test_the_plan_shows_phases_gates_and_fan_out():
    spec = read_spec("cartpole", SIZES | {"pipeline": PROJECT})
    assert graph.as_mermaid(spec).splitlines()[1:6:2] == [
        '  s0["easy<br/>phase 1, every 200 steps<br/>set env.max_episode_steps=9<br/>until steps 200"]',
        '  s2["evaluate<br/>after each epoch of easy and hard"]',
        '  s4{{"export<br/>at the end<br/>when trial.return_mean #gt; 99"}}',
    ]
    assert "s3 --> s4" in graph.as_mermaid(spec)
    assert "for each of 2: 2 eval.epsilon" in graph.as_text(spec)


def test_a_retried_stage_is_one_task_run_and_logs_once(workspace, api):
    flaky = {"task": f"{HOOKS}:flaky", "at": "end", "retries": 2, "retry_seconds": 0, "with": {"failures": 2}}
    run = create_run(workspace, "cartpole", "retried", {**TINY, "pipeline.post": flaky})
    last = api.task_runs(as_flow(workspace, run))[-1]
    assert (last["name"], last["state_type"], last["run_count"]) == ("post at 600", "COMPLETED", 3)
    assert history(run, "mine/attempt") == [(600, 3)]


def test_a_failed_stage_ends_the_run_and_a_resume_repeats_only_that_stage(workspace, api):
    flaky = {"task": f"{HOOKS}:flaky", "needs": ["evaluate"], "every": 400, "retries": 1, "retry_seconds": 0}
    run = create_run(workspace, "cartpole", "failed", {**TINY, "pipeline.post": flaky | {"with": {"failures": 2}}})
    with pytest.raises(RunError, match="Stage 'post' failed with ConnectionError: attempt 2 went wrong"):
        as_flow(workspace, run)
    assert (run.status()["state"], run.status()["step"]) == ("failed", 400)
    assert api.state(flow_run_of(run))["type"] == states(api, flow_run_of(run))["post at 400"] == "FAILED"

    assert list(states(api, as_flow(workspace, run))) == ["post at 400", "train from 400", "evaluate at 600"]


def test_the_run_goes_on_without_a_failed_gif_or_an_optional_stage(workspace, api):
    pipeline = {
        "pipeline.gif": {"task": "render_gif", "needs": ["train"], "every": 400},
        "pipeline.post": {"task": f"{HOOKS}:flaky", "every": 400, "on_failure": "continue", "with": {"failures": 9}},
        "pipeline.note": {"task": f"{HOOKS}:note", "needs": ["gif", "post"], "every": 400},
    }
    run = create_run(workspace, "cartpole", "optional", {**TINY, **pipeline})
    run.artifacts_path.mkdir()
    (run.artifacts_path / "gifs").write_text("a file, where the folder should be")
    flow_run_id = as_flow(workspace, run)

    found = states(api, flow_run_id)
    assert [name for name, state in found.items() if state != "COMPLETED"] == ["gif at 400", "post at 400"]
    assert {"note at 400", "evaluate at 600"} < found.keys()
    assert (api.state(flow_run_id)["type"], run.status()["step"]) == ("COMPLETED", 600)
    assert any("goes on without stage 'gif' at step 400" in line for line in api.logs(flow_run_id))


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"task": "no_such_module:post"}, "cannot import 'no_such_module'"),
        ({"task": f"{HOOKS}:flakey"}, "Did you mean 'flaky'"),
        ({"task": f"{HOOKS}:note", "needs": ["evaluat"]}, "Did you mean 'evaluate'"),
        ({"task": f"{HOOKS}:note", "needs": ["post"]}, "cycle"),
    ],
)
def test_a_bad_stage_is_refused_before_a_run_exists(workspace, stage, message):
    with pytest.raises(InputError, match=message):
        create_run(workspace, "cartpole", "bad", {**TINY, "pipeline.post": stage})
    assert workspace.names() == []


@pytest.mark.parametrize(("pressed", "left"), [("CANCELLING", "CANCELLED"), ("PAUSED", "PAUSED")])
def test_cancel_and_pause_on_the_server_stop_at_a_checkpoint(workspace, api, pressed, left):
    run = create_run(workspace, "cartpole", "pressed", GATED)

    def press():
        wait_at_gate(workspace, run.name)
        api.set_state(flow_run_of(run), pressed)

    with meanwhile(press), pytest.raises(Stopped, match="in Prefect"):
        as_flow(workspace, run)
    assert (run.status()["state"], run.status()["step"]) == ("stopped", 400)
    assert api.state(flow_run_of(run))["type"] == left
    assert states(api, flow_run_of(run))["gate at 400"] == "CANCELLED"


def test_inside_an_event_loop_and_from_other_threads_every_record_arrives(workspace, api):
    def log_from_a_thread(_):
        with meanwhile(lambda: logging.getLogger("dqn_core").warning("from another thread")):
            pass

    async def notebook_cell():
        run = create_run(workspace, "cartpole", "cell", TINY)
        return as_flow(workspace, run, lambda session: session.on_checkpoint.append(log_from_a_thread))

    flow_run_id = asyncio.run(notebook_cell())
    assert list(states(api, flow_run_id).values()) == ["COMPLETED"] * 7
    assert "from another thread" in api.logs(flow_run_id)


def test_while_up_runs_a_flow_run_is_filed_under_the_resume_deployment(workspace, prefect_server):
    api = Api(prefect_server.url, prefect_server.auth)
    flow_id = api("/flows/", {"name": "dqnflow"})["id"]
    if not api("/deployments/count", {"deployments": {"name": {"any_": ["resume"]}}}):
        api("/deployments/", {"name": "resume", "flow_id": flow_id, "enforce_parameter_schema": False})
    workspace.prefect_path.mkdir(parents=True)
    with Addresses(api=prefect_server.url, auth=prefect_server.auth).published(workspace):
        found = api(f"/flow_runs/{as_flow(workspace, create_run(workspace, 'cartpole', 'filed', TINY))}")
    assert (found["state_type"], found["parameters"]) == ("COMPLETED", {"name": "filed"})
    assert found["deployment_id"] == api.deployment("resume")["id"]


def test_a_proxy_is_not_asked_for_loopback(workspace, api, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "intranet.example")
    with closing(socket.create_server(("127.0.0.1", 0))) as proxy:
        proxy.setblocking(False)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        bypass_proxy_for_loopback()
        assert os.environ["no_proxy"] == "intranet.example,127.0.0.1,localhost,::1"
        assert len(api.task_runs(as_flow(workspace, create_run(workspace, "cartpole", "direct", TINY)))) == 7
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_the_systems_proxy_is_not_asked_for_loopback_but_still_for_the_rest(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MLFLOW_TRACKING_URI": "http://intranet.example"})
    system = {"http": "http://proxy.example:8080"}
    monkeypatch.setattr(urllib.request, "getproxies", lambda: urllib.request.getproxies_environment() or dict(system))
    monkeypatch.setattr(urllib.request, "proxy_bypass", lambda host: host == "intranet.example")
    bypass_proxy_for_loopback()
    assert urllib.request.getproxies() == system | {"no": "intranet.example,127.0.0.1,localhost,::1"}


def test_the_graph_has_one_bar_for_each_stage(workspace, api):
    stages = {"pipeline.report": {"task": "report", "at": "end", "needs": ["evaluate"]}}
    assert api.bars(as_flow(workspace, create_run(workspace, "cartpole", "run", TINY | stages))) == {
        "prefill from 0": ("COMPLETED", set()),
        "train": ("COMPLETED", {"prefill from 0"}),
        "evaluate": ("COMPLETED", {"train"}),
        "report at 600": ("COMPLETED", {"evaluate"}),
    }


def test_a_small_pool_of_threads_holds_no_stage_up(workspace, api, processes):
    from prefect import settings

    run = create_run(workspace, "cartpole", "run", TINY | {"train.threads": 2})
    with settings.temporary_settings({settings.PREFECT_TASK_RUNNER_THREAD_POOL_MAX_WORKERS: 1}):
        assert api.state(as_flow(workspace, run, processes=processes))["type"] == "COMPLETED"


def test_a_404_stops_a_run_only_if_its_own_server_says_it(workspace, api, caplog):
    from prefect import flow, settings
    from prefect.exceptions import ObjectNotFound

    from dqnflow.orchestration.flow_page import DELETED, FlowPage, this_flow_run

    class Page(FlowPage):
        def update(self, client, is_last):
            pass

    @flow(name=f"deleted in {workspace.home.parent.name}")
    def deleting():
        api(f"/flow_runs/{this_flow_run().id}", method="DELETE")
        with Page(reasons.append):
            wait_for(lambda: reasons)
        api(f"/flows/{this_flow_run().flow_id}", method="DELETE")  # as on the server of another workspace
        with caplog.at_level(logging.DEBUG, "dqnflow.orchestration.flow_page"), Page(later.append):
            wait_for(lambda: later or "Cannot update the flow run's page" in caplog.text)
        later.append("the end")

    reasons, later = [], []
    server = {getattr(settings, key): os.environ[key] for key in os.environ if "PREFECT_API" in key}
    with settings.temporary_settings(server), suppress(ObjectNotFound):
        deleting(return_state=True)
    assert (set(reasons), later) == ({DELETED}, ["the end"])


def test_hosts_that_share_a_workspace_share_no_prefect_database_and_no_loopback(workspace, monkeypatch):
    def mount(path, kind):
        return SimpleNamespace(mountpoint=str(path), fstype=kind, opts="rw")

    mounts = [mount(workspace.home.anchor, "ext4"), mount(workspace.home / "data", "nfs4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert EmbeddedServer.home(workspace) == workspace.prefect_path
    mounts.append(mount(workspace.home.parent, "nfs4"))
    workspace.prefect_path.mkdir(parents=True)
    with Addresses(api="http://127.0.0.1:4200/api").published(workspace):
        here = EmbeddedServer.home(workspace)
        assert Addresses.live(workspace)
        monkeypatch.setattr(socket, "gethostname", lambda: "node-2")
        assert Addresses.live(workspace) is None
    assert len({here, EmbeddedServer.home(workspace), workspace.prefect_path}) == 3


@pytest.mark.parametrize("phases", [1, 4])
def test_ten_million_steps_make_a_page_of_twenty_epochs(phases):
    names, length = [f"phase{number}" for number in range(phases)], 10_000_000 // phases
    stages = {n: {"task": "train_epoch", "needs": names[:i], "until": {"steps": length}} for i, n in enumerate(names)}
    spec = read_spec("atari", {"stop.steps": None, "pipeline": stages | {"evaluate": {"task": "evaluate"}}})
    schedule, number, step, ran = Schedule(spec.graph, StageState().schedule), -1, 0, []
    while name := schedule.next(step, number, phase_finished=step >= length * (number + 1)):
        if name == "evaluate":
            schedule.hand_out(name, step)
        elif name in names[number + 1 :]:
            schedule.begin_phase(step, number := number + 1)
            continue
        else:
            schedule.end_epoch(step := schedule.epoch_end(number, spec.epoch_steps, spec.replay.prefill))
        ran.append(name)
    assert ran == [name for phase in names for name in [phase, "evaluate"] * (20 // phases)]


def test_the_graph_as_text_and_as_mermaid():
    end = {"task": f"{HOOKS}:note", "needs": ["evaluate"], "every": 400}  # a keyword of Mermaid's
    spec = read_spec("cartpole", {**TINY, "pipeline.end": end})
    assert graph.as_mermaid(spec).splitlines() == [
        "flowchart LR",
        '  s0["prefill<br/>at the start"]',
        '  s1["train<br/>every 200 steps"]',
        '  s2["evaluate<br/>after each train"]',
        '  s3["end<br/>every 400 steps"]',
        "  s0 --> s1",
        "  s1 --> s2",
        "  s2 --> s3",
    ]
    assert graph.as_text(spec).splitlines()[-1].split() == f"evaluate -> end {HOOKS}:note every 400 steps".split()


def stored(workspace):
    query = "SELECT f.name, f.state_type, t.state_type FROM task_run t JOIN flow_run f ON t.flow_run_id = f.id"
    with closing(sqlite3.connect(workspace.prefect_path / "prefect.db")) as database:
        return database.execute(f"{query} ORDER BY t.expected_start_time").fetchall()


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.system
def test_ctrl_c_with_the_embedded_server_is_clean_and_keeps_every_task_run(workspace):
    cli = Cli(workspace.home)
    process = cli.start("train", "cartpole", "--name", "cut", *sets(GATED))
    try:
        wait_at_gate(workspace, "cut")
        # The deadline of a stop would cut these short on a busy machine.
        wait_for(lambda: "mlflow_run_id" in workspace.run("cut").tracking() and len(stored(workspace)) == 9)
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate(timeout=120)
    finally:
        cli.kill_all()
    assert process.returncode == 0
    assert "stopped (Ctrl-C was pressed)" in stdout
    assert not [word for word in ("error", "traceback", "prefect") if word in stderr.lower()], stderr
    states = ["COMPLETED"] * 7 + ["CANCELLED"] * 2  # the gate's group, and its run
    assert stored(workspace) == [("cut", "CANCELLED", state) for state in states]


@pytest.mark.system
def test_the_python_api_twice_in_one_process_with_embedded_servers(workspace):
    import dqnflow

    async def notebook_cell():
        return dqnflow.train("cartpole", "second", QUICK, home=workspace.home)

    assert dqnflow.train("cartpole", "first", QUICK, home=workspace.home).state == "finished"
    assert asyncio.run(notebook_cell()).state == "finished"
    assert stored(workspace) == [(name, "COMPLETED", "COMPLETED") for name in ("first", "second") for _ in range(9)]


@pytest.mark.system
def test_a_damaged_prefect_database_is_named_and_deleting_it_loses_no_run(workspace):
    database = workspace.prefect_path / "prefect.db"
    database.parent.mkdir(parents=True)
    database.write_bytes(b"not SQLite" * 1000)
    cli = Cli(workspace.home)
    assert f"{database}, is damaged. Delete it" in cli("train", "cartpole", "--name=kept", *sets(QUICK), code=1).stderr
    database.unlink()
    assert "kept: finished" in cli("resume", "kept").stdout


@pytest.mark.system
def test_a_server_that_goes_away_neither_ends_nor_holds_up_a_run(workspace):
    server = EmbeddedServer(workspace)
    cli = Cli(workspace.home, {"PREFECT_API_URL": server.wait_for_url(), "PREFECT_API_AUTH_STRING": server.auth})
    try:
        process = cli.start("train", "cartpole", "--name", "alone", *sets({**GATED, "stop.steps": 6000}))
        wait_at_gate(workspace, "alone")
        server.close()
        (workspace.run("alone").artifacts_path / "open").touch()
        began = time.monotonic()
        stdout, stderr = process.communicate(timeout=300)
    finally:
        server.close()
        cli.kill_all()
    # Prefect's own worker would spend seven seconds on each of 200 events.
    assert time.monotonic() - began < 200
    assert "alone: finished" in stdout
    assert "Prefect could not record how this run ended" in stderr
    assert "Traceback" not in stderr
