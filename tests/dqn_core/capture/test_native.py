"""Native kernels, against torch's."""

from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.nn import functional as F

from dqn_core.capture.capture import Captured
from dqn_core.capture.native import jit, pointwise, program, winograd
from dqn_core.capture.native.program import NativeProgram
from dqn_core.capture.recording import tensors_in
from tests.support.algorithms import agent_for, random_batch, transitions
from tests.support.toys import AGENTS, is_continuous

pytestmark = pytest.mark.skipif(not jit.processor(), reason="this processor has no native kernels")

VECTOR, FRAME = Box(-1, 1, (5,)), Box(0, 255, (44, 36), np.uint8)
ADAMW = {"kind": "adamw", "betas": [0.5, 0.9], "weight_decay": 0.1}
PADDED = [{"channels": 3, "kernel": 3, "stride": 2, "padding": 1}, {"channels": 5, "kernel": 3, "padding": 1}]
SIZE = 16
NAN, INF = float("nan"), float("inf")


def native(function, *tensors):
    return NativeProgram(lambda inputs: function(*inputs), tensors)(*tensors)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def with_gradients(function):
    def both(*tensors):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        result = function(*tensors)
        return result.detach(), torch.autograd.grad(result.square().sum(), tensors)

    return both


def assert_close_to_float64(function, *tensors, error=3e-6):
    exact, gradients = with_gradients(function)(*(tensor.double() for tensor in tensors))
    found, found_gradients = native(with_gradients(function), *tensors)
    for ours, theirs in zip((found, *found_gradients), (exact, *gradients), strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=error * float(theirs.abs().max()))


@pytest.fixture(params=[False, True], ids=["AVX2 tiles", "AVX-512 tiles"])
def _tiles(request, monkeypatch):
    monkeypatch.setattr(program, "has_wide_vectors", lambda: request.param)


@pytest.mark.usefixtures("_tiles")
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 67, 40), (13, 3, 1), (64, 48, 96), (7, 811, 157), (401, 33, 2)])
def test_dense_layers(shape):
    batch, inputs, outputs = shape
    assert_close_to_float64(F.linear, normal(batch, inputs), normal(outputs, inputs), normal(outputs))


def skips_zeros(compiled):
    return any(getattr(kernel.kind, "skips_zeros", False) for kernel in compiled.kernels)


@pytest.mark.parametrize("shape", [(100, 64, 64), (37, 150, 128), (128, 192, 40)])
def test_dense_layers_between_rectifiers_skip_zeros_whatever_their_share(shape, monkeypatch):
    monkeypatch.setattr(program, "has_wide_vectors", lambda: False)
    batch, inputs, outputs = shape
    function = with_gradients(lambda x, weight, bias: F.linear(x.relu(), weight, bias).relu())
    x, *weights = normal(batch, inputs), normal(outputs, inputs), normal(outputs)
    compiled = NativeProgram(lambda given: function(*given), (x, *weights))
    assert skips_zeros(compiled)
    for shifted in (x, x + 9, x - 9, x - 2, x.index_fill(0, torch.tensor([0, batch - 1]), 0)):
        exact = function(shifted.double(), *(weight.double() for weight in weights))
        for ours, theirs in zip(tensors_in(compiled(shifted, *weights)), tensors_in(exact), strict=True):
            torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=3e-6 * float(theirs.abs().max()))
    x[3, -1] = NAN
    assert torch.equal(compiled(x, *weights)[0].isnan(), function(x, *weights)[0].isnan())


@pytest.mark.usefixtures("_tiles")
@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding", "layout"),
    [
        ((4, 16), 8, 4, 0, torch.channels_last),
        ((48, 21), 3, 1, 1, torch.channels_last),
        ((1, 1), 2, 3, 0, torch.channels_last),
        ((3, 8), 3, 2, 2, torch.contiguous_format),
    ],
)
def test_convolutions(channels, kernel, stride, padding, layout):
    images, weight = normal(5, channels[0], 21, 18), normal(channels[1], channels[0], kernel, kernel)
    tensors = [tensor.contiguous(memory_format=layout) for tensor in (images, weight)]
    assert_close_to_float64(lambda *given: F.conv2d(*given, stride, padding), *tensors, normal(channels[1]))


@pytest.mark.parametrize(
    ("images", "filters", "kernel", "stride", "padding", "layout"),
    [
        ((4, 4, 84, 84), 32, 8, 4, 0, torch.channels_last),  # the Nature network's first layer, in several parts
        ((13, 32, 21, 20), 64, 4, 2, 0, torch.channels_last),  # a row is never read, and the last part is smaller
        ((9, 40, 8, 11), 56, 3, 1, 1, torch.contiguous_format),  # squares reach beyond the image
    ],
)
def test_convolutions_by_winograds_filtering(images, filters, kernel, stride, padding, layout, monkeypatch):
    monkeypatch.setattr(program, "has_wide_vectors", lambda: False)
    tensors = [
        x.contiguous(memory_format=layout) for x in (normal(*images), normal(filters, images[1], kernel, kernel))
    ]
    with mock.patch.object(winograd, "convolve_backward", wraps=winograd.convolve_backward) as backward:
        assert_close_to_float64(lambda *given: F.conv2d(*given, stride, padding), *tensors, normal(filters), error=6e-6)
    backward.assert_called_once()


@pytest.mark.parametrize(
    "function",
    [torch.exp, torch.tanh, torch.sigmoid, torch.relu, F.elu, F.silu, F.softplus, lambda x: x.clamp(-1, 2)],
)
def test_functions_are_accurate_from_tiny_to_huge_and_keep_nan(function):
    sizes = torch.logspace(-12, 1.9, 500)
    values = torch.cat([sizes, -sizes, torch.tensor([0, -200, 200, 1e30, NAN])])
    torch.testing.assert_close(native(function, values), function(values), rtol=1e-6, atol=1e-30, equal_nan=True)


def test_extremes_treat_ties_nan_and_infinities_as_torch_does():
    rows = torch.tensor([[1, 3, 3], [2, NAN, 5], [-INF, -INF, -INF], [0, INF, -1e37]]).repeat(3, 1)

    def extremes(x):
        return [(x.argmax(dim), x.amax(dim), x.amin(dim)) for dim in (0, 1)], x[:1].logsumexp(1), x[2].logsumexp(0)

    torch.testing.assert_close(native(extremes, rows), extremes(rows), equal_nan=True)


@pytest.mark.parametrize("seed", range(6))
def test_views_broadcasts_and_reductions_of_any_layout(seed):
    rng = np.random.default_rng(seed)
    shape, order = rng.choice([1, 2, 8, 9, 16, 37], 3).tolist(), rng.permutation(3).tolist()

    def function(x, y):
        view = x.permute(order)[::2]
        sums = [(view * y[0]).sum(dims) for dims in ([0], [1], [2], [0, 2], [0, 1, 2])]
        return sums, x.permute(order).contiguous(), view.mean(1), view.softmax(0), (view > y[1]).long() + 1, x

    tensors = normal(*shape), normal(2)
    torch.testing.assert_close(native(function, *tensors), function(*tensors), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "observation"),
    [
        *((overrides, VECTOR) for overrides in AGENTS.values()),
        ({"network": {"activation": "tanh", "layer_norm": True}, "agent.conservative": 1}, VECTOR),
        ({"network.activation": "elu", "optimizer": {"kind": "rmsprop", "centered": True}}, VECTOR),
        ({"network.activation": "silu", "agent": {"kind": "td3", "behavior_cloning": 2.5}}, VECTOR),
        ({"agent": {"kind": "sac", "critics": 3}, "network.critic_hidden": [9], "optimizer": ADAMW}, VECTOR),
        ({"agent": {"kind": "ddpg", "critics": 2}}, VECTOR),
        ({"network.hidden": [500, 500], "optimizer": {"max_grad_norm": 0.1, "weight_decay": 0.1}}, Discrete(9)),
        ({"network": {"conv": "mnih2013", "dueling": True, "motion_scale": 32}, "agent.loss": "c51"}, FRAME),
        ({"network.conv": PADDED, "network.hidden": []}, FRAME),
    ],
)
def test_every_algorithm_is_compiled_entirely_and_learns_as_it_does_eagerly(overrides, observation):
    action = Box(-1, 3, (2,)) if is_continuous(overrides) else Discrete(4, start=2)
    sizes = {"env": {"stack": 2, "count": SIZE}, "network.hidden": [12, 7], "train.batch_size": SIZE}
    # With a tiny eps, Adam would blow the rounding errors of tiny gradients up.
    sizes |= {
        "optimizer.lr": 0.01,
        "optimizer.eps": 1e-3,
        "optimizer.lr_scale": {"end": 0.1, "after": 10**6, "steps": 4},
    }

    def play(kernels):
        agent = agent_for(sizes | overrides, action, observation, kernels=kernels)
        rng, results = np.random.default_rng(0), []
        for step in range(10**6, 10**6 + 4):
            batch = random_batch(observation, action, SIZE, rng)
            update = agent.update(transitions(agent, batch, np.float32(rng.random(SIZE))), step)
            agent.begin_round(0)
            actions = agent.act(agent.setup.inputs(agent.online.preprocess, batch.observation), step, rng)
            results.append((update, actions))
        return agent, (results, agent.online.state_dict(), agent.target.state_dict())

    agent, compiled = play("native")
    assert {type(found) for each in agent.captured_functions for found in each.programs.values()} == {NativeProgram}
    torch.testing.assert_close(compiled, play(None)[1], atol=3e-5, rtol=1e-4)


def test_the_first_call_has_the_bits_of_a_later_one_and_changes_a_weight_once():
    weight, x = normal(40, 40), normal(9, 40)
    before = weight.clone()
    captured = Captured(lambda x: x @ weight.add_(1), "native")
    first = captured(x)
    assert torch.equal(weight, before + 1)
    weight.copy_(before)
    assert torch.equal(captured(x), first)


def test_an_operation_without_a_kernel_runs_on_torch_and_takes_effect_once():
    count = torch.zeros(1)
    captured = Captured(lambda x: (x + count.add_(1)).cumsum(0) + torch.rand(2), "native")
    torch.manual_seed(0)
    found = [captured(torch.ones(2)) for _ in range(2)]
    torch.manual_seed(0)
    torch.testing.assert_close(found, [torch.tensor(sums) + torch.rand(2) for sums in ([2, 4], [3, 6])])


def test_code_is_cached_and_a_damaged_or_unwritable_cache_does_no_harm(tmp_path, monkeypatch):
    def triple(cache):
        monkeypatch.setenv("DQNFLOW_CACHE", str(cache))
        jit.compiled.cache_clear()
        assert native(lambda x: x * 3, torch.ones(2)).tolist() == [3, 3]

    triple(tmp_path)
    (file,) = (tmp_path / "kernels").iterdir()
    code, inode = file.read_bytes(), file.stat().st_ino
    triple(tmp_path)
    assert file.stat().st_ino == inode
    file.write_bytes(code[:200])
    triple(tmp_path)
    assert file.read_bytes() == code
    triple(file)


def test_the_cache_never_serves_the_code_of_another_source(tmp_path, monkeypatch):
    monkeypatch.setenv("DQNFLOW_CACHE", str(tmp_path))

    def negated():
        jit.compiled.cache_clear()
        return native(torch.neg, torch.ones(())).item()

    assert negated() == -1
    (old,) = (tmp_path / "kernels").iterdir()
    monkeypatch.setitem(pointwise.FORMULAS, "neg", lambda x: x * -2)  # as a new release might
    assert negated() == -2
    (new,) = set((tmp_path / "kernels").iterdir()) - {old}
    new.write_bytes(old.read_bytes())
    assert negated() == -2
