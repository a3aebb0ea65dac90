"""The ways to call a captured function: on many arguments at once, and tied to one that changes in place."""

import pytest
import torch

from dqn_core.capture.capture import Captured
from dqn_core.capture.native import jit

NEEDS_NATIVE = pytest.mark.skipif(not jit.processor(), reason="this processor has no native kernels")


@pytest.mark.parametrize("kernels", ["torch", pytest.param("native", marks=NEEDS_NATIVE)])
def test_each_chunk_is_run_in_turn(kernels):
    total = torch.zeros(3)

    def accumulate(rows):
        return {"total": total.add_(rows["x"].sum(0)).clone(), "turned": (rows["x"] * rows["factor"][:, None]).T}

    x, factor = torch.arange(24.0).view(3, 8).T, torch.arange(8)
    found = Captured(accumulate, kernels).each({"x": x, "factor": factor}, 4)
    assert torch.equal(found["total"], x.cumsum(0)[1::2])
    assert torch.equal(found["turned"], (x * factor[:, None]).unflatten(0, (4, 2)).transpose(1, 2))


@NEEDS_NATIVE
def test_an_index_out_of_range_ends_the_chunks_with_torchs_error():
    calls, values = torch.zeros(()), torch.arange(3.0)
    picking = Captured(lambda index: calls.add_(values.gather(0, index).sum() * 0 + 1).clone(), "native")
    with pytest.raises(RuntimeError, match="index 7 is out of bounds"):
        picking.each(torch.tensor([0, 2, 7, 1]), 4)
    assert calls == 2


@NEEDS_NATIVE
def test_a_bound_call_follows_its_argument_and_the_weights():
    x, weight = torch.ones(3), torch.tensor(2.0)
    function = Captured(lambda x: x * weight, "native")
    bound = function.bound(x)
    x += 1
    weight += 1
    assert function(torch.ones(3)).tolist() == [3, 3, 3]
    bound.run()
    assert bound.result.tolist() == [6, 6, 6]


def test_only_native_kernels_can_be_bound():
    assert Captured(torch.neg, "torch").bound(torch.ones(3)) is None
    assert Captured(torch.linalg.inv, "native").bound(torch.eye(3)) is None
