"""The forms in which per-example gradients are kept.

A parameter's gradient is a sum of terms, one for each of its uses, and a term is kept as its `Factors`.
It describes the parameter's elements in row-major order and knows nothing else of its shape, so it stays valid when
the parameter is reshaped. `grouped` and `chunked` have two more kinds.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from hushgrad._kernels import TorchProducts, Windows, products_for, row_squares
from hushgrad._torch.precision import widen
from hushgrad._torch.private import is_tracing

_PIECE_ELEMENTS = 1 << 18


class Factors(Protocol):
    """One term of each example's gradient."""

    @property
    def tensors(self) -> Sequence[Tensor]:
        """What it holds. They may be 16-bit."""

    def dense(self) -> "Dense":
        """The same gradients, held whole."""

    def example(self, index: int) -> "Factors":
        """One example's term, in float64."""

    def add_to(self, out: Tensor, clip_factors: Tensor, fresh: bool, products: TorchProducts) -> None:
        """Add Σᵢ clip_factors[i]·gradient i to the flat `out`, or overwrite `out` if `fresh`."""


def join(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, with no copy of a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def joined_rows(parts: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return join([ids for ids, _ in parts]), join([vectors for _, vectors in parts])


@dataclass(frozen=True)
class Dense:
    """Example i's gradient is `values[i]`."""

    values: Tensor  # [batch, elements]

    @staticmethod
    def of(gradients: Tensor) -> "Dense":
        """From [batch, *shape]."""
        return Dense(gradients if gradients.dim() == 2 else gradients.reshape(gradients.shape[0], -1))

    @property
    def tensors(self) -> Sequence[Tensor]:
        return (self.values,)

    def dense(self) -> "Dense":
        return self

    def example(self, index: int) -> "Dense":
        return Dense(self.values[index, None].double())

    def add_to(self, out: Tensor, clip_factors: Tensor, fresh: bool, products: TorchProducts) -> None:
        products.add_dense(self.values, clip_factors, out, fresh)


@dataclass(frozen=True)
class ChannelsLast:
    """A convolution's dense term in the order in which a GPU makes it. Only its sum is ever reordered."""

    values: Tensor  # [batch, elements], which run over (output channel, tap, input channel)
    taps: int
    channels: int

    @property
    def tensors(self) -> Sequence[Tensor]:
        return (self.values,)

    def dense(self) -> Dense:
        return Dense.of(self.values.unflatten(1, (-1, self.taps, self.channels)).mT)

    def example(self, index: int) -> Dense:
        return replace(self, values=self.values[index, None].double()).dense()

    def add_to(self, out: Tensor, clip_factors: Tensor, fresh: bool, products: TorchProducts) -> None:
        total = torch.empty_like(out)
        products.add_dense(self.values, clip_factors, total, True)
        out, total = out.view(-1, self.channels, self.taps), total.view(-1, self.taps, self.channels).mT
        if fresh:
            out.copy_(total)
        else:
            out.add_(total)


@dataclass(frozen=True)
class Pieces:
    """A dense term in several blocks of memory, each for `chunk` examples."""

    parts: Sequence[Dense]
    chunk: int

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [part.values for part in self.parts]

    def dense(self) -> Dense:
        return Dense(join(self.tensors))

    def example(self, index: int) -> Dense:
        return self.parts[index // self.chunk].example(index % self.chunk)

    def add_to(self, out: Tensor, clip_factors: Tensor, fresh: bool, products: TorchProducts) -> None:
        for index, (part, part_factors) in enumerate(
            zip(self.parts, clip_factors.split(self.chunk), strict=True)
        ):
            part.add_to(out, part_factors, fresh and index == 0, products)


@dataclass(frozen=True)
class GhostFactors:
    """Example i's gradient is `left[i].T @ right[i]`, which ghost clipping never forms."""

    left: Tensor  # [batch, tokens, rows]
    right: Tensor  # [batch, tokens, columns]

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.left, self.right

    @property
    def split(self) -> tuple[int, int]:
        return self.left.shape[2], self.right.shape[2]

    @property
    def tokens(self) -> int:
        return self.left.shape[1]

    def dense(self, narrow: bool = False) -> Dense:
        return Dense(
            products_for(self.left.device).example_products(self.left, self.right, narrow).flatten(1)
        )

    def multiplied_out(self, narrow: bool) -> Dense | Pieces:
        """A dense term to keep. Small pieces fit where activations were freed; one block would need new memory."""
        threads = torch.get_num_threads()  # a batched product gives each of them whole examples
        chunk = threads * max(1, _PIECE_ELEMENTS // max(1, threads * math.prod(self.split)))
        if is_tracing() or chunk >= self.left.shape[0] or not self.left.is_cpu:
            return self.dense(narrow)
        parts = map(GhostFactors, self.left.split(chunk), self.right.split(chunk))
        return Pieces([part.dense(narrow) for part in parts], chunk)

    def example(self, index: int) -> Dense:
        return GhostFactors(self.left[index, None].double(), self.right[index, None].double()).dense()

    def add_to(self, out: Tensor, clip_factors: Tensor, fresh: bool, products: TorchProducts) -> None:
        products.add_product(self.left, self.right, clip_factors, out, fresh)


@dataclass(frozen=True)
class Patches:
    """An outer product whose right factor is the windows of a convolution's input."""

    left: Tensor  # [batch, tokens, rows]
    right: Windows

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.left, self.right.images

    def outer(self) -> GhostFactors:
        return GhostFactors(self.left, self.right.cut())

    def dense(self) -> Dense:
        return self.multiplied_out().dense()

    def multiplied_out(self, groups: int = 1, narrow: bool = False) -> Dense | ChannelsLast:
        """A dense term to keep, of a convolution whose channels come in `groups`."""
        gradients = products_for(self.left.device).convolution_gradients(
            self.left, self.right, groups, narrow
        )
        if gradients.is_contiguous():
            return Dense.of(gradients)
        return ChannelsLast(gradients.mT.flatten(1), self.right.taps, gradients.shape[2])

    def example(self, index: int) -> Dense:
        row = slice(index, index + 1)
        return Patches(self.left[row], self.right[row]).outer().example(0)

    def add_to(self, out: Tensor, clip_factors: Tensor, fresh: bool, products: TorchProducts) -> None:
        products.add_product(self.left, self.right, clip_factors, out, fresh)


@dataclass(frozen=True)
class Rows:
    """Entry k adds `vectors[k]` to row `ids[k]` of the gradient of example `owners[k]`."""

    owners: Tensor  # [entries]
    ids: Tensor  # [entries]
    vectors: Tensor  # [entries, width]
    height: int
    batch: int
    even: bool = False  # every example has as many entries

    @staticmethod
    def of(ids: Tensor, vectors: Tensor, height: int) -> "Rows":
        """From ids [batch, tokens] and vectors [batch, tokens, width]."""
        owners = torch.arange(ids.shape[0], device=ids.device)[:, None].expand_as(ids)
        return Rows(owners.flatten(), ids.flatten().long(), vectors.flatten(0, 1), height, ids.shape[0], True)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.vectors, self.owners, self.ids

    @property
    def split(self) -> tuple[int, int]:
        return self.height, self.vectors.shape[1]

    def merged(self) -> "Rows":
        """The same gradients in order of example, each id's vectors summed into its first entry.

        The other entries stay, as zeros: dropping them would make the host wait for the device.
        """
        keys, order = torch.sort(self.owners * self.height + self.ids)
        if keys.is_cpu and not is_tracing() and keys.diff().all() and (self.owners.diff() >= 0).all():
            return self  # as is usual in a large table
        first = torch.empty_like(order).scatter_(0, order, torch.searchsorted(keys, keys))
        vectors = widen(self.vectors)
        summed = vectors.new_zeros(vectors.shape).index_add_(0, first, vectors)
        return replace(self, owners=keys // self.height, ids=keys % self.height, vectors=summed)

    def squared_norms(self) -> Tensor:
        """[batch] in float64, for rows that have been `merged`."""
        squared = row_squares(self.vectors)
        return squared.new_zeros(self.batch).index_add_(0, self.owners, squared)

    def dense(self) -> Dense:
        vectors = widen(self.vectors)
        tables = vectors.new_zeros(self.batch, self.height, vectors.shape[1])
        return Dense(tables.index_put_((self.owners, self.ids), vectors, accumulate=True).flatten(1))

    def plus(self, dense: Dense) -> Dense:
        """The sum of both terms, in `dense`'s dtype, with no second table of zeros."""
        rows, table = self.merged(), dense.values.reshape(-1, self.split[1])
        total = table.index_add(0, rows.owners * self.height + rows.ids, rows.vectors.to(table.dtype))
        return Dense(total.view(self.batch, -1))

    def example(self, index: int) -> "Rows":
        chosen = self.owners == index
        return Rows(
            self.owners[chosen] - index, self.ids[chosen], self.vectors[chosen].double(), self.height, 1, True
        )

    def weighted(self, clip_factors: Tensor) -> Tensor:
        """Each vector times its example's clip factor: [entries, width]. A factor of zero also clears NaN."""
        vectors = widen(self.vectors)
        scales = clip_factors.to(vectors)[self.owners, None]
        return (
            vectors * scales
            if clip_factors.is_cpu and clip_factors.all()
            else (vectors * scales).masked_fill_(scales == 0, 0)
        )

    def add_to(self, out: Tensor, clip_factors: Tensor, fresh: bool, products: TorchProducts) -> None:
        if fresh:
            out.zero_()
        out.view(self.split).index_add_(0, self.ids, self.weighted(clip_factors).to(out.dtype))


def copied(term: Factors) -> Factors:
    """The same term in memory of its own."""
    return copy.deepcopy(term, {id(tensor): tensor.detach().clone() for tensor in term.tensors})
