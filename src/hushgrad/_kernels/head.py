"""The cross-entropy of a linear head, one chunk of the vocabulary at a time, so that the logits are never held whole.

The label's logit is kept apart from the others. The loss and the gradient of a token that is predicted well are then
sums of small numbers, and not differences of large ones.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._torch.precision import full_precision, wide_dtype, widen

# A chunk's logits take as much memory as this many hidden states. Narrower ones would slow the norms down.
_WIDTHS_IN_A_CHUNK, _LEAST_CHUNK = 8, 1024


def chunks_of(classes: int, width: int) -> list[slice]:
    """The rows of the weight that are used together. They never depend on the batch."""
    size = max(_LEAST_CHUNK, _WIDTHS_IN_A_CHUNK * width)
    return [slice(start, min(start + size, classes)) for start in range(0, classes, size)]


def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, smoothing: float
) -> Tensor:
    """Each token's cross-entropy in fp32 or wider, from `hidden` [..., width] and its class in `target` [...]."""
    return HeadLoss.of(hidden, weight, bias, target, smoothing)[0]


@dataclass(frozen=True)
class Head:
    """A head after its forward pass: all that is needed to compute the gradient of its logits."""

    hidden: Tensor  # [..., width]
    weight: Tensor  # [classes, width]
    bias: Tensor | None
    target: Tensor  # [...]
    statistics: Tensor  # [..., 2]: the log-sum-exp of the logits, and the probability of the wrong classes
    smoothing: float

    def logit_gradients(self, scale: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """For each chunk, the gradient [..., chunk] of Σ scale·loss. Each call gives the same numbers."""
        (log_sum, wrong), scale = self.statistics[..., None].unbind(-2), scale[..., None]
        for rows in chunks_of(*self.weight.shape):
            with full_precision(scale.device):
                gradient = _logits(self.hidden, self.weight, self.bias, rows).sub_(log_sum).exp_()
                _replace_label(gradient, self.target, rows, self.smoothing - wrong)
                if self.smoothing:
                    gradient.sub_(self.smoothing / len(self.weight))
                gradient = gradient.mul_(scale).to(self.hidden.dtype)
            yield rows, gradient


class HeadLoss(torch.autograd.Function):
    """The losses, and the `statistics` of a `Head`. The forward pass also finds the gradient of the hidden states."""

    @staticmethod
    def of(
        hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, smoothing: float
    ) -> Sequence[Tensor]:
        needs_slope = torch.is_grad_enabled() and hidden.requires_grad
        with torch.autocast(hidden.device.type, enabled=False):
            return HeadLoss.apply(hidden, weight, bias, target, smoothing, needs_slope)  # type: ignore[no-untyped-call,no-any-return]

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        smoothing: float,
        needs_slope: bool,
    ) -> tuple[Tensor, Tensor]:
        of_label = widen(
            F.embedding(target, weight).to(hidden.dtype)
        )  # which refuses a class that is not there
        label, total, summed = hidden.new_zeros(3, *target.shape, 1, dtype=of_label.dtype)
        # Over the wrong classes so far: the greatest logit, Σ exp(logit − greatest), and that times each one's row.
        greatest, slope = torch.full_like(label, torch.finfo(label.dtype).min), torch.zeros_like(of_label)
        for rows in chunks_of(*weight.shape):
            logits = _logits(hidden, weight, bias, rows)
            if smoothing:
                summed += logits.sum(-1, keepdim=True)
            label += _replace_label(logits, target, rows, -torch.inf)
            before, greatest = greatest, torch.maximum(greatest, logits.amax(-1, keepdim=True))
            shares, shrink = logits.sub_(greatest).exp_(), before.sub_(greatest).exp_()
            total.mul_(shrink).add_(shares.sum(-1, keepdim=True))
            if needs_slope:
                slope.mul_(shrink).add_(_product(shares, weight[rows].to(hidden.dtype)))
        odds = (greatest - label).add_(total.log())  # the log-odds of being wrong
        losses, wrong = -F.logsigmoid(-odds), odds.sigmoid()
        log_sum = label + losses
        if needs_slope:
            slope.mul_((greatest - log_sum).exp_()).addcmul_(of_label, smoothing - wrong)
        if smoothing:
            losses += smoothing * (label - summed / len(weight))
            slope.sub_(weight.mean(0, dtype=slope.dtype), alpha=smoothing)
        statistics = torch.cat([log_sum, wrong], -1)
        ctx.smoothing = smoothing
        ctx.mark_non_differentiable(statistics)
        ctx.save_for_backward(slope if needs_slope else None, hidden, weight, bias, target, statistics)
        return losses[..., 0].clone(), statistics

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        slope, hidden, weight, bias, target, statistics = ctx.saved_tensors
        of_hidden = None if slope is None else (slope * scale[..., None]).to(hidden.dtype)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        if any(ctx.needs_input_grad[1:3]):
            head, tokens = Head(hidden, weight, bias, target, statistics, ctx.smoothing), target.numel()
            for rows, gradient in head.logit_gradients(scale):
                gradient = gradient.reshape(tokens, gradient.shape[-1])
                if of_weight is not None:
                    of_weight[rows] = gradient.T @ hidden.reshape(tokens, weight.shape[1])
                if of_bias is not None:
                    of_bias[rows] = gradient.sum(0, dtype=wide_dtype(gradient.dtype))
        return of_hidden, of_weight, of_bias, None, None, None


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: slice) -> Tensor:
    """They are computed in the dtype of `hidden`, as a linear layer would, and returned in fp32 or wider."""
    return widen(
        F.linear(hidden, weight[rows].to(hidden.dtype), None if bias is None else bias[rows].to(hidden.dtype))
    )


def _product(shares: Tensor, weight: Tensor) -> Tensor:
    """fp16 could overflow, since the shares have not been divided by their sum."""
    dtype = torch.float32 if weight.dtype is torch.float16 else weight.dtype
    return shares.to(dtype) @ weight.to(dtype)


def _replace_label(values: Tensor, target: Tensor, rows: slice, new: Tensor | float) -> Tensor:
    """Put `new` at each token's label, if that is among `rows`. Return what was there, or else zero: [..., 1]."""
    place = target[..., None] - rows.start
    index = place.clamp(0, values.shape[-1] - 1)
    old, is_here = values.gather(-1, index), index == place
    values.scatter_(-1, index, torch.where(is_here, new, old))
    return old.where(is_here, 0)
