"""A policy's state between steps, its stack and its memory, is the same wherever it is played."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

from dqn_core.control.trials.scenario import simulate_scenario
from dqn_core.errors import InputError
from dqn_core.networks.tensors import weights_of
from dqn_core.policy.evaluation import evaluate
from dqn_core.policy.export import export_policy
from dqn_core.policy.file import PolicyFile
from dqn_core.policy.gif import record_gif
from dqn_core.spec.evaluation import EvalSpec, GifSpec
from dqn_core.spec.task_arguments import Simulate
from dqn_tasks.tracking.models import model_options
from tests.support.cues import CUE
from tests.support.exports import DISCRETE_ACTIONS, STRICT, leaves, run, scrambled
from tests.support.loops import LOOPS
from tests.support.own_code import batched, noise_spec

RECURRENT = {"network.recurrent": {"size": 6}}
POLICIES = {
    "dqn": lambda: scrambled(noise_spec("discrete", "from_five"), RECURRENT | {"network.dueling": True}),
    "iqn": lambda: scrambled(noise_spec(), RECURRENT | {"agent.loss": "iqn"}),
    "masks": lambda: scrambled(
        noise_spec("tuple", stack=2), RECURRENT, DISCRETE_ACTIONS["multi_discrete"], masked=True
    ),
    "sac": lambda: scrambled(noise_spec("vector", "uneven"), RECURRENT | {"agent.kind": "sac"}),
    "stack": lambda: scrambled(noise_spec("tuple", "matrix", stack=3)),
}
STEPS = 12

CALLER = """
#include <stdio.h>
#include "policy.h"

int main(void)
{
    policy_state state;
    float measured[POLICY_MEASURED_SIZE], action[POLICY_ACTION_SIZE];
    int first, i;
    while (scanf("%d", &first) == 1) {
        if (first) policy_reset(&state);
        for (i = 0; i < POLICY_MEASURED_SIZE; i++) if (scanf("%f", &measured[i]) != 1) return 1;
#ifdef POLICY_MASK_SIZE
        unsigned char mask[POLICY_MASK_SIZE];
        for (i = 0; i < POLICY_MASK_SIZE; i++) if (scanf("%hhu", &mask[i]) != 1) return 1;
        policy_step_masked(&state, measured, mask, action);
#else
        policy_step(&state, measured, action);
#endif
        for (i = 0; i < POLICY_ACTION_SIZE; i++) printf("%.9g ", (double)action[i]);
    }
    return 0;
}
"""


def played(policy):
    """Three episodes' observations and masks, and the actions of `act`, shaped (episodes, steps, ...)."""
    space, rng = policy.spaces.observation, np.random.default_rng(0)
    space.seed(0)
    episodes = [[space.sample() for _ in range(STEPS)] for _ in range(3)]
    masks = np.full((3, STEPS), None)
    if policy.spaces.masked:
        masks = (rng.random((3, STEPS, 8)) < 0.7).astype(np.int8) | np.int8([1, 0, 1, 0, 0, 1, 1, 0])

    def actions(resets):
        for episode, flags in zip(episodes, masks, strict=True):
            for step, (observation, mask) in enumerate(zip(episode, flags, strict=True)):
                if step in resets:
                    policy.reset()
                yield policy.act(observation, mask)

    wanted, forgetful = np.array([*actions([0])]), np.array([*actions(range(STEPS))])
    assert not np.allclose(wanted, forgetful, atol=1e-3)
    return episodes, masks, wanted.reshape(3, STEPS, *wanted.shape[1:])


def assert_plays_like_act(policy, step):
    """Play the episodes side by side with `step(observations, state, *mask)`, which gives actions and a state."""
    (episodes, masks, wanted), stack = played(policy), policy.spec.env.stack
    state = np.zeros((3, policy.network.memory_size), np.float32)
    for now in range(STEPS):
        stacks = [[episode[max(0, now - age)] for age in reversed(range(stack))] for episode in episodes]
        observations = batched([batched(frames) if stack > 1 else frames[0] for frames in stacks])
        actions, state = step(observations, state, *[masks[:, now]] * policy.spaces.masked)
        np.testing.assert_allclose(actions, wanted[:, now], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", POLICIES)
def test_c_steps_like_act_and_a_bad_observation_leaves_its_state(tmp_path, name):
    episodes, masks, wanted = played(policy := POLICIES[name]())
    export_policy(policy, tmp_path / "policy.c", "c")
    (tmp_path / "main.c").write_text(CALLER)
    run("gcc", "-std=c99", *STRICT, tmp_path / "main.c", tmp_path / "policy.c", "-o", tmp_path / "main", "-lm")
    numbers = []
    for episode, step in np.ndindex(3, STEPS):
        measured = np.concatenate([np.ravel(leaf) for leaf in leaves(episodes[episode][step])]).tolist()
        mask = masks[episode, step].tolist() if policy.spaces.masked else []
        numbers += [int(step == 0), *measured[:-1], "nan", *mask, 0, *measured, *mask]
    found = np.array(run(tmp_path / "main", given=" ".join(map(str, numbers))).split(), float).reshape(3, STEPS, 2, -1)
    assert np.isnan(found[:, :, 0]).all()
    np.testing.assert_allclose(found[:, :, 1], wanted.reshape(3, STEPS, -1), rtol=1e-5, atol=1e-4)
    assert ("policy_act" in (tmp_path / "policy.h").read_text()) == (name == "stack")


def test_two_policies_link_where_policy_act_alone_is_renamed(tmp_path):
    export_policy(POLICIES["stack"](), tmp_path / "policy.c", "c")
    run(
        "gcc", "-std=c99", *STRICT, "-fPIC", "-Dpolicy_act=left", "-c", tmp_path / "policy.c", "-o", tmp_path / "left.o"
    )
    run("gcc", "-shared", "-fPIC", tmp_path / "left.o", tmp_path / "policy.c", "-o", tmp_path / "both.so", "-lm")


@pytest.mark.parametrize("name", ["masks", "sac"])
def test_the_graphs_take_and_give_the_state(tmp_path, name):
    policy = POLICIES[name]()
    description = export_policy(policy, tmp_path / "policy.pt2", "pt2")
    assert description["recurrent_state"] == f"float32[batch, {policy.network.memory_size}]"
    assert any("pass zeros" in line for line in description["instructions"])
    program = torch.export.load(tmp_path / "policy.pt2").module()

    def as_tensors(nest):
        return tuple(map(as_tensors, nest)) if isinstance(nest, tuple) else torch.as_tensor(nest)

    assert_plays_like_act(policy, lambda *inputs: program(*as_tensors(inputs)))

    export_policy(policy, tmp_path / "policy.onnx", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    names = [*policy.spaces.observation_parts, "recurrent_state", "mask"]
    outputs = ["action", "next_recurrent_state"]
    assert_plays_like_act(policy, lambda *inputs: session.run(outputs, dict(zip(names, leaves(inputs), strict=False))))


def test_predict_and_mlflows_model_take_and_give_the_state(tmp_path):
    import mlflow

    policy = POLICIES["sac"]()
    file = PolicyFile(policy.spec.to_json(), policy.spaces.to_json(), 0, weights_of(policy.network))
    (tmp_path / "trained.safetensors").write_bytes(file.to_bytes())
    options = model_options(tmp_path / "trained.safetensors", tmp_path) | {"code_paths": None}
    mlflow.pyfunc.save_model(tmp_path / "model", **options)
    model = mlflow.pyfunc.load_model(tmp_path / "model")
    for step in (
        lambda seen, state: policy.predict(seen, recurrent_state=state),
        lambda seen, state: model.predict({"observation": seen, "recurrent_state": state} if state.any() else seen),
        lambda seen, state: model.predict(pd.DataFrame({"obs": seen.tolist(), "recurrent_state": state.tolist()})),
    ):
        assert_plays_like_act(policy, lambda *inputs, step=step: step(*inputs).values())


@pytest.mark.parametrize("state", [np.zeros((2, 3)), np.full((2, 10), np.nan), "none", [[1], [1, 2]]])
def test_a_state_that_does_not_fit_is_refused(state):
    with pytest.raises(InputError, match=r"recurrent_state must be finite numbers shaped \(2, 10\)"):
        POLICIES["sac"]().predict(np.zeros((2, 3)), recurrent_state=state)
    with pytest.raises(InputError, match="takes no recurrent_state"):
        scrambled(noise_spec()).predict(np.zeros((2, 3)), recurrent_state=state)


def test_evaluation_and_gifs_act_like_act_in_each_episode(tmp_path):
    spec = {"env": {"id": CUE, "kwargs": {"continuous": True}, "count": 3}, "agent": {"kind": "td3"}}
    policy, episodes = scrambled(spec, RECURRENT), {}

    def watch(transition):
        step = (transition.observation["observation"].copy(), transition.action)
        episodes.setdefault((source, transition.episode), []).append(step)

    source = "evaluation"
    evaluate(policy, EvalSpec(episodes=8), 0, watch)
    source = "gif"
    record_gif(policy, tmp_path / "policy.gif", GifSpec(), EvalSpec(), 0, watch)
    assert len(episodes) == 9
    for steps in episodes.values():
        policy.reset()
        observations, actions = zip(*steps, strict=True)
        np.testing.assert_allclose([policy.act(observation) for observation in observations], actions, atol=1e-5)


def test_simulate_and_the_controller_act_like_act_in_each_episode(tmp_path):
    policy = scrambled({"env": {"id": f"{LOOPS}:Lag-v0", "kwargs": {"steps": 9}}, "agent": {"kind": "td3"}}, RECURRENT)
    speeds = []
    simulate_scenario(
        policy.spec,
        policy,
        policy.spec.env,
        Simulate(episodes=2),
        0,
        {},
        tmp_path,
        lambda _, signals: speeds.append(signals["speed"]),
    )
    env, controller = policy.make_env(), policy.controller()
    for start, step in ((policy.reset, policy.act), (controller.reset, controller.step)):
        start()
        seen = [env.reset()[0]]
        for _ in range(9):
            seen.append(env.step(step(seen[-1]))[0])
        np.testing.assert_allclose(speeds, [np.array(seen)[:, 0]] * 2, atol=1e-6)
