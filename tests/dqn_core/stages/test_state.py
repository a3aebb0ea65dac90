"""The stages' state, as a checkpoint holds it."""

from concurrent.futures import Future

from dqn_core.errors import RunError
from dqn_core.stages.calls import Result
from dqn_core.stages.job import Job
from tests.support.runs import TINY, opened, train


def test_a_session_without_stages_carries_their_state_over_unchanged(workspace):
    run = train(workspace, "cartpole", TINY | {"pipeline.export": {"task": "export", "at": "end"}})
    before = run.checkpoints.latest()
    with opened(run) as session:
        after = session.checkpoint()
    assert before.state()["verdicts"]
    for key in ("schedule", "stages", "verdicts"):
        assert after.state()[key] == before.state()[key]
    assert after.manifest["summary"]["stages"] == before.manifest["summary"]["stages"]


def test_a_job_fails_only_once_all_its_calls_have_ended():
    job = Job("evaluate", 100, 0)
    assert job.status == "waiting"
    job.calls, job.futures = ["first", "second"], {0: Future()}
    job.futures[0].set_exception(error := RunError("broken"))
    assert job.status == "running"
    job.futures[1] = Future()
    job.futures[1].set_result(Result())
    assert (job.status, job.error) == ("failed", error)
