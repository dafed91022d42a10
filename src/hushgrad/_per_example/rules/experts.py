"""The grouped matrix product, by which a mixture of experts sends each token through one expert's matrix."""

from typing import Any

import torch
from torch import Tensor

from hushgrad._per_example.factors.grouped import Grouped
from hushgrad._per_example.rules.registry import rule
from hushgrad._per_example.rules.stacking import Inputs, Rule
from hushgrad._per_example.tape import OperatorContext, is_tracked, plain
from hushgrad._torch.private import grouped_mm, is_tracing
from hushgrad._torch.vmap import is_batched


def has_rule(x: Tensor, weight: Tensor, offs: Tensor | None = None, *args: Any, **kwargs: Any) -> bool:
    has_options = any(option is not None for option in (*args, *kwargs.values()))
    if has_options or offs is None or is_batched(weight) or is_tracing():
        return False
    return x.dim() == 2 and weight.dim() == 3 and offs.shape == weight.shape[:1] and x.numel() > 0


def _stack(
    inputs: Inputs, product: Rule, x: Tensor, weight: Tensor, offs: Tensor, *args: Any, **kwargs: Any
) -> Tensor | None:
    if not has_rule(x, weight, offs, *args, **kwargs):
        return None
    return product(inputs.stack(x), weight, inputs.stack(offs))


@rule(grouped_mm, stacking=_stack)
def _grouped_mm(context: OperatorContext, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """`x` is [batch, tokens, width], in order of expert, and `ends` [batch, experts] says where each one's tokens end.

    All examples' tokens are sorted by expert, so that each matrix is read once.
    """
    (batch, tokens, _), experts, device = x.shape, len(weight), x.device
    places = torch.arange(tokens, device=device).expand(batch, -1).contiguous()
    chosen = torch.searchsorted(ends.long().contiguous(), places, right=True)
    segments, order = (
        (chosen * batch + torch.arange(batch, device=device)[:, None]).flatten().sort(stable=True)
    )
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
    all_ends = torch.searchsorted(
        segments, torch.arange(1, experts + 1, device=device) * batch, out_int32=True
    )
    # The product leaves the rows that no expert takes as it finds them, and they could hold another example's numbers.
    unused = (segments >= experts * batch)[:, None]
    has_unused = not x.is_cpu or bool(unused.any())

    def cleared(rows: Tensor) -> Tensor:
        return rows.masked_fill(unused, 0) if has_unused else rows

    def factors_of(gradient: Tensor, rows: Tensor, segments: Tensor) -> list[Grouped]:
        return [Grouped(rows, gradient, segments, experts, batch)]

    rows = cleared(_Reorder.apply(x.flatten(0, 1), order, inverse))  # type: ignore[no-untyped-call]
    output = grouped_mm(rows, plain(weight), all_ends)
    if is_tracked(weight):
        output = context.on_backward(output, [rows, segments], [weight], factors_of)
    return _Reorder.apply(cleared(output), inverse, order).unflatten(0, (batch, tokens))  # type: ignore[no-untyped-call,no-any-return]


class _Reorder(torch.autograd.Function):
    """A permutation of rows. Its gradient is the inverse one, where autograd would add into zeros."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, *ctx.saved_tensors), None, None
