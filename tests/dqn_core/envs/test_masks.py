import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from dqn_core.algorithms.build import build_algorithm, build_network, make_setup
from dqn_core.algorithms.protocol import Transitions
from dqn_core.diagnostics.env_check import check_env
from dqn_core.envs.actions import random_actions
from dqn_core.envs.spaces import MASK, Spaces
from dqn_core.errors import InputError, SimulatorError
from dqn_core.policy.policy import Policy
from dqn_core.spec.reading.load import load_spec
from dqnflow.launch import plan_run
from tests.support.own_networks import NETWORKS, stored
from tests.support.rough import rough
from tests.support.runs import TINY, finish, train
from tests.support.toys import AGENTS

MASKED = {"action_mask": True}
QUICK = TINY | {"eval.epsilon": 0.3, "stop.steps": 300}


@pytest.mark.parametrize(
    ("source", "more"),
    [
        ("info", {"env.count": 3, "env.stack": 2}),
        ("part", AGENTS["btr"]),
        ("method", {"network.module": f"{NETWORKS}:Features", **AGENTS["rainbow"]}),
    ],
)
def test_no_illegal_action_is_taken_in_prefill_training_evaluation_or_by_the_loaded_policy(workspace, source, more):
    run = train(workspace, rough("Shelves", MASKED, source=source), QUICK | more)
    batch = stored(run)
    (free,) = (values for name, values in batch.observation.items() if name != MASK)
    assert (batch.observation[MASK] == free).all()
    assert (batch.next_observation[MASK].sum(2) == free.sum(2) - 1).all()
    policy = Policy.load(run.policy_path())
    env, taken = policy.make_env(), []
    observation, info = env.reset(seed=0)
    for _ in range(5):
        taken.append(policy.act(observation, mask=info["action_mask"]))
        observation, *_, info = env.step(taken[-1])
    assert sorted(taken) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("agent", [{}, {"double": True}, {"munchausen": {"alpha": 0, "tau": 0.001}}])
def test_the_target_ignores_the_values_of_illegal_actions(agent):
    spec = load_spec(rough("Shelves") | {"agent": agent, "network": {"hidden": []}})
    spaces = Spaces(Box(0, 1, (1,)), Discrete(3), masked=True)
    network = build_network(spec, spaces)
    network.q.head.weight.data.zero_()
    network.q.head.bias.data.copy_(torch.tensor([-4.0, 100.0, -2.0]))
    masks = torch.tensor([[True, False, True], [True, False, False], [False, False, False]])
    now, then = ({"observation": torch.zeros(3, 1), MASK: mask} for mask in (torch.ones(3, 3, dtype=bool), masks))
    batch = Transitions(
        now, torch.zeros(3).long(), torch.ones(3), torch.tensor([0.5, 0.5, 0]), then, None, np.arange(3)
    )
    assert build_algorithm(network, make_setup(spec, spaces)).td_target(batch).tolist() == pytest.approx([0, -1, 1])


def test_a_masked_run_resumes_exactly(workspace):
    whole = train(workspace, rough("Shelves", MASKED), QUICK)
    resumed = finish(train(workspace, rough("Shelves", MASKED), QUICK | {"stop.steps": 203}), {"stop.steps": 300})
    assert resumed.status()["weights_sha256"] == whole.status()["weights_sha256"]


def test_random_actions_are_uniform_over_the_legal_ones():
    space, masks = MultiDiscrete([4, 2], start=[-1, 5]), np.tile(np.int8([1, 0, 0, 1, 0, 1]), (2000, 1))
    actions, counts = np.unique(
        random_actions(space, 2000, np.random.default_rng(0), masks), axis=0, return_counts=True
    )
    assert actions.tolist() == [[-1, 6], [2, 6]]
    assert counts.min() > 900


def test_a_state_without_a_legal_action_is_an_error_by_name(workspace):
    with pytest.raises(SimulatorError, match=r"no legal action in a state that is not terminal.*Shelves-v0"):
        train(workspace, rough("Shelves", MASKED, stuck=True), QUICK)


def test_a_missing_mask_is_an_error_that_says_where_one_is_looked_for(workspace):
    with pytest.raises(SimulatorError, match=r"gave no mask.*action_masks\(\)"):
        train(workspace, rough("Shelves", MASKED, source=None), QUICK)


@pytest.mark.parametrize("source", ["info", "part", "method"])
def test_a_mask_that_is_not_used_gets_a_notice(workspace, source):
    spec = rough("Shelves", source=source)
    assert "set env.action_mask to true" in plan_run(workspace, spec).warnings[0]
    with pytest.raises(SimulatorError, match=r"is taken.*set env\.action_mask to true"):
        check_env(load_spec(spec).env, 100)
    found = check_env(load_spec(spec, {"env.action_mask": True}).env, 100)
    assert (found.episodes, found.deterministic, found.warnings) == (20, True, [])


def test_a_policy_takes_masks_in_batches_and_refuses_bad_ones(workspace):
    policy = Policy.load(train(workspace, rough("Shelves", MASKED, source="part"), QUICK).policy_path())
    only = np.eye(5, dtype=bool)
    assert policy.predict({"free": only}, mask=only).tolist() == [1, 2, 3, 4, 5]
    assert policy.act({"free": only[0], "action_mask": only[3]}) == 4
    for mask, message in [(None, "pass mask="), ([1, 0], "shape"), ([0] * 5, "no legal"), ([0, 2, 3, 4, 1], "hold 1")]:
        with pytest.raises(InputError, match=message):
            policy.act({"free": only[0]}, mask=mask)


@pytest.mark.parametrize(
    ("kwargs", "answers"),
    [({}, [[-1, 6], [1, 5]]), ({"binary": True}, [[[0, 1]], [[1, 1]]]), ({"masked": True}, [None, [1, 6]])],
)
def test_multi_discrete_and_multi_binary_actions_are_learned_with_their_offsets(workspace, kwargs, answers):
    spec = rough("Switches", {"action_mask": "masked" in kwargs}, **kwargs)
    policy = Policy.load(train(workspace, spec, TINY | {"optimizer.lr": 0.02}).policy_path("last"))
    mask = (np.int8([0, 1, 1]), np.int8([0, 1])) if "masked" in kwargs else None
    for cue, answer in enumerate(answers):
        action = policy.act(cue, mask=mask)
        assert action in policy.spaces.action
        assert answer is None or action.tolist() == answer


def test_too_many_combinations_and_masks_of_a_box_are_refused():
    spec = load_spec({"env": {"id": "CartPole-v1"}, "network": {"hidden": [4]}})
    build_network(spec, Spaces(Discrete(2), MultiBinary(12)))
    with pytest.raises(InputError, match=r"over 4,096 combinations.*Set agent.kind to ppo"):
        build_network(spec, Spaces(Discrete(2), MultiBinary(70)))
    with pytest.raises(InputError, match="is for discrete actions"):
        Spaces(Discrete(2), Box(0, 1), masked=True)
