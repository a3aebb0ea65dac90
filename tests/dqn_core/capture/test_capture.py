"""Captured functions, against the modules and autograd that they were recorded from."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from dqn_core.capture import capture
from dqn_core.capture.capture import Captured
from dqn_core.capture.native.jit import processor
from dqn_core.networks import linear
from tests.support.algorithms import agent_for, random_batch, transitions
from tests.support.toys import AGENTS, is_continuous

VECTOR, FRAME = Box(-1, 1, (5,)), Box(0, 255, (44, 36), np.uint8)
PADDED = [{"channels": 3, "kernel": 3, "stride": 2, "padding": 1}, {"channels": 1, "kernel": 1}]
IMPALA = {"conv": "impala", "impala": {"channels": [2, 3], "pool": 4}}
SIZE = 16


@pytest.mark.parametrize(
    ("overrides", "observation", "dtype"),
    [
        *((overrides, VECTOR, torch.float32) for overrides in AGENTS.values()),
        ({"network.hidden": []}, Discrete(9), torch.float32),
        ({"network.hidden": [500, 500], "agent.double": True}, VECTOR, torch.float32),
        ({"network.dueling": True, "agent.loss": "c51"}, FRAME, torch.float32),
        ({"network.conv": PADDED, "network.hidden": []}, FRAME, torch.float32),
        ({"network": IMPALA, "agent.loss": "iqn"}, FRAME, torch.bfloat16),
        ({"network": {"conv": "mnih2013", "layer_norm": True, "dueling": True}}, FRAME, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("onednn", [False, linear.HAS_ONEDNN])
def test_captured_updates_and_actions_are_bit_identical(overrides, observation, dtype, onednn, monkeypatch):
    monkeypatch.setattr(linear, "MKL_IS_SLOW", onednn)
    action = Box(-1, 3, (2,)) if is_continuous(overrides) else Discrete(4, start=2)
    sizes = {"env": {"stack": 2, "count": SIZE}, "network.hidden": [12, 7], "train.batch_size": SIZE}

    def play(kernels):
        agent = agent_for(sizes | overrides, action, observation, dtype=dtype, kernels=kernels)
        rng, results = np.random.default_rng(0), []
        for step in range(10**6, 10**6 + 4):
            batch = random_batch(observation, action, SIZE, rng)
            update = agent.update(transitions(agent, batch, np.float32(rng.random(SIZE))), step)
            agent.begin_round(0)
            actions = agent.act(agent.setup.inputs(agent.online.preprocess, batch.observation), step, rng)
            results.append((update, actions))
        return results, agent.online.state_dict()

    torch.testing.assert_close(play("torch"), play(None), atol=0, rtol=0)


def test_a_function_runs_once_for_each_shape_and_follows_its_weights():
    weight, calls = torch.ones(2), []
    captured = Captured(lambda x: (calls.append(len(x)), x @ weight.view(2, 1))[1])
    assert captured(torch.ones(1, 2)).tolist() == [[2]]
    weight += 1
    assert captured(torch.full((1, 2), 3.0)).tolist() == [[12]]
    assert captured(torch.ones(2, 2)).tolist() == [[4], [4]]
    assert calls == [1, 2]


def test_a_branch_on_a_value_is_refused():
    with pytest.raises(RuntimeError, match="cannot read a tensor's value"):
        Captured(lambda x: x if x.sum() > 0 else -x)(torch.ones(2))


KERNELS = ["torch", *["native"] * bool(processor())]


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_captured_function_may_call_another(kernels, is_warm):
    inner = Captured(lambda x: x * 2, kernels)
    outer = Captured(lambda x: inner(x) + 1, kernels)
    if is_warm:
        inner(torch.ones(2))
    assert [outer(torch.full((2,), value)).tolist() for value in (1.0, 5.0)] == [[3, 3], [11, 11]]


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x > 0).sum(dtype=torch.float32),
        lambda x: x.mean(dtype=torch.float32),
        lambda x: x.double().softmax(1),
        lambda x: torch.xlogy(2.0, x.abs()),
        lambda x: torch.cat([torch.empty(0), x], 1),
        lambda x: torch.zeros(8, 3).scatter_add(1, x.argmin(1, keepdim=True).clamp(max=1), x),
        lambda x: torch.zeros(8, 3).scatter_add(1, x.argmax(1, keepdim=True), x),
    ],
)
def test_rare_forms_of_operations_give_torchs_results(kernels, function):
    captured, generator = Captured(function, kernels), torch.Generator().manual_seed(0)
    for x in torch.randn(2, 8, 3, generator=generator):
        torch.testing.assert_close(captured(x), function(x))


@pytest.mark.parametrize("kernels", KERNELS)
def test_an_argument_may_be_expanded(kernels):
    captured = Captured(lambda x: x + 1, kernels)
    assert [captured(torch.tensor(value).expand(2)).tolist() for value in (1.0, 5.0)] == [[2, 2], [6, 6]]


def test_a_cuda_graph_gets_no_tensor_on_the_cpu(monkeypatch):
    """It would keep the first value. The meta device stands in for the GPU."""
    given, weight = [], torch.tensor(2.0)
    monkeypatch.setattr(capture, "GraphProgram", lambda *_: lambda *inputs: given.extend(inputs))
    argument = torch.ones(2, device="meta"), torch.tensor(0.5)
    for function in (lambda pair: pair[0] * pair[1], lambda pair: pair[0] * weight):
        captured = Captured(function, "cuda_graphs")
        for _ in range(2):
            captured(argument)
    assert [tensor.device.type for tensor in given] == ["meta", "meta"]
