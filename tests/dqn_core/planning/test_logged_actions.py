import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from dqn_core.algorithms.build import build_network
from dqn_core.envs.spaces import Spaces
from dqn_core.errors import InputError
from dqn_core.networks.tensors import weights_of
from dqn_core.policy.evaluation import evaluate
from dqn_core.policy.export import export_policy
from dqn_core.policy.opening import open_policy
from dqn_core.policy.policy import Policy
from dqn_core.spec.reading.load import load_spec
from tests.support.exports import CompiledPolicy
from tests.support.runs import NO_REPORTS, finish, train

OFFLINE = {
    "init": {"replay": "log.npz", "offline": True},
    "device": "cpu",
    "network": {"hidden": [16]},
    "optimizer": {"lr": 0.01},
    "agent": {"gamma": 0.5, "n_step": 1, "conservative": 0, "target": {"period": 32}},
    "train": {"steps_per_update": 1, "batch_size": 32, "round_steps": 32},
    "stop": {"steps": 320},
}
BRIEF = NO_REPORTS | {"stop.steps": 32}
ON_A_HILL = BRIEF | {"env.id": "MountainCar-v0", "eval.episodes": 1, "eval.max_episode_steps": 5}
STATES = np.linspace(-1, 1, 21, dtype=np.float32)[:, None].repeat(2, 1)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_log(actions, name="log.npz"):
    """The second action costs 1 and the others 2, so any action that was never taken looks better than all."""
    taken = np.arange(120) % len(actions)
    states = np.random.default_rng(0).uniform(-1, 1, (2, 120, 2)).astype(np.float32)
    columns = {"actions": np.array(actions)[taken], "rewards": (taken == 1) - 2.0, "terminated": 0 * taken}
    np.savez(name, observations=states[0], next_observations=states[1], **columns)


@pytest.mark.parametrize(
    ("actions", "overrides"),
    [
        ([0, 50, 100], {}),
        ([-7, -3, 4], {"agent.double": True, "network.dueling": True}),
        ([-100_000, 65_535, 200_000], {}),
        ([[0, 2], [1, 0], [2, 2]], {}),
        ([[0, 0, 0], [50, 100, 0], [100, 50, 100]], {}),
        ([2, 5], {"init.action_space": {"type": "discrete", "n": 9}}),
    ],
)
def test_targets_the_policy_and_its_c_code_keep_to_the_logged_actions(workspace, tmp_path, actions, overrides):
    write_log(actions)
    policy = Policy.load(train(workspace, OFFLINE, NO_REPORTS | overrides).policy_path("last"))
    assert policy.predict(STATES).tolist() == [actions[1]] * len(STATES)
    assert np.array_equal(policy.act(STATES[0]), actions[1])
    assert policy.values({"observation": STATES[:, None]}) == pytest.approx(-1 / (1 - 0.5), abs=0.2)
    export_policy(policy, tmp_path / "policy.c", "c")
    compiled = CompiledPolicy(tmp_path / "policy.c", np.size(actions[1]))
    assert compiled.act(STATES[0]).tolist() == np.ravel(actions[1]).tolist()


@pytest.mark.parametrize(("masked", "format"), [(False, "pt2"), (True, "onnx"), (True, "c")])
def test_an_unlogged_action_is_picked_only_where_no_logged_one_is_legal(tmp_path, masked, format):
    spec = load_spec(OFFLINE, {"env.action_mask": masked})
    spaces = Spaces(Box(-1, 1, (2,)), Discrete(4, start=10), masked, logged=((11,), (13,)))
    weights = weights_of(build_network(spec, spaces))
    weights["q.head.bias"][:] = [300, 0, 200, 100]
    policy, path, states = Policy(spec, spaces, weights), tmp_path / f"policy.{format}", STATES[:3]
    masks = np.int8([[1, 1, 1, 1], [1, 1, 1, 0], [0, 0, 1, 0]]) if masked else None
    assert export_policy(policy, path, format)["logged_actions"] == [11, 13]
    if format == "pt2":
        found = torch.export.load(path).module()(torch.from_numpy(states))
    elif format == "onnx":
        (found,) = onnxruntime.InferenceSession(path).run(None, {"observation": states, "mask": masks})
    else:
        found = np.concatenate(list(map(CompiledPolicy(path).act, states, masks)))
    assert found.tolist() == policy.predict(states, masks).tolist() == ([13, 11, 12] if masked else [13] * 3)


def test_a_simulators_other_actions_wait_until_a_run_goes_online(workspace):
    write_log([0, 2])
    phases = {"pipeline.train": None, "pipeline.clone": {"task": "train_epoch", "until": {"steps": 320}}}
    run = train(workspace, OFFLINE, ON_A_HILL | phases | {"stop.steps": 320}, "offline")
    policy, _ = open_policy(run.policy_path("last"), run.record()["spec"], {})
    taken = []
    evaluate(policy, policy.spec.eval, 0, lambda step: taken.append(int(step.action)))
    assert taken == [2] * 5

    from_its_replay = train(workspace, OFFLINE, BRIEF | {"init.replay": "offline"})
    assert Policy.load(from_its_replay.policy_path("last")).spaces.logged == ((0,), (2,))
    warm = train(workspace, OFFLINE, ON_A_HILL | {"init.weights": "offline", "init.offline": False})
    online = {"task": "train_epoch", "needs": ["clone"], "set": {"init.offline": False}}
    for each in (warm, finish(run, {"pipeline.online": online, "stop.steps": 352})):
        assert Policy.load(each.policy_path("last")).spaces.logged is None


def test_later_data_and_weights_with_other_actions_are_refused(workspace):
    write_log([0, 5_000, 10_000])
    write_log([0, 6_000, 10_000], "other.npz")
    run = train(workspace, OFFLINE, BRIEF, "first")
    with pytest.raises(InputError, match="the logged actions, which its outputs stand for"):
        train(workspace, OFFLINE, BRIEF | {"init.replay": "other.npz", "init.weights": "first"})
    more = {"task": "import_data", "with": {"file": "other.npz"}}
    with pytest.raises(InputError, match="has the action 6000, but this run picks only"):
        finish(run, {"pipeline.more": more, "stop.steps": 64})
