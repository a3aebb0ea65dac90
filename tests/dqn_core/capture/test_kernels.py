"""A recorded program as data: what a pass over its kernels can see and do."""

import math
import random
from unittest import mock

import pytest
import torch

from dqn_core.capture.native import jit, passes
from dqn_core.capture.native.expressions import compose, constant, inputs_of
from dqn_core.capture.native.functions import clamp, exp
from dqn_core.capture.native.kernels import SUM, Buffer, IndexCheck, Kernel, Map, Operand, Product, Reduce, Strided
from dqn_core.capture.native.linking import render
from dqn_core.capture.native.program import NativeProgram

pytestmark = pytest.mark.skipif(not jit.processor(), reason="this processor has no native kernels")

FLOAT = torch.float32
X, Y = inputs_of(FLOAT, FLOAT)


def kernels_of(function, *tensors):
    return NativeProgram(lambda inputs: function(*inputs), tensors).kernels


def test_a_kernel_states_its_formula_and_the_places_and_strides_of_its_operands():
    matrix, row, result = Buffer(0, 96, False), Buffer(1, 12, False), Buffer(2, 48, False)
    assert kernels_of(lambda x, y: x[:, 1::2] - y, torch.ones(4, 6), torch.ones(3)) == [
        Kernel(
            Map((X - Y,)),
            (Operand(result, 0, Strided(FLOAT, (4, 3), (3, 1))),),
            (Operand(matrix, 1, Strided(FLOAT, (4, 3), (6, 2))), Operand(row, 0, Strided(FLOAT, (4, 3), (0, 1)))),
        )
    ]


def test_kernels_are_joined_by_temporaries_and_unused_ones_are_left_out():
    weight = torch.ones(8, 8)
    product, mean = kernels_of(lambda x: (x.exp(), (x @ weight).mean(1))[1], torch.ones(8, 8))
    assert isinstance(product.kind, Product)
    assert [operand.buffer.is_temporary for operand in product.operands] == [True, False, False]
    assert (mean.kind, mean.inputs[0].buffer) == (Reduce(SUM, (1,), X, X / 8), product.outputs[0].buffer)
    assert not mean.outputs[0].buffer.is_temporary


def test_a_check_of_indices_is_marked():
    found = kernels_of(lambda x, index: x.gather(1, index), torch.ones(5, 3), torch.zeros(5, 1, dtype=torch.int64))
    assert [kernel.check for kernel in found] == [IndexCheck((5, 3), 1), None]


def test_two_recordings_of_a_function_are_equal_and_another_number_makes_them_differ():
    def recorded(factor):
        weight = torch.randn(9, 5)
        return kernels_of(lambda x: (x @ weight * factor).tanh().softmax(1), torch.randn(7, 9))

    assert recorded(2) == recorded(2.0) != recorded(3)
    assert len({tuple(recorded(2)), tuple(recorded(2))}) == 1
    assert render(recorded(2)) == render(recorded(2)) != render(recorded(3))


def test_expressions_are_compared_by_structure_and_can_be_taken_apart():
    formula = (X + 1) * Y
    assert (formula.operation, formula.dtype, formula.operands) == ("mul", FLOAT, (X + 1, Y))
    assert repr(formula) == "mul(add(input(0), constant(1.0)), input(1))"
    assert formula != Y * (X + 1)
    assert constant(0.0, FLOAT) != constant(-0.0, FLOAT)
    assert constant(math.nan, FLOAT) == constant(float("nan"), FLOAT)
    assert compose([formula, exp(X)], [Y * 2, exp(Y)]) == [(Y * 2 + 1) * exp(Y), exp(Y * 2)]


def unfused(function, *tensors):
    with mock.patch.object(passes, "fused", lambda kernels: kernels):
        return NativeProgram(lambda inputs: function(*inputs), tensors)


def test_a_chain_of_maps_is_one_kernel_and_an_activation_is_a_part_of_its_product():
    (chain,) = kernels_of(lambda x, y: ((x * 0.3).t() + y).exp().t(), torch.ones(20, 32), torch.ones(20))
    assert chain.kind == Map((exp(X * 0.3 + Y),))
    (layer,) = kernels_of(lambda *x: torch.addmm(*x).relu_(), torch.ones(16), torch.ones(9, 5), torch.ones(5, 16))
    assert layer.kind.finish == clamp(X + Y, 0, None)


def random_program(seed):
    """Maps, products and sums on views of square matrices, of which many overwrite what others still read."""
    views = [
        lambda x: x,
        lambda x: x,
        lambda x: x.t(),
        lambda x: x[3].expand(16, 16),
        lambda x: x.view(-1).as_strided((16, 16), (8, 1)),
    ]
    steps = [
        lambda x, y, z: x * 0.5 - y,
        lambda x, y, z: torch.where(x > 0, y, z).contiguous().view(4, 64).neg().view(16, 16),
        lambda x, y, z: z.add_(x * 0.5),
        lambda x, y, z: z.relu_(),
        lambda x, y, z: z.copy_(x @ y / 9),
        lambda x, y, z: z.t().sub_(x + 1).t(),
        lambda x, y, z: z[1:].copy_(z[:-1] * 0.5).new_ones(16, 16),
        lambda x, y, z: torch.addmm(z, x, y) * 0.1,
        lambda x, y, z: x @ y,
        lambda x, y, z: z - x.mean(0),
    ]

    def function(*tensors):
        rng, pool = random.Random(seed), list(tensors)
        for _ in range(30):
            x, y, z = rng.choices(pool[-3:] + pool[:1], k=3)
            pool.append(rng.choice(steps)(rng.choice(views)(x), rng.choice(views)(y), z).contiguous())
        return pool[-1], pool[-2], pool[15]

    return function


@pytest.mark.parametrize("seed", range(8))
def test_fusion_changes_no_bit(seed):
    function, tensors = random_program(seed), torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(seed)) / 4
    apart, together = unfused(function, *tensors), NativeProgram(lambda inputs: function(*inputs), tuple(tensors))
    assert len(together.kernels) < len(apart.kernels)
    ours, theirs = tensors.clone(), tensors.clone()
    torch.testing.assert_close((together(*ours), ours), (apart(*theirs), theirs), rtol=0, atol=0)


def test_no_write_is_fused_ahead_of_a_check_of_indices():
    total = torch.zeros(5, 3)

    def function(x, index):
        doubled = x * 2
        taken = x.gather(1, index)
        total.add_(doubled)
        return taken

    x, index = torch.ones(5, 3), torch.zeros(5, 1, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="out of bounds"):
        NativeProgram(lambda inputs: function(*inputs), (x, index))(x, index + 3)
    assert not total.any()
