"""Several train_epoch stages, and import_data between them."""

import numpy as np
import pytest

from dqn_core.errors import InputError
from dqn_core.planning.amend import amend
from dqn_core.policy.file import read_policy_file
from dqn_core.spec.reading.load import load_spec
from dqnflow.launch import create_run, plan_run
from tests.support.children import outcome_of
from tests.support.hooks import HOOKS, calls_of
from tests.support.own_networks import stored
from tests.support.plants import LEVEL, ONE_ENGINE
from tests.support.runs import TINY_SIZES, UNSCALED, finish, history, interrupted, train

BASE = TINY_SIZES | {"stop.steps": 10_000, "replay.prefill": 60, "replay.capacity": 1000}
EVALUATE = {"task": "evaluate", "every": 100}


def phase(*needs, steps=None, **keys):
    return {"task": "train_epoch", "needs": list(needs), **({"until": {"steps": steps}} if steps else {}), **keys}


def spec_of(env=LEVEL, **pipeline):
    return {"env": {"id": env}, "pipeline": pipeline}


@pytest.fixture
def data(tmp_path):
    """150 transitions of level −5."""
    rows = np.float32([[-5, time] for time in range(151)]) / [1, 2]
    arrays = {"observations": rows[:-1], "next_observations": rows[1:], "actions": np.arange(150) % 2}
    np.savez(path := tmp_path / "log.npz", **arrays, rewards=np.full(150, -5), terminated=np.zeros(150))
    return {"task": "import_data", "with": {"file": str(path)}}


@pytest.mark.parametrize("overlap", [False, True])
def test_phases_that_set_nothing_give_the_weights_of_one(workspace, overlap):
    overrides = BASE | {"train.overlap": overlap, "replay.prioritized": {}}
    one = train(workspace, spec_of("CartPole-v1", train=phase(steps=500)), overrides)
    # The second sets a key without effect, so the trainer is built anew, within a round and an episode.
    second = phase("a", steps=150, set={"gif.fps": 10})
    three = train(workspace, spec_of("CartPole-v1", a=phase(steps=203), b=second, c=phase("b", steps=147)), overrides)
    assert three.status()["weights_sha256"] == one.status()["weights_sha256"]
    assert history(three, "episode/return") == history(one, "episode/return")
    assert history(three, "pipeline/phase") == [(0, 0), (203, 1), (353, 2)]


def test_a_curriculum_changes_the_simulator_and_forgets_the_best_of_the_other(workspace):
    easy = phase(steps=200, set={"env.kwargs.level": 9})
    fixed = {"task": "evaluate", "every": 200, "set": {"env.kwargs.length": 3}}
    run = train(workspace, spec_of(easy=easy, hard=phase("easy", steps=200), evaluate=EVALUATE, fixed=fixed), BASE)
    status, batch = run.status(), stored(run)
    before, after = (part["observation"][:, 0] for part in (batch.observation, batch.next_observation))
    assert before[:, 0].tolist() == [9] * 200 + [1] * 199
    assert (after - before == [0, 1]).all(), "no transition joins the two"
    assert batch.discount[199] == 1, "the open episode was cut, not terminated"
    assert history(run, "eval/return_mean") == [(100, 63), (200, 63), (300, 7), (400, 7)]
    assert history(run, "fixed/return_mean") == [(200, 3), (400, 3)]
    assert (status["best"], status["reason"]) == (
        {"step": 400, "return_mean": 7},
        "reached pipeline.hard.until.steps = 200",
    )
    assert status["stages"]["easy"] == {
        "state": "done",
        "outputs": {"first_step": 0, "last_step": 200, "steps": 200, "episodes": 28, "average_return": 63},
    }


def test_a_simulator_that_allows_one_copy_is_closed_before_the_next_opens(workspace):
    spec = spec_of(ONE_ENGINE, a=phase(steps=50, set={"env.kwargs.level": 1}), b=phase("a", steps=50))
    assert train(workspace, spec, BASE | {"env.kwargs.exclusive": True}).status()["step"] == 100


@pytest.mark.parametrize(
    ("until", "end"),
    [
        ({"episodes": 3}, 121),
        ({"eval_return": 5}, 200),
        ({"average_return": 5, "window": 4}, 128),
        ({"steps": 10}, 110),
    ],
)
def test_until_counts_from_the_start_of_its_phase(workspace, until, end):
    """The first phase has met every one of these rules."""
    spec = spec_of(a=phase(steps=100, set={"env.kwargs.level": 2}), b=phase("a", until=until), evaluate=EVALUATE)
    assert train(workspace, spec, BASE).status()["step"] == end


def test_rates_hold_for_one_phase_and_a_schedule_counts_from_its_start(workspace):
    frozen = {"optimizer.lr": 1e-300, "agent.epsilon": {"start": 0.5, "end": 0, "steps": 100}, "train.batch_size": 5}
    spec = spec_of(a=phase(steps=208), b=phase("a", steps=192, set=frozen), c=phase("b", steps=100))
    run = train(workspace, spec, BASE | UNSCALED | {"save.steps": 16, "save.keep": 100})
    weights = [read_policy_file(run.policy_path(str(step))).sha256 for step in (192, 208, 400, 496)]
    assert weights[0] != weights[1] == weights[2] != weights[3]
    epsilon = dict(history(run, "train/epsilon"))
    assert [epsilon[step] for step in (250, 400, 450)] == pytest.approx([0.5 * (1 - 42 / 100), 0, 0.03])


def test_offline_then_online_and_a_later_import(workspace, data):
    clone = phase("log", steps=100, set={"init.offline": True})
    spec = spec_of(log=data, clone=clone, a=phase("clone", steps=60), more=data, b=phase("a", "more", steps=40))
    run = train(workspace, spec, BASE)
    levels = stored(run).observation["observation"][:, 0, 0].tolist()
    assert levels == [-5] * 150 + [1] * 60 + [-5] * 150 + [1] * 39
    assert history(run, "episode/return")[0] == (107, 7)
    assert history(run, "train/loss")[0][0] == 50, "there is no prefill"
    assert run.status()["stages"]["more"]["outputs"] == {"transitions": 150}


def test_an_import_at_the_start_equals_init_replay(workspace, data):
    overrides = BASE | {"replay.prefill": 200}
    staged = train(workspace, spec_of(log=data, train=phase("log", steps=300)), overrides)
    initial = train(workspace, spec_of(train=phase(steps=300)), overrides | {"init.replay": data["with"]["file"]})
    assert staged.status()["weights_sha256"] == initial.status()["weights_sha256"]


def test_offline_without_a_simulator(workspace, data):
    spec = {"init": {"offline": True}, "pipeline": {"log": data, "train": phase("log", steps=100)}}
    assert train(workspace, spec, BASE | {"replay.capacity": 10}).status()["replay"]["size"] == 150


def test_stopped_after_any_checkpoint_it_ends_as_the_unbroken_run(workspace, data):
    spec = spec_of(
        log=data,
        clone=phase("log", steps=70, set={"init.offline": True, "train.steps_per_update": 1}),
        easy=phase("clone", set={"env.kwargs.level": 3}, until={"eval_return": 20}),
        check={"task": f"{HOOKS}:echo", "needs": ["easy"], "with": {"steps": "${easy.steps}"}},
        hard=phase("check", steps=90, when="check.steps > 10"),
        evaluate={"task": "evaluate", "every": 50, "needs": ["easy", "hard"]},
    )
    overrides = BASE | {"env.count": 2, "train.overlap": True, "replay.prioritized": {}}
    unbroken, broken = train(workspace, spec, overrides), create_run(workspace, spec, None, overrides)
    assert interrupted(broken) >= 8
    assert outcome_of(broken) == outcome_of(unbroken)
    assert [call["step"] for call in calls_of(broken)] == [100], "it runs once, between the phases"
    assert unbroken.status()["step"] == 190
    for run in (broken, unbroken):
        assert run.status()["stages"]["hard"]["conditions"] == [
            {"condition": "check.steps > 10", "value": 30, "passed": True}
        ]


def test_stop_ends_the_run_and_a_resume_that_raises_it_goes_on_with_the_next_phase(workspace):
    ship = {"task": f"{HOOKS}:echo", "at": "end", "needs": ["b"]}
    spec = spec_of(a=phase(steps=200), b=phase("a", steps=200), ship=ship)
    run = train(workspace, spec, BASE | {"stop.steps": 150})
    stages = run.status()["stages"]
    assert [stages[name]["state"] for name in ("a", "b", "ship")] == ["done", "skipped", "skipped"]
    assert stages["b"]["reason"] == "the run reached stop.steps = 150 first"
    finish(run, {"stop.steps": 1000})
    assert run.status()["weights_sha256"] == train(workspace, spec, BASE).status()["weights_sha256"]
    assert [call["step"] for call in calls_of(run)] == [400]


def test_a_gated_phase_is_skipped_with_all_after_it(workspace):
    gated = phase("a", steps=100, when="evaluate.return_mean > 100")
    run = train(workspace, spec_of(a=phase(steps=130), b=gated, c=phase("b"), evaluate=EVALUATE), BASE)
    status = run.status()
    assert (status["state"], status["step"], status["reason"]) == ("finished", 130, "phase 'b' was skipped")
    assert status["stages"]["c"]["reason"] == "it needs 'b', which was skipped"
    assert [step for step, _ in history(run, "eval/return_mean")] == [100, 130]


def test_a_skipped_phase_is_not_trained_for_the_sake_of_a_later_one(workspace):
    between = {"task": "evaluate", "needs": ["a", "b"]}
    spec = spec_of(
        a=phase(steps=100), b=phase("a", steps=50, when="a.steps > 999"), between=between, c=phase("between")
    )
    status = train(workspace, spec, BASE).status()
    assert (status["step"], status["stages"]["b"]["state"], status["stages"]["c"]["state"]) == (
        100,
        "skipped",
        "skipped",
    )


def test_training_longer_can_open_the_gate_of_the_next_phase(workspace):
    check = {"task": "evaluate", "needs": ["a"]}
    spec = spec_of(a=phase(steps=300), check=check, b=phase("a", steps=100, when="check.step > 350"), evaluate=EVALUATE)
    run = train(workspace, spec, BASE)
    assert finish(run, {"pipeline.a.until.steps": 400}).status()["step"] == 500
    assert [step for step, _ in history(run, "check/return_mean")] == [300, 400]
    assert run.status()["best"]["step"] == 500, "the evaluation that repeats is the main one"


def test_a_resume_that_changes_the_evaluations_simulator_chooses_the_best_anew(workspace):
    run = train(workspace, spec_of(a=phase(steps=200), evaluate=EVALUATE), BASE)
    finish(run, {"pipeline.a.until.steps": 300, "pipeline.evaluate.set": {"env.kwargs.length": 2}})
    assert run.status()["best"] == {"step": 300, "return_mean": 2}


def test_a_resume_may_add_or_lengthen_phases_but_not_rewrite_those_that_have_begun(workspace):
    run = train(workspace, spec_of(a=phase(steps=100), b=phase("a", steps=100, set={"env.kwargs.level": 2})), BASE)
    for change in ({"pipeline.b.set": {"env.kwargs.level": 3}}, {"pipeline.a": None}):
        with pytest.raises(InputError, match=r"ha(s|ve) begun"):
            amend(run, change)
    finish(run, {"pipeline.b.until.steps": 150, "pipeline.c": phase("b", steps=50)})
    assert history(run, "pipeline/phase") == [(0, 0), (100, 1), (250, 2)]


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ({"b": phase("a", set={"env.kwargs.size": 3})}, "pipeline.b: its simulator has the spaces"),
        ({"b": phase("a", set={"env.id": "Acrobot-v1"})}, "pipeline.b: its simulator has the spaces"),
        ({"b": phase("a", set={"env.kwargs.levl": 3})}, "pipeline.b: Cannot build"),
        ({"b": phase("a", set={"network.hidden": [3]})}, "pipeline.b: network.hidden cannot hold for this stage"),
        ({"b": phase("a", set={"env.count": 2})}, "env.count cannot hold"),
        ({"b": phase("a", set={"optimizer.rl": 1})}, r"pipeline.b: optimizer.rl: unknown key"),
        ({"b": phase("a", set={"optimizer.lr": -1})}, "must be greater than 0"),
        ({"b": phase("a", set={"init.offline": True})}, "init.offline needs"),
        ({"b": phase("a", until={"eval_return": 1})}, "needs a simulator, and the main evaluation"),
        ({"b": phase("a", until={})}, "until has no rule"),
        ({"b": phase()}, "have no order"),
        ({"b": phase("a"), "c": phase("b")}, "phase 'b' has no 'until'"),
        ({"e": {"task": "evaluate", "until": {"steps": 1}}}, "evaluate takes no 'until'"),
        ({"e": {"task": "evaluate", "for_each": {"optimizer.lr": [1]}}}, "optimizer.lr cannot hold"),
        ({"e": {"task": "evaluate", "for_each": {"env.kwargs.size": [2, 3]}}}, "pipeline.e: its simulator has"),
        ({"e": {"task": "evaluate", "for_each": {"seed": list(range(257))}}}, "257 combinations"),
        ({"e": {"task": "evaluate", "for_each": {"seed": []}}}, "0 combinations"),
        ({"e": {"task": "evaluate", "for_each": {"eval.epsilon": [0]}, "with": {"epsilon": 1}}}, "Give it once"),
        ({"e": {"task": "report", "when": "a.steps != a.episodes"}}, "only be compared with a constant"),
        ({"e": {"task": "report", "when": "aa.steps > 1"}}, "unknown stage 'aa'. Did you mean 'a'"),
        ({"e": {"task": "report", "when": "a.stepz > 1"}}, "no output 'stepz'. Did you mean 'steps'"),
        ({"e": {"task": "evaluate", "set": {"env.kwargs.level": "${a.steps}"}}}, "filled in only in 'with'"),
        ({"e": {"task": "export", "with": {"format": "zip"}}}, "pipeline.e.with.format"),
        ({"e": {"task": "export", "with": {"checkpoint": 100}}}, "no rule of `save` keeps any"),
        ({"e": {"task": "register", "with": {"alias": "latest"}}}, "MLflow reserves"),
        ({"log": {"task": "import_data"}}, "pipeline.log.with.file: is missing"),
        ({"log": {"task": "import_data", "with": {"file": "none.npz"}}}, "not a readable .npz"),
    ],
)
def test_what_cannot_hold_is_refused_before_a_run_exists(workspace, pipeline, message):
    with pytest.raises(InputError, match=message):
        create_run(workspace, spec_of(a=phase(steps=10), **pipeline), None, BASE)
    assert workspace.names() == []


def test_the_plan_warns_of_what_is_probably_a_mistake(workspace):
    typo = {"task": f"{HOOKS}:echo", "at": "end", "with": {"x": "${evalute.return_mean}"}}
    text = " ".join(plan_run(workspace, spec_of(a=phase(steps=20_000), evaluate=EVALUATE, typo=typo), BASE).warnings)
    assert "Did you mean 'evaluate'" in text
    assert "ends the run at 10,000" in text
    endless = plan_run(workspace, spec_of(a=phase(until={"average_return": 1})))
    assert "however long that takes" in " ".join(endless.warnings)


@pytest.mark.parametrize(
    ("phases", "stop", "last_steps", "epoch"),
    [
        ({"a": phase()}, 100_000, None, 5_000),
        ({"a": phase(steps=5_000), "b": phase("a")}, 100_000, None, 5_000),
        ({"a": phase(steps=160_000)}, None, 160_000, 8_000),
        ({"a": phase(steps=100_000), "b": phase("a", steps=60_000)}, None, 60_000, 8_000),
        ({"a": phase(steps=100_000), "b": phase("a")}, None, 100_000, 10_000),
        ({"a": phase(until={"average_return": 9}), "b": phase("a")}, None, 100_000, 5_000),
    ],
)
def test_the_default_length_never_cuts_a_phase_short(phases, stop, last_steps, epoch):
    spec = load_spec(spec_of(**phases))
    until = spec.pipeline[list(phases)[-1]].until
    assert (spec.stop.steps, until and until.steps, spec.epoch_steps) == (stop, last_steps, epoch)
    assert load_spec(spec.to_json()) == spec
    assert load_spec(spec_of(**phases), {"stop.steps": 100_000}).stop.steps == 100_000


@pytest.mark.parametrize(
    ("stop", "gate", "state"),
    [
        ({"stop.steps": 80}, [], "skipped"),
        ({"stop.steps": 150}, [], "skipped"),
        ({"stop.episodes": 3}, [], "skipped"),
        ({"stop.episode_return": 1}, [], "skipped"),
        ({"stop.episode_return": 14}, [], "done"),
        ({"stop.steps": 200}, [], "done"),
        ({"stop.steps": 80}, ["evaluate.return_mean > 0"], "done"),
    ],
)
def test_a_run_whose_phases_were_cut_short_ships_only_through_a_gate(workspace, stop, gate, state):
    """Episodes return 7 in the first phase, and 14 in the second."""
    ship = {"task": "export", "at": "end", "when": gate, "with": {"format": "c"}}
    second = phase("a", steps=100, set={"env.kwargs.level": 2})
    run = train(workspace, spec_of(a=phase(steps=100), b=second, evaluate=EVALUATE, ship=ship), BASE | stop)
    assert run.status()["stages"]["ship"]["state"] == state
    assert any(run.artifacts_path.glob("exports/*")) == (state == "done")
    finish(run, dict.fromkeys(stop))
    assert run.status()["stages"]["ship"]["outputs"]["file"] == "exports/ship-000000200.c"


def test_the_best_policy_is_not_that_of_an_earlier_phase_when_the_last_is_not_evaluated(workspace):
    spec = spec_of(a=phase(steps=100), b=phase("a", steps=100), evaluate=EVALUATE | {"needs": ["a"]})
    assert read_policy_file(train(workspace, spec, BASE).policy_path("best")).step == 200
