"""PPO's arithmetic against values worked out by hand and against Stable-Baselines3, and PPO in whole runs."""

import inspect
import math
import shutil

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from dqn_core.algorithms import PPO, Transitions
from dqn_core.algorithms.ppo import clipped_objective, generalized_advantages
from dqn_core.algorithms.random_data import random_transitions
from dqn_core.envs.spaces import MASK
from dqn_core.errors import InputError
from dqn_core.networks.distributions import Categoricals, SquashedGaussian
from dqn_core.networks.tensors import weights_of
from dqn_core.policy.export import export_policy
from dqn_core.policy.policy import Policy
from dqn_core.replay import Batch
from dqnflow.launch import create_run, plan_run
from tests.support.algorithms import VECTOR, agent_for, always
from tests.support.exports import DISCRETE_ACTIONS, CompiledPolicy, masked_case, scrambled
from tests.support.own_code import noise_spec, sample_batch
from tests.support.rough import rough
from tests.support.runs import NO_REPORTS, cut_at, fingerprint, finish, history, interrupted, opened, train
from tests.support.toys import COUNTER, RECALL

SMALL = {
    **NO_REPORTS,
    "device": "cpu",
    "agent.kind": "ppo",
    "agent.ppo.epochs": 2,
    "network.hidden": [16],
    "env.count": 2,
    "train.threads": 1,
    "train": {"round_steps": 32, "batch_size": 16, "epoch_steps": 200, "log_every": 50, "kernels": "torch"},
    "eval": {"episodes": 2, "max_episode_steps": 30, "q_states": 16},
    "stop.steps": 200,
}
LEARNS = SMALL | {"optimizer.lr": 0.02, "stop.steps": 800, "train.epoch_steps": 800}
UNSCALED = {"agent.kind": "ppo", "network.normalize": False, "agent.return_scale": None}
CARTPOLE = {"env": {"id": "CartPole-v1"}}
ACTIONS = {
    "discrete": Discrete(3),
    "multi_discrete": MultiDiscrete([3, 3, 2]),
    "box": Box(np.float32([0, -1]), np.float32([4, 1])),
}


def test_advantages_are_those_worked_out_by_hand():
    errors = np.array([[1.0, 2], [2, -4], [4, 8]])
    decay = np.array([[0.5, 0.25], [0.5, 0], [0.5, 0.25]])
    assert generalized_advantages(errors, decay).tolist() == [[3, 1], [4, -4], [4, 8]]


def test_the_objective_gains_nothing_from_a_ratio_beyond_the_clip_but_pays_for_one():
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.1]), torch.tensor([2.0, 2, -2, -2, 2])
    assert clipped_objective(ratio, advantage, 0.2).tolist() == pytest.approx([2.4, 1, -3, -1.6, 2.2])


@pytest.mark.parametrize(
    ("truncate", "expected"),
    [
        # The observations are 100, 101, 102, then 103 as the episode ends; and 200, 201, then 202 as the round ends.
        # V(s) = s, so δ = 1 + s′ / 2 − s is −48.5, −49, −49.5, −98.5 and −99, and Â = δ + Â′ / 4 within an episode.
        (True, [-63.84375, -61.375, -49.5, -123.25, -99]),
        (False, [-67.0625, -74.25, -101, -123.25, -99]),  # the third δ is 1 − 102
    ],
)
def test_a_time_limit_and_the_end_of_a_round_bootstrap_and_a_terminal_state_does_not(workspace, truncate, expected):
    settings = {"agent.gamma": 0.5, "agent.ppo": {"gae_lambda": 0.5, "epochs": 1}, "network.hidden": []}
    settings |= {"train.round_steps": 10, "train.batch_size": 10}
    spec = {"env": {"id": COUNTER, "kwargs": {"truncate": truncate}}}
    with opened(create_run(workspace, spec, None, SMALL | UNSCALED | settings)) as session:
        always(session.trainer.network.critic, [0.0], 1.0)
        session.train_until(10)
        (batch,) = session.trainer.experience.batches()
    order = batch.replay_steps.argsort()
    assert batch.extra["advantage"][order].tolist() == np.repeat(expected, 2).tolist()
    assert (batch.extra["return"] - batch.extra["advantage"]).tolist() == batch.inputs["observation"].ravel().tolist()


class Idle(gym.Env):
    observation_space = VECTOR

    def __init__(self, action_space):
        self.action_space = action_space


@pytest.mark.parametrize("kernels", ["torch", "native"])
@pytest.mark.parametrize("name", ACTIONS)
def test_advantages_and_updates_are_those_of_stable_baselines3(name, kernels):
    sb3 = pytest.importorskip("stable_baselines3")
    space, steps, count, epochs = ACTIONS[name], 12, 2, 4
    settings = {
        "agent.ppo": {"clip": 0.05, "entropy_weight": 0.1, "gae_lambda": 0.9, "value_weight": 0.5},
        "optimizer": {"lr": 0.02, "eps": 1e-5, "max_grad_norm": 0.5},
        "network": {"hidden": [8], "activation": "tanh"},
        "agent.gamma": 0.95,
        "env.count": count,
    }
    ours = agent_for(UNSCALED | settings, space, kernels=kernels)
    theirs = sb3.PPO(
        "MlpPolicy",
        sb3.common.vec_env.DummyVecEnv([lambda: Idle(space)] * count),
        learning_rate=0.02,
        n_steps=steps,
        batch_size=steps * count,
        n_epochs=epochs,
        gamma=0.95,
        gae_lambda=0.9,
        clip_range=0.05,
        ent_coef=0.1,
        policy_kwargs={"net_arch": [8]},
        device="cpu",
    )
    network, policy, buffer = ours.online, theirs.policy, theirs.rollout_buffer
    layers = (*network.actor.hidden, network.actor.head, *network.critic.hidden, network.critic.head)
    extractor = policy.mlp_extractor
    twins = (*extractor.policy_net, policy.action_net, *extractor.value_net, policy.value_net)
    pairs = [
        pair for a, b in zip(layers, twins, strict=True) for pair in zip(a.parameters(), b.parameters(), strict=True)
    ]
    pairs += [(network.distribution.log_std, policy.log_std)] if name == "box" else []
    for weight, twin in pairs:
        twin.data.copy_(weight)
    before = weights_of(network)["actor.head.weight"].copy()

    rng = np.random.default_rng(0)
    seen, rewards = np.float32(rng.normal(size=(steps + 1, count, 2))), np.float32(rng.normal(size=(steps, count)))
    ended = rng.random((steps, count)) < 0.2
    torch.manual_seed(0)
    with torch.no_grad():
        for t in range(steps):
            action, value, log_prob = policy(torch.tensor(seen[t]))
            buffer.add(seen[t], action.numpy(), rewards[t], ended[t - 1], value, log_prob)
        buffer.compute_returns_and_advantage(policy.predict_values(torch.tensor(seen[-1])), ended[-1])
    actions = buffer.actions.reshape(-1, *space.shape)
    actions = np.float32([2, 0] + np.tanh(actions) * [2, 1]) if name == "box" else actions
    now, then = ({"observation": each.reshape(-1, 1, 2)} for each in (seen[:-1], seen[1:]))
    batch = Batch(now, actions, rewards.ravel(), np.float32(0.95 * ~ended.ravel()), then)
    batch = Transitions.of(batch, np.arange(steps * count), None, network.preprocess, ours.setup)
    batch.extra["ended"] = torch.tensor(ended.ravel())
    batch = ours.prepare(batch)
    np.testing.assert_allclose(batch.extra["advantage"], buffer.advantages.ravel(), atol=1e-5)

    theirs.set_logger(sb3.common.logger.configure(format_strings=[]))
    theirs.train()
    updates = [ours.update(batch, 0).metrics for _ in range(epochs)]
    for weight, twin in pairs:
        np.testing.assert_allclose(weight.detach(), twin.detach(), atol=2e-5)
    assert np.abs(weights_of(network)["actor.head.weight"] - before).max() > 0.02
    logged = theirs.logger.name_to_value
    assert float(updates[-1]["loss"]) == pytest.approx(logged["train/loss"], abs=1e-4)
    assert np.mean([each["clip_fraction"].mean() for each in updates]) == pytest.approx(logged["train/clip_fraction"])
    assert logged["train/clip_fraction"] > 0.1
    assert not any(function.fell_back for function in ours.captured_functions)


def test_each_element_is_drawn_from_its_own_softmax_over_its_legal_values():
    choices, count = Categoricals(MultiDiscrete([3, 2], start=[5, -1])), 20_000
    logits = torch.tensor([1.0, 1000, 3, 1, 1]).log().expand(count, -1)
    inputs = {MASK: torch.tensor([True, False, True, True, True]).expand(count, -1)}
    actions = choices.sample(logits, inputs, torch.tensor(choices.noise(count, np.random.default_rng(0))))
    found, counts = np.unique(actions, axis=0, return_counts=True)
    assert found.tolist() == [[5, -1], [5, 0], [7, -1], [7, 0]]
    assert counts / count == pytest.approx([1 / 8, 1 / 8, 3 / 8, 3 / 8], abs=0.01)
    log_prob, entropy = choices.evaluate(logits, inputs, choices.encode(actions))
    assert log_prob.exp().numpy() == pytest.approx(np.where(actions[:, 0] == 5, 1 / 8, 3 / 8))
    assert float(entropy[0]) == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75) + math.log(2))


def test_an_element_on_its_bound_or_without_a_range_gives_no_gradient():
    gaussian = SquashedGaussian(Box(np.float32([0, 0, 3]), np.float32([4, 4, 3])), 0.5)
    mean = torch.tensor([[0.5, 20.0, 0.0]], requires_grad=True)
    action = gaussian.sample(mean, {}, torch.ones(1, 3)).detach()
    assert action[0].tolist() == pytest.approx([2 + 2 * math.tanh(1), 4, 3])
    gaussian.evaluate(mean, {}, gaussian.encode(action))[0].sum().backward()
    assert mean.grad[0].tolist() == pytest.approx([2, 0, 0])  # (1 − 0.5) / 0.5²


def test_images_share_one_encoder_and_native_updates_match_torch():
    settings = {"agent.kind": "ppo", "env.count": 2, "network.conv": [{"channels": 2, "kernel": 4, "stride": 4}]}
    frame, found = Box(0, 255, (8, 8), np.uint8), []
    for kernels in ("torch", "native"):
        agent = agent_for(settings, MultiBinary(70), frame, kernels=kernels)
        batch = random_transitions(agent.setup, agent.online, 4, np.random.default_rng(0))
        found.append(agent.update(agent.prepare(batch), 0).metrics)
        assert agent.online.critic is None
        assert not any(function.fell_back for function in agent.captured_functions)
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("continuous", [False, True])
def test_a_late_reward_is_learned(workspace, continuous):
    run = train(workspace, {"env": {"id": RECALL, "kwargs": {"continuous": continuous}}}, LEARNS | {"stop.steps": 1600})
    assert history(run, "eval/return_mean")[-1][1] > 0.8
    assert history(run, "episode/q0")[-1][1] == pytest.approx(0.9, abs=0.3)
    assert history(run, "train/explained_variance")


@pytest.mark.parametrize(
    ("kwargs", "answers"),
    [({}, [[-1, 6], [1, 5]]), ({"binary": True}, [[[0, 1]], [[1, 1]]]), ({"masked": True}, [None, [1, 6]])],
)
def test_actions_of_several_elements_are_learned_with_their_offsets_and_masks(workspace, kwargs, answers):
    spec = rough("Switches", {"action_mask": "masked" in kwargs}, **kwargs)  # it fails at an illegal action
    run = train(workspace, spec, LEARNS | {"train.kernels": "auto" if "masked" in kwargs else "torch"})
    policy = Policy.load(run.policy_path("last"))
    mask = (np.int8([0, 1, 1]), np.int8([0, 1])) if "masked" in kwargs else None
    for cue, answer in enumerate(answers):
        assert answer is None or policy.act(cue, mask=mask).tolist() == answer


FRAMES = {"env": {"id": "MovingDot-v0", "pixels": {"size": [8, 8]}, "max_episode_steps": 7}}
RECURRENT = {"network.recurrent.size": 8, "train.sequence_length": 4, "train.burn_in": 3}


@pytest.mark.parametrize(
    ("spec", "overrides"),
    [
        (CARTPOLE, {"train.kernels": "auto", "replay": {"capacity": 32, "cache_mb": 0}}),
        ({"env": {"id": "Pendulum-v1", "max_episode_steps": 11}}, RECURRENT | {"replay.prefill": 20}),
        (FRAMES, {"env.stack": 2, "network.conv": [{"channels": 2, "kernel": 4, "stride": 4}]}),
    ],
    ids=["native", "recurrent", "images"],
)
def test_a_run_resumes_exactly_wherever_it_is_cut(workspace, spec, overrides):
    overrides = SMALL | overrides | {"stop.steps": 130}
    broken = create_run(workspace, spec, None, overrides)
    cut_at(broken, (2, 32, 64, 66, 94), lost=34)
    assert fingerprint(finish(broken)) == fingerprint(train(workspace, spec, overrides))
    assert history(broken, "train/loss")


def test_a_phase_may_change_the_simulator_and_the_settings_within_a_round(workspace):
    changes = {"env.max_episode_steps": 5, "agent.ppo.epochs": 3, "train.batch_size": 10}
    phases = {
        "first": {"task": "train_epoch", "until": {"steps": 80}},
        "second": {"task": "train_epoch", "needs": ["first"], "set": changes},
    }
    overrides = {key: value for key, value in SMALL.items() if key not in NO_REPORTS} | {"stop.steps": 130}
    broken, unbroken = (create_run(workspace, CARTPOLE | {"pipeline": phases}, None, overrides) for _ in range(2))
    assert interrupted(broken) > 1
    assert fingerprint(broken) == fingerprint(finish(unbroken))
    assert broken.status()["updates"] == 2 * (2 * 2) + 2 * (3 * 3)


def test_a_recurrent_rollout_gives_the_policy_that_acted_and_the_values_that_followed(workspace):
    settings = RECURRENT | {"train.burn_in": 16, "agent.ppo": {"gae_lambda": 0, "epochs": 1}, "agent.gamma": 0.5}
    spec = {"env": {"id": "Pendulum-v1", "max_episode_steps": 6}}
    with opened(create_run(workspace, spec, None, SMALL | UNSCALED | settings)) as session:
        session.train_until(32)
        experience, network = session.trainer.experience, session.trainer.network
        rollout, after = experience.load(), experience.actor.stacks()
        steps, weight, ended = rollout.replay_steps, rollout.weight, rollout.extra["ended"]
        with torch.no_grad():
            outputs, values = network(rollout.inputs)
            next_outputs, next_values = network(rollout.next_inputs)
            upcoming = network.outputs(experience.setup.inputs(network.preprocess, after))
        advantages = session.trainer.algorithm.prepare(rollout).extra["advantage"]
    assert sorted(steps[weight > 0]) == list(range(32))
    assert float(weight.mean()) == pytest.approx(1)
    assert set(steps[ended]) == {10, 11, 22, 23}
    row_of = {step: row for row, step in enumerate(steps)}
    torch.testing.assert_close(next_outputs[[row_of[30], row_of[31]]], upcoming)
    for step in set(range(30)) - set(steps[ended]):
        torch.testing.assert_close(next_outputs[row_of[step]], outputs[row_of[step + 2]])
    torch.testing.assert_close(advantages, rollout.reward + 0.5 * next_values - values)


def test_the_units_of_rewards_do_not_change_what_is_learned(workspace):
    def weights(factor):
        spec = {"env": {"id": COUNTER, "kwargs": {"rewards": [factor, -3 * factor, 0]}}}
        return weights_of(Policy.load(train(workspace, spec, SMALL).policy_path("last")).network)["critic.head.weight"]

    np.testing.assert_allclose(weights(1e-6), weights(1e6), atol=1e-5)


def test_diagnostics_cover_both_towers_and_change_no_weight(workspace):
    plain, watched = (train(workspace, CARTPOLE, SMALL | more) for more in ({}, {"diagnostics.every": 160}))
    assert watched.status()["weights_sha256"] == plain.status()["weights_sha256"]
    assert plain.status()["updates"] == 6 * 2 * 2
    for tower in ("actor", "critic"):
        assert history(watched, f"diagnostics/grad_norm/{tower}.head.weight")[0][1] > 0
        assert history(watched, f"diagnostics/dead_units/{tower}.hidden.1")


class Unclipped(PPO):
    def actor_loss(self, batch, log_prob):
        return -(log_prob * batch.extra["advantage"]).mean()


@pytest.mark.parametrize("more", [{}, RECURRENT])
def test_a_subclass_passes_the_trial_and_changes_the_loss(workspace, more):
    kinds = ("ppo", f"{__name__}:Unclipped")
    ours, own = (train(workspace, CARTPOLE, SMALL | more | {"agent.kind": kind, "env.count": 3}) for kind in kinds)
    assert history(ours, "train/approx_kl")
    assert not history(own, "train/approx_kl")
    assert own.status()["weights_sha256"] != ours.status()["weights_sha256"]


def test_a_copy_of_its_file_trains_to_the_same_weights(workspace, tmp_path, monkeypatch):
    shutil.copy(inspect.getfile(PPO), tmp_path / "my_ppo.py")
    monkeypatch.syspath_prepend(tmp_path)
    ours, copied = (train(workspace, CARTPOLE, SMALL | {"agent.kind": kind}) for kind in ("ppo", "my_ppo:PPO"))
    assert fingerprint(copied) == fingerprint(ours)


@pytest.mark.parametrize("kind", ["ppo", f"{__name__}:Unclipped"])
@pytest.mark.parametrize(
    "overrides",
    [
        {"replay.prioritized": {}},
        {"init.replay": "log.csv"},
        {"init.offline": True, "init.replay": "log.csv"},
        {"pipeline.logs": {"task": "import_data", "at": "start", "with": {"file": "log.csv"}}},
        {"replay.hindsight": {}},
        {"agent.n_step": 3},
        {"train.overlap": True},
        {"agent.double": True},
        {"agent.loss": "c51"},
        {"network.noisy": 0.5},
        {"actor_optimizer": {"lr": 0.1}},
        {"replay.capacity": 16},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_what_makes_no_sense_with_it_is_refused_by_name(workspace, kind, overrides):
    with pytest.raises(InputError, match=f"{next(iter(overrides))} .*{kind}"):
        plan_run(workspace, CARTPOLE, SMALL | {"agent.kind": kind} | overrides)


def test_only_simulators_that_are_known_to_bear_it_get_several_copies(workspace):
    ppo = {"agent.kind": "ppo", "train.kernels": "torch"}
    assert plan_run(workspace, CARTPOLE, ppo).spec.env.count == 8
    assert plan_run(workspace, {"env": {"id": COUNTER}}, ppo).spec.env.count == 1


def test_a_rollout_of_images_takes_memory_for_its_steps_and_not_for_its_epochs(workspace):
    def ram(overrides):
        settings = {"agent.kind": "ppo", "device": "cpu", "train.kernels": "torch", "env.pixels.size": [68, 68]}
        return plan_run(workspace, {"env": {"id": "MovingDot-v0"}}, settings | overrides).ram_bytes

    plain, observation = ram({}), 68 * 68 * 4 * 4  # four grey frames, as floats
    assert ram({"agent.ppo.epochs": 100}) == plain
    assert 2 < (ram({"train.round_steps": 2048}) - plain) / (1024 * observation) < 4


def test_the_plan_warns_of_keys_without_effect_and_of_a_run_that_ends_before_it_learns(workspace):
    assert plan_run(workspace, CARTPOLE, SMALL).warnings == []
    more = {"train.steps_per_update": 2, "agent.target.period": 5, "stop.steps": 32}
    warnings = plan_run(workspace, CARTPOLE, SMALL | more).warnings
    assert {warning.split()[0] for warning in warnings} == {*more}


@pytest.mark.parametrize(
    ("action", "format"), [("multi_discrete", "onnx"), *((each, "c") for each in DISCRETE_ACTIONS)]
)
def test_exports_choose_each_element_among_its_legal_values(tmp_path, action, format):
    policy, batch, masks = masked_case(action, {"agent.kind": "ppo", "network.dueling": False}, 50)
    export_policy(policy, path := tmp_path / f"policy.{format}", format)
    expected = policy.predict(batch, masks)
    if format == "onnx":
        names = ("observation.0", "observation.1", "mask")
        (found,) = onnxruntime.InferenceSession(path).run(None, dict(zip(names, (*batch, masks), strict=True)))
        np.testing.assert_array_equal(found, expected, strict=True)
        return
    program, rows = CompiledPolicy(path, expected[0].size), np.hstack([part.reshape(50, -1) for part in batch])
    np.testing.assert_array_equal(list(map(program.act, rows, masks)), expected.reshape(50, -1))
    masks[0, -4:] = 0  # the last element has no legal value
    assert np.isnan(program.act(rows[0], masks[0])).all()


def test_exports_give_the_mean_action_of_a_box(tmp_path):
    policy = scrambled(noise_spec("vector", "uneven"), {"agent.kind": "ppo", "network.activation": "tanh"})
    batch = sample_batch(policy.spaces.observation, 50, 1)
    expected = policy.predict(batch)
    assert expected[:, 1].std() > 1
    for format in ("c", "pt2"):
        export_policy(policy, tmp_path / f"policy.{format}", format)
    np.testing.assert_allclose(list(map(CompiledPolicy(tmp_path / "policy.c", 3).act, batch)), expected, atol=1e-3)
    program = torch.export.load(tmp_path / "policy.pt2").module()
    np.testing.assert_allclose(program(torch.from_numpy(batch)), expected, atol=1e-4)
