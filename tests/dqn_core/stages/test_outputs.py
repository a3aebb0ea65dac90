"""Values on edges, and gates."""

import logging

import pytest

from dqn_core.errors import RunError
from dqnflow.api.text import describe_status
from dqnflow.launch import create_run
from tests.support.hooks import HOOKS, calls_of
from tests.support.runs import TINY, finish, interrupted, train


def echo(at="end", **keys):
    return {"task": f"{HOOKS}:echo", "at": at, **keys}


def with_stages(**stages):
    return TINY | {f"pipeline.{name}": stage for name, stage in stages.items()}


def states(run):
    return {name: stage["state"] for name, stage in run.status()["stages"].items()}


def test_outputs_reach_later_stages_through_any_number_of_resumes(workspace):
    uses = {"gain": "${tune.gain}", "text": "${tune.gain} at ${evaluate.step}", "kept": "${HOME} ${a.b}"}
    stages = with_stages(
        tune=echo("start", **{"with": {"gain": 2.5}}), use=echo(**{"with": uses}), last=echo(needs="use")
    )
    run = create_run(workspace, "cartpole", None, stages)
    assert set(states(run).values()) == {"waiting"}
    interrupted(run)
    expected = {"gain": 2.5, "text": "2.5 at 600", "kept": "${HOME} ${a.b}"}
    assert run.status()["stages"]["use"] == {"state": "done", "outputs": expected}
    assert [call["stage"] for call in calls_of(run)] == ["tune", "use", "last"]
    inputs = calls_of(run)[-1]["inputs"]
    assert (inputs["tune"], inputs["use"]) == ({"gain": 2.5}, expected)


@pytest.mark.parametrize(
    ("what", "outputs", "warning"),
    [
        ("arrays", {"x": [0, 1], "y": None, "$array": 1}, None),
        ("text", {}, "a str, not a mapping"),
        ("object", {}, "JSON"),
    ],
)
def test_what_a_stage_returns_never_fails_it(workspace, caplog, what, outputs, warning):
    run = train(workspace, "cartpole", with_stages(mine={"task": f"{HOOKS}:returns", "with": {"what": what}}))
    assert finish(run, {"stop.steps": 700}).status()["stages"]["mine"] == {"state": "done", "outputs": outputs}
    assert (warning or "") in caplog.text
    assert ("has no outputs" in caplog.text) == bool(warning)


def test_a_false_gate_skips_all_that_need_it_and_a_resume_can_lower_the_bar(workspace, caplog):
    stages = with_stages(
        trial=echo(**{"with": {"score": 3}}),
        ship=echo(when=["trial.score > 1", "trial.score > 5"]),
        tell=echo(needs="ship"),
        other=echo(when="trial.score == 3"),
    )
    with caplog.at_level(logging.INFO):
        run = train(workspace, "cartpole", stages)
    why = "'trial.score > 5' is false: score is 3"
    assert run.status()["state"] == "finished"
    gate = [{"condition": f"trial.score > {bar}", "value": 3, "passed": bar < 3} for bar in (1, 5)]
    assert run.status()["stages"]["ship"] == {"state": "skipped", "outputs": {}, "reason": why, "conditions": gate}
    assert why in caplog.text
    assert why in describe_status(run.status())
    assert [states(run)[name] for name in ("tell", "other")] == ["skipped", "done"]
    finish(run, {"pipeline.ship.when": "trial.score > 2"})
    assert [call["stage"] for call in calls_of(run)] == ["trial", "other", "ship", "tell"]


def test_a_repeating_gate_is_decided_each_time(workspace):
    run = train(workspace, "cartpole", with_stages(mine=echo(None, when="evaluate.step != 400")))
    assert [call["step"] for call in calls_of(run)] == [200, 600]


@pytest.mark.parametrize("keys", [{"when": "trial.scor > 1"}, {"with": {"x": "${trial.scor}"}}])
def test_a_missing_key_fails_by_name(workspace, keys):
    stages = with_stages(trial=echo(**{"with": {"score": 3}}), ship=echo(**keys))
    with pytest.raises(RunError, match=r"Stage 'ship' .* no output 'scor'\. Did you mean 'score'"):
        train(workspace, "cartpole", stages, "run")
    run = workspace.run("run")
    assert (states(run)["trial"], states(run)["ship"]) == ("done", "failed")
    assert states(finish(run, {"pipeline.ship.on_failure": "continue"}))["ship"] == "failed"
    assert run.status()["state"] == "finished"


def test_a_gate_is_decided_again_on_the_test_as_a_resume_has_changed_it(workspace):
    stages = with_stages(trial=echo(**{"with": {"score": 3}}), ship=echo(when="trial.score > 5"))
    run = finish(train(workspace, "cartpole", stages), {"pipeline.trial.with.score": 9})
    assert [call["stage"] for call in calls_of(run)] == ["trial", "trial", "ship"]
