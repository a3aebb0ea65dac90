import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.nn import functional as F

from dqn_core.errors import InputError
from dqn_core.networks import linear as kernels
from dqn_core.networks.impala import AdaptiveMaxPool, Residual
from dqn_core.networks.layers import NoisyDense, draw_noise
from dqn_core.networks.tensors import observation_to_device
from dqn_core.spec.network import NetworkSpec
from tests.support.algorithms import FRAME, agent_for, always


def test_a_noisy_layer_is_its_noisy_matrix():
    layer, inputs = NoisyDense(3, 2, sigma=0.5), torch.randn(4, 3)
    torch.testing.assert_close(layer(inputs), inputs @ layer.weight.T + layer.bias)
    draw_noise(layer, 1)
    before, after = layer.noise.split([3, 2])
    weight = layer.weight + layer.weight_sigma * torch.outer(after, before)
    assert layer.noise.abs().min() > 0
    torch.testing.assert_close(layer(inputs), inputs @ weight.T + layer.bias + layer.bias_sigma * after)


def test_the_fast_linear_agrees_with_torchs(monkeypatch):
    monkeypatch.setattr(kernels, "MKL_IS_SLOW", kernels.HAS_ONEDNN)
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


@pytest.mark.parametrize(("pool", "width"), [(None, 32 * 11 * 11), (6, 32 * 6 * 6)])
def test_impala_has_its_fifteen_convolutions(pool, width):
    network = {"conv": "impala", "impala": {"pool": pool}}
    encoder = agent_for({"env.stack": 4, "network": network}, observation=FRAME).online.q.encoder
    stages = ((4, 16), (16, 32), (32, 32))
    expected = sum((9 * before + 1) * after + 4 * (9 * after + 1) * after for before, after in stages)
    assert sum(weight.numel() for weight in encoder.parameters()) == expected
    assert encoder({"observation": torch.zeros(2, 4, 84, 84)}).shape == (2, width) == (2, encoder.width)


def test_a_residual_block_adds_to_its_unchanged_input():
    block, images = Residual(2, NetworkSpec()), torch.randn(3, 2, 5, 5)
    first, second = block.branch[1], block.branch[3]
    expected = images + second(first(images.relu()).relu())
    torch.testing.assert_close(block(images.clone()), expected)


@pytest.mark.parametrize("sides", [(11, 11), (6, 13), (4, 7)])
def test_adaptive_pooling_is_torchs(sides):
    images = torch.randn(2, 3, *sides)
    assert torch.equal(AdaptiveMaxPool(6)(images), F.adaptive_max_pool2d(images, 6))


@torch.no_grad()
def test_iqn_scales_the_features_by_the_cosines_of_each_level():
    network = agent_for({"agent": {"loss": "iqn", "iqn": {"samples": 2, "cosines": 2}}, "network.hidden": [1]}).online
    network.q.tower.hidden[0].weight.zero_(), network.q.tower.hidden[0].bias.fill_(2)
    network.q.embedding.weight.copy_(torch.tensor([[1.0, 3.0]])), network.q.embedding.bias.zero_()
    always(network.q.tower, [0.0, 0.0, 1.0], weight=[[1.0], [-1.0], [0.0]])
    inputs = {"observation": torch.zeros(2, 2)}
    # The embedding is relu(1 + 3 cos πτ): 4 at level 0, 1 at a half, and 0 at 1.
    expected = [[[8.0, 2], [-8, -2], [1, 1]], [[0, 8], [0, -8], [1, 1]]]
    torch.testing.assert_close(network(inputs, torch.tensor([[0, 0.5], [1, 0]])), torch.tensor(expected))
    assert network.value(inputs).tolist() == pytest.approx([1 + 3 * 0.5**0.5] * 2)  # at the levels 1/4 and 3/4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"agent.loss": "iqn"}, "network.hidden at least one"), ({"network.conv": "impala"}, "needs an image")],
)
def test_a_network_that_cannot_be_built_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        agent_for(overrides)
