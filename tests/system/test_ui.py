"""What a user does every day, in a real browser, against one `dqnflow up`.

Set `SCREENSHOTS` to a folder to keep a picture of each page.
"""

import json
import logging
import os
import re
import shutil
from pathlib import Path
from uuid import uuid4

import pytest
from playwright.sync_api import expect
from prefect.client.schemas.objects import FlowRun

from dqnflow.launch import read_spec
from dqnflow.orchestration.titles import typed_name
from tests.support.browser import browsing
from tests.support.cli import ROOT, sets
from tests.support.gated import MARKUP, Project, exported, judged
from tests.support.runs import train
from tests.support.serving import GATED, PATIENCE, QUICK, Served, eventually, open_gate, wait_at_gate

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    served = Served(tmp_path_factory.mktemp("served"))
    try:
        yield served.start()
        assert served.stop() == 0
    finally:
        served.cli.kill_all()


@pytest.fixture(scope="module")
def browser():
    with browsing() as context:
        yield context


@pytest.fixture
def page(browser):
    page = browser.new_page()
    yield page
    page.close()


def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(3000)  # for the graphs, which are drawn on a canvas
        page.screenshot(path=Path(folder, f"{name}.png"))


def fill_form(page, **fields):
    for name, value in fields.items():
        if name == "overrides":
            page.locator(".cm-content").fill(json.dumps(value))
        elif value is True:
            page.get_by_role("switch", name=name).click()
        else:
            page.get_by_label(f"{name} (Optional)", exact=True).fill(str(value))


def submit(page, button, path):
    """Return the server's answer."""
    with page.expect_response(f"**/{path}") as answer:
        page.get_by_role("button", name=button, exact=True).click()
    assert answer.value.ok, answer.value.text()
    return answer.value.json()


def press(page, url, item):
    """Choose from a flow run's menu, and confirm."""
    page.goto(url)
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=item).click()
    submit(page, {"Cancel": "Cancel Flow Run"}.get(item, item), "set_state")
    page.goto("about:blank")  # without a GPU, the graph takes a whole core


def cut_off_cards(page):
    """The text of each artifact's card that is wider than the card."""
    cards = page.locator("a[href*='/artifacts/'] .truncate")
    assert cards.count()
    return cards.evaluate_all("all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText)")


def flow_run_of(up, name):
    links = up.workspace.run(name).tracking()
    return links["prefect_flow_run_id"], links["prefect_flow_run_url"]


def test_start_a_run_from_the_form_and_follow_its_links(up, page):
    overrides = {key: value for key, value in QUICK.items() if key != "stop.steps"}
    page.goto(up.prefect)
    page.get_by_role("link", name="Deployments").first.click()
    for name in ("resume", "evaluate", "sweep"):
        expect(page.get_by_role("link", name=name, exact=True)).to_be_visible()
    page.get_by_role("link", name="train", exact=True).click()
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_role("menuitem", name="Custom run").click()
    page.get_by_role("button", name="Select Preset").click()
    page.get_by_role("option", name="acrobot", exact=True).click()
    fill_form(page, name="from-form", steps=800, learning_rate=0.0003)
    photograph(page, "form")
    fill_form(page, overrides=overrides)
    flow_run_id = submit(page, "Submit", "create_flow_run")["id"]
    page.goto("about:blank")
    assert (state := up.api.end(flow_run_id))["type"] == "COMPLETED", state

    # No untouched field has changed anything.
    run = up.workspace.run("from-form")
    wanted = read_spec("acrobot", overrides | {"stop.steps": 800, "optimizer.lr": 0.0003})
    assert run.record()["spec"] == wanted.to_json()

    flow_run_url = flow_run_of(up, "from-form")[1]
    page.goto(flow_run_url)
    expect(page.get_by_text("11 Task runs")).to_be_visible()
    expect(page.locator("canvas")).to_be_visible()
    page.get_by_role("tab", name="Artifacts").click()
    expect(page.get_by_text("800 of 800 steps")).to_be_visible()
    expect(page.get_by_text(f"Last {run.status()['eval_return']:,.2f}")).to_be_visible()
    photograph(page, "flow-run")
    page.goto(page.get_by_role("link", name="Open this run in MLflow", exact=True).get_attribute("href"))
    expect(page.get_by_text(run.status()["mlflow_run_id"]).first).to_be_visible()
    expect(page.get_by_role("link", name="Open this run in Prefect")).to_have_attribute("href", flow_run_url)
    photograph(page, "mlflow-run")


def test_the_curriculum_example_runs_from_the_form_and_its_page_says_why_a_stage_was_skipped(up, page):
    shutil.copy(ROOT / "examples/curriculum/curriculum.yaml", up.workspace.home)
    shorter = {"pipeline.easy.until.steps": 400, "pipeline.hard.until.steps": 400, "replay.prefill": 200}
    shorter |= {"eval": {"episodes": 2, "max_episode_steps": 100}, "gif.max_frames": 2, "tracking.log_model": False}
    page.goto(up.prefect)
    page.get_by_role("link", name="Deployments").first.click()
    page.get_by_role("link", name="train", exact=True).click()
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_role("menuitem", name="Custom run").click()
    page.get_by_role("tab", name="YAML file").click()
    page.get_by_role("tabpanel").get_by_role("textbox").first.fill("curriculum.yaml")
    fill_form(page, name="curriculum", overrides=shorter)
    flow_run_id = submit(page, "Submit", "create_flow_run")["id"]
    page.goto("about:blank")
    assert ((state := up.api.end(flow_run_id))["type"], state["name"]) == ("FAILED", "Gate failed"), state
    assert "Gate of 'export': trial.return_mean > -300: FAILS (" in state["message"]
    assert up.mlflow_run("curriculum")["tags"]["dqnflow.result"] == "gate FAILED"
    stages = up.workspace.run("curriculum").status()["stages"]
    assert [stages[name]["state"] for name in ("hard", "trial", "export")] == ["done", "done", "skipped"]

    page.goto(flow_run_of(up, "curriculum")[1])
    expect(
        page.get_by_text("stage 'export' is skipped, because 'trial.return_mean > -300' is false").first
    ).to_be_visible()
    photograph(page, "curriculum")
    page.get_by_role("tab", name="Task Runs").click()
    for name in ("hard from 600", "trial[5] at 1,000", "export skipped at 1,000"):
        expect(page.get_by_text(name).first).to_be_visible()
    expect(page.get_by_text("Skipped", exact=True).first).to_be_visible()


def test_a_missed_requirement_is_shown_as_failed_on_both_pages_until_a_resume_meets_it(up, page):
    spec = Project(up.workspace).spec(**judged("reward.max < 5", "reward.min > 2")) | {"tracking": {"log_model": True}}
    (up.workspace.home / "judged.yaml").write_text(json.dumps(spec))
    state = up.api.end(up.api.start("train", spec="judged.yaml", name="judged"))
    run, why = up.workspace.run("judged"), "reward.min > 2 holds in 0 of 2 episodes (worst: 1)"
    assert (state["type"], why in state["message"], exported(run)) == ("FAILED", True, [])

    page.goto(flow_run_of(up, "judged")[1])
    expect(page.get_by_text("Requirements failed", exact=True).first).to_be_visible()
    expect(page.get_by_text(why).first).to_be_visible()
    photograph(page, "failed-flow-run")
    page.get_by_role("tab", name="Artifacts").click()
    expect(page.get_by_text("Requirements met: 1 of 2")).to_be_visible()
    assert cut_off_cards(page) == []
    photograph(page, "failed-cards")
    page.get_by_text("Requirements FAILED", exact=True).click()
    row = page.get_by_role("row").filter(has=page.get_by_role("cell", name="reward.min", exact=True))
    expect(row.get_by_role("cell")).to_have_text(["reward.min", "> 2", "1", "0 of 2 episodes", "FAILED"])
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    photograph(page, "failed-verdict")

    found = up.mlflow_run("judged")
    assert (found["status"], found["tags"]["dqnflow.state"]) == ("FAILED", "finished")
    assert "dqnflow.model_uri" in found["tags"], "logging the model has left the status alone"
    page.goto(up.mlflow)
    expect(page.get_by_role("link", name="judged", exact=True)).to_be_visible()
    photograph(page, "mlflow-runs")
    page.get_by_role("link", name="judged", exact=True).click()
    expect(page.get_by_text("Failed", exact=True).first).to_be_visible()
    expect(page.get_by_role("link", name="Evaluation runs")).to_have_count(0)  # of the menu for language models
    description = page.locator("p").filter(has_text="Verdict of dqnflow")
    for text in (why, MARKUP):
        expect(description).to_contain_text(text)
    photograph(page, "failed-mlflow-run")
    page.goto("about:blank")

    easier = {"pipeline.trial.with.requirements": ["reward.max < 5"]}
    state = up.api.end(up.api.start("resume", name="judged", overrides=easier))
    assert (state["name"], "Requirements PASSED" in state["message"], len(exported(run))) == ("Completed", True, 2)
    found = up.mlflow_run("judged")
    assert (found["status"], found["tags"]["dqnflow.result"]) == ("FINISHED", "requirements PASSED")
    assert not [tag for tag in found["tags"].values() if "FAIL" in tag]


def test_cancel_stops_at_a_checkpoint_and_retry_goes_on_from_it(up, page, workspace):
    flow_run_id = up.api.start("train", spec="cartpole", name="cancelled", overrides=GATED)
    page.goto(f"{up.prefect}/v2/runs/flow-run/{flow_run_id}")  # as "View run" does, with no reload after it
    expect(page.get_by_text(f"This run in MLflow: {up.mlflow}").first).to_be_visible()
    expect(page.get_by_text(re.compile(r"\d+/600 .*RAM")).first).to_be_visible()
    photograph(page, "live-log")
    wait_at_gate(up.workspace, "cancelled")
    run, url = up.workspace.run("cancelled"), flow_run_of(up, "cancelled")[1]
    page.goto(url)
    page.get_by_role("tab", name="Artifacts").click()
    expect(page.get_by_text("400 of 600 steps")).to_be_visible()
    assert cut_off_cards(page) == []
    photograph(page, "progress")
    press(page, url, "Cancel")
    assert up.api.end(flow_run_id)["type"] == "CANCELLED"
    assert [run.status()[key] for key in ("state", "step", "reason")] == ["stopped", 400, "it was cancelled in Prefect"]

    open_gate(up.workspace, "cancelled")
    press(page, url, "Retry")
    assert (state := up.api.end(flow_run_id))["type"] == "COMPLETED", state
    names = [task_run["name"] for task_run in up.api.task_runs(flow_run_id)]
    assert names[-4:] == ["gate at 400", "gate at 400", "train from 400", "evaluate at 600"]
    assert run.status()["weights_sha256"] == train(workspace, "cartpole", QUICK).status()["weights_sha256"]
    assert sorted(artifact["key"] for artifact in up.api.artifacts(flow_run_id)) == ["mlflow", "progress", "scores"]


def test_a_typed_run_name_is_used_and_an_old_pages_retry_changes_nothing(up, page):
    page.goto(f"{up.prefect}/v2/deployments/deployment/{up.api.deployment('train')['id']}/run")
    run_name = page.get_by_label("Run Name")
    expect(run_name).not_to_be_empty()
    assert typed_name(FlowRun(name=run_name.input_value(), flow_id=uuid4())) is None
    run_name.fill("my first run")
    fill_form(page, steps=200, overrides={key: value for key, value in QUICK.items() if key != "stop.steps"})
    first = submit(page, "Submit", "create_flow_run")["id"]
    page.goto("about:blank")
    assert up.api.end(first)["message"].startswith("Finished at step 200")
    run, old_page = up.workspace.run("my-first-run"), flow_run_of(up, "my-first-run")[1]

    note = {"run_id": up.mlflow_run(run.name)["run_id"], "key": "mlflow.note.content"}
    up.mlflow_api("/runs/set-tag", note | {"value": f"Mine. [Open this run in Prefect]({old_page}) And more."})
    assert up.api.end(second := up.api.start("resume", name=run.name, steps=400))["type"] == "COMPLETED"
    record = run.record()
    press(page, old_page, "Retry")
    assert up.api.end(first)["message"].startswith("Finished at step 400")
    assert (run.record(), flow_run_of(up, run.name)[0]) == (record, second)
    link = f"[Open this run in Prefect]({flow_run_of(up, run.name)[1]})"
    assert up.mlflow_run(run.name)["tags"][note["key"]] == f"Mine. {link} And more."


def test_a_run_in_a_terminal_is_shown_and_can_be_cancelled(up, page):
    process = up.cli.start("train", "cartpole", "--name", "terminal", *sets(GATED))
    wait_at_gate(up.workspace, "terminal")
    flow_run_id, url = flow_run_of(up, "terminal")
    eventually(lambda: any(up.mlflow in item["description"] for item in up.api.artifacts(flow_run_id)))
    press(page, url, "Cancel")
    stdout, stderr = process.communicate(timeout=PATIENCE)
    assert (process.returncode, up.api.end(flow_run_id)["type"]) == (0, "CANCELLED"), stderr
    assert "stopped (it was cancelled in Prefect)" in stdout


def test_a_sweeps_table_has_each_result_and_leads_to_the_overlay_in_mlflow(up, page):
    spec = Project(up.workspace).spec() | {"tracking": {"log_model": False, "experiment": "seeds"}}
    (up.workspace.home / "seeds.yaml").write_text(json.dumps(spec))
    variants = [{"seed": 1}, {"seed": 2, "env.kwargs.penalty": 2}]
    state = up.api.end(swept := up.api.start("sweep", spec="seeds.yaml", name="two", variants=variants))
    assert (state["type"], "gate PASSED in 1, gate FAILED in 1" in state["message"]) == ("COMPLETED", True), state
    names = [name for name in up.workspace.names() if name.startswith("two-")]
    page.goto(up.mlflow)  # which opens on the experiment of the newest run
    expect(page.get_by_role("link", name="two", exact=True)).to_be_visible()

    (table,) = up.api.artifacts(swept)
    page.goto(f"{up.prefect}/v2/artifacts/artifact/{table['id']}")
    expect(page.get_by_role("cell", name="finished")).to_have_text(["finished, gate PASSED", "finished, gate FAILED"])
    expect(page.get_by_text("trial.return_mean > 0: FAILS (-3)").first).to_be_visible()
    photograph(page, "sweep")
    page.goto(page.get_by_role("link", name="Compare them in MLflow").first.get_attribute("href"))
    differing = page.get_by_role("row").filter(has=page.get_by_text("seed", exact=True))
    expect(differing.get_by_role("cell")).to_have_text(["1", "2"])
    photograph(page, "mlflow-compare")

    page.get_by_role("link", name="episode/return_avg").first.click()
    for name in names:
        expect(page.get_by_text(f"{name} (episode/return_avg)")).to_be_visible()
    expect(page.get_by_role("radio", name="Step")).to_be_checked()
    expect(page.locator(".js-plotly-plot")).to_have_count(1)
    photograph(page, "mlflow-overlay")


def test_a_cron_schedule_fires_after_a_restart_and_keeps_to_its_budget(up, page):
    deployment = up.api.deployment("train")["id"]
    page.goto(f"{up.prefect}/v2/deployments/deployment/{deployment}")
    page.get_by_role("button", name="Schedule").click()
    page.get_by_role("tab", name="Cron").click()
    page.get_by_role("textbox", name="Value").fill("* * * * *")
    endless = QUICK | {"stop.steps": 10**9, "train.epoch_steps": 10**6}
    fill_form(page, name="nightly", budget_hours=1e-6, resume_if_exists=True, overrides=endless)
    photograph(page, "schedule")
    submit(page, "Save", "schedules")
    page.goto("about:blank")
    (schedule,) = up.api.deployment("train")["schedules"]

    assert up.stop() == 0
    up.start()
    assert up.api.deployment("train")["schedules"] == [schedule]

    def fired():
        query = {"flow_runs": {"name": {"any_": ["nightly"]}, "state": {"type": {"any_": ["COMPLETED"]}}}}
        return up.api("/flow_runs/filter", query)

    firing = eventually(fired)[0]
    up.api(f"/deployments/{deployment}/schedules/{schedule['id']}", method="DELETE")
    assert firing["auto_scheduled"]
    assert "its time budget is spent" in firing["state"]["message"]
    assert not firing["state"]["message"].startswith("Stopped at step 0")
    lines = up.api("/logs/filter", {"logs": {"flow_run_id": {"any_": [firing["id"]]}}})
    assert max(line["level"] for line in lines) < logging.ERROR
    eventually(lambda: up.mlflow_run("nightly")["status"] == "FINISHED")
    assert up.workspace.run("nightly").record()["spec"]["stop"]["steps"] == 10**9
