"""The squared norms of terms, and how far to trust them.

Dense terms and rows hold the very numbers that are summed later, so their norms are right to a rounding. A
ghost's norm is a Gram sum, which is off by a few roundings of its reach squared, (Σₜ ‖leftₜ‖·‖rightₜ‖)²,
however small the result. Tokens that cancel make that error large, and so do very many tokens.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushgrad._kernels import TorchProducts
from hushgrad._per_example.factors.chunked import Chunked
from hushgrad._per_example.factors.grouped import Grouped
from hushgrad._per_example.factors.kinds import (
    ChannelsLast,
    Dense,
    Factors,
    GhostFactors,
    Patches,
    Pieces,
    Rows,
    join,
)
from hushgrad._torch.precision import product_dtype, round_to_tf32


class _Guard(NamedTuple):
    """When to trust a Gram sum of one precision."""

    rounding: float  # the bound on a Gram sum's error, as a share of its reach squared
    tolerated: float  # the greatest share of the squared norm that the error may be


# An error of this share of a squared norm is within the guarantee's allowance for rounding.
_ALLOWANCE = 1e-3
_GUARDS = {torch.float32: _Guard(_ALLOWANCE / 2048, _ALLOWANCE), torch.float64: _Guard(1e-15, 1e-10)}
# The bound grows with the number of tokens even where nothing cancels. So beyond this many, more is tolerated in
# proportion, up to a limit: the norm is then at most 0.5% too high, and no example is redone for its length alone.
_SHORT, _MOST_GROWTH = 256, 10
# Below this, an fp32 sum of squares may have lost terms to underflow.
_UNDERFLOW = 1e-24
# Above this, an example's clip factor may be subnormal in fp32, and round up.
_OVERFLOW = 1e38


def measure(parameters: Iterable[Sequence[Factors]], products: TorchProducts) -> Tensor:
    """For some parameters' combined terms, on one device: [3, batch] in float64.

    The rows are the squared norm, the bound on its error, and the least squared norm that tolerates that error.
    """
    blocks, exact, parts = [], [], []
    ghosts: dict[torch.dtype, list[tuple[GhostFactors | Patches, Sequence[Factors]]]] = defaultdict(list)
    for first, *others in parameters:
        if isinstance(first, GhostFactors | Patches):
            ghosts[product_dtype(*first.tensors)].append((first, others))
        elif isinstance(first, Pieces):
            exact.append(join([products.squared_norms([part]) for part in first.tensors]))
        elif isinstance(first, Rows):
            exact.append(first.squared_norms())
        elif isinstance(first, Chunked):
            parts += [measure([terms], products) for _, terms in first.chunks()]
        elif isinstance(first, Grouped):
            parts.append(_measure_segments(first, products))
        else:
            assert isinstance(first, Dense | ChannelsLast)
            blocks.append(first.values)
    parts += [_measure_ghosts(alike, _GUARDS[dtype], products) for dtype, alike in ghosts.items()]
    if blocks:
        exact.append(products.squared_norms(blocks))
    if exact:
        parts.append(torch.nn.functional.pad(torch.stack(exact).sum(0, keepdim=True), (0, 0, 0, 2)))
    return sum(parts[1:], parts[0])


def safe_norms(measured: Tensor, resolutions: Tensor) -> tuple[Tensor, Tensor]:
    """From `measure`'s rows for each group, [groups, 3, batch], to norms [groups, batch] and trust [batch].

    What the error bound has beyond the allowance is added, so that a trusted norm is never too low. A norm that
    is certainly below its group's entry in `resolutions` [groups, 1] needs no more digits, and is trusted.
    """
    squared, error, least = measured.unbind(1)
    level = torch.maximum(squared, resolutions.square())
    trusted = (squared <= _OVERFLOW) & (least + _UNDERFLOW <= level)
    excess = error.sub(level, alpha=_ALLOWANCE).clamp_(min=0)
    return excess.add_(squared).clamp_(min=0).sqrt_(), trusted.all(0)


def _measure_ghosts(
    ghosts: Sequence[tuple[GhostFactors | Patches, Sequence[Factors]]], guard: _Guard, products: TorchProducts
) -> Tensor:
    squared, drift, reach = products.gram_sums([(ghost.left, ghost.right) for ghost, _ in ghosts]).unbind(2)
    for index, (outer, others) in enumerate(ghosts):
        for rows in others:  # a table that is tied to a head
            assert isinstance(outer, GhostFactors) and isinstance(rows, Rows)
            of_rows = rows.squared_norms()
            squared[index].add_(of_rows).add_(_cross_term(outer, rows, products), alpha=2)
            reach[index].add_(of_rows.sqrt())
    error = drift.addcmul(reach, reach, value=guard.rounding).sum(0)
    growth = min(max(1, *(ghost.left.shape[1] / _SHORT for ghost, _ in ghosts)), _MOST_GROWTH)
    return torch.stack([squared.sum(0), error, error / (guard.tolerated * growth)])


def _measure_segments(term: Grouped, products: TorchProducts) -> Tensor:
    """Each expert has its own part of the gradient, so an example's squared norm is the sum over its segments."""
    total = term.left.new_zeros(3, term.batch, dtype=torch.float64)
    for segments, ghosts in term.by_length():
        total.index_add_(1, segments % term.batch, measure([[ghosts]], products))
    return total


def _cross_term(outer: GhostFactors, rows: Rows, products: TorchProducts) -> Tensor:
    """The inner product of an outer product with rows that are even and in order of example."""
    (batch, tokens, width), dtype = outer.right.shape, product_dtype(*outer.tensors)
    entries = len(rows.ids) // batch
    picked = outer.left.gather(2, rows.ids.view(batch, 1, entries).expand(-1, tokens, -1)).to(dtype)
    right = outer.right.to(dtype)
    if products.uses_tf32(outer.left, outer.right):
        picked, right = round_to_tf32(picked), round_to_tf32(right)
    inner = torch.bmm(right, rows.vectors.to(dtype).view(batch, entries, width).mT)
    return (picked * inner).sum(2).sum(1, dtype=torch.float64)
