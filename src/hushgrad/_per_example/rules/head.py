"""The cross-entropy of a linear head, without its logits."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hushgrad import losses
from hushgrad._kernels.head import Head, HeadLoss, token_losses
from hushgrad._per_example.factors.chunked import Chunked, Recomputed
from hushgrad._per_example.factors.kinds import Dense, Factors, join
from hushgrad._per_example.rules.linear import summed_over_tokens
from hushgrad._per_example.rules.registry import COMPOSITES, rule
from hushgrad._per_example.rules.stacking import Inputs, Rule
from hushgrad._per_example.tape import OperatorContext, is_tracked, plain
from hushgrad._torch.vmap import is_batched

# Chunks of at most this many elements in all are kept, which saves computing the logits once more. Either way they
# must be the same numbers, since one example can tip the choice.
_KEPT_ELEMENTS = 1 << 27


def _stack(
    inputs: Inputs,
    head: Rule,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    smoothing: float,
) -> Tensor:
    assert not is_batched(weight)
    return head(inputs.stack(hidden), weight, bias, inputs.stack(target), smoothing)


@rule(token_losses, stacking=_stack)
def _token_losses(
    context: OperatorContext,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    smoothing: float,
) -> Tensor:
    output, statistics = HeadLoss.of(hidden, plain(weight), plain(bias), target, smoothing)
    has_weight, has_bias = is_tracked(weight), is_tracked(bias)

    def factors_of(
        scale: Tensor,
        hidden: Tensor,
        target: Tensor,
        statistics: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
    ) -> tuple[Factors | None, Factors | None]:
        hidden, statistics = context.tokens(hidden), context.tokens(statistics)
        scale, target = (context.tokens(each, 0)[..., 0] for each in (scale, target))
        head, of_bias = Head(hidden, weight, bias, target, statistics, smoothing), None
        if has_bias:
            of_bias = Dense(
                join([summed_over_tokens(part).values for _, part in head.logit_gradients(scale)], 1)
            )
        return _of_weight(context, head, scale) if has_weight else None, of_bias

    if not (has_weight or has_bias):
        return output
    saved = [hidden, target, statistics, weight, *([] if bias is None else [bias])]
    return context.on_backward(output, saved, (weight, bias), factors_of)


def _of_weight(context: OperatorContext, head: Head, scale: Tensor) -> Chunked:
    (batch, tokens, width), form = head.hidden.shape, context.tape.form
    # From here on, a Gram matrix takes more work than the gradient itself.
    is_dense = form == "fast" or (form == "auto" and tokens >= 2 * width)
    classes = len(head.weight)
    if batch * classes * (width if is_dense else tokens) <= _KEPT_ELEMENTS:
        return Chunked(list(Recomputed(head, scale, is_dense)), (classes, width))
    # Before the chunks are read, FSDP2 may free the weights, or a write to them be undone.
    bias = None if head.bias is None else head.bias.clone()
    head = replace(head, weight=head.weight.to(head.hidden.dtype, copy=True), bias=bias)
    return Chunked(Recomputed(head, scale, is_dense), (classes, width))


def _linear_cross_entropy(*args: Any, options: object = None, **kwargs: Any) -> Tensor:
    """torch's `options` only choose its own chunks."""
    return losses.linear_cross_entropy(*args, **kwargs)


if hasattr(F, "linear_cross_entropy"):  # from torch 2.13
    COMPOSITES[F.linear_cross_entropy] = _linear_cross_entropy
