"""The deployments' forms and flows, and the care of their flow runs, on a real Prefect server."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock
from uuid import uuid4

import pytest
from prefect import get_client, settings
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.objects import FlowRun
from prefect.utilities.names import generate_slug

from dqn_core.runs.documents import write_document
from dqnflow.launch import create_run
from dqnflow.orchestration import deployments, paging
from dqnflow.orchestration.flow_page import REQUIREMENTS_FAILED, RUN_LABEL, WORKSPACE_LABEL, workspace_label
from dqnflow.orchestration.outbox import Outbox
from dqnflow.orchestration.titles import typed_name
from dqnflow.serving import orphans, registry
from dqnflow.serving.runner import Runner
from dqnflow.sweeps.members import Request, prepare
from dqnflow.sweeps.pool import PoolExecutor
from tests.support.runs import TINY, finish, train
from tests.support.serving import QUICK, Api


@pytest.fixture
def api(prefect_server):
    return Api(prefect_server.url, prefect_server.auth)


@pytest.fixture
def client(prefect_server, workspace, monkeypatch):
    monkeypatch.setenv("DQNFLOW_HOME", str(workspace.home))
    server = {settings.PREFECT_API_URL: prefect_server.url, settings.PREFECT_API_AUTH_STRING: prefect_server.auth}
    with settings.temporary_settings(server), get_client(sync_client=True) as client:
        yield client


def call(flow, **parameters):
    with Outbox():
        return flow(**parameters, return_state=True)


def test_the_forms_have_the_promised_fields_each_with_a_description():
    forms = {name: registry.form(flow)["properties"] for name, flow in registry.flows().items()}
    assert {name: " ".join(forms[name]) for name in ("train", "resume", "evaluate")} == {
        "train": "spec name env_id steps seed learning_rate budget_hours resume_if_exists overrides",
        "resume": "name steps budget_hours overrides",
        "evaluate": "name episodes checkpoint overrides",
    }
    assert all(field["description"] for form in forms.values() for field in form.values())
    defaults = {name: field["default"] for name, field in forms["train"].items() if "default" in field}
    assert defaults == {"spec": "cartpole", "resume_if_exists": False}


def test_the_server_takes_empty_fields_and_refuses_impossible_ones(client, api):
    registry.register(client)
    api(f"/flow_runs/{api.start('train', spec='mine.yaml', name=None, steps=None)}", method="DELETE")
    for bad in ({"steps": 0}, {"seed": "one"}, {"budget_hours": -1}):
        with pytest.raises(AssertionError, match="Validation failed"):
            api.start("train", **bad)


def test_registering_again_keeps_what_the_user_has_set(client, api):
    registry.register(client)
    before = api.deployment("resume")
    nightly = {"schedule": {"cron": "0 22 * * *"}, "parameters": {"name": "pong"}, "active": False}
    (schedule,) = api(f"/deployments/{before['id']}/schedules", [nightly])
    client.update_deployment(before["id"], DeploymentUpdate(description="older", parameters={"name": "mine"}))

    assert "resume" in registry.register(client).values()
    after = api.deployment("resume")
    assert (after["schedules"], after["parameters"]) == ([schedule], {"name": "mine"})
    assert after["description"] == before["description"]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"spec": "cartpol"}, "Did you mean 'cartpole'?"),
        ({"name": "taken"}, "turn on resume_if_exists"),
        ({"name": "../out"}, "cannot name a run"),
        ({"resume_if_exists": True}, "needs the name"),
        ({"seed": 1, "overrides": {"seed": 2}}, "seed is 1 in its own field, but 2 in overrides"),
        ({"name": "taken", "resume_if_exists": True, "seed": 7}, "seed cannot change on resume"),
        ({"name": "taken", "resume_if_exists": True, "spec": "acrobot"}, "exists with another spec"),
    ],
)
def test_bad_input_fails_the_flow_run_with_its_cause(client, workspace, parameters, message):
    record = create_run(workspace, "cartpole", "taken", TINY).record()
    state = call(deployments.train, **parameters)
    assert state.is_failed()
    assert message in state.message
    assert (workspace.names(), workspace.run("taken").record()) == (["taken"], record)


def test_a_waiting_form_with_a_mistake_fails_at_once_and_the_others_wait(client, api, workspace):
    create_run(workspace, "cartpole", "taken", TINY)
    runner = Runner(workspace, client, registry.register(client), limit=0)
    mistakes = {
        "Did you mean 'cartpole'?": api.start("train", spec="cartpol"),
        "Did you mean 'CartPole-v1'?": api.start("train", env_id="CartPol-v1"),
        "gamma": api.start("train", overrides={"agent.gama": 0.9}),
        "turn on resume_if_exists": api.start("train", name="taken"),
        "seed cannot change": api.start("train", name="taken", resume_if_exists=True, seed=7),
        "Did you mean 'taken'?": api.start("resume", name="takn"),
        "There is no run 'other'": api.start("evaluate", name="other"),
        "'lr'": api.start("sweep", spec="cartpole", name="bad", grid={"optimizer.lrr": [1, 2]}),
    }
    waiting = [
        api.start("train", name="later", env_id="MovingDot-v0"),
        api.start("resume", name="later"),
        api.start("train", name="taken", resume_if_exists=True, steps=900),
        api.start("train", env_id="Mine-v0", overrides={"env.register": "mine:register"}),
        api.start("sweep", spec="cartpole", name="grid", grid={"seed": [1, 2]}),
        api.start("resume", name="grid-seed=1"),
    ]
    runner.poll()
    found = [api.state(each)["type"] for each in waiting]
    for each in waiting:
        api(f"/flow_runs/{each}", method="DELETE")
    assert found == ["SCHEDULED"] * len(waiting)
    for cause, each in mistakes.items():
        assert (state := api.state(each))["type"] == "FAILED", cause
        assert cause in state["message"]
        assert api.logs(each) == [state["message"]]


def test_a_pool_takes_missed_requirements_for_neither_a_failure_nor_a_crash(
    client, api, prefect_server, workspace, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", prefect_server.url)  # any shared server, since nothing is sent to it
    api("/work_pools/", {"name": "judging", "type": "process"})
    overrides = TINY | {"storage.mirror": str(workspace.home.parent / "mirror")}
    sweep, members = prepare(workspace, Request(spec="cartpole", grid={"seed": [0, 1]}, overrides=overrides, name="p"))
    with PoolExecutor(sweep, members, "judging", None) as pool:
        for member, name in zip(members, (REQUIREMENTS_FAILED, "Failed"), strict=True):
            pool.start(member, {})
            assert pool.collect() == {}
            (sent,) = api("/flow_runs/filter", {"flow_runs": {"name": {"any_": [member.name]}}})
            api.set_state(sent["id"], "FAILED", name=name, message="Why.")
            # A worker proposes this when the flow's process exits with an error.
            api(f"/flow_runs/{sent['id']}/set_state", {"state": {"type": "CRASHED"}})
            assert pool.collect() == {member.name: None if name == REQUIREMENTS_FAILED else "Why."}


def test_a_firing_carries_a_named_run_on(client, workspace):
    overrides = {key: value for key, value in QUICK.items() if key != "stop.steps"}
    run = train(workspace, "cartpole", overrides | {"stop.steps": 400}, "nightly")
    state = call(deployments.train, name="nightly", resume_if_exists=True, steps=600, overrides=overrides)
    assert (state.is_completed(), state.message) == (True, "Finished at step 600: reached stop.steps = 600.")
    assert run.status()["weights_sha256"] == train(workspace, "cartpole", QUICK).status()["weights_sha256"]


def test_a_firing_does_not_undo_a_later_change(client, workspace):
    run = finish(train(workspace, "cartpole", QUICK | {"stop.steps": 200}, "nightly"), {"stop.steps": 400})
    record = run.record()
    assert call(deployments.train, name="nightly", resume_if_exists=True, steps=200).is_completed()
    assert run.record() == record


def test_a_firing_outlasts_an_edit_of_its_file_also_for_a_run_that_does_not_know_its_source(
    client, workspace, monkeypatch
):
    monkeypatch.setattr("dqnflow.launch.Tracker", Mock())  # MLflow has no part in this, and starts slowly
    workspace.home.mkdir()
    (path := workspace.home / "mine.yaml").write_text("extends: acrobot")
    run = train(workspace, path, TINY, "nightly")
    path.write_text("{extends: acrobot, agent: {gamma: 0.5}}")

    def goes_on(source):
        state = call(deployments.train, spec=source, name="nightly", resume_if_exists=True)
        assert state.is_completed() or "nightly" in state.message
        return state.is_completed()

    sources = ("mine.yaml", "acrobot", "mountaincar")
    assert [goes_on(source) for source in sources] == [True, False, False]
    write_document(run.record_path, {key: value for key, value in run.record().items() if key != "source"})
    assert [goes_on(source) for source in sources] == [True, True, False]


def test_names_that_prefect_makes_up_are_not_taken_for_typed_ones():
    def found(name, **fields):
        return typed_name(FlowRun(name=name, flow_id=uuid4(), **fields))

    assert {found(generate_slug(2)) for _ in range(300)} == {None}
    assert [found(name) for name in ("lr-test", "Pong, 2nd try", "???")] == ["lr-test", "Pong-2nd-try", None]
    assert found("lr-test", auto_scheduled=True) is None


def test_a_form_is_queued_while_another_writer_keeps_the_database_busy(client, api, prefect_server):
    registry.register(client)
    with ThreadPoolExecutor() as pool, closing(sqlite3.connect(prefect_server.database, timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        sent = pool.submit(api.start, "resume", name="queued")
        with pytest.raises(TimeoutError):
            sent.result(1.5)
        database.commit()
    assert api.state(sent.result())["type"] == "SCHEDULED"
    api(f"/flow_runs/{sent.result()}", method="DELETE")


def test_active_flow_runs_are_read_beyond_one_page(client, api, workspace, monkeypatch):
    monkeypatch.setattr(paging, "_PAGE", 2)
    body = {"flow_id": str(client.create_flow_from_name("many")), "state": {"type": "RUNNING"}}
    ids = {api("/flow_runs/", body | {"labels": {WORKSPACE_LABEL: workspace_label(workspace)}})["id"] for _ in range(5)}
    assert sorted(str(found.id) for found in orphans.active_flow_runs(client, workspace)) == sorted(ids)


def test_only_flow_runs_of_this_workspace_without_a_process_are_settled(client, api, workspace):
    flow_id = str(client.create_flow_from_name("settled"))

    def running(name, label=None):
        labels = {WORKSPACE_LABEL: label or workspace_label(workspace), RUN_LABEL: name}
        flow_run_id = api("/flow_runs/", {"flow_id": flow_id, "labels": labels, "state": {"type": "RUNNING"}})["id"]
        if workspace.has(name):
            workspace.run(name).update_tracking(prefect_flow_run_id=flow_run_id)
        return flow_run_id

    live, killed = (create_run(workspace, "cartpole", name, TINY) for name in ("live", "killed"))
    killed.set_state("running")
    train(workspace, "cartpole", TINY, "done")
    expected = [
        (running("live"), "CRASHED"),  # killed, and since resumed
        (running("live"), "RUNNING"),
        (running("killed"), "CRASHED"),
        (running("done"), "COMPLETED"),  # while the server was away
        (running("removed"), "CRASHED"),
        (running("killed", "another machine"), "RUNNING"),
    ]
    with live.hold():
        Runner(workspace, client, registry.register(client), limit=1).poll()
    assert [(flow_run_id, api.state(flow_run_id)["type"]) for flow_run_id, _ in expected] == expected
