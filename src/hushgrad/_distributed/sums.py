"""What the sums of every placement have in common.

Small parameters' sums share one block of memory, so that no operator is spent on each of them.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from hushgrad._torch.precision import wide_dtype

_BUCKET_ELEMENTS = 1 << 22

Bucket = dict[str, Tensor]


class Contribution(Protocol):
    """The clipped sums of a micro-batch. Each parameter's can be taken once."""

    def add_to(self, outs: Mapping[str, Tensor], fresh: bool) -> None:
        """Add each parameter's sum to its flat tensor, or overwrite that if `fresh`."""

    def has_rows(self, name: str, shape: torch.Size) -> bool:
        """Whether the sum for a table of `shape` can be taken as rows."""

    def take_rows(self, name: str) -> tuple[Tensor, Tensor]:
        """Take the sum as ids [n] and vectors [n, width]."""


class Sum(Protocol):
    """A step's sum over micro-batches and ranks. Every process adds as often, perhaps never, and then finishes."""

    def add(self, contribution: Contribution, last: bool) -> None: ...

    def finish(self) -> dict[str, Tensor]:
        """For each parameter, the total for the part that this process holds: dense, or sparse rows."""


def in_buckets(
    parameters: Mapping[str, Tensor], home: Callable[[Any], Hashable] = attrgetter("device")
) -> list[Bucket]:
    """Group small parameters of one `home` and precision into buckets. A large one goes alone, and is never copied."""
    buckets: list[Bucket] = []
    filling: dict[Hashable, tuple[Bucket, int]] = {}
    for name, parameter in parameters.items():
        size = parameter.numel()
        if size > _BUCKET_ELEMENTS // 4:
            buckets.append({name: parameter})
            continue
        kind = home(parameter), parameter.dtype is torch.float64
        bucket, filled = filling.get(kind, ({}, 0))
        if not bucket or filled + size > _BUCKET_ELEMENTS:
            bucket, filled = {}, 0
            buckets.append(bucket)
        bucket[name] = parameter
        filling[kind] = bucket, filled + size
    return [dict(sorted(bucket.items(), key=_place)) for bucket in buckets]


def _place(entry: tuple[str, Tensor]) -> tuple[bool, torch.Size]:
    """A sort key: equal shapes together, and odd sizes last, so that the others start at multiples of 16 bytes."""
    shape = entry[1].shape
    return shape.numel() % 4 != 0, shape


class Block:
    """The memory for one bucket's sums. `flat` is all of it, and `parts` a flat view for each parameter."""

    def __init__(self, bucket: Bucket, device: torch.device | None = None) -> None:
        first = next(iter(bucket.values()))
        self._shapes = [parameter.shape for parameter in bucket.values()]
        self._sizes = [shape.numel() for shape in self._shapes]
        self.flat = torch.empty(
            sum(self._sizes), dtype=wide_dtype(first.dtype), device=device or first.device
        )
        parts = self.flat.split(self._sizes) if len(bucket) > 1 else [self.flat]
        self.parts = dict(zip(bucket, parts, strict=True))

    @staticmethod
    def zeros(bucket: Bucket) -> "Block":
        (block := Block(bucket)).flat.zero_()
        return block

    def shaped(self) -> dict[str, Tensor]:
        """A view of its own shape for each parameter."""
        return dict(zip(self.parts, views(self.flat, self._shapes, self._sizes), strict=True))


def totals_of(blocks: Sequence[Block]) -> dict[str, Tensor]:
    return {name: total for block in blocks for name, total in block.shaped().items()}


def views(flat: Tensor, shapes: Sequence[torch.Size], sizes: Sequence[int]) -> list[Tensor]:
    """Cut `flat` into runs of `sizes`, and view the start of each in its shape. Equal ones are cut together."""
    if len(shapes) == 1 and shapes[0].numel() == sizes[0]:
        return [flat.view(shapes[0])]
    found: list[Tensor] = []
    start = int(flat.storage_offset())
    for (shape, size), run in itertools.groupby(zip(shapes, sizes, strict=True)):
        count, strides = len(list(run)), [shape[dim + 1 :].numel() for dim in range(len(shape))]
        found += flat.as_strided((count, *shape), (size, *strides), start).unbind()
        start += count * size
    return found
