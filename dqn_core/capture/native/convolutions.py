"""Convolutions, forward and backward: by Winograd's filtering, or as products that read the images in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dqn_core.capture.native import winograd
from dqn_core.capture.native.builder import Builder, Unsupported, require_float32
from dqn_core.capture.native.kernels import GRADIENT_SUM
from dqn_core.capture.native.products import multiply


def convolution(builder: Builder, output: Tensor, images: Tensor, weight: Tensor, bias: Any, *options: Any) -> None:
    stride, padding, *others = options
    _require_plain(images, *others)
    require_float32(output, images, weight)
    output, images = _channels_last(output), _channels_last(images)
    if tiling := winograd.best_tiling(output, weight, stride, wide=builder.wide):
        whole, inside = _frame(builder, output, (0,), tiling.output_size)
        images = _padded(builder, images, padding, tiling.image_size)
        winograd.convolve(builder, tiling, whole, images, weight, torch.zeros(()) if bias is None else bias)
        if inside is not output:
            builder.copy(output, inside)
    else:
        patches = _patches(_padded(builder, images, padding, _read_size(output, weight, stride)), weight, stride)
        multiply(builder, output, patches, weight.permute(2, 3, 1, 0), None if bias is None else bias.expand_as(output))


def convolution_backward(builder: Builder, results: Sequence[Tensor | None], *arguments: Any) -> None:
    gradient, images, weight, _, stride, padding, *others, wanted = arguments
    _require_plain(images, *others)
    require_float32(gradient, images, weight)
    to_images, to_weight, to_bias = (x if is_wanted else None for x, is_wanted in zip(results, wanted, strict=True))
    gradient = builder.contiguous(_channels_last(gradient))
    if to_bias is not None:
        builder.reduce(GRADIENT_SUM, [0, 1, 2], gradient, output=to_bias)
    tiling = winograd.best_tiling(gradient, weight, stride, wide=builder.wide)
    size = tiling.image_size if tiling else _read_size(gradient, weight, stride)
    images, total = _padded(builder, _channels_last(images), padding, size), None
    if to_images is not None:
        whole, inside = _frame(builder, to_images := _channels_last(to_images), padding, size)
        total = builder.fill(whole, 0)[:, : size[0], : size[1]]
    if tiling:
        gradient = _padded(builder, gradient, (0,), tiling.output_size)
        winograd.convolve_backward(builder, tiling, (total, to_weight), gradient, images, weight)
    else:
        _direct_backward(builder, (total, to_weight), gradient, images, weight, stride)
    if to_images is not None and inside is not to_images:
        builder.copy(to_images, inside)


def _direct_backward(
    builder: Builder, results: Sequence[Tensor | None], gradient: Tensor, images: Tensor, weight: Tensor, stride: Any
) -> None:
    """Add the images' gradient to the first of `results`, and write the weight's to the second. Either may be None."""
    to_images, to_weight = results
    if to_weight is not None:
        patches = _patches(images, weight, stride)
        multiply(builder, to_weight.permute(2, 3, 1, 0), patches.permute(3, 4, 5, 0, 1, 2), gradient, None)
    if to_images is not None:
        filters = builder.contiguous(_channels_last(weight)).flatten(2)
        for line, patch_lines in enumerate(_patches(to_images, weight, stride).flatten(4).unbind(3)):
            multiply(builder, patch_lines, gradient, filters[:, line], patch_lines)


def _require_plain(images: Tensor, dilation: Sequence[int], transposed: bool, _: Any, groups: int) -> None:
    if images.ndim != 4 or set(dilation) != {1} or transposed or groups != 1:
        raise Unsupported("a convolution that is dilated, transposed, grouped or not of images")


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def _read_size(output: Tensor, weight: Tensor, stride: Sequence[int]) -> tuple[int, int]:
    """The height and the width of what a convolution reads, padding included."""
    return (output.shape[1] - 1) * stride[0] + weight.shape[2], (output.shape[2] - 1) * stride[-1] + weight.shape[3]


def _frame(builder: Builder, images: Tensor, padding: Sequence[int], size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return contiguous room of at least `size`, and the part of it that the images take. Both may be the images."""
    (batch, height, width, channels), (top, left) = images.shape, (padding[0], padding[-1])
    sides = max(top + height, size[0]), max(left + width, size[1])
    if sides == (height, width) and images.is_contiguous():
        return images, images
    whole = builder.empty(batch, *sides, channels)
    return whole, whole[:, top : top + height, left : left + width]


def _padded(builder: Builder, images: Tensor, padding: Sequence[int], size: Sequence[int]) -> Tensor:
    """The images with zeros above and to their left, and filled up or cut to `size`."""
    whole, inside = _frame(builder, images, padding, size)
    for dim, before in ((1, padding[0]), (2, padding[-1])):
        first, _, last = whole.tensor_split([before, before + images.shape[dim]], dim)
        for margin in filter(Tensor.numel, (first, last)):
            builder.fill(margin, 0)
    if inside is not images:
        builder.copy(inside, images)
    return whole[:, : size[0], : size[1]]


def _patches(images: Tensor, weight: Tensor, stride: Sequence[int]) -> Tensor:
    """A view shaped (batch, output height, output width, kernel height, kernel width, channels)."""
    return images.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[-1]).movedim(3, 5)
