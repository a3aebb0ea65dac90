"""What `resume --set` may change, and who may hold a run."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dqn_core.errors import InputError
from dqn_core.planning.amend import amend
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import read_document, write_document
from dqn_core.runs.run import Run
from tests.support.children import contents, copy_of, outcome_of
from tests.support.runs import TINY, finish, history, train


@pytest.fixture
def run(workspace):
    return train(workspace, "cartpole", TINY | {"stop.steps": 400}, "run")


def test_a_finished_run_is_extended_as_if_it_had_never_ended(run, workspace):
    assert outcome_of(finish(run, {"stop.steps": 600})) == outcome_of(train(workspace, "cartpole", TINY))
    (change,) = run.status()["changes"]
    assert (change["step"], change["keys"]) == (400, {"stop.steps": [400, 600]})


def test_removing_a_stage_that_is_not_there_gets_a_warning(run, caplog):
    amend(run, {"pipeline.eval": None})
    assert "no stage 'eval' to remove. Did you mean 'evaluate'?" in caplog.text
    assert run.status()["changes"] == []


def test_resuming_a_finished_run_does_nothing(run):
    before = contents(run.checkpoints.path), run.journal_path.read_bytes()
    amend(run, {"agent.gamma": run.record()["spec"]["agent"]["gamma"]})
    assert finish(run).status()["changes"] == []
    assert (contents(run.checkpoints.path), run.journal_path.read_bytes()) == before


def test_a_new_learning_rate_takes_effect(run, tmp_path):
    def learned(run):  # the running statistics move at any rate
        return [weight.tolist() for weight in Policy.load(run.policy_path("last")).network.parameters()]

    same = finish(copy_of(run, tmp_path / "same"), {"stop.steps": 600})
    before = learned(run)
    assert learned(same) != before
    finish(run, {"stop.steps": 600, "optimizer.lr": 1e-300})
    assert run.status()["updates"] == same.status()["updates"]
    assert learned(run) == before


def test_evaluation_and_the_pipeline_can_change_without_changing_a_weight(run, tmp_path):
    same = finish(copy_of(run, tmp_path / "same"), {"stop.steps": 600})
    note = {"task": "tests.support.faults:note_step", "every": 50}
    finish(run, {"stop.steps": 600, "eval.max_episode_steps": 3, "pipeline.note": note, "train.log_every": 10})
    assert run.status()["weights_sha256"] == same.status()["weights_sha256"]
    assert history(run, "eval/length_mean")[-1] == (600, 3)
    assert [step for step, _ in history(run, "noted")] == [400, 450, 500, 550, 600]
    assert {"eval.max_episode_steps", "pipeline.note.task"} <= set(run.status()["changes"][0]["keys"])


def test_everything_else_is_refused_by_name_and_nothing_is_recorded(run):
    before = contents(run.path)
    refused = {"seed": 1, "agent.gamma": 0.5, "replay.capacity": 999, "env.count": 2, "eval.q_states": 1}
    with pytest.raises(InputError, match="cannot change on resume") as error:
        amend(run, refused | {"stop.steps": 600})
    assert set(str(error.value).partition(" cannot")[0].split(", ")) == set(refused)
    assert contents(run.path) == before


def test_another_machine_is_told_that_bits_may_differ(run, caplog):
    checkpoint = run.checkpoints.latest()
    manifest = read_document(checkpoint.path / "manifest.json")
    manifest["machine"]["versions"]["torch"] = "1.0"
    write_document(checkpoint.path / "manifest.json", manifest)
    assert finish(run, {"stop.steps": 500}).status()["step"] == 500
    assert "torch was 1.0" in caplog.text


def test_of_several_who_want_one_name_one_gets_it(run, workspace):
    record = run.record()

    def create(_):
        try:
            return workspace.create("wanted", record["spec"], record["spaces"])
        except InputError as error:
            return str(error)

    with ThreadPoolExecutor(4) as pool:
        refusals = [result for result in pool.map(create, range(4)) if isinstance(result, str)]
    assert ["dqnflow resume wanted" in refusal for refusal in refusals] == [True] * 3
    assert sorted(path.name for path in workspace.runs_path.iterdir()) == ["run", "wanted"]


def test_links_that_are_noted_at_the_same_time_are_all_kept(run):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: Run(run.path).update_tracking(**{f"link{number}": "x"}), range(12)))
    assert len(run.tracking()) == 12
