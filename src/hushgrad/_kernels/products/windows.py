"""A convolution's input, seen as a matrix with one row for each position of the kernel."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._torch.private import is_tracing

# Patches are copied out for this many elements at a time, so that they are still in cache when read.
PATCH_ELEMENTS = 1 << 18
# A strided copy crawls through rows shorter than this, so patches are then gathered by index.
_SHORT_RUN = 16


class Geometry(NamedTuple):
    """The shape of a convolution. Each field has an entry for each spatial dimension."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]  # before and after
    positions: tuple[int, ...]


@dataclass(frozen=True)
class Windows:
    """A convolution's input as a factor [batch, tokens, width]: a token is (image, position), a column (channel, tap).

    Windows overlap, so that factor would take several times the memory of `images`.
    """

    images: Tensor  # [batch, images, channels, *pixels]
    geometry: Geometry

    @property
    def shape(self) -> tuple[int, int, int]:
        batch, images, channels = self.images.shape[:3]
        return batch, images * math.prod(self.geometry.positions), channels * self.taps

    @property
    def taps(self) -> int:
        return math.prod(self.geometry.kernel)

    def __getitem__(self, examples: slice) -> "Windows":
        return Windows(self.images[examples], self.geometry)

    def padded(self) -> Tensor:
        pads = [side for sides in reversed(self.geometry.padding) for side in sides]
        return F.pad(self.images, pads) if any(pads) else self.images

    def cut(self, *, transposed: bool = False) -> Tensor:
        """A copy as [batch, tokens, width], or if `transposed` as [batch, width, tokens]."""
        (batch, tokens, width), padded = self.shape, self.padded()
        run = (self.geometry.positions if transposed else self.geometry.kernel)[-1]
        if padded.is_cpu and not is_tracing() and run < _SHORT_RUN and tokens * width <= PATCH_ELEMENTS:
            patches = padded.flatten(1).index_select(1, _origins(padded.shape[1:], self.geometry, transposed))
        else:
            patches = _view(padded, self.geometry, transposed)
        return patches.reshape(batch, *((width, tokens) if transposed else (tokens, width)))


def _view(padded: Tensor, geometry: Geometry, transposed: bool) -> Tensor:
    """[batch, images, channels, *pixels] → [batch, *token, *column], or if `transposed` [batch, *column, *token]."""
    dims = len(geometry.kernel)
    for dim, (size, stride, gap, _, count) in enumerate(zip(*geometry, strict=True)):
        padded = padded.unfold(3 + dim, gap * (size - 1) + 1, stride).narrow(3 + dim, 0, count)[..., ::gap]
    column, token = (2, *range(3 + dims, 3 + 2 * dims)), (1, *range(3, 3 + dims))
    return padded.permute(0, *(column + token if transposed else token + column))


@functools.lru_cache(maxsize=32)
def _origins(shape: torch.Size, geometry: Geometry, transposed: bool) -> Tensor:
    """For each element of one example's patches, its index in that example's padded images."""
    return _view(torch.arange(shape.numel(), device="cpu").view(1, *shape), geometry, transposed).flatten()
