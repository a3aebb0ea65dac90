"""Learning from recorded data is cautious by default, and only while it is offline."""

import numpy as np
import pytest

from dqn_core.spec.stage_specs import phase_specs
from dqnflow.launch import create_run, plan_run
from tests.support.runs import TINY, finish, history

PHASES = {
    "train": {"task": "train_epoch", "until": {"steps": 100}},
    "online": {"task": "train_epoch", "needs": ["train"], "set": {"init.offline": False}, "until": {"steps": 100}},
}


@pytest.fixture(params=["dqn", "ddpg", "td3", "sac", None])
def logged(request, tmp_path):
    """The overrides of a run on a log, and the key that makes its algorithm cautious."""
    is_box, rng = request.param != "dqn", np.random.default_rng(0)
    actions = rng.uniform(-1, 1, 50) if is_box else rng.integers(2, size=50)
    np.savez(
        tmp_path / "log.npz", obs=rng.random((50, 4 - is_box)), actions=actions, rewards=np.ones(50), dones=np.ones(50)
    )
    overrides = {"init.replay": str(tmp_path / "log.npz"), "env.id": "Pendulum-v1" if is_box else "CartPole-v1"}
    overrides |= {"agent.kind": request.param} if request.param else {}
    return overrides, "behavior_cloning" if is_box else "conservative"


def by_phase(workspace, logged, overrides):
    spec = plan_run(workspace, {}, logged[0] | overrides).spec
    return [getattr(phase.agent, logged[1]) for phase in phase_specs(spec).values()]


def test_only_offline_phases_are_cautious(workspace, logged):
    (weight,) = by_phase(workspace, logged, {"init.offline": True})
    assert weight > 0
    assert by_phase(workspace, logged, {}) == [None]
    assert by_phase(workspace, logged, {"init.offline": True, "pipeline": PHASES}) == [weight, None]
    assert by_phase(workspace, logged, {"pipeline": PHASES, "pipeline.train.set": {"init.offline": True}}) == [
        weight,
        None,
    ]


@pytest.mark.parametrize("logged", ["dqn", "sac"], indirect=True)
def test_what_a_spec_states_holds(workspace, logged):
    key, both = f"agent.{logged[1]}", {"init.offline": True, "pipeline": PHASES}
    assert by_phase(workspace, logged, both | {key: 3}) == [3, 3]
    assert by_phase(workspace, logged, both | {key: None}) == [None, None]
    assert by_phase(workspace, logged, both | {f"pipeline.online.set.{key}": 3})[1] == 3


@pytest.mark.parametrize("logged", ["dqn"], indirect=True)
def test_an_online_phase_that_a_resume_adds_has_no_penalty_in_its_loss(workspace, logged):
    settings = TINY | logged[0] | {"init.offline": True, "pipeline.train.until.steps": 100, "stop.steps": 300}
    run = finish(create_run(workspace, {}, None, settings | {"optimizer.lr": 0.0001, "agent.return_scale": 0.01}))
    losses = dict(history(finish(run, {"pipeline.online": PHASES["online"]}), "train/loss"))
    assert losses[100] > 0.5 > losses[200]  # the penalty of two equal values is ln 2
