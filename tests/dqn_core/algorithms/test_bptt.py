"""`bptt`: its gradient against differences, what it learns, and its runs."""

import csv
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

from dqn_core.algorithms import BPTT
from dqn_core.algorithms.bptt import barrier_gradient, cost_weights, episode_weights
from dqn_core.algorithms.build import build_network, make_setup
from dqn_core.algorithms.closed_loop import ClosedLoop, PlayedSteps
from dqn_core.algorithms.unrolled import UnrolledController
from dqn_core.control.plants.batch import PlantBatch
from dqn_core.control.plants.columns import Status
from dqn_core.control.plants.episodes import Episodes
from dqn_core.control.plants.probing import plant_of
from dqn_core.errors import InputError
from dqn_core.policy.export import export_policy
from dqn_core.policy.policy import Policy
from dqn_core.runs.documents import write_document
from dqn_core.spec.reading.load import load_spec
from dqnflow.launch import create_run, plan_run
from tests.support.closed_loops import PID, QUICK, ROUND, UNCOMPILED, servo_spec
from tests.support.exports import CompiledPolicy
from tests.support.runs import finish, history, interrupted, opened, train


class OwnBPTT(BPTT):
    def cloning_loss(self, batch):
        return 2 * super().cloning_loss(batch)


def trained(workspace, rounds, overrides=None, **parameters):
    return train(workspace, servo_spec(**parameters), QUICK | {"stop.steps": rounds * ROUND} | (overrides or {}))


def played(run):
    """Fresh episodes under the run's controller, as it is deployed."""
    policy = Policy.load(run.policy_path("last"))
    episodes, controller = Episodes(PlantBatch(plant_of(policy.spec.env)), range(50)), policy.controller()
    controller.reset(episodes=50)
    while episodes.running.any():
        episodes.step(controller.step(episodes.measured))
    return episodes


def final_errors(episodes):
    return np.abs(episodes.signals[:, -2])


def weights(run):
    return run.status()["weights_sha256"]


# The gradient


@pytest.mark.parametrize(
    ("overrides", "kernels"),
    [({}, "native"), ({"network.recurrent": {"size": 4}}, "torch"), (PID | {"controller.tune": True}, None)],
    ids=["plain", "recurrent", "pid"],
)
def test_the_gradient_is_that_of_differences(workspace, overrides, kernels):
    with opened(create_run(workspace, servo_spec(rate=3), None, QUICK | overrides)) as session:
        spec, log = session.spec, session.trainer.log
        setup, network = replace(make_setup(spec, session.spaces), kernels=kernels), build_network(spec, session.spaces)
        algorithm = BPTT(network, setup)
        loop = ClosedLoop(algorithm, network.preprocess, setup, log, None)
    controller, start = UnrolledController(network, 32, 30, algorithm.captured), loop.state()
    generator, parameters = torch.Generator().manual_seed(0), list(network.parameters())
    network.scale_actions(np.array([0.1]))
    network.scale_features(np.random.default_rng(0).normal(size=(50, network.mixing.shape[0])), 1.0)

    def move(direction, length):
        with torch.no_grad():
            torch._foreach_add_(parameters, direction, alpha=length)

    def play():
        loop.load_state(start)
        return loop.play(controller, cut=30)

    move([torch.randn(each.shape, generator=generator) for each in parameters], 0.1)
    stretch = play()
    loop.go_back(controller, -cost_weights(stretch, 30), 0 * stretch.margins)
    factors = np.linspace(0, 1, 32)
    gradients = controller.gradients(30, factors, parameters)
    for index, gradient in enumerate(gradients):
        direction, costs = [torch.zeros_like(each) for each in parameters], []
        direction[index] = gradient / gradient.norm()
        for length in (1e-3, -2e-3):
            move(direction, length)
            costs.append(-(play().rewards * cost_weights(stretch, 30)).sum(0) @ factors)
        move(direction, 1e-3)
        assert (costs[0] - costs[1]) / 2e-3 == pytest.approx(float(gradient.norm()), rel=0.01)


def test_the_last_steps_count_for_more_and_a_failed_episode_goes_on_paying():
    status = np.array([Status.FINISHED, Status.FAILED, Status.RUNNING])
    stretch = PlayedSteps(np.zeros((4, 3)), np.zeros((4, 3, 0)), np.array([7, 6, 0]), np.array([3, 2, 4]), status)
    assert cost_weights(stretch, 10).T.tolist() == [[1, 1, 10, 0], [1, 12, 0, 0], [1, 1, 1, 1]]


def test_the_barrier_pushes_at_the_closest_approach_alone():
    far, near, failed, leaving = [100, 50, 80], [60, 2.5, 4], [60, 30, 0], [1, 3, 50]
    gradient = barrier_gradient(np.array([far, near, failed, leaving], float).T[:, :, None], stake=10)
    assert gradient[:, :, 0].T.tolist() == [[0, 0, 0], [0, -2, 0], [0, 0, -4], [0, 0, 0]]


def test_a_huge_gradient_is_shortened_and_one_that_is_not_finite_is_left_out():
    lengths = np.array([*[2] * 30, 600, 400, np.inf, np.nan, 0])
    assert episode_weights(lengths, lengths == 400).tolist() == [*[1] * 30, 0.01, 0.5, 0, 0, 0]


# What it learns


def test_it_holds_an_unstable_plant_and_reports_the_users_own_reward(workspace):
    run = trained(workspace, 80, growth=2)
    episodes, (*_, (step, reported)) = played(run), history(run, "episode/return")
    assert final_errors(episodes).max() < 0.1
    assert (step, reported) == (80 * ROUND, pytest.approx(episodes.returns.mean(), rel=0.2))
    assert not history(run, "episode/q0")
    assert run.status()["replay"]["size"] == 0


def test_the_units_of_signals_and_rewards_change_nothing(workspace):
    def cost(size, cost):
        units = {"goal": {"min": size / 2, "max": size}, "noise": 0.002 * size}
        return -played(trained(workspace, 20, size=size, cost=cost, **units)).returns.mean() / cost

    assert cost(2.0**-24, 2.0**-80) == pytest.approx(cost(2.0**24, 2.0**80), rel=0.01)


def test_it_keeps_within_a_limit_that_the_reward_pulls_it_over(workspace):
    episodes = played(trained(workspace, 80, ceiling=1.4))
    assert (episodes.status == Status.FINISHED).all()
    assert final_errors(episodes).max() < 0.1


def test_it_finds_its_way_out_of_a_dead_band(workspace):
    assert final_errors(played(trained(workspace, 80, band=1.5))).max() < 0.1


def test_it_tunes_a_pid_and_adds_no_more_than_its_authority(workspace):
    alone = train(workspace, servo_spec(), QUICK | PID | {"controller.authority": 0})
    tuned = trained(workspace, 40, PID | {"controller.authority": 0, "controller.tune": True})
    assert played(tuned).returns.mean() > 0.7 * played(alone).returns.mean()
    assert history(tuned, "train/pid/u/y/kp")[-1][1] > 0.5

    helped, pid = (Policy.load(run.policy_path("last")) for run in (trained(workspace, 10, PID), alone))
    stacks = np.random.default_rng(0).normal(size=(200, 3, 8))
    assert 0.5 < np.abs(helped.predict(stacks) - pid.predict(stacks)).max() <= 1 + 1e-5


def write_log(path):
    """A PI controller's readings and actions."""
    batch = PlantBatch(plant_of(load_spec(servo_spec()).env))
    episodes, total, rows = Episodes(batch, range(8)), 0, []
    for step in range(30):
        y, r = episodes.measured.T
        action, total = 2 * (r - y) + 0.2 * total, total + r - y
        rows += zip(range(8), [step / 10] * 8, y.tolist(), r.tolist(), action.tolist(), strict=True)
        episodes.step(action[:, None])
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("episode", "time", "y", "r", "u"), *sorted(rows)])
    return episodes


def phases(log, rounds):
    return {
        "log": {"task": "import_data", "at": "start", "with": {"file": str(log)}},
        "clone": {"task": "train_epoch", "needs": ["log"], "set": {"init.offline": True}, "until": {"steps": 1600}},
        "easy": {"task": "train_epoch", "needs": ["clone"], "set": {"env.kwargs.load": 0}, "until": {"steps": rounds}},
        "hard": {"task": "train_epoch", "needs": ["easy"], "until": {"steps": rounds}},
    }


def test_it_clones_a_log_and_then_improves_on_it(workspace, tmp_path):
    logged, spec = (
        write_log(tmp_path / "log.csv"),
        servo_spec() | {"pipeline": phases(tmp_path / "log.csv", 20 * ROUND)},
    )
    run = train(workspace, spec, {"train.threads": 1, "pipeline.evaluate": {"task": "evaluate"}})
    cloned, _, last = (value for _, value in history(run, "eval/return_mean"))
    assert cloned == pytest.approx(logged.returns.mean(), rel=0.25)
    assert last > 0.8 * cloned
    assert history(run, "train/horizon")[0][1] == 30


# Runs


@pytest.mark.parametrize("case", ["phases", "long episodes"])
def test_a_resume_from_any_checkpoint_is_bit_identical(workspace, tmp_path, case):
    if case == "phases":
        write_log(tmp_path / "log.csv")
        spec = servo_spec() | {"pipeline": phases(tmp_path / "log.csv", 2 * ROUND)}
        overrides = {"pipeline.clone.until.steps": 96, "network.recurrent": {"size": 4}, "train.kernels": "torch"}
        overrides |= {"train.epoch_steps": 1500}
    else:
        spec, overrides = servo_spec(), QUICK | {"env.plant.duration": 200.1, "env.count": 2, "stop.steps": 10_010}
        overrides |= {"train.epoch_steps": 3000}
    whole, broken = train(workspace, spec, overrides), create_run(workspace, spec, None, overrides)
    assert interrupted(broken) >= 3
    assert (weights(broken), history(broken)) == (weights(whole), history(whole))
    assert {length for _, length in history(whole, "episode/length")} == {30 if case == "phases" else 2001}


def test_a_subclass_trains_as_the_built_in_class_does(workspace):
    own = trained(workspace, 3, {"agent.kind": f"{__name__}:OwnBPTT", "diagnostics.every": ROUND})
    assert played(own).returns == pytest.approx(played(trained(workspace, 3)).returns, rel=0.01)
    assert history(own, "diagnostics/grad_norm/linear.weight")


def test_the_exports_give_the_policys_actions(workspace, tmp_path):
    policy = Policy.load(trained(workspace, 5).policy_path("last"))
    stacks = (
        np.random.default_rng(0).normal(0, np.geomspace(0.01, 100, 50)[:, None, None], (50, 3, 5)).astype(np.float32)
    )
    expected = policy.predict(stacks)
    assert 0 < np.mean(np.abs(expected) == 5) < 0.9
    for format in ("c", "onnx"):
        export_policy(policy, tmp_path / f"policy.{format}", format)
    np.testing.assert_allclose(list(map(CompiledPolicy(tmp_path / "policy.c").act, stacks)), expected, atol=1e-4)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    np.testing.assert_allclose(session.run(None, {session.get_inputs()[0].name: stacks})[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"band": 9}, "changes no later reward"), ({"growth": 40, "size": 1e-3}, "runs away")],
)
def test_a_gradient_that_is_zero_or_not_finite_is_reported(workspace, caplog, parameters, message):
    run = create_run(workspace, servo_spec(), None, QUICK | {"stop.steps": 45 * ROUND})
    record = run.record()
    record["spec"]["env"]["kwargs"] = parameters  # as if the plant had come there only in training
    write_document(run.record_path, record)
    finish(run)
    assert caplog.text.count(message) == 1
    assert np.isfinite(Policy.load(run.policy_path("last")).predict(np.zeros((1, 3, 5)))).all()


# The spec


def test_a_plant_gets_bptt_and_its_settings_from_the_plant(workspace):
    plan = plan_run(workspace, servo_spec())
    spec = plan.spec
    assert (spec.agent.kind, spec.env.stack, plan.warnings) == ("bptt", 3, [])
    assert spec.env.plant.observed == ["y", "r", "e", "e_integral", "u"]
    assert spec.max_steps == spec.optimizer.lr_scale.steps == spec.epoch_steps == 500 * ROUND


def test_a_last_phase_without_a_length_gets_the_usual_one(workspace):
    first = {"task": "train_epoch", "until": {"steps": 900 * ROUND}}
    pipeline = {"first": first, "last": {"task": "train_epoch", "needs": ["first"]}}
    spec = plan_run(workspace, servo_spec() | {"pipeline": pipeline}).spec
    assert spec.max_steps == spec.optimizer.lr_scale.steps == 1400 * ROUND


@pytest.mark.parametrize(
    ("spec", "cause"), [(servo_spec(smooth=0), "changes no later reward"), ({"env": {"plant": UNCOMPILED}}, "compiled")]
)
def test_a_plant_without_a_useful_gradient_gets_sac_and_is_refused_bptt(workspace, caplog, spec, cause):
    caplog.set_level("INFO")
    assert plan_run(workspace, spec).spec.agent.kind == "sac"
    assert cause in caplog.text
    with pytest.raises(InputError, match=cause):
        plan_run(workspace, spec, {"agent.kind": "bptt"})


@pytest.mark.parametrize(
    "overrides", [{"train.overlap": True}, {"replay.prioritized": {}}, {"env": {"plant": None, "id": "Pendulum-v1"}}]
)
def test_what_makes_no_sense_is_refused_by_name(workspace, overrides):
    with pytest.raises(InputError, match=f"{next(iter(overrides))} does not suit bptt"):
        plan_run(workspace, servo_spec(), overrides | {"agent.kind": "bptt"})


def test_keys_of_other_algorithms_and_a_short_run_are_warned_of(workspace):
    too_short, idle = plan_run(workspace, servo_spec(), {"agent.gamma": 0.9, "stop.steps": 20_000}).warnings
    assert "too few" in too_short
    assert idle.startswith("agent.gamma has no effect")
