"""Targets and updates of whole agents, on networks whose outputs are set by hand."""

import numpy as np
import pytest
import torch
from dqn_core.networks.networks import build_network
from gymnasium.spaces import Box, Discrete

from dqn_core.algorithms.build import build_agent
from dqn_core.algorithms.exploration import Explorer
from dqn_core.algorithms.optimizer import Optimizer
from dqn_core.config.agent import AgentSpec, OptimizerSpec
from dqn_core.config.load import load_spec
from dqn_core.envs.spaces import Spaces
from dqn_core.networks.kernels import linear as kernels
from dqn_core.networks.layers import NoisyDense, draw_noise
from dqn_core.networks.tensors import observation_to_device
from dqn_core.replay import Batch

VECTOR, FRAME, THREE = Box(-1, 1, (2,)), Box(0, 255, (84, 84), np.uint8), Discrete(3)
TORQUE = Box(np.float32([0]), np.float32([4]))


def agent_for(overrides, action=THREE, observation=VECTOR, device="cpu", dtype=torch.float32):
    spec = load_spec({"env": {"id": "unused"}, "network": {"hidden": []}, "train": {"batch_size": 2}}, overrides)
    return build_agent(spec, build_network(spec, Spaces(observation, action)), torch.device(device), dtype)


@torch.no_grad()
def always(tower, outputs, weight=0.0):
    tower.head.weight.copy_(torch.tensor(weight))
    tower.head.bias.copy_(torch.tensor(outputs))


def update(agent, action=(0, 2), weight=None, frames=None):
    frames = {"observation": np.zeros((2, 1, 2), np.float32) if frames is None else frames}
    batch = Batch(frames, np.array(action), np.float32([1, 1]), np.float32([0.5, 0]), frames)
    return agent.update(agent.prepare(batch, weight)[0], 0)


@pytest.mark.parametrize(
    ("overrides", "bootstrap"),
    [({}, 30), ({"agent.target.kind": "soft"}, 30), ({"agent.double": True}, 20), ({"agent.target.kind": "none"}, 5)],
)
def test_dqn_bootstraps_from_the_right_network_and_action(overrides, bootstrap):
    agent = agent_for({"agent.loss": "squared", **overrides})
    always(agent.target.q, [10.0, 20.0, 30.0])
    always(agent.online.q, [2.0, 5.0, 3.0])
    result = update(agent)
    assert result.target.flatten().tolist() == [1 + bootstrap / 2, 1]
    assert result.outputs.flatten().tolist() == [2, 3]
    assert result.loss.item() == ((bootstrap / 2 - 1) ** 2 + 2**2) / 4


def test_importance_weights_scale_each_samples_loss():
    agent = agent_for({"agent.loss": "squared"})
    always(agent.target.q, [10.0, 0.0, 0.0])
    always(agent.online.q, [2.0, 5.0, 3.0])
    assert update(agent, weight=np.float32([0.25, 1])).loss.item() == (0.25 * 8 + 2) / 2


def test_a_soft_target_moves_by_tau_and_a_hard_one_waits():
    for kind, share in (("soft", 0.25), ("hard", 0.0)):
        agent = agent_for({"agent.target": {"kind": kind, "tau": 0.25}})
        always(agent.target.q, [8.0, 8.0, 8.0])
        update(agent)
        torch.testing.assert_close(agent.target.q.head.bias, 8 + share * (agent.online.q.head.bias.detach() - 8))


def test_dueling_centres_the_advantages():
    agent = agent_for({"network.dueling": True})
    always(agent.online.q, [10.0, 1.0, 2.0, 6.0])
    assert agent.online({"observation": torch.zeros(1, 2)}).flatten().tolist() == [8, 9, 13]


def test_td3_takes_the_lower_critic_and_delays_its_actor():
    agent = agent_for({"agent.kind": "td3", "agent.loss": "squared"}, TORQUE)
    for critic, value in zip([*agent.target.critics, *agent.online.critics], (8.0, 6.0, 2.0, 0.0), strict=True):
        always(critic, [value])
    before = agent.online.actor.head.bias.clone()
    result = update(agent, [[1.0], [3.0]])
    assert result.target.flatten().tolist() == [4, 1]
    assert result.loss.item() == (2**2 + 1**2 + 4**2 + 1**2) / 4
    assert torch.equal(agent.online.actor.head.bias, before)
    update(agent, [[1.0], [3.0]])
    assert not torch.equal(agent.online.actor.head.bias, before)


def test_the_ddpg_actor_climbs_its_critic_at_its_own_rate():
    agent = agent_for({"agent.kind": "ddpg", "optimizer.lr": 1e-9, "actor_optimizer.lr": 0.125}, TORQUE)
    always(agent.online.critics[0], [0.0], weight=[[0.0, 0.0, 2.0]])
    always(agent.online.actor, [0.0])
    assert update(agent, [[1.0], [4.0]]).outputs.flatten().tolist() == [-1, 2]  # actions enter as −0.5 and 1
    assert agent.online.actor.head.bias.item() == pytest.approx(0.125)


def test_a_noisy_layer_is_its_noisy_matrix():
    layer, inputs = NoisyDense(3, 2, sigma=0.5), torch.randn(4, 3)
    torch.testing.assert_close(layer(inputs), inputs @ layer.weight.T + layer.bias)
    draw_noise(layer, 1)
    before, after = layer.noise.split([3, 2])
    weight = layer.weight + layer.weight_sigma * torch.outer(after, before)
    assert layer.noise.abs().min() > 0
    torch.testing.assert_close(layer(inputs), inputs @ weight.T + layer.bias + layer.bias_sigma * after)


def test_adam_with_clipping_matches_torchs_own():
    ours = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last).requires_grad_()
    theirs, slope = ours.detach().clone().requires_grad_(), torch.randn(4, 3, 2, 2)
    optimizer = Optimizer([ours], OptimizerSpec(lr=0.1, eps=0.01, max_grad_norm=2, weight_decay=0.1))
    reference = torch.optim.Adam([theirs], lr=0.1, eps=0.01, weight_decay=0.1)
    for scale in (10, 0.01, 3):
        optimizer.minimize((ours.contiguous() * slope * scale).sum(), 0)
        theirs.grad = torch.empty_like(theirs).copy_(slope * scale)
        torch.nn.utils.clip_grad_norm_(theirs, 2)
        reference.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("centered", "root"), [(False, 3.0), (True, 7**0.5)])
def test_rmsprop_adds_eps_inside_the_root(centered, root):
    weight = torch.zeros(1, requires_grad=True)
    spec = OptimizerSpec(kind="rmsprop", lr=1, lr_scale={"end": 0, "steps": 10}, decay=0.75, eps=1, centered=centered)
    Optimizer([weight], spec).minimize(32**0.5 * weight.sum(), step=5)  # mean square 8, squared mean 2
    assert weight.item() == pytest.approx(-0.5 * 32**0.5 / root)


def test_the_fast_linear_agrees_with_torchs(monkeypatch):
    monkeypatch.setattr(kernels, "_MKL_IS_SLOW", kernels._HAS_ONEDNN)
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((64, 300), (200, 300), (200,))]
    ours, theirs = kernels.linear(*tensors), torch.nn.functional.linear(*tensors)
    slope = torch.randn_like(theirs)
    found, expected = ((y, *torch.autograd.grad(y, tensors, slope)) for y in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_pixels_reach_the_network_scaled_in_order_and_channels_last():
    agent = agent_for({"env.stack": 4, "network.pixel_offset": 87, "network.pixel_scale": 64}, observation=FRAME)
    frames = np.random.default_rng(0).integers(0, 256, (2, 4, 84, 84), np.uint8)
    on_device = observation_to_device({"observation": frames}, agent.device)
    inputs = agent.online.preprocess(on_device)["observation"]
    assert on_device["observation"].dtype == torch.uint8
    assert inputs.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(inputs, (torch.tensor(frames).float() - 87) / 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(40, 40), (37, 39), (3, 40, 38), (40, 38, 3)])
def test_motion_keeps_the_newest_frame_and_the_changes_that_led_to_it(shape, dtype):
    network = {"pixel_offset": 87, "pixel_scale": 64, "motion_scale": 32}
    agent = agent_for({"env.stack": 3, "network": network}, observation=Box(0, 255, shape, np.uint8))
    frames = np.random.default_rng(0).integers(0, 256, (2, 3, *shape), np.uint8)
    inputs = agent.online.preprocess(observation_to_device({"observation": frames}, agent.device), dtype)["observation"]
    values = torch.tensor(frames).float().movedim(-1, 2 if shape[-1] == 3 else -1)
    expected = torch.cat([values.diff(dim=1) / 32, (values[:, -1:] - 87) / 64], 1)
    assert inputs.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(inputs, expected.reshape(inputs.shape).to(dtype))


@pytest.mark.parametrize(("conv", "hidden", "weights"), [("nature", 512, 1_687_206), ("mnih2013", 256, 677_686)])
def test_the_papers_networks_have_their_sizes(conv, hidden, weights):
    agent = agent_for({"env.stack": 4, "network": {"conv": conv, "hidden": [hidden]}}, Discrete(6), FRAME)
    assert sum(parameter.numel() for parameter in agent.online.parameters()) == weights


@pytest.mark.parametrize(
    "overrides",
    [
        {"optimizer.max_grad_norm": 10, "network.motion_scale": 32},
        {"agent": {"loss": "c51", "double": True}, "network": {"noisy": 0.5, "dueling": True}},
        {"agent": {"loss": "quantile", "target": {"kind": "soft"}}, "optimizer": {"kind": "rmsprop", "centered": True}},
        {"agent.kind": "ddpg"},
        {"agent.kind": "td3", "network.layer_norm": True},
    ],
)
def test_updates_stay_on_the_device_and_never_wait_for_it(overrides):
    """The meta device refuses both a tensor left on the CPU and any attempt to read a value."""
    continuous = "agent.kind" in overrides
    overrides = {"env.stack": 4, "network.hidden": [8], **overrides}
    agent = agent_for(overrides, TORQUE if continuous else THREE, FRAME, "meta", torch.bfloat16)
    for _ in range(2):
        action = [[1.0], [3.0]] if continuous else (0, 2)
        result = update(agent, action, np.float32([1, 0.5]), np.zeros((2, 4, 84, 84), np.uint8))
    agent.refresh_actor()
    agent.copy_to_target()
    assert [(tensor.device.type, tensor.dtype) for tensor in result] == [("meta", torch.float32)] * 3


def test_exploration_follows_its_schedule():
    spec = AgentSpec(epsilon={"start": 1, "end": 0.1, "steps": 1000})
    explorer = Explorer(spec, Discrete(4, start=1), count=20_000, prefill=100, seed=0)
    for step, epsilon in ((50, 1), (500, 0.55), (9000, 0.1)):
        actions = explorer.choose(lambda: np.full(20_000, 2), step)
        assert explorer.metrics(step) == {"train/epsilon": pytest.approx(epsilon)}
        assert (set(actions), np.mean(actions != 2)) == ({1, 2, 3, 4}, pytest.approx(0.75 * epsilon, abs=0.01))


@pytest.mark.parametrize(("kind", "deviation", "correlation"), [("gaussian", 0.1, 0), ("ou", 0.1 / 0.6, 0.8)])
def test_noise_has_its_spread_and_memory_and_decays(kind, deviation, correlation):
    sigma = {"start": 0.1, "end": 0.001, "after": 100, "steps": 100, "shape": "exponential"}
    explorer = Explorer(AgentSpec(kind="ddpg", noise={"kind": kind, "sigma": sigma, "theta": 0.2}), TORQUE, 5000, 0, 0)
    *_, before, after = (explorer.choose(lambda: np.full((5000, 1), 2.0), step).ravel() for step in range(40))
    assert after.std() == pytest.approx(2 * deviation, rel=0.05)
    assert np.corrcoef(before, after)[0, 1] == pytest.approx(correlation, abs=0.05)
    assert explorer.metrics(150) == {"train/noise_sigma": pytest.approx(0.01)}
