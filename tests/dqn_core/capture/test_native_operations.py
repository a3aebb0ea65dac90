"""Every operation that has a native kernel gives torch's values and torch's errors."""

import functools
import math
import re
from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from dqn_core.capture.capture import Captured
from dqn_core.capture.native import jit, operations, program
from dqn_core.capture.native.program import NativeProgram
from dqn_core.capture.recording import tensors_in
from tests.support.native_cases import OF_ANY_DTYPE, OF_FLOATS, OF_INTEGERS, OF_NUMBERS, OF_SUMS

pytestmark = pytest.mark.skipif(not jit.processor(), reason="this processor has no native kernels")

SHAPE = (6, 35)  # whole vectors and a rest, along either axis
NOT_FINITE = [math.nan, math.inf, -math.inf]
SIZES = [0, 1e-45, 1e-39, 1e-20, 1e-8, 0.5, 1, 20, 87.2, 88.1, 88.8, 103, 105, 128, 256, 300, 4e4, 2**31, 2**63, 3e38]
DENORMAL = 2.0**-149

GROUPS = {
    "float32": (torch.float32, OF_ANY_DTYPE | OF_NUMBERS | OF_FLOATS),
    "float64": (torch.float64, OF_ANY_DTYPE | OF_NUMBERS),
    "int64": (torch.int64, OF_ANY_DTYPE | OF_NUMBERS | OF_INTEGERS),
    "int8": (torch.int8, OF_ANY_DTYPE | OF_NUMBERS),
    "uint8": (torch.uint8, OF_ANY_DTYPE | OF_NUMBERS | OF_INTEGERS),
    "bool": (torch.bool, OF_ANY_DTYPE),
    "sums": (torch.float32, OF_SUMS),
}


def mixed(values, special, share):
    special = torch.tensor(special, dtype=values.dtype)
    return torch.where(torch.rand(SHAPE) < share, special[torch.randint(len(special), SHAPE)], values)


def draw(group, seed):
    """Three tensors with the extremes of their dtype. Sums get ordinary numbers, and by turns NaN or an infinity."""
    dtype = GROUPS[group][0]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if group == "sums":
            return [mixed(3 * torch.randn(SHAPE), [[*NOT_FINITE, 0][seed % 4]], 0.005) for _ in range(3)]
        if dtype == torch.bool:
            return [torch.rand(SHAPE) < 0.5 for _ in range(3)]
        if dtype.is_floating_point:
            spread = torch.randn(3, *SHAPE, dtype=dtype) * 10 ** torch.randint(-3, 3, (3, *SHAPE)).float()
            return [mixed(values, [*SIZES, *(-size for size in SIZES), *NOT_FINITE], 0.5) for values in spread]
        limits = torch.iinfo(dtype)
        return [mixed(torch.randint(-9, 9, SHAPE).to(dtype), [limits.min, limits.max, 0], 0.3) for _ in range(3)]


def results(group, tensors):
    return {name: tensors_in(case(*tensors)) for name, case in GROUPS[group][1].items()}


@functools.cache
def compiled(group):
    """A group's cases as one program, and the names of the operations in it."""
    with mock.patch.object(program, "lower", wraps=operations.lower) as lower:
        native = NativeProgram(functools.partial(results, group), draw(group, 0))
    return native, {call.args[1].removeprefix("_foreach_") for call in lower.call_args_list}


def test_every_lowered_operation_has_a_case():
    covered = {name for group in GROUPS for name in compiled(group)[1]}
    assert operations.LOWERED - covered <= {"_linear_pointwise"} - set(dir(torch.ops.mkldnn))


def agrees(ours, theirs, group):
    if not ours.is_floating_point():
        return ours == theirs
    if group == "sums":  # whether infinite terms give NaN depends on their order
        scale = max(1, float(theirs.nan_to_num(0, 0, 0).abs().max()))
        return ((ours - theirs).abs() <= 4e-6 * scale) | ~(ours.isfinite() | theirs.isfinite())
    rtol = 8 * torch.finfo(ours.dtype).eps
    return torch.isclose(ours, theirs, rtol, 200 * DENORMAL * (ours.dtype == torch.float32), equal_nan=True)


@pytest.mark.parametrize("group", GROUPS)
def test_values_are_torchs(group):
    """Where float32 rounds or overflows on the way, torch's result in float64 is as good."""
    wrong = {}
    for seed in range(24):
        tensors = draw(group, seed)
        found, expected = compiled(group)[0](*tensors), results(group, tensors)
        is_float32 = tensors[0].dtype == torch.float32
        exact = results(group, [tensor.double() for tensor in tensors]) if is_float32 else expected
        for name in found:
            for number, (ours, theirs, wide) in enumerate(zip(found[name], expected[name], exact[name], strict=True)):
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                differs = ~(agrees(ours, theirs, group) | agrees(ours, wide.to(ours.dtype), group))
                if differs.any():
                    inputs = [tensor[differs][0].item() for tensor in tensors if tensor.shape == ours.shape]
                    wrong[name, number] = f"{ours[differs][0]} for {theirs[differs][0]}, of {inputs}, at seed {seed}"
    assert not wrong, "\n".join(f"{case}: {text}" for case, text in wrong.items())


def test_rows_with_infinities_have_torchs_sums_and_softmaxes():
    rows = torch.cartesian_prod(*[torch.tensor([*NOT_FINITE, 1, -1e37, 3e38])] * 2)

    def function(x):
        return x.sum(1), x.mean(1), x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.std(1)

    torch.testing.assert_close(NativeProgram(function, rows)(rows), function(rows), equal_nan=True)


@pytest.mark.parametrize("shape", [(500, 8), (20_000, 8), (8, 20_000), (300_000, 2)])
def test_long_sums_lose_no_digits(shape):
    def function(x):
        sums = x.sum(), x.mean(0), x.mean(1), x[::2].sum(), x.norm(), x.logsumexp(0), x.softmax(0)[0]
        return sums, F.mse_loss(x, -x), F.batch_norm(x, None, None, training=True, eps=1)[0] + 1

    x = torch.full(shape, 0.1)
    torch.testing.assert_close(
        NativeProgram(function, x)(x), function(x.double()), rtol=1e-5, atol=0, check_dtype=False
    )


INDEXING = {
    "gather": lambda x, index: x.gather(1, index[:, None]),
    "gather along the first axis": lambda x, index: x.t().gather(-2, index[None].int()),
    "gather of several": lambda x, index: x.gather(1, index[:, None].expand(-1, 2)),
    "take_along_dim": lambda x, index: x.take_along_dim(index[:, None], 1),
    "scatter_add": lambda x, index: x.scatter_add(1, index[:, None], x),
    "scatter": lambda x, index: x.scatter(1, index[:, None], 1.0),
    "brackets": lambda x, index: x[torch.arange(len(x)), index],
    "index_select": lambda x, index: x.index_select(1, index),
    "embedding": lambda x, index: F.embedding(index, x.t()),
    "cross_entropy": lambda x, index: F.cross_entropy(x, index),
    "floor division": lambda x, index: [8 // (index - 4), 8 % (index - 4)],
}


@pytest.mark.parametrize("name", INDEXING)
def test_a_bad_index_raises_torchs_error_before_anything_after_it_changes(name):
    x, steps = torch.rand(19, 4), torch.zeros(())

    def function(index):
        result = INDEXING[name](x, index)
        steps.add_(1)
        return result

    captured, index = Captured(function, "native"), torch.arange(19) % 4
    captured(index)
    assert captured.fell_back == (name not in ("gather", "gather along the first axis", "scatter_add"))
    for place, value in [(0, 4), (18, -1), (7, -5), (7, 2**30), (3, 3)]:
        changed, before = index.index_fill(0, torch.tensor(place), value), steps.item()
        try:
            expected = INDEXING[name](x, changed)
        except (RuntimeError, IndexError) as error:
            with pytest.raises(type(error), match=re.escape(str(error))):
                captured(changed)
            assert steps.item() == before
        else:
            torch.testing.assert_close(captured(changed), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.double().softmax(0),
        lambda x: F.mse_loss(x.double(), x.double() * 1e-9),
        lambda x: F.layer_norm(x.double(), (3,), x.double(), x.double()),
        lambda x: torch.linalg.vector_norm(x * 1e30, dtype=torch.float64),
        lambda x: x.long().logsumexp(0),
        lambda x: x.clone().mul_(1e30).mul_(x.double() * 1e-60),
        lambda x: torch._foreach_addcmul([x, x, x], [x, x, x], [x, x, x], torch.tensor([1.0, 2, 3])),
    ],
)
def test_rare_forms_keep_torchs_precision_on_whichever_kernels(function):
    x = torch.tensor([0.1, 1.7, 3.3])
    torch.testing.assert_close(Captured(function, "native")(x), function(x), rtol=1e-14, atol=0)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_tensor_made_in_the_function_starts_anew_at_each_call(kernels):
    captured = Captured(lambda x: torch.tensor(1.0).add_(x.sum()), kernels)
    assert [captured(torch.ones(2)).item() for _ in range(3)] == [3, 3, 3]


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize("read", [torch.Tensor.item, lambda x: x.tolist(), lambda x: x.numpy(), bool])
def test_reading_a_value_is_refused(kernels, read):
    with pytest.raises(RuntimeError, match="cannot read a tensor's value"):
        Captured(lambda x: x * float(read(x)), kernels)(torch.ones(()))


@pytest.mark.parametrize("size", [len, lambda x: x.shape[0], lambda x: x.size(0), lambda x: x.numel()])
def test_the_size_of_a_selection_cannot_be_read_but_its_mean_follows_it(size):
    x = torch.arange(4.0)
    with pytest.raises(RuntimeError, match="selected by values"):
        Captured(lambda x: x.sum() / size(x[x > 0]))(x)
    captured = Captured(lambda x: x[x > 0].mean() * size(x[torch.arange(2)]))
    assert [captured(x).item(), captured(x - 2).item()] == [4, 2]


def test_recording_a_batch_norm_moves_its_statistics_once():
    ours, theirs, x = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3), torch.rand(5, 3)
    captured = Captured(ours, "native")
    for _ in range(2):
        torch.testing.assert_close(captured(x), theirs(x))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert not captured.fell_back
