"""The gradient of a stack of experts' matrices, each of which sees only some of the tokens."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hushgrad._kernels import TorchProducts
from hushgrad._per_example.factors.kinds import Dense, GhostFactors, join
from hushgrad._torch.precision import product_dtype


@dataclass(frozen=True)
class Grouped:
    """Ghost factors for each *segment*: the tokens of one example that went to one expert.

    Example i's gradient for expert e is `left[s].T @ right[s]`, where s are the tokens of segment `e * batch + i`.
    """

    left: Tensor  # [tokens, rows]
    right: Tensor  # [tokens, columns]
    segments: Tensor  # [tokens], ascending. Tokens that went to no expert come last.
    experts: int
    batch: int

    @staticmethod
    def joined(terms: Sequence["Grouped"]) -> "Grouped":
        """The sum of terms of one shape."""
        segments, order = join([term.segments for term in terms]).sort(stable=True)
        left, right = join([term.left for term in terms]), join([term.right for term in terms])
        return replace(terms[0], left=left[order], right=right[order], segments=segments)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.left, self.right, self.segments

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.experts, self.left.shape[1], self.right.shape[1]

    @property
    def tokens(self) -> int:
        """How many an expert gets from one example, on average."""
        return len(self.segments) // (self.batch * self.experts)

    def transposed(self) -> "Grouped":
        return replace(self, left=self.right, right=self.left)

    def by_length(self) -> Iterator[tuple[Tensor, GhostFactors]]:
        """The segments that have tokens, a few at a time, as ghost factors that are padded with zeros.

        How far one is padded follows from its own length.
        """
        starts = self._starts()
        rungs: dict[int, list[int]] = {}
        for segment, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
            if end > start:
                rungs.setdefault(_rung(end - start), []).append(segment)
        for length, members in rungs.items():
            at_a_time = max(1, _gathered_elements(self.left) // (length * sum(self.shape[1:])))
            for segments in torch.tensor(members, device=starts.device).split(at_a_time):
                yield segments, self._padded(starts, segments, length)

    def dense(self) -> Dense:
        dtype = product_dtype(self.left, self.right)
        values = self.left.new_zeros(self.batch, self.experts, self.shape[1] * self.shape[2], dtype=dtype)
        for segments, ghosts in self.by_length():
            values[segments % self.batch, segments // self.batch] = ghosts.dense().values
        return Dense.of(values)

    def example(self, index: int) -> Dense:
        chosen = self.segments % self.batch == index
        segments = self.segments[chosen] // self.batch
        return Grouped(
            self.left[chosen].double(), self.right[chosen].double(), segments, self.experts, 1
        ).dense()

    def add_to(self, out: Tensor, clip_factors: Tensor, fresh: bool, products: TorchProducts) -> None:
        starts = self._starts()
        edges, owners = starts.tolist(), self.segments % self.batch
        # Tensor cores change the clip factor only between an example's blocks of tokens, and so need padding.
        pads = self.left.element_size() == 2 or products.uses_tf32(self.left, self.right)
        for expert, matrix in enumerate(out.view(self.experts, -1)):
            bounds = edges[expert * self.batch : (expert + 1) * self.batch + 1]
            if bounds[0] == bounds[-1]:
                if fresh:
                    matrix.zero_()
            elif pads:
                segments = torch.arange(self.batch, device=starts.device) + expert * self.batch
                length = max(end - start for start, end in itertools.pairwise(bounds))
                self._padded(starts, segments, length).add_to(matrix, clip_factors, fresh, products)
            else:
                tokens = slice(bounds[0], bounds[-1])
                ghosts = GhostFactors(self.left[tokens, None], self.right[tokens, None])
                ghosts.add_to(matrix, clip_factors[owners[tokens]], fresh, products)

    def times(self, matrices: Tensor) -> "Grouped":
        """The gradient of each expert, times its one of `matrices` [experts, columns, n]."""
        edges = self._starts()[:: self.batch].tolist()
        right = self.right.new_zeros(len(self.right), matrices.shape[2])
        for matrix, (start, end) in zip(matrices.to(right.dtype), itertools.pairwise(edges), strict=True):
            torch.mm(self.right[start:end], matrix, out=right[start:end])
        return replace(self, right=right)

    def _starts(self) -> Tensor:
        """[segments + 1]: where each segment's tokens begin, and where the last one's end."""
        numbers = torch.arange(self.experts * self.batch + 1, device=self.segments.device)
        return torch.searchsorted(self.segments, numbers)

    def _padded(self, starts: Tensor, segments: Tensor, length: int) -> GhostFactors:
        tokens = starts[segments, None] + torch.arange(length, device=starts.device)
        is_padding = (tokens >= starts[segments + 1, None]).flatten()
        picked = tokens.flatten().masked_fill_(is_padding, 0)
        left, right = (
            factor.index_select(0, picked).masked_fill_(is_padding[:, None], 0).unflatten(0, tokens.shape)
            for factor in (self.left, self.right)
        )
        return GhostFactors(left, right)


def _rung(length: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24…"""
    step = 1 << max(0, (length - 1).bit_length() - 2)
    return -(-length // step) * step


def _gathered_elements(factor: Tensor) -> int:
    """A CPU is fastest on what stays in its cache, and a GPU with few launches."""
    return 1 << 19 if factor.is_cpu else 1 << 27
