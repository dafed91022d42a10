"""Norms and weighted sums as ordinary torch operations, on any device."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._kernels.products.windows import PATCH_ELEMENTS, Windows
from hushgrad._torch.precision import product_dtype, round_to_tf32, widen

# (left [batch, tokens, rows], right [batch, tokens, columns]): example i's gradient is left[i].T @ right[i].
Factors: TypeAlias = tuple[Tensor, Tensor | Windows]

# A strip of a Gram matrix has at least this many columns: thinner products run below full speed.
_STRIP = 48
# For norms and sums, patches are cut for at least this many positions at a time: thinner products run slowly.
_POSITIONS = 1024
# Equal numbers round alike, so their errors add up. In fp32 that has been seen to reach 1.2e-6.
_DRIFT = {torch.float32: 4e-6, torch.float64: 0.0}


class TorchProducts:
    """What a backend computes for per-example gradients. The CUDA backend overrides it with Triton kernels.

    Every backend keeps two promises. A norm is the norm of the very numbers that are summed: inputs may be
    16-bit, but clip factors, accumulators and sums are fp32 or wider. And a clip factor of zero adds nothing,
    even if the example holds NaN.

    `out` is a flat sum, which is overwritten if `fresh`. Call norms and sums under `full_precision`.
    """

    def example_products(self, left: Tensor, right: Tensor, narrow: bool = False) -> Tensor:
        """[batch, rows, columns]: each example's gradient. If `narrow`, it may be rounded to bf16 here."""
        dtype = product_dtype(left, right, narrow=narrow)
        return torch.bmm(left.to(dtype).mT, right.to(dtype))

    def convolution_gradients(self, left: Tensor, right: Windows, groups: int, narrow: bool) -> Tensor:
        """[batch, rows, channels / groups, taps]: as `example_products`, in an order of memory of its own."""
        (batch, tokens, width), dtype = right.shape, product_dtype(left, right.images, narrow=narrow)
        width //= groups
        gradients = left.new_empty(batch, left.shape[2], width, dtype=dtype)
        for chunk in _chunks(right, 1):
            lefts = left[chunk].mT.to(dtype).reshape(-1, left.shape[2] // groups, tokens)
            rights = right[chunk].cut(transposed=True).to(dtype).reshape(-1, width, tokens)
            torch.bmm(lefts, rights.mT, out=gradients[chunk].view(len(lefts), -1, width))
        return gradients.view(batch, left.shape[2], -1, right.taps)

    def layer_norm_gradients(
        self, x: Tensor, gradient: Tensor, eps: float, centred: bool
    ) -> Sequence[Tensor]:
        """From [batch, tokens, width] twice, to [batch, width] for the weight, and for the bias if `centred`."""
        normalised = (F.layer_norm if centred else F.rms_norm)(widen(x), x.shape[2:], eps=eps)
        of_weight = normalised.mul_(gradient).sum(1)
        return (of_weight, gradient.sum(1, dtype=of_weight.dtype)) if centred else (of_weight,)

    def group_norm_gradients(self, x: Tensor, gradient: Tensor, groups: int, eps: float) -> Sequence[Tensor]:
        """From [images, channels, pixels] twice, to [images, channels] for the weight and for the bias."""
        of_weight = torch.group_norm(widen(x), groups, eps=eps).mul_(gradient).sum(2)
        return of_weight, gradient.sum(2, dtype=of_weight.dtype)

    def squared_norms(self, blocks: Sequence[Tensor]) -> Tensor:
        """[batch] in float64: each example's sum of squares over all the blocks, which are [batch, elements]."""
        total = row_squares(blocks[0])
        for block in blocks[1:]:
            total += row_squares(block)
        return total

    def gram_sums(self, pairs: Sequence[Factors]) -> Tensor:
        """[pairs, batch, 3] in float64: the squared norm, its drift, and the reach.

        The squared norm is the sum of (L·Lᵀ) ∘ (R·Rᵀ). The drift bounds the errors that all lean one way, as a
        share of the sum of those terms' sizes. The reach, Σₜ ‖leftₜ‖·‖rightₜ‖, sets the scale of the others.
        """
        sums = [torch.cat([_gram_sums(*factors) for _, *factors in self._widened(*pair)]) for pair in pairs]
        return torch.stack(sums)

    def uses_tf32(self, left: Tensor, right: Tensor | Windows) -> bool:
        """Whether `gram_sums` and `add_product` both round these factors with `round_to_tf32`."""
        return False

    def add_dense(self, values: Tensor, clip_factors: Tensor, out: Tensor, fresh: bool) -> None:
        """Add Σᵢ clip_factors[i]·values[i], for `values` [batch, elements]."""
        values = _without_dropped(widen(values), clip_factors)
        _add_matmul(out.view(1, -1), clip_factors.to(values)[None], values, fresh)

    def add_product(
        self, left: Tensor, right: Tensor | Windows, clip_factors: Tensor, out: Tensor, fresh: bool
    ) -> None:
        """Add Σᵢ clip_factors[i]·left[i].T @ right[i]."""
        matrix = out.view(left.shape[2], right.shape[2])
        for chunk, *factors in self._widened(left, right):
            lefts, rights = (_without_dropped(factor, clip_factors[chunk]) for factor in factors)
            scale = clip_factors[chunk].to(lefts)[:, None, None]
            if lefts.numel() <= rights.numel():
                lefts = lefts * scale
            else:
                rights = rights * scale
            _add_matmul(matrix, lefts.flatten(0, 1).T, rights.flatten(0, 1), fresh and not chunk.start)

    def _widened(self, left: Tensor, right: Tensor | Windows) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some of the examples at a time, with their factors in one wide dtype."""
        for chunk in _chunks(right, _POSITIONS) if isinstance(right, Windows) else [slice(None)]:
            lefts, rights = (left[chunk], right[chunk].cut()) if isinstance(right, Windows) else (left, right)
            if self.uses_tf32(left, right):
                lefts, rights = round_to_tf32(lefts), round_to_tf32(rights)
            dtype = product_dtype(lefts, rights)
            yield chunk, lefts.to(dtype), rights.to(dtype)


def row_squares(rows: Tensor) -> Tensor:
    """[n, width] → [n], in float64. Long rows are added up in pieces, since one fp32 sum drifts."""
    piece, rows = 4096, widen(rows)
    whole = rows.shape[1] // piece * piece
    total: Tensor = torch.linalg.vector_norm(rows[:, whole:], dim=1).double().square()
    if whole:
        pieces = torch.linalg.vector_norm(rows[:, :whole].unflatten(1, (-1, piece)), dim=2)
        total += pieces.double().square().sum(1)
    return total


def underflow(dtype: torch.dtype) -> float:
    """The most that a square may lose to underflow. A factor can underflow while its partner is huge."""
    return torch.finfo(dtype).tiny / torch.finfo(dtype).eps


def _chunks(windows: Windows, positions: int) -> list[slice]:
    """The examples whose patches are cut together, for at least `positions` at a time."""
    batch, tokens, width = windows.shape
    size = max(1, PATCH_ELEMENTS // (tokens * width), positions // tokens) if windows.images.is_cpu else batch
    return [slice(start, start + size) for start in range(0, batch, size)]


def _without_dropped(tensor: Tensor, clip_factors: Tensor) -> Tensor:
    """Zero the examples whose clip factor is zero, which would leave NaN as it is. Only a CPU asks for free."""
    if clip_factors.is_cpu and clip_factors.all():
        return tensor
    return tensor.masked_fill((clip_factors == 0).view(-1, *[1] * (tensor.dim() - 1)), 0)


def _add_matmul(out: Tensor, left: Tensor, right: Tensor, fresh: bool) -> None:
    if left.dtype == out.dtype:
        out.addmm_(left, right, beta=0 if fresh else 1)
    elif fresh:
        out.copy_(left @ right)
    else:
        out.add_(left @ right)


def _gram_sums(left: Tensor, right: Tensor) -> Tensor:
    if left.shape[1] == 1:
        lefts, rights = row_squares(left[:, 0])[:, None], row_squares(right[:, 0])[:, None]
        sums = (lefts * rights).expand(-1, 2)
    else:
        sums, lefts, rights = _by_strips(left, right)
    hidden = underflow(left.dtype)
    reach = ((lefts + hidden * left.shape[2]) * (rights + hidden * right.shape[2])).sqrt().sum(1)
    return torch.stack([sums[:, 0], _DRIFT[left.dtype] * sums[:, 1], reach], 1)


def _by_strips(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of the Gram matrices' product and of its sizes, [batch, 2], and their diagonals. Half is computed."""
    tokens = left.shape[1]
    width = -(-tokens // max(1, tokens // _STRIP))
    sums, lefts, rights = left.new_zeros(len(left), 2, dtype=torch.float64), [], []
    for start in range(0, max(1, tokens), max(1, width)):
        of_left, of_right = (torch.bmm(f[:, start:], f[:, start : start + width].mT) for f in (left, right))
        lefts.append(of_left.diagonal(0, 1, 2).to(torch.float64, copy=True))
        rights.append(of_right.diagonal(0, 1, 2).to(torch.float64, copy=True))
        rows = torch.stack([of_left.mul_(of_right).sum(2), of_left.abs_().sum(2)], 2).double()
        rows[:, width:] *= 2  # these stand for their mirror images too
        sums += rows.sum(1)
    return sums, torch.cat(lefts, 1), torch.cat(rights, 1)
