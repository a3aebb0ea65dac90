"""Uses of every operation that has a native kernel. Each is a function of three tensors of one shape and dtype."""

import math

import torch
from torch.nn import functional as F

from dqn_core.capture.gru import gru_sequence

aten = torch.ops.aten


def gradients(function):
    """`function`'s result, and its gradients for `x` and `y` when `z` arrives from above."""

    def both(x, y, z):
        x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
        result = function(x, y)
        above = z.flatten()[: result.numel()].view(result.shape)
        return result.detach(), torch.autograd.grad(result, (x, y), above, allow_unused=True)

    return both


def one_index(x, dim):
    return x.float().argmax(dim, keepdim=True)


CASTS = [torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]

OF_ANY_DTYPE = {
    "casts": lambda x, y, z: [x.to(dtype) for dtype in CASTS],
    "comparisons": lambda x, y, z: [x == y, x != y, x < y, x <= y, x > y, x >= y],
    "comparisons with numbers": lambda x, y, z: [x == -1, x < 300, x >= 0.5],
    "add and mul": lambda x, y, z: [x + y, x * y, x * 0.5, x + 300],
    "true division": lambda x, y, z: x.float() / y.float() if x.dtype == torch.float64 else x / y,
    "maximum and minimum": lambda x, y, z: [torch.maximum(x, y), torch.minimum(x, y)],
    "choices": lambda x, y, z: [torch.where(z > 0, x, y), x.masked_fill(z > 0, 1)],
    "logic": lambda x, y, z: [torch.logical_and(x, y), torch.logical_not(x), ~(x > 0), (x > 0) & (y > 0) | (z > 0)],
    "a wider operand in place": lambda x, y, z: x.clone().logical_and_(y.float() * 0.25),
    "sign": lambda x, y, z: [x.sign(), x.sgn()],
    "joins": lambda x, y, z: [torch.cat([x, y.t().contiguous().t(), z.float()], 1), torch.stack([x, y], -1)],
    "copy": lambda x, y, z: torch.empty_like(x).copy_(y[0]),
    "gather": lambda x, y, z: [x.gather(dim, one_index(y, dim)) for dim in (0, -1)],
}

OF_NUMBERS = {
    "sub": lambda x, y, z: [x - y, 1 - x, -x, x.abs()],
    "powers": lambda x, y, z: [x**1, x**2, x**3],
    "clamp": lambda x, y, z: [x.clamp(1, 2), x.clamp(y, z), x.clamp(max=y), x.clamp_min(y), x.relu()],
}

OF_INTEGERS = {
    "factors": lambda x, y, z: [x.add(y, alpha=3), x.addcmul(y, z, value=2)],
    "bits": lambda x, y, z: [x & y, x | 5, ~x],
    "sums": lambda x, y, z: [x.sum(), x.sum(0), x.sum(1, dtype=torch.int16)],
    "scatter_add": lambda x, y, z: x.scatter_add(1, one_index(y, 1), z),
}

OF_FLOATS = {
    "roots": lambda x, y, z: [x.sqrt(), x.rsqrt(), x.reciprocal(), x**0.5, x**-0.5, x**-1, x**-2],
    "exp": lambda x, y, z: x.exp(),
    "log": lambda x, y, z: [x.log(), torch.xlogy(x, y), torch.xlogy(x, 2.0)],
    "norm of one": lambda x, y, z: x[..., None].norm(dim=2),
    "cos": lambda x, y, z: x.cos(),
    "clamp to NaN": lambda x, y, z: x.clamp(math.nan, 1),
    "sigmoid": lambda x, y, z: [x.sigmoid(), aten.sigmoid_backward(x, y)],
    "tanh": lambda x, y, z: x.tanh(),
    "relu": gradients(lambda x, y: x.relu()),
    "elu": lambda x, y, z: [F.elu(x, 0.5), F.selu(x)],
    "elu backward": lambda x, y, z: [
        aten.elu_backward(x.sign(), 0.5, 2, 1, is_result, y) for is_result in (False, True)
    ],
    "silu": lambda x, y, z: F.silu(x),
    "softplus": lambda x, y, z: [F.softplus(x), F.softplus(x, 1, 100), F.softplus(x, -2, 5)],
    "lerp to the ends": lambda x, y, z: [x.lerp(y, 0.0), x.lerp(y, 1.0)],
    "mse": lambda x, y, z: F.mse_loss(x, y, reduction="none"),
    "huber": gradients(lambda x, y: F.huber_loss(x, y, reduction="none", delta=0.5)),
    "extremes": lambda x, y, z: [[x.amax(dim), x.amin(dim), x.argmax(dim)] for dim in (0, 1)],
    "scatter_add": gradients(lambda x, y: x.gather(1, one_index(y.detach(), 1))),
    "slices": gradients(lambda x, y: x[1:, ::2].flatten()[:5] + y[2, :5]),
    "constants": lambda x, y, z: [
        [torch.zeros(3), torch.zeros_like(x), x.new_zeros(2), x.clone().zero_()],
        [torch.ones(3), torch.ones_like(x), x.new_ones(2)],
        [torch.full((2,), -math.inf), torch.full_like(x, 3), torch.arange(1, 9, 3), torch.where(x > 0, 1.5, 0.0)],
        [empty.copy_(x[0, :2]) for empty in (torch.empty(2), x.new_empty(2), x.new_empty_strided((2,), (1,)))],
        torch.empty_strided((2,), (1,)).copy_(x[0, :2]),
    ],
}
"""Each element of a result is as accurate as torch's, however small or large."""


def batch_norm(shape, *, training, affine=True, tracks=True):
    def function(x, y, z):
        channels = x.view(shape).shape[1]
        mean, variance = (z[0, :channels].clone(), z[1, :channels].abs() + 0.1) if tracks else (None, None)

        def normalize(x, y):
            gain, bias = (y[0, :channels], y[1, :channels]) if affine else (None, None)
            return F.batch_norm(x.view(shape), mean, variance, gain, bias, training, 0.3, 1e-3)

        return gradients(normalize)(x, y, z), mean, variance

    return function


def adam(x, y, z):
    weight, gradient, mean, square, count = x.clone(), y.clone(), z.clone(), z * z + 1, torch.full((), 3.0)
    options = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.1, "eps": 1e-3, "amsgrad": False, "maximize": False}
    tensors = [weight], [gradient], [mean], [square], [], [count]
    torch._fused_adam_(*tensors, lr=torch.full((), 0.5), grad_scale=torch.full((), 2.0), **options)
    return weight, gradient, mean, square


def foreach(x, y, z):
    tensors = torch._foreach_add([x, y], [z, z], alpha=0.1)
    torch._foreach_mul_(tensors, [2.0, 3.0])
    torch._foreach_lerp_(tensors, [y, x], 0.25)
    return tensors, torch._foreach_norm([x, y])


OF_SUMS = {
    "factors": lambda x, y, z: [x.sub(y, alpha=0.3), x.addcmul(y, z, value=0.3), x.addcdiv(y, z, value=0.3)],
    "lerp": lambda x, y, z: [x.lerp(y, 0.01), x.lerp(y, z)],
    "sums": lambda x, y, z: [x.sum(), x.sum(0), x.mean(), x.mean(1), x[:, ::3].mean((0, 1), keepdim=True)],
    "norm": lambda x, y, z: [x.norm(), x.norm(dim=0)],
    "var": gradients(lambda x, y: x.var(0, correction=0) + y.var()),
    "std": gradients(lambda x, y: x.std(1)),
    "rsqrt": gradients(lambda x, y: (x * x + 1).rsqrt()),
    "tanh": gradients(lambda x, y: x.tanh()),
    "silu": gradients(lambda x, y: F.silu(x)),
    "softplus": gradients(lambda x, y: F.softplus(x, 2, 3)),
    "mean losses": gradients(lambda x, y: F.mse_loss(x, y) + F.huber_loss(x, y, reduction="sum")),
    "logsumexp": gradients(lambda x, y: x.logsumexp(0)),
    "softmax": gradients(lambda x, y: x.softmax(0)),
    "log_softmax": gradients(lambda x, y: x.log_softmax(0)),
    "layer norm": gradients(lambda x, y: F.layer_norm(x.view(-1, 6), (6,), y[0, :6], y[1, :6])),
    "batch norm in training": batch_norm((6, -1), training=True),
    "batch norm in evaluation": batch_norm((6, -1), training=False),
    "batch norm of images": batch_norm((2, 3, 5, -1), training=True),
    "batch norm alone": batch_norm((3, 2, -1), training=True, affine=False, tracks=False),
    "products": lambda x, y, z: [x @ y.t(), torch.addmm(z[0], x[:, :6], y)],
    "batched product": gradients(lambda x, y: x.view(2, 3, 35).bmm(y.view(2, 35, 3))),
    "gru": gradients(lambda x, y: gru_sequence(x.view(7, 2, 15), y[:3, :25].reshape(15, 5) / 4, y[5, :15])),
    "convolution": gradients(lambda x, y: F.conv2d(x.view(2, 3, 5, -1), y[:, :4].reshape(2, 3, 2, 2), y[0, :2], 2)),
    "adam": adam,
    "foreach": foreach,
}
"""Terms may cancel in these, so their rounding errors are those of the largest."""

if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
    OF_SUMS["oneDNN's product"] = lambda x, y, z: (
        torch.ops.mkldnn._linear_pointwise(x, y, z[0, :6], "none", [], "")
        if x.dtype == torch.float32
        else F.linear(x, y, z[0, :6])
    )
