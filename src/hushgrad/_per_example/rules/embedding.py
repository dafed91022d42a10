"""`F.embedding` and `F.embedding_bag`. Their terms grow with the ids, and never with the table."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._per_example.causes import Remedy, Unsupported
from hushgrad._per_example.factors.kinds import Rows
from hushgrad._per_example.rules.registry import rule
from hushgrad._per_example.tape import OperatorContext, plain
from hushgrad._torch.precision import widen

_BY_FREQUENCY = "has scale_grad_by_freq=True, which counts ids over the whole batch"


def looked_up_rows(ids: Tensor, vectors: Tensor, height: int, padding_idx: int | None = None) -> Rows:
    """The term of a lookup, from ids [batch, tokens] and their gradients [batch, tokens, width]."""
    if padding_idx is not None:
        vectors = vectors.masked_fill((ids == padding_idx % height)[..., None], 0)
    return Rows.of(ids, vectors, height)


@rule(F.embedding)
def _embedding(
    context: OperatorContext,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if scale_grad_by_freq:
        raise Unsupported(_BY_FREQUENCY, Remedy.NO_FREQUENCY)
    height = len(weight)

    def factors_of(gradient: Tensor, ids: Tensor) -> list[Rows]:
        return [looked_up_rows(context.tokens(ids, 0)[..., 0], context.tokens(gradient), height, padding_idx)]

    output = F.embedding(input, plain(weight), padding_idx, max_norm, norm_type, False, sparse)
    return context.on_backward(output, [input], [weight], factors_of)


@rule(F.embedding_bag, stacking=None)
def _embedding_bag(
    context: OperatorContext,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    if scale_grad_by_freq:
        raise Unsupported(_BY_FREQUENCY, Remedy.NO_FREQUENCY)
    if input.is_nested:
        raise Unsupported("goes through embedding_bag with a nested tensor")
    table, height = plain(weight), len(weight)
    options = mode, sparse, per_sample_weights, include_last_offset, padding_idx
    output = F.embedding_bag(input, table, offsets, max_norm, norm_type, False, *options)

    ids = input.flatten().long()
    entries = torch.arange(ids.shape[0], device=ids.device)
    if offsets is None:
        bags = entries // max(1, input.shape[1])
    else:
        bags = torch.searchsorted(offsets[: output.shape[0]].long().contiguous(), entries, right=True) - 1
    counted = torch.ones_like(ids, dtype=torch.bool) if padding_idx is None else ids != padding_idx % height
    if mode == "max":
        shares = _first_maxima(table[ids] == output.detach()[bags], counted, bags, output.shape[0])
    elif mode == "mean":
        sizes = entries.new_zeros(output.shape[0]).index_add_(0, bags, counted.long())
        shares = (counted / sizes[bags].clamp(min=1).to(widen(table[:0]).dtype))[:, None]
    else:
        shares = counted if per_sample_weights is None else per_sample_weights.flatten().where(counted, 0)
        shares = shares[:, None]

    def factors_of(gradient: Tensor, ids: Tensor, bags: Tensor, shares: Tensor) -> list[Rows]:
        batch, each = context.batch, gradient.shape[0] // context.batch
        vectors = widen(gradient).index_select(0, bags).mul_(shares)
        return [Rows(bags // each, ids, vectors, height, batch, even=offsets is None)]

    return context.on_backward(output, [ids, bags, shares], [weight], factors_of)


def _first_maxima(attains: Tensor, counted: Tensor, bags: Tensor, count: int) -> Tensor:
    """[entries, width]: the one entry of each bag that gets a feature's gradient. Ties go to the first."""
    entries = torch.arange(bags.shape[0], device=bags.device)[:, None]
    candidates = entries.where(attains & counted[:, None], bags.shape[0])
    first = candidates.new_full((count, attains.shape[1]), bags.shape[0])
    first.scatter_reduce_(0, bags[:, None].expand_as(candidates), candidates, "amin")
    return entries == first[bags]
