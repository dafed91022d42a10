"""The gradient of a head whose logits are never held whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from hushgrad._kernels import TorchProducts
from hushgrad._kernels.head import Head, chunks_of
from hushgrad._per_example.factors.kinds import Dense, Factors, GhostFactors, Rows, join
from hushgrad._torch.precision import full_precision


@dataclass(frozen=True)
class Recomputed:
    """The chunks of a head's gradient, which are computed anew each time that they are read."""

    head: Head  # its tokens are [batch, tokens]
    scale: Tensor  # [batch, tokens]: the gradient of each token's loss
    is_dense: bool  # whether each chunk is multiplied out

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.scale, *(value for value in vars(self.head).values() if isinstance(value, Tensor))]

    def __iter__(self) -> Iterator[Dense | GhostFactors]:
        for _, gradient in self.head.logit_gradients(self.scale):
            ghost = GhostFactors(gradient, self.head.hidden)
            with full_precision(gradient.device):
                chunk = ghost.dense() if self.is_dense else ghost
            yield chunk


@dataclass(frozen=True)
class Chunked:
    """A gradient of shape `split`, in chunks of its rows."""

    parts: Recomputed | Sequence[Dense | GhostFactors]
    split: tuple[int, int]
    tied: Rows | None = None  # the term of a table that is the same parameter: merged, and even

    @property
    def tensors(self) -> Sequence[Tensor]:
        holders = [self.parts] if isinstance(self.parts, Recomputed) else self.parts
        return [tensor for holder in (*holders, self.tied) if holder for tensor in holder.tensors]

    def chunks(self) -> Iterator[tuple[slice, Sequence[Factors]]]:
        """Each chunk's rows, and its combined terms."""
        for rows, part in zip(chunks_of(*self.split), self.parts, strict=True):
            if self.tied is None:
                yield rows, [part]
            elif isinstance(part, Dense):
                yield rows, [_within(self.tied, rows).plus(part)]
            else:
                yield rows, [part, _within(self.tied, rows)]

    def dense(self) -> Dense:
        return Dense(join([_whole(terms).values for _, terms in self.chunks()], 1))

    def example(self, index: int) -> Dense:
        parts = [_whole([term.example(index) for term in terms]).values for _, terms in self.chunks()]
        return Dense(join(parts, 1))

    def add_to(self, out: Tensor, clip_factors: Tensor, fresh: bool, products: TorchProducts) -> None:
        for rows, terms in self.chunks():
            for index, term in enumerate(terms):
                term.add_to(
                    out.view(self.split)[rows].flatten(), clip_factors, fresh and index == 0, products
                )


def _within(table: Rows, rows: slice) -> Rows:
    """The part of `table` that falls in `rows`. The other entries stay, as zeros."""
    places = table.ids - rows.start
    ids = places.clamp(0, rows.stop - rows.start - 1)
    vectors = table.vectors.where((ids == places)[:, None], 0)
    return replace(table, ids=ids, vectors=vectors, height=rows.stop - rows.start)


def _whole(terms: Sequence[Factors]) -> Dense:
    first, *others = [term.dense() for term in terms]
    return Dense(sum((other.values for other in others), first.values))
