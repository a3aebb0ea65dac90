"""A recorded program as data: what a pass over its kernels can see and do."""

import math
from unittest import mock

import pytest
import torch

from dqn_core.capture.native import jit, program
from dqn_core.capture.native.expressions import compose, constant, inputs_of
from dqn_core.capture.native.functions import exp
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
    product, scaled, mean = kernels_of(lambda x: (x.exp(), (x @ weight * 3).mean(1))[1], torch.ones(8, 8))
    assert isinstance(product.kind, Product)
    assert [operand.buffer.is_temporary for operand in product.operands] == [True, False, False]
    assert (scaled.kind, scaled.inputs) == (Map((X * 3,)), product.outputs)
    assert (mean.kind, mean.inputs) == (Reduce(SUM, (1,), X, X / 8), scaled.outputs)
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


def test_a_kernel_that_is_composed_of_two_gives_their_bits():
    def function(x):
        return (x * 0.3).tanh()

    x = torch.linspace(-9, 9, 37)
    apart = NativeProgram(function, x)
    first, second = apart.kernels
    joined = Kernel(Map(tuple(compose(second.kind.formulas, first.kind.formulas))), second.outputs, first.inputs)
    with mock.patch.object(program, "without_unused", return_value=[joined]):
        together = NativeProgram(function, x)
    assert together.kernels == [joined]
    assert torch.equal(together(x), apart(x))
