"""Training with the spec's `controller`."""

import numpy as np
import pandas as pd
import pytest
import torch

from dqn_core.control.trials.pid import pid_controller
from dqn_core.errors import InputError
from dqn_core.policy.file import read_policy_file
from dqn_core.policy.policy import Policy
from dqn_core.spec.reading.load import load_spec
from dqnflow.launch import create_run, read_spec
from tests.support.controllers import LOADED, PID, closed_loop, random_policy
from tests.support.runs import NO_REPORTS, finish, history, opened, train

SPEC = {"env": {"plant": LOADED}, "device": "cpu"}
SHORT = NO_REPORTS | PID | {"controller.tune": True, "network.hidden": [8], "eval.episodes": 1, "stop.steps": 128}
SHORT |= {"replay.prefill": 32, "train.round_steps": 32, "train.batch_size": 16, "train.kernels": "torch"}
QUIET = {"env.kwargs": {"noise": 0, "goal": 2, "weight": -2}, "env.plant.duration": 30}


def last_policy(run):
    return Policy.load(run.policy_path("last"))


@pytest.mark.parametrize("kind", ["td3", "sac", "ppo"])
def test_a_constant_load_leaves_no_error_whatever_the_network_adds(kind):
    errors = {}
    for ki in (1, 0):
        policy = random_policy(PID | QUIET | {"agent.kind": kind, "controller.pid.u.ki": ki})
        errors[ki] = abs(closed_loop(policy)["e"][-1])
    assert errors[1] < 1e-5
    assert errors[0] > 0.5


@pytest.mark.parametrize("kind", ["td3", "sac", "ppo"])
@pytest.mark.parametrize("authority", [0, 0.05])
def test_the_network_adds_at_most_its_share_of_the_range(kind, authority):
    policy = random_policy(PID | {"agent.kind": kind, "controller.authority": authority}, size=5)
    whole, alone = policy.controller(), pid_controller(policy.spec.env.plant, policy.spec.env.plant.loops)
    added = [
        whole.step(readings) - alone.step(readings) for readings in np.random.default_rng(0).normal(0, 0.5, (40, 3))
    ]
    assert np.abs(added).max() == pytest.approx(10 * authority, abs=1e-5)


@pytest.mark.parametrize("kind", ["ddpg", "td3", "sac", "ppo"])
def test_gains_are_trained_reported_and_resumed_exactly(workspace, kind):
    overrides = SHORT | {"agent.kind": kind} | ({"replay.prefill": 0} if kind == "ppo" else {})
    whole, broken = train(workspace, SPEC, overrides), create_run(workspace, SPEC, None, overrides)
    with opened(broken) as session:
        session.train_until(88)
        session.checkpoint()
    assert finish(broken).status()["weights_sha256"] == whole.status()["weights_sha256"]
    assert history(broken) == history(whole)
    (loop,) = last_policy(whole).controller().loops
    assert loop.kp != 0.5
    assert history(whole, "train/pid/u/y/kp")[-1][1] == pytest.approx(loop.kp, rel=0.1)


def test_exploration_stays_around_the_pid_from_the_first_step(workspace):
    overrides = SHORT | {"agent.kind": "sac", "controller.tune": False, "controller.authority": 0.02}
    with opened(create_run(workspace, SPEC, None, overrides)) as session:
        session.train_until(64)
        log, rows = session.trainer.log, np.arange(64)
        observations, actions = (log.columns[name].read(0 * rows, rows) for name in ("observation", "action"))
    departures = actions[:, 0] - observations[:, -3:] @ [0.5, 1, 0.05]
    assert 0.1 < abs(departures[:32]).max() <= 0.2 + 1e-5


def test_cloning_a_log_finds_the_gains_that_wrote_it(workspace, tmp_path):
    writer = random_policy({"controller.pid.u": {"kp": 1, "ki": 2}, "controller.authority": 0, "env.kwargs.noise": 0})
    episodes = [pd.DataFrame(closed_loop(writer, seed)).assign(episode=seed) for seed in range(6)]
    log = pd.concat(episode.assign(u=episode.u.shift(-1).ffill()) for episode in episodes)
    log[["episode", "time", "y", "r", "load", "u"]].to_csv(tmp_path / "log.csv", index=False)
    overrides = SHORT | {"agent.kind": "td3", "controller.pid.u.kd": 0, "controller.authority": 0, "stop.steps": 600}
    overrides |= {"init.replay": str(tmp_path / "log.csv"), "init.offline": True, "agent.behavior_cloning": 1e-4}
    (loop,) = last_policy(train(workspace, SPEC, overrides | {"optimizer.lr": 0.02})).controller().loops
    assert (loop.kp, loop.ki) == pytest.approx((1, 2), rel=0.05)


@pytest.mark.parametrize("mean", [0.95, -1.1])
def test_ppo_gives_an_action_on_a_bound_the_probability_of_all_beyond_it(mean):
    distribution, means = random_policy(PID | {"agent.kind": "ppo"}).network.distribution, torch.full((20_000, 1), mean)
    actions = distribution.sample(means, {}, torch.tensor(distribution.noise(len(means), np.random.default_rng(0))))
    probabilities = distribution.evaluate(means, {}, distribution.encode(actions))[0].exp().numpy()
    is_on_bound = actions.numpy()[:, 0] == 5 * np.sign(mean)
    assert probabilities[is_on_bound][0] == pytest.approx(is_on_bound.mean(), abs=0.02)


def test_weights_are_refused_under_other_gains(workspace):
    first = train(workspace, SPEC, SHORT | {"agent.kind": "td3", "stop.steps": 32})
    with pytest.raises(InputError, match=r"another value of controller\.pid\.u\.ki"):
        create_run(workspace, SPEC, None, SHORT | {"init.weights": first.name, "controller.pid.u.ki": 3})


@pytest.mark.parametrize("kind", ["sac", "ppo"])
def test_a_pid_with_nothing_to_learn_gets_a_short_run(kind):
    alone = PID | {"agent.kind": kind, "controller.authority": 0}
    assert read_spec(SPEC, alone).max_steps < 3000 < read_spec(SPEC, alone | {"controller.tune": True}).max_steps


def test_an_algorithm_that_does_not_know_the_pid_is_refused():
    with pytest.raises(InputError, match="controller is for"):
        random_policy(PID | {"agent.kind": "examples.algorithms.naf:Naf"})


@pytest.mark.learning
@pytest.mark.parametrize(
    ("kind", "steps"), [("ddpg", 4000), ("td3", 4000), ("sac", 4000), ("ppo", 24_000), ("bptt", 200_000)]
)
def test_tuning_improves_weak_gains(workspace, kind, steps):
    overrides = NO_REPORTS | {"agent.kind": kind, "stop.steps": steps, "controller.pid.u": {"kp": 0.3, "ki": 0.5}}
    overrides |= {"controller.authority": 0}
    tuned = last_policy(train(workspace, SPEC, overrides | {"controller.tune": True}))
    costs = [
        sum(np.square(closed_loop(each, seed)["e"]).sum() for seed in range(10))
        for each in (tuned, random_policy(overrides))
    ]
    assert costs[0] < 0.8 * costs[1]


@pytest.mark.learning
def test_a_network_that_bptt_has_trained_on_top_leaves_no_error_under_a_load_that_it_never_met(workspace):
    run = train(workspace, SPEC, NO_REPORTS | PID | {"agent.kind": "bptt", "stop.steps": 100_000})
    policy = last_policy(run)
    spec = load_spec(policy.spec.to_json(), QUIET | {"env.kwargs.weight": -3})
    alone = closed_loop(random_policy(PID | QUIET | {"controller.authority": 0, "env.kwargs.weight": -3}))["e"]
    errors = closed_loop(Policy.with_spec(read_policy_file(run.policy_path("last")), spec))["e"]
    assert np.square(errors).sum() < 0.8 * np.square(alone).sum()
    assert abs(errors[-1]) < 1e-5
