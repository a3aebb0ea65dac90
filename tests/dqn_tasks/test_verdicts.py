"""Only what the present spec's gates pass is shipped, whatever a resume changes."""

import json
import random
import shutil
import sys
from contextlib import closing, suppress

import mlflow
import pytest

from dqn_core.errors import InputError, RunError
from dqn_core.planning.amend import amend
from dqn_core.policy.file import read_policy_file
from dqn_core.processes.stage_pool import StageProcesses
from dqn_core.stages.export_choice import choose_export
from dqn_core.stages.local import drive
from dqn_tasks.stages import BuiltInTasks
from dqn_tasks.tracking.mlflow_store import MlflowStore
from dqn_tasks.tracking.mlflow_sync import MlflowSync
from dqnflow.api.text import state_of
from dqnflow.launch import create_run
from tests.support.children import contents
from tests.support.cli import ROOT
from tests.support.gated import EXPORT, TRIAL, Project, exported
from tests.support.hooks import HOOKS, calls_of
from tests.support.runs import TINY, finish, history, opened, train

FILES = ["export-000000096.c", "export-000000096.h"]
REGISTER = {"task": "register", "at": "end", "needs": ["export"], "with": {"name": "toy"}}
WOBBLY = TINY | {"stop.steps": 1000, "stop.eval_return": None, "seed": 3, "eval.max_episode_steps": 50}
"""A run of cartpole whose best policy is not its last."""


@pytest.fixture
def project(workspace):
    return Project(workspace)


@pytest.fixture
def store(workspace):
    yield MlflowStore(workspace)
    mlflow.set_tracking_uri(None)


def stages(run):
    return run.status()["stages"]


def aliased(store):
    """The weights that each alias of the model holds."""
    models = store.client.search_registered_models("name = 'toy'")
    versions = {alias: number for model in models for alias, number in model.aliases.items()}
    return {a: store.client.get_model_version("toy", n).tags["dqnflow.weights_sha256"] for a, n in versions.items()}


def stop_after(run, checkpoints, overrides=None):
    """Resume, and drop all that follows that many checkpoints."""
    left = iter(range(checkpoints, 0, -1))

    def interrupt(_):
        if next(left) == 1:
            raise KeyboardInterrupt

    amend(run, overrides or {})
    with suppress(KeyboardInterrupt), opened(run) as session:
        session.on_checkpoint.append(interrupt)
        drive(session, BuiltInTasks(session))


@pytest.mark.parametrize(
    ("change", "score"),
    [
        (lambda _: {"pipeline.export.when": "trial.return_mean > 1000"}, 3),
        (lambda _: {"pipeline.export.when": ["trial.return_mean > 0", "trial.length_mean < 3"]}, 3),
        (lambda _: {"pipeline.trial.set": {"env.kwargs.penalty": 100}}, -297),
        (lambda _: {"pipeline.trial.when": "evaluate.return_mean > 9", "pipeline.trial.with.checkpoint": "last"}, None),
        (lambda _: {"eval.max_episode_steps": 1, "pipeline.export.when": "trial.return_mean > 2"}, 1),
        (lambda project: project.set_bonus(-2), -6),
        (lambda project: project.set_offset(-3), -6),
    ],
    ids=["gate", "second gate", "trial", "gate of the trial", "eval", "code", "data"],
)
def test_a_resume_that_fails_the_gate_withdraws_the_export(workspace, project, change, score):
    run = train(workspace, project.spec())
    (run.artifacts_path / "exports" / "notes.txt").write_text("mine")
    assert exported(run) == [*FILES, "notes.txt"]
    finish(run, change(project))
    assert (stages(run)["export"]["state"], stages(run)["trial"]["outputs"].get("return_mean")) == ("skipped", score)
    assert (exported(run), exported(run, "withdrawn")) == (["notes.txt"], FILES)
    assert history(run, "trial/return_mean") == [(96, score or 3)]


def test_a_resume_repeats_only_what_has_changed(workspace, project):
    note = {"task": f"{HOOKS}:echo", "at": "end"}
    run = train(workspace, project.spec(alone=note, after=note | {"needs": ["trial"]}))
    before = contents(run.checkpoints.path)
    project.set_offset(0)
    assert contents(finish(run, {}).checkpoints.path) == before
    finish(run, {"pipeline.export.when": "trial.return_mean > 1", "env.workers": 0, "description": "new"})
    assert (exported(run), exported(run, "withdrawn"), len(calls_of(run))) == (FILES, [], 2)
    finish(run, {"pipeline.trial.with.episodes": 2})
    assert [call["stage"] for call in calls_of(run)[2:]] == ["after"]
    shutil.rmtree(run.artifacts_path / "exports")
    assert exported(finish(run)) == FILES


def test_a_gate_is_withdrawn_before_training_goes_on_but_a_standing_export_stays(workspace, project):
    run = train(workspace, project.spec())
    stop_after(run, 2, {"stop.steps": 480})
    assert (exported(run), run.status()["step"]) == (FILES, 144)
    stop_after(run, 1, {"pipeline.export.when": "trial.return_mean > 1000"})
    assert (exported(run), run.status()["step"]) == ([], 144)


def test_a_longer_run_replaces_its_export(workspace, project):
    run = finish(train(workspace, project.spec()), {"stop.steps": 144})
    assert (exported(run), exported(run, "withdrawn")) == (["export-000000144.c", "export-000000144.h"], FILES)


def test_the_exports_of_a_repeating_stage_stay_until_its_gate_changes(workspace, project):
    export = {"task": "export", "every": 48, "when": "evaluate.return_mean > 0", "with": {"format": "c"}}
    run = finish(train(workspace, project.spec(export=export)), {"stop.steps": 144})
    assert len(exported(run)) == 6
    assert exported(finish(run, {"pipeline.export.when": "evaluate.return_mean > 5"})) == []


def test_a_users_limits_at_the_start_are_worked_out_again(workspace, project):
    limits = {"task": f"{HOOKS}:echo", "at": "start", "with": {"ok": True}}
    run = train(workspace, project.spec(limits=limits, export=EXPORT | {"when": "limits.ok == true"}))
    assert exported(run) == FILES
    assert exported(finish(run, {"pipeline.limits.with.ok": False})) == []


def test_a_changed_simulator_scores_the_best_policy_again(workspace, project):
    run = train(workspace, project.spec())
    project.set_bonus(-1)
    status = finish(run).status()
    assert (status["best"]["return_mean"], status["eval_return"]) == (-3, -3)


def test_mlflow_loses_the_alias_and_the_file_and_shows_the_new_score(workspace, project, store):
    run = create_run(workspace, project.spec(register=REGISTER), "run")
    sync = MlflowSync(store, run)
    run_id = finish(run).tracking()["mlflow_run_id"]
    sync.sync("finished", None)
    store.client.set_registered_model_alias("toy", "mine", "1")
    assert set(aliased(store)) == {"champion", "mine"}
    assert len(store.client.list_artifacts(run_id, "exports")) == 2
    assert store.client.get_run(run_id).data.tags["dqnflow.gate.export"] == "trial.return_mean > 0: holds (3)"

    failing = {"pipeline.trial.set": {"env.kwargs.penalty": 100}}
    shutil.copytree(run.path, workspace.runs_path / "copy")
    finish(workspace.run("copy"), failing)
    assert set(aliased(store)) == {"champion", "mine"}, "the alias is the original's"

    finish(run, failing)
    for _ in range(2):
        MlflowSync(store, run).sync("finished", None)
    assert set(aliased(store)) == {"mine"}
    assert store.client.list_artifacts(run_id, "exports") == []
    assert store.client.get_run(run_id).data.metrics["trial/return_mean"] == -297
    assert len(store.client.get_metric_history(run_id, "trial/return_mean")) == 2
    found = store.client.get_run(run_id)
    assert (found.info.status, found.data.tags["dqnflow.result"]) == ("FINISHED", "gate FAILED")
    assert found.data.tags["dqnflow.gate.export"] == "trial.return_mean > 0: FAILS (-297)"
    assert found.data.tags["mlflow.note.content"].count("Gate of 'export'") == 1
    assert state_of(run.status()) == "finished, gate FAILED"

    MlflowSync(store, run).sync("running", None)
    assert not [tag for tag in store.client.get_run(run_id).data.tags.values() if "FAIL" in tag]


def test_what_was_shipped_just_before_a_kill_is_withdrawn_too(workspace, project, store, monkeypatch):
    run = create_run(workspace, project.spec(register=REGISTER), "run")
    MlflowSync(store, run)
    merge = BuiltInTasks.merge

    def die_after_register(self, call, results):
        if call.name == "register":
            raise KeyboardInterrupt
        return merge(self, call, results)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BuiltInTasks, "merge", die_after_register) or finish(run)
    assert (set(aliased(store)), stages(run)["register"]["state"]) == ({"champion"}, "waiting")
    finish(run, {"pipeline.register": None})
    assert aliased(store) == {}


@pytest.mark.parametrize("seed", range(2))
def test_after_any_resumes_all_that_is_shipped_passes_the_present_gates(workspace, project, store, seed):
    rng, now = random.Random(seed), {"bar": 0, "strict": 0, "penalty": 0, "bonus": 1, "offset": 0, "steps": 96}
    run = create_run(workspace, project.spec(register=REGISTER | {"when": "trial.return_mean > 0"}), "run")
    MlflowSync(store, run)
    outcomes = set()
    for _ in range(14):
        for key in rng.sample(list(now), rng.choice([1, 1, 2])):
            now[key] = now[key] + 48 if key == "steps" else rng.choice([-4, 0, 0, 1, 4] if key != "bonus" else [1, 4])
        project.set_bonus(now["bonus"])
        project.set_offset(now["offset"])
        overrides = {
            "pipeline.export.when": f"trial.return_mean > {now['bar']}",
            "pipeline.register.when": f"trial.return_mean > {now['strict']}",
            "pipeline.trial.set": {"env.kwargs.penalty": now["penalty"]},
            "stop.steps": now["steps"],
        }
        score = 3 * (now["bonus"] + now["offset"] - now["penalty"])
        passes = (score > now["bar"], score > max(now["bar"], now["strict"]))
        if rng.random() < 0.4:
            stop_after(run, rng.randint(1, 4), overrides)
            assert bool(exported(run)) <= passes[0]
            assert bool(aliased(store)) <= passes[1]
            continue
        best = read_policy_file(finish(run, overrides).policy_path("best"))
        assert exported(run) == [f"export-{best.step:09d}.{suffix}" for suffix in "ch" if passes[0]]
        assert all(best.sha256 in path.read_text() for path in run.artifacts_path.glob("exports/*.h"))
        assert aliased(store) == ({"champion": best.sha256} if passes[1] else {})
        outcomes.add(passes[0])
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("gate", "tester", "which"),
    [
        ("evaluate.length_mean > 0", None, "last"),
        ("trial.length_mean > 0", TRIAL, "best"),
        ("trial.length_mean > 0", {"task": "evaluate", "at": "end"}, "last"),
        ("trial.ok == true", {"task": f"{HOOKS}:tests_the_policy", "at": "end", "with": {"checkpoint": 400}}, "400"),
        ("trial.x > 0", {"task": f"{HOOKS}:echo", "at": "end", "with": {"x": "${evaluate.length_mean}"}}, "last"),
        ([], None, "best"),
    ],
)
def test_a_stage_ships_the_policy_that_its_gate_read_in_a_file_named_for_it(workspace, gate, tester, which):
    export = {"task": "export", "at": "end", "with": {"format": "c"}}
    added = {"pipeline.export": export | {"when": gate}, "pipeline.again": export | {"needs": ["export"]}}
    run = train(
        workspace, "cartpole", WOBBLY | added | {"save.steps": 400} | ({"pipeline.trial": tester} if tester else {})
    )
    assert run.status()["best"]["step"] not in (400, 1000)
    wanted = read_policy_file(run.policy_path(which))
    for name in ("export", "again"):
        file = f"exports/{name}-{wanted.step:09d}.c"
        shipped = {"file": file, "files": [file, f"{file[:-1]}h"], "step": wanted.step, "weights_sha256": wanted.sha256}
        assert stages(run)[name]["outputs"] == shipped


@pytest.mark.parametrize(
    ("added", "message"),
    [
        ({"export": EXPORT | {"with": {"checkpoint": "last"}}}, "'trial' takes best, 'export' takes last"),
        (
            {"export": EXPORT | {"when": "evaluate.return_mean > 0", "with": {"checkpoint": "best"}}},
            "'evaluate' takes last",
        ),
        ({"export": EXPORT | {"when": ["evaluate.return_mean > 0", "trial.return_mean > 0"]}}, "must ship the policy"),
        ({"register": REGISTER | {"with": {"checkpoint": "last"}}}, "'trial' takes best, 'register' takes last"),
        ({"export": EXPORT | {"when": "train.average_return > 0"}}, "reads training episodes"),
        ({"trial": TRIAL | {"at": "start"}}, "tests the policy of an earlier step"),
    ],
)
def test_a_spec_that_would_ship_an_untested_policy_is_refused(workspace, project, added, message):
    with pytest.raises(InputError, match=message):
        create_run(workspace, project.spec(**added))
    assert workspace.names() == []


def test_a_users_test_of_another_policy_fails_the_stage_before_it_writes(workspace):
    trial = {"task": f"{HOOKS}:tests_the_policy", "at": "end", "with": {"checkpoint": 200}}
    export = {"task": "export", "at": "end", "when": "trial.ok == true", "with": {"checkpoint": "last"}}
    overrides = TINY | {"save.steps": 200, "pipeline.trial": trial, "pipeline.export": export}
    with pytest.raises(RunError, match="the checkpoint last is not the policy that 'trial' tested"):
        train(workspace, "cartpole", overrides, "run")
    assert exported(workspace.run("run")) == []


def test_the_export_command_follows_the_gate(workspace, in_process, tmp_path):
    export = {"task": "export", "at": "end", "when": "evaluate.length_mean > 0", "with": {"format": "c"}}
    run, path = train(workspace, "cartpole", WOBBLY | {"pipeline.export": export}, "run"), tmp_path / "out.c"
    passed = json.loads(in_process("export", "run", "-o", path, "--json"))
    assert (passed["checkpoint"], passed["step"], passed.get("caution")) == ("last", 1000, None)
    in_process("export", "run", "-o", path, "--checkpoint", "best")
    assert "was not tested" in path.read_text()
    path.unlink()

    finish(run, {"pipeline.export.when": "evaluate.length_mean > 1000"})
    for options in ((), ("--checkpoint", "best")):
        with pytest.raises(
            InputError, match=r"failed the gate of stage 'export': 'evaluate.length_mean > 1000'.*--force"
        ):
            in_process("export", "run", "-o", path, *options)
    assert not path.exists()
    assert "failed the gate" in in_process("export", "run", "-o", path, "--force")
    assert all("failed the gate" in file.read_text() for file in (path, path.with_suffix(".h")))


def test_the_export_command_applies_a_gate_that_no_resume_has_decided_yet(workspace, project):
    run = train(workspace, project.spec())
    amend(run, {"pipeline.export.when": "trial.return_mean > 1"})
    assert choose_export(run, None, force=False) == ("best", None)
    amend(run, {"pipeline.export.when": "trial.return_mean > 1000"})
    with pytest.raises(InputError, match="return_mean is 3"):
        choose_export(run, None, force=False)


def write_check(workspace, project, body):
    """A stage of the user's, written as a new process would find it."""
    name = f"{project.module}_check"
    (workspace.home / f"{name}.py").write_text(f"def check(context):\n    {body}\n")
    sys.modules.pop(name, None)
    project.set_bonus(1)
    return {"task": f"{name}:check", "at": "end"}


def test_an_export_is_withdrawn_once_a_check_that_it_needs_raises(workspace, project):
    export = EXPORT | {"when": [], "needs": ["check"]}
    run = train(workspace, project.spec(check=write_check(workspace, project, "pass"), export=export))
    assert exported(finish(run)) == FILES
    write_check(workspace, project, "raise ValueError('too slow')")
    with pytest.raises(RunError, match="too slow"):
        finish(run)
    assert (exported(run), exported(run, "withdrawn")) == ([], FILES)


def test_a_check_of_a_trials_metrics_runs_again_with_that_trial(workspace, project):
    check = write_check(workspace, project, "return {'ok': context.metrics['trial/return_mean'] > 0}")
    run = train(workspace, project.spec(check=check, export=EXPORT | {"when": "check.ok == true"}))
    assert exported(run) == FILES
    assert exported(finish(run, {"pipeline.trial.set": {"env.kwargs.penalty": 100}})) == []


def test_a_check_of_the_main_evaluations_metrics_ships_the_policy_that_was_evaluated(workspace, project):
    check = write_check(workspace, project, "return {'ok': context.metrics.get('eval/return_mean') > 0}")
    added = {"pipeline.check": check, "pipeline.export": EXPORT | {"when": "check.ok == true"}}
    run = train(workspace, "cartpole", WOBBLY | added)
    assert run.status()["best"]["step"] < stages(run)["export"]["outputs"]["step"] == 1000


def test_a_gate_is_tested_on_the_last_phases_simulator_though_training_never_got_there(workspace, project):
    spec = project.spec(
        easy={"task": "train_epoch", "until": {"average_return": 1000}},
        hard={"task": "train_epoch", "needs": ["easy"], "set": {"env.kwargs.penalty": 100}},
    )
    del spec["pipeline"]["gif"], spec["pipeline"]["report"]
    run = train(workspace, spec)
    assert (stages(run)["hard"]["state"], stages(run)["trial"]["outputs"]["return_mean"]) == ("skipped", -297)
    assert exported(run) == []


def test_a_file_that_a_stages_process_reads_on_import_is_in_its_fingerprint(workspace, project):
    source, bonus = workspace.home / f"{project.module}.py", workspace.home / "bonus.txt"
    source.write_text(source.read_text().replace("penalty=0", f"penalty=-float(Path({str(bonus)!r}).read_text())"))
    bonus.write_text("0")
    with closing(StageProcesses("dqn_tasks.stages")) as processes:
        run = train(workspace, project.spec(evaluate=None), processes=processes)
    assert exported(run) == FILES
    records = json.loads(run.checkpoints.latest().state()["stages"])["records"]
    files = {name: list(records[name]["fingerprint"]["files"]) for name in ("trial", "export")}
    assert files == {"trial": ["bonus.txt", "offset.txt"], "export": []}
    bonus.write_text("-5")
    del sys.modules[project.module]
    assert exported(finish(run)) == []


def test_the_stale_verdict_of_a_format_3_run_is_not_trusted(workspace):
    """The run shipped, and then kept its export through a resume that raised the bar out of reach."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-3-stale-gate", workspace.runs_path / "stored")
    run = workspace.run("stored")
    assert (stages(run)["export"]["state"], len(exported(run))) == ("done", 2)
    with pytest.raises(InputError, match="failed the gate of stage 'export'"):
        choose_export(run, None, force=False)
    finish(run)
    assert (stages(run)["export"]["state"], exported(run), len(exported(run, "withdrawn"))) == ("skipped", [], 2)
    assert len(exported(finish(run, {"pipeline.export.when": "trial.return_mean > 0"}))) == 2
