"""A pair of factors, in the form in which the product kernels take it."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushgrad._kernels.products.windows import Windows
from hushgrad._torch.devices import upload

# Channels are put last where they then fill whole vectors of this many elements.
_VECTOR = 16


class Operands(NamedTuple):
    """The kernels' arguments that describe the two factors."""

    pointers: tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # left, right, and right's two tables
    sizes: tuple[int, int, int]  # the tokens, and the columns of left and of right in one group
    strides: tuple[int, ...]  # left's three, and right's three
    run: int = 1  # right's columns come in aligned runs of this many elements
    taps: int = 1  # more than 1 if right's columns run over (tap, channel), and not (channel, tap)
    group_stride: int = 0


def operands(left: Tensor, right: Tensor | Windows, groups: int = 1) -> Operands:
    """Describe two factors to the kernels. For windows, the tables cover the first of `groups` of channels."""
    data = right.images if isinstance(right, Windows) else right
    sizes = left.shape[1], left.shape[2] // groups, right.shape[2] // groups
    if left.dtype is not data.dtype:
        left, data = left.float(), data.float()
    if not isinstance(right, Windows):
        return Operands((left, data, None, None), sizes, left.stride() + data.stride())

    windows, channels = Windows(data, right.geometry), data.shape[2] // groups
    kernel, strides, dilations, _, positions = windows.geometry
    channels_last = channels % _VECTOR == 0
    padded = _padded_channels_last(windows) if channels_last else windows.padded()
    per_example, per_image, per_channel, *per_pixel = padded.stride()
    token_axes = ((padded.shape[1], per_image), *_axes(positions, strides, per_pixel))
    tap_axes, channel_axes = _axes(kernel, dilations, per_pixel), ((channels, per_channel),)
    column_axes = tap_axes + channel_axes if channels_last else channel_axes + tap_axes
    tokens, columns, run = _tables(token_axes, column_axes, padded.device)
    pointers, taps = (left, padded, tokens, columns), windows.taps if channels_last else 1
    return Operands(pointers, sizes, (*left.stride(), per_example, 0, 0), run, taps, channels * per_channel)


Axes = tuple[tuple[int, int], ...]  # each one's size and stride


def _axes(sizes: tuple[int, ...], steps: tuple[int, ...], per_pixel: list[int]) -> Axes:
    return tuple((size, step * stride) for size, step, stride in zip(sizes, steps, per_pixel, strict=True))


def _padded_channels_last(windows: Windows) -> Tensor:
    images, padding = windows.images.movedim(2, -1), windows.geometry.padding
    if not any(map(any, padding)):
        return images.contiguous().movedim(-1, 2)
    pixels = list(zip(images.shape[2:-1], padding, strict=True))
    padded = images.new_zeros(
        *images.shape[:2], *(size + sum(sides) for size, sides in pixels), images.shape[-1]
    )
    padded[:, :, *(slice(before, before + size) for size, (before, _) in pixels)].copy_(images)
    return padded.movedim(-1, 2)


@functools.lru_cache(maxsize=256)
def _tables(token_axes: Axes, column_axes: Axes, device: torch.device) -> tuple[Tensor, Tensor, int]:
    """The offset of each token and of each column, and the longest aligned runs in which the columns come."""
    tokens, columns = _offsets(token_axes), _offsets(column_axes)

    def comes_in_runs(length: int) -> bool:
        runs = columns.reshape(-1, length)
        return not ((tokens % length).any() or (runs[:, 0] % length).any() or (np.diff(runs) != 1).any())

    run = math.gcd(len(columns), _VECTOR)
    while not comes_in_runs(run):
        run //= 2
    dtype = torch.int32 if tokens.max() + columns.max() < 2**31 else torch.int64
    return (
        upload(torch.from_numpy(tokens).to(dtype), device),
        upload(torch.from_numpy(columns).to(dtype), device),
        run,
    )


def _offsets(axes: Axes) -> NDArray[np.int64]:
    offsets = np.zeros(1, np.int64)
    for size, stride in axes:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return offsets
